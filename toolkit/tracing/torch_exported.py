"""An `ExportedProgram` as a function and its arguments."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_flatten, tree_unflatten

from fxpasses.analysis.graph.nodes import value_of


def callable_and_inputs(
    function: Callable[..., Any] | ExportedProgram, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    if not isinstance(function, ExportedProgram):
        return function, args, dict(kwargs or {})
    given = (args, dict(kwargs or {})) if args or kwargs else function.example_inputs
    if given is None:
        raise ValueError("the exported program has no example inputs: pass some")
    module = function.module(check_guards=False)
    # The hook that checks the inputs would break the graph.
    module._forward_pre_hooks.clear()
    leaves, structure = tree_flatten(given)
    examples = map(value_of, module.graph.find_nodes(op="placeholder"))
    args, named = tree_unflatten([_marked(*pair) for pair in zip(leaves, examples, strict=True)], structure)
    return module, args, named


def _marked(value: Any, example: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    # The marks are attributes, so they go on another object than the user's.
    value = value.detach().requires_grad_(value.requires_grad)
    for dim, size in enumerate(example.shape):
        if isinstance(size, torch.SymInt):
            torch._dynamo.maybe_mark_dynamic(value, dim)
    return value
