"""All that a caller can see of one call, and the first difference between two calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from fxpasses.analysis.torch_internals import storage_key, tree_leaves
from fxpasses.emulator.gpu import open_gpu


@dataclass
class Outcome:
    """Each field is named for its check, and maps a label such as "output 0" to what was seen."""

    hazards: dict[str, set[str]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    input_mutation: dict[str, Any] = field(default_factory=dict)
    aliasing: dict[str, list[str]] = field(default_factory=dict)
    strides: dict[str, list[int | None]] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)


def outcome_of(compiled: Callable[..., Any], values: Sequence[Any], names: Sequence[str]) -> Outcome:
    """It overwrites the values."""
    outcome = Outcome()
    inputs = {f"input {n}": v for n, v in zip(names, values, strict=True) if isinstance(v, torch.Tensor)}
    _synchronize()
    with _noting_hazards(outcome, "the call"):
        torch.manual_seed(0)
        outputs = {f"output {index}": v for index, v in enumerate(tree_leaves(compiled(*values)))}
    # As a caller may: with no wait, and before backward, whose own waits would hide a missing one.
    for label, value in outputs.items():
        with _noting_hazards(outcome, f"reading {label} after the call"):
            outcome.values[label] = value.detach().clone() if isinstance(value, torch.Tensor) else value
    for label, value in inputs.items():
        with _noting_hazards(outcome, f"overwriting {label} after the call"):
            outcome.input_mutation[label] = value.detach().clone()
            if open_gpu() and value.layout == torch.strided and 0 not in value.stride():
                value.data.copy_(outcome.input_mutation[label])
    _synchronize()
    tensors = inputs | {label: v for label, v in outputs.items() if isinstance(v, torch.Tensor)}
    for label, tensor in tensors.items():
        if label in outputs and tensor.layout == torch.strided and tensor.numel():
            outcome.values[label] = tensor.detach().clone()
            outcome.strides[label] = [
                s if n > 1 else None for n, s in zip(tensor.shape, tensor.stride(), strict=True)
            ]
            others = (name for name, other in tensors.items() if name != label and other.numel())
            outcome.aliasing[label] = [n for n in others if storage_key(tensors[n]) == storage_key(tensor)]
    with _noting_hazards(outcome, "backward"):
        outcome.gradients = _gradients([tensors[label] for label in outputs if label in tensors], inputs)
    _synchronize()
    return outcome


def first_difference(actual: Outcome, expected: Outcome, **tolerances: Any) -> tuple[str, str] | None:
    """The check that fails, and how."""
    for label, kinds in actual.hazards.items():
        if added := kinds - expected.hazards.get(label, set()):
            return "hazards", f"{label} now has a {min(added)}"
    for check in ("values", "input_mutation", "aliasing", "strides", "gradients"):
        got, wanted = getattr(actual, check), getattr(expected, check)
        for label in got | wanted:
            ours, theirs = got.get(label), wanted.get(label)
            if check in ("aliasing", "strides") and ours != theirs:
                return check, f"{label}: {ours}, and not {theirs}"
            try:
                if check not in ("aliasing", "strides"):
                    torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances)
            except (AssertionError, TypeError) as error:
                return check.replace("_", " "), f"{label}: {error}"
    return None


def _gradients(outputs: list[torch.Tensor], inputs: dict[str, torch.Tensor]) -> dict[str, Any]:
    outputs = [output for output in outputs if output.requires_grad]
    leaves = {label: leaf for label, leaf in inputs.items() if leaf.requires_grad and leaf.is_leaf}
    if not outputs or not leaves:
        return {}
    # With ones, a softmax or a norm would have a gradient of zero.
    seeds = [torch.randn(output.shape, dtype=output.dtype).to(output.device) for output in outputs]
    return dict(
        zip(leaves, torch.autograd.grad(outputs, [*leaves.values()], seeds, allow_unused=True), strict=True)
    )


@contextmanager
def _noting_hazards(outcome: Outcome, label: str) -> Iterator[None]:
    gpu = open_gpu()
    noting: AbstractContextManager[list[Any]] = gpu._machine.hazards_apart() if gpu else nullcontext([])
    with noting as found:
        yield
    outcome.hazards[label] = {hazard.kind for hazard in found}


def _synchronize() -> None:
    for device in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        torch.cuda.synchronize(device)
