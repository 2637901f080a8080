"""What fxpasses knows of the `kernels` package, through which transformers' attention layers are called.

It sets a global around each call. Dynamo refuses that within a checkpoint, and would leave the block
uncompiled, though the global is set back before the checkpoint ends.
"""

from typing import Any

import torch
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as _unchecked

from .patching import wrap


def watch() -> None:
    for name in ("set", "reset"):
        wrap("kernels._internals.layer.layer", f"CompileableContextVar.{name}", _allowed_in_a_checkpoint)


def _allowed_in_a_checkpoint(method: Any, *args: Any) -> Any:
    return _unchecked(method, *args) if torch.compiler.is_compiling() else method(*args)
