"""torch's graph minifier, without its progress reports."""

import contextlib
import io
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._functorch.fx_minifier import minifier


def minified(
    module: fx.GraphModule, inputs: Sequence[Any], fails: Callable[[fx.GraphModule, Sequence[Any]], bool]
) -> tuple[fx.GraphModule, Sequence[Any]]:
    with contextlib.redirect_stderr(io.StringIO()):
        return minifier(module, inputs, fails, dump_state=lambda *state: None, skip_sanity=True)
