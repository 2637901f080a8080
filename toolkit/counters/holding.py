"""Keeps a module's counters in buffers, behind the attributes that its code already uses."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import nn


class Counter(NamedTuple):
    """Pickled with a whole module, so a field is added only at the end and with a default."""

    name: str
    # What the attribute gives: the buffer, or for what was an int, its value as a new tensor or as an int.
    gives: Literal["buffer", "value", "int"]
    stays_on_host: bool = False
    # A tensor of the same module whose largest entry is this far behind the counter.
    stamps: str | None = None
    lag: float = 0


class HoldsCounters(nn.Module):
    """Mixed into the class of one module, as `torch.nn.utils.parametrize` does for its tensors."""

    _counters: dict[str, Counter]
    _plain_class: type[nn.Module]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._counters:
            return super().__setattr__(name, value)
        held = self._buffers[name]
        assert held is not None
        if not isinstance(value, (torch.Tensor, int, float)):
            raise TypeError(f"the counter {name} takes a number or a tensor, not a {type(value).__name__}")
        if not isinstance(value, torch.Tensor):
            self._buffers[name] = torch.full_like(held, value)
        elif self._counters[name].gives == "buffer" or held.is_meta:
            self._buffers[name] = value
        else:
            held.copy_(value.reshape(()))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`.half()` would round a counter, and `.cuda()` make the host wait for one that it reads."""
        before = {name: self._buffers[name] for name in self._counters}
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = self._buffers[name]
            assert old is not None and new is not None
            if self._counters[name].stays_on_host and not (old.is_meta or new.is_meta):
                self._buffers[name] = old
            elif new.dtype != old.dtype:
                self._buffers[name] = old.to(new.device)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        *_, errors = rest
        for name, counter in self._counters.items():
            key, held = prefix + name, self._buffers[name]
            assert held is not None
            if key not in state:
                errors.append(_ways_out(key, prefix, counter))
            elif (value := torch.as_tensor(state[key])).numel() == 1:
                state[key] = value.reshape(()).expand(held.shape).to(held.dtype, copy=True)
        super()._load_from_state_dict(state, prefix, *rest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_holder, (self._plain_class, tuple(self._counters.values())), self.__getstate__()


def counters_of(module: nn.Module) -> dict[str, Counter]:
    return module._counters if isinstance(module, HoldsCounters) else {}


def hold(module: nn.Module, counter: Counter, device: torch.device) -> None:
    """`device` is for a counter that was an int."""
    value = getattr(module, counter.name)
    plain_class: type = getattr(module, "_plain_class", type(module))
    if not isinstance(value, torch.Tensor):
        with torch.inference_mode(False):
            value = torch.tensor(value, device="cpu" if counter.stays_on_host else device)
    vars(module).pop(counter.name, None)
    module._buffers[counter.name] = value
    module._non_persistent_buffers_set.discard(counter.name)
    module.__class__ = _holder_class(plain_class, (*counters_of(module).values(), counter))


@functools.cache
def _holder_class(plain: type, counters: tuple[Counter, ...]) -> type[nn.Module]:
    members = {each.name: property(_reader(each)) for each in counters}
    fields = {"_counters": {each.name: each for each in counters}, "_plain_class": plain}
    return type(plain.__name__, (HoldsCounters, plain), members | fields | {"__module__": plain.__module__})


def _new_holder(plain: type, counters: tuple[Counter, ...]) -> nn.Module:
    return object.__new__(_holder_class(plain, counters))


def _reader(counter: Counter) -> Callable[[Any], Any]:
    name, gives = counter.name, counter.gives

    def read(module: Any) -> Any:
        held = module._buffers[name]
        # An int is a value: `before = self.step` must not change with `self.step += 1`.
        return held if gives == "buffer" else held.clone() if gives == "value" else int(held)

    return read


def _ways_out(key: str, prefix: str, counter: Counter) -> str:
    stamps = f"state[{prefix + counter.stamps!r}]" if counter.stamps else "stamps"
    recovered = f"{stamps}.max()" + (f" + {counter.lag:g}" if counter.lag else "")
    return (
        f"The checkpoint lacks the step counter {key!r}, and resuming from zero would be wrong. "
        f"Before loading, set it, with state[{key!r}] = steps, "
        f"or recover it from the stamps, with state[{key!r}] = {recovered}."
    )
