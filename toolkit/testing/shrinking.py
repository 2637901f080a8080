"""`shrink`: from a function on which a pass fails to a small script on which it fails the same way."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxpasses.pipeline import Foreign, Pipeline
from fxpasses.tracing.torch_exported import callable_and_inputs
from fxpasses.virtual.opening import some_gpu

from .equivalence import assert_equivalent, call_up_to_the_graph
from .inputs import copies_of
from .torch_minifying import minified
from .watching import PassFailure

_MOST_VALUES_WRITTEN = 256
_SCRIPT = '''\
"""{headline}"""

import math
import operator
from math import inf, nan

import torch
from torch import device

import fxpasses
from fxpasses.testing import assert_equivalent


{function}


def strided(values, offset, shape, strides):
    return values.as_strided(shape, strides, offset).detach()


def check(a_pass):
    with fxpasses.virtual_gpu(devices={devices}):
        torch.manual_seed(0)
        inputs = [{inputs}
        ]
        assert_equivalent(a_pass, function, *inputs{settings})
'''


def shrink(
    a_pass: Callable[..., Any],
    function: Callable[..., Any] | torch.export.ExportedProgram,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> str:
    """Reduces an `assert_equivalent` that fails, and returns the source of a small script that fails alike.

    Args:
        a_pass: The pass that fails.
        function: The function that it fails on.
        args: The example arguments.
        kwargs: The example keyword arguments.
        settings: Any other arguments of `assert_equivalent`.
    """
    function, args, kwargs = callable_and_inputs(function, args, kwargs)

    def failure(module: fx.GraphModule, inputs: Sequence[Any]) -> PassFailure | None:
        try:
            assert_equivalent(a_pass, module, *inputs, **settings)
        except PassFailure as error:
            return error
        return None

    def fails_likewise(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
        try:
            return getattr(failure(module, inputs), "check", None) == check
        except (RuntimeError, ValueError, IndexError):
            # What is left of the graph may compute nothing, or be no valid program.
            return False

    found: list[Any] = []

    def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., None]:
        return lambda *values: found.extend((_plain(graph), copies_of(values)))

    with some_gpu():
        call_up_to_the_graph(function, args, kwargs, settings.get("dynamic"), backend)
        if not (first := failure(*found)):
            raise ValueError("there is nothing to shrink: assert_equivalent passes on this function's graph")
        check = first.check
        module, inputs = minified(found[0], found[1], fails_likewise)
        return _script(a_pass, module, inputs, check, settings)


def _plain(module: fx.GraphModule) -> fx.GraphModule:
    """With none of Dynamo's metadata, which the minifier would copy at each step."""
    for node in module.graph.nodes:
        node.meta, node.type = {}, None
        node.target = node.name if node.op == "placeholder" else node.target
    return fx.GraphModule(module, module.graph)


def _script(
    a_pass: Any, module: fx.GraphModule, inputs: Sequence[Any], check: str, settings: dict[str, Any]
) -> str:
    if module.graph.find_nodes(op="get_attr"):
        raise ValueError(
            f"the smallest failing graph has a subgraph, which a script cannot hold:{module.code}"
        )
    code = re.sub(r";  .*= None$", "", module.code.strip(), flags=re.MULTILINE)
    devices = [value.device.index or 0 for value in inputs if isinstance(value, torch.Tensor)]
    script = _SCRIPT.format(
        headline=f"`check(a_pass)` fails the check of {check}.",
        function=re.sub(r"def forward\(self(, )?", "def function(", code),
        devices=max([*devices, torch.cuda.device_count() - 1, 0]) + 1,
        inputs="".join(f"\n            {_source_of_input(value)}," for value in inputs),
        settings="".join(f", {name}={value!r}" for name, value in settings.items()),
    )
    imports: set[tuple[str, str]] = set()
    passes = ", ".join(_source_of(each, imports) for each in Pipeline([a_pass]))
    if any(home == "__main__" or not name.isidentifier() for home, name in imports):
        return script
    lines = "".join(f"    from {home} import {name}\n" for home, name in sorted(imports))
    return f'{script}\n\nif __name__ == "__main__":\n{lines}\n    check(fxpasses.Pipeline([{passes}]))\n'


def _source_of(value: Any, imports: set[tuple[str, str]]) -> str:
    value = value.function if isinstance(value, Foreign) else value
    if not dataclasses.is_dataclass(value) and not callable(value):
        return repr(value)
    named: Any = value if hasattr(value, "__qualname__") else type(value)
    imports.add((named.__module__, named.__qualname__))
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    options = {f.name: getattr(value, f.name) for f in fields if getattr(value, f.name) != f.default}
    arguments = ", ".join(f"{name}={_source_of(option, imports)}" for name, option in options.items())
    return named.__name__ + ("" if named is value else f"({arguments})")


def _source_of_input(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    layout = value.storage_offset(), tuple(value.shape), value.stride()
    length = layout[0] + 1 + sum((size - 1) * step for size, step in zip(*layout[1:], strict=True))
    flat = value.detach().as_strided((length if value.numel() else 0,), (1,), 0).cpu()
    if len(flat) <= _MOST_VALUES_WRITTEN:
        values = f"torch.tensor({flat.tolist()}, dtype={value.dtype})"
    elif value.is_floating_point() or value.is_complex():
        values = f"torch.randn({len(flat)}).to({value.dtype})"
    else:
        values = (
            f"torch.randint({int(value.min())}, {int(value.max()) + 1}, ({len(flat)},)).to({value.dtype})"
        )
    place = ".pin_memory()" * value.is_pinned() if value.is_cpu else f".to({str(value.device)!r})"
    return (
        f"strided({values}{place}, {', '.join(map(str, layout))})" + ".requires_grad_()" * value.requires_grad
    )
