"""One launch of a Triton kernel, in the terms in which the interpreter runs it."""

from dataclasses import dataclass
from typing import Any

import torch

# The interpreter's time goes by the number of blocks, not by their size.
_WIDEST_BLOCK = 4096
_MOST_ELEMENTS = 2**18


@dataclass(frozen=True)
class Launch:
    """It holds each tensor as its address."""

    function: Any
    # Triton's name for the type of each argument.
    signature: dict[str, str]
    arguments: dict[str, Any]
    constants: dict[str, Any]
    grid: tuple[int, ...]


def inductor_launch(autotuner: Any, args: tuple[Any, ...]) -> Launch:
    """For the first of the configurations that Inductor would time."""
    from torch._inductor.runtime.triton_heuristics import GridExpr, config_to_dict

    function, meta, facts = autotuner.fn, autotuner.triton_meta, autotuner.inductor_meta
    config = config_to_dict(autotuner.configs[0])
    constants = {p.name: (meta["constants"] | config)[p.name] for p in function.params if p.is_constexpr}
    # A user's kernel is called without the arguments that Inductor has found to be None.
    extras = facts.get("extra_launcher_args", ())
    names = [name for name in function.arg_names if name not in constants]
    if len(args) < len(names) + len(extras):
        constants |= {name: None for name in names if meta["constants"].get(name, 0) is None}
        names = [name for name in names if name not in constants]
    values = dict(zip([*names, *extras], map(_address, args), strict=True))
    if facts["grid_type"] == "Grid1D" and "XBLOCK" in constants and not facts.get("no_x_dim"):
        constants["XBLOCK"] = _widened(autotuner, constants, values["xnumel"])
    grid = GridExpr.from_meta(facts, config | constants).eval_slow(values)
    return Launch(function, meta["signature"], {name: values[name] for name in names}, constants, grid)


def user_launch(function: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launch:
    """For `function[grid](*args, **kwargs)`. Keywords that are no parameter are compiler options."""
    from triton.runtime.jit import mangle_type

    bound = function.signature.bind(*args, **{n: v for n, v in kwargs.items() if n in function.arg_names})
    bound.apply_defaults()
    values = bound.arguments
    if getattr(function, "takes_any_xblock", False) and callable(grid):
        widest = _MOST_ELEMENTS // values.get("YBLOCK", 1)
        values["XBLOCK"] = min(widest, 1 << max(values["xnumel"] - 1, 1).bit_length())
    constants = {p.name: values[p.name] for p in function.params if p.is_constexpr}
    arguments = {name: value for name, value in values.items() if name not in constants}
    signature = {name: mangle_type(value) for name, value in arguments.items()}
    sizes = (*(grid(values) if callable(grid) else grid), 1, 1)[:3]
    return Launch(function, signature, {n: _address(v) for n, v in arguments.items()}, constants, sizes)


def _address(value: Any) -> Any:
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def _widened(autotuner: Any, constants: dict[str, int], elements: int) -> int:
    """Inductor's code is right for each power of two up to 4096, and masks what may be left over."""
    reduced = autotuner.size_hints.get("r0_", 1)
    widest = min(_WIDEST_BLOCK, _MOST_ELEMENTS // constants.get("R0_BLOCK", reduced))
    return max(constants["XBLOCK"], min(widest, 1 << max(elements - 1, 0).bit_length()))
