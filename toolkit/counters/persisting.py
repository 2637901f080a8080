"""`persist_counters`."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fxpasses.analysis.graph.source_lines import SourceLine
from fxpasses.analysis.torch_internals import tree_leaves
from fxpasses.passes import CounterWarning
from fxpasses.passes.infra.remarks import Remark, publish

from .holding import Counter, counters_of, device_of, hold
from .probing import Probe, same_random_state

_COSTS = {
    "value": "It stays on the host, and a branch on it breaks the compiled graph there.",
    "int": "It stays an int on the host, so each read breaks the compiled graph and may recompile the rest.",
    "buffer": "That breaks the compiled graph, and makes the host wait if the counter is on a GPU.",
}


def persist_counters(
    module: nn.Module,
    /,
    *example_args: Any,
    names: str | Iterable[str] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> list[str]:
    """Puts a module's step counters into its `state_dict`, and returns their qualified names.

    Args:
        module: It is changed in place.
        example_args: A copy of the module is run on these, to find what advances by a constant.
        names: The counters to take in place of those found. Examples are then optional.
        kwargs: The example keyword arguments.

    >>> class Warmup(nn.Module):
    ...     steps = 0
    ...     def forward(self, x):
    ...         self.steps += 1
    ...         return x * self.steps
    >>> model = nn.Sequential(Warmup())
    >>> persist_counters(model, torch.ones(2)), dict(model.state_dict())
    (['0.steps'], {'0.steps': tensor(0)})
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"persist_counters takes a module, not a {type(module).__name__}")

    def probe() -> Probe:
        return Probe(module, example_args, dict(kwargs or {}))

    with same_random_state():
        counters = probe().counters() if names is None else _named(module, names)
    for name in counters:
        _named(module, [name])
    if counters and (names is None or example_args or kwargs):
        counters = _fitted_to_their_uses(module, counters, probe)
    _hold_all(module, counters)
    return [
        f"{path}.{name}".lstrip(".") for path, each in module.named_modules() for name in counters_of(each)
    ]


def _named(module: nn.Module, names: str | Iterable[str]) -> dict[str, Counter]:
    counters = {}
    for qualified in map(str.strip, names.split(",") if isinstance(names, str) else names):
        path, _, name = qualified.rpartition(".")
        try:
            owner = module.get_submodule(path)
            value = getattr(owner, name)
        except AttributeError as error:
            raise ValueError(
                f"the module has no {qualified!r}; a counter must exist before the first step"
            ) from error
        if name in counters_of(owner):
            continue
        if isinstance(value, nn.Parameter) or not (type(value) is int or isinstance(value, torch.Tensor)):
            raise ValueError(
                f"a counter is an int or a plain tensor, and {qualified!r} is a {type(value).__name__}"
            )
        counters[qualified] = Counter(name, "value" if type(value) is int else "buffer")
    return counters


def _hold_all(module: nn.Module, counters: dict[str, Counter]) -> None:
    for qualified, counter in counters.items():
        owner = module.get_submodule(qualified.rpartition(".")[0])
        hold(owner, counter, device_of(owner, module))


def _fitted_to_their_uses(
    module: nn.Module, counters: dict[str, Counter], probe: Callable[[], Probe]
) -> dict[str, Counter]:
    """An int stays one if the code cannot take a tensor, and any that the host reads stays on the host."""

    def outcome(held: dict[str, Counter]) -> tuple[list[Any], dict[str, SourceLine]]:
        with same_random_state():
            trial = probe()
            _hold_all(trial.module, held)
            reads = trial.host_reads(list(held))
            return [leaf for leaf in tree_leaves(trial.step()) if isinstance(leaf, torch.Tensor)], reads

    def works(held: dict[str, Counter]) -> bool:
        try:
            torch.testing.assert_close(outcome(held)[0], expected, rtol=1e-3, atol=1e-5, equal_nan=True)
        except Exception:  # the code may do anything with an int
            return False
        return True

    ints = [name for name, counter in counters.items() if counter.gives == "value"]
    fitted, expected = dict(counters), outcome({})[0] if ints else []
    if ints and not works(counters):
        fitted |= {
            name: counters[name]._replace(gives="int") for name in ints if not works({name: counters[name]})
        }
    for name, line in outcome(fitted)[1].items():
        message = f"The counter {name} is saved, but Python reads its value. {_COSTS[fitted[name].gives]}"
        publish([Remark("persist-counters", True, message, line)])
        warnings.warn(f"{message} ({line})", CounterWarning, stacklevel=3)
        # A buffer has always moved with the module, and the code may rely on that.
        fitted[name] = fitted[name]._replace(stays_on_host=name not in dict(module.named_buffers()))
    return fitted
