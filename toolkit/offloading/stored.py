"""How an offloaded model is pickled, and how the pickles of earlier versions open.

A pickle names only `rebuild`, so everything else may be renamed. Its weights are CPU tensors, which go back
to host memory as it is loaded.
"""

import copyreg
import sys
import types
import weakref
from typing import Any

import torch
from torch import nn

from fxpasses.runtime import moves
from fxpasses.runtime.budget import Role
from fxpasses.runtime.device import device_of
from fxpasses.runtime.planning.items import Home

from . import torch_patches
from .inventory import own_tensors
from .membership import Hook, Member
from .offloader import Offloader
from .tensor.torch_identity import gain_class, is_offloaded, making_data_for, set_data
from .tensor.torch_packed import PackedWeight
from .tensor.torch_subclasses import parts_of

_MARKER = [0x66787061_73736573, 0x6F66666C_6F616421]


def rebuild(kind: str, *fields: Any) -> Any:
    """Makes again what an offloaded module carries. Version 3 of the format has the kinds in `_BUILDERS`."""
    if kind not in _BUILDERS:
        raise ValueError(f"this pickle has a {kind!r} of a later fxpasses: upgrade it")
    torch_patches.install()
    return _BUILDERS[kind](*fields)


class _Limits:
    """Makes its offloader only once a module shows which GPU `map_location` has chosen."""

    def __init__(self, limit: int, pin_limit: int | None, compresses: bool) -> None:
        self._fields = limit, pin_limit, compresses
        self._offloader: Offloader | None = None

    def offloader_on(self, device: torch.device) -> Offloader:
        self._offloader = self._offloader or Offloader(device_of(device), *self._fields)
        return self._offloader


def _member(
    module: nn.Module | None,
    name: str | None,
    limits: _Limits,
    device: torch.device,
    weights: list[Any],
    marker: Any,
) -> Member | None:
    """The marker is a tensor that went where the weights would have, had they been saved as a GPU's."""
    if module is None:
        return None
    offloader = limits.offloader_on(marker.device if marker is not None and marker.is_cuda else device)
    # torch's older format fills its tensors only when all is unpickled.
    if weights and marker.is_cuda and marker.tolist() != _MARKER:
        offloader.awaits_arrival = True
    elif weights and marker.is_cuda:
        for weight in [each for each in weights if each.is_cpu]:
            with offloader.device.lock, making_data_for(weight):
                home = Home("pinned")
                set_data(
                    weight, moves.from_the_cpu(weight, offloader.device, offloader.budget, Role.WEIGHT, home)
                )
            gain_class(weight)
    return offloader.expect(module, name)


def _reduce_member(member: Member) -> Any:
    module, offloader = member.module(), member.offloader
    own = [] if module is None else [*own_tensors(module).values()]
    # A packed weight is saved expanded.
    weights: list[Any] = [each for each in own if isinstance(each, PackedWeight) and each.is_cuda]
    others = (each for each in own if not isinstance(each, PackedWeight))
    weights += [part for tensor in others for part in parts_of(tensor) if is_offloaded(part)]
    gpu, has_been_placed = offloader.device.torch_device, offloader.budget.counts[Role.WEIGHT] > 0
    marker = torch.tensor(_MARKER, device=gpu) if weights or has_been_placed else None
    return rebuild, ("member", module, module and offloader.name_of(module), offloader, gpu, weights, marker)


copyreg.pickle(Member, _reduce_member)
copyreg.pickle(Offloader, lambda offloader: (rebuild, ("limits", *offloader.limits)))
copyreg.pickle(Hook, lambda hook: (rebuild, ("hook", hook.event)))


# Version 2 had a keeper with two hooks on each model, and an `_apply` in each module with offloaded weights.


def _budget(limit: int, pin_limit: int | None, window: int, compresses: bool = False) -> _Limits:
    return _Limits(limit, pin_limit, compresses)


class _Keeper:
    before_forward, after_loading = Hook("before_call"), Hook()

    def __init__(
        self, model: nn.Module | None, limits: _Limits, device: torch.device, _: bool, name: str = ""
    ) -> None:
        self.model, self.limits, self.device, self.name = model, limits, device, name


def _unpickled(module: nn.Module, keeper: _Keeper, weights: list[Any], marker: Any) -> "_Apply":
    name = keeper.name if module is keeper.model else None
    rebuild("member", module, name, keeper.limits, keeper.device, weights, marker)
    return _Apply(module)


class _Apply:
    """What such a module's `_apply` becomes. It removes itself at its first call."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        del vars(module := self._module())["_apply"]
        return module._apply(*args, **kwargs)  # type: ignore[union-attr]

    def __reduce__(self) -> Any:
        return rebuild, ("apply", self._module())


class _GiveHostTensors(Hook):
    """Version 1 had only this hook of `state_dict`, which has nothing left to do."""

    event = ""

    def __reduce__(self) -> Any:
        return rebuild, ("hook", "")


_BUILDERS: dict[str, Any] = {"limits": _Limits, "member": _member, "hook": Hook, "apply": _Apply}
_OLDER_NAMES: dict[str, dict[str, Any]] = {
    "fxpasses.offloading.keeper": {"Keeper": _Keeper, "_unpickled": _unpickled},
    "fxpasses.runtime.weights": {"Budget": _budget},
    "fxpasses.offloading.models": {"_GiveHostTensors": _GiveHostTensors},
}
for _name, _members in _OLDER_NAMES.items():
    vars(sys.modules.setdefault(_name, types.ModuleType(_name))).update(_members)
