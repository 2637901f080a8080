"""`Intake`: keeps what a library's own code puts on the GPU within a budget, before any plan can be made.

Each new tensor counts as a copy, so the oldest ones leave for host memory as newer ones come. The library
sees CUDA tensors with the right values throughout, as on a large GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.weak import WeakIdKeyDictionary

from fxpasses.devices import with_index
from fxpasses.runtime import moves
from fxpasses.runtime.block import Block, block_of
from fxpasses.runtime.budget import Budget, Role
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.cache.device_cache import cache_of
from fxpasses.runtime.device import Device, device_of
from fxpasses.runtime.planning.items import Home
from fxpasses.runtime.torch_storages import dense_bytes, has_storage, is_dense

from .tensor import copies
from .tensor.operands import values_in
from .tensor.torch_identity import gain_class, is_offloaded, lose_class
from .tensor.torch_subclasses import parts_of

aten = torch.ops.aten
# A quantizer holds a weight, a cast of it and some temporaries.
_TENSORS_AT_ONCE = 4
# What is no weight goes back to the GPU, as far as it takes one part in this many of the budget.
_BUDGET_FOR_THE_REST = 16


class Intake(TorchDispatchMode):
    """`budget_on` gives the budget for a GPU's new tensors, or None if they are to be left alone."""

    supports_higher_order_operators = True

    def __init__(self, budget_on: Callable[[torch.device], Budget | None]) -> None:
        super().__init__()
        self._budget_on, self._largest = budget_on, 0
        self._taken: Any = WeakIdKeyDictionary()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    @property
    def is_innermost(self) -> bool:
        return _get_current_dispatch_mode() is self

    @staticmethod
    def could_be_outermost() -> bool:
        """Whether it can be entered now and left at any later time, since no other mode is in force."""
        return _get_current_dispatch_mode() is None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten._to_copy.default and (shared := self._shared(*args, **kwargs or {})) is not None:
            return shared
        result = op(*args, **kwargs or {})
        # `torch.load` makes its tensors with `set_`.
        is_set = getattr(op, "overloadpacket", None) is aten.set_
        if is_set or _makes_new_tensors(op):
            for part in (part for each in values_in(torch.Tensor, result) for part in parts_of(each)):
                if part.is_cuda and has_storage(part) and not device_of(part.device).is_locked_here:
                    self._take(part, is_set)
        return result

    def _shared(self, source: torch.Tensor, **options: Any) -> torch.Tensor | None:
        """Past the limit on pinned memory, returns a reflink in place of the upload of a mapped file."""
        if (layout := _layout_of_a_plain_upload(source, options)) is None:
            return None
        device = device_of(gpu := with_index(options["device"]))
        if device.is_locked_here or (budget := self._budget_on(gpu)) is None:
            return None
        host, is_the_gpu_full = device.runtime.host, budget.nbytes >= budget.limit - budget.shares.unused
        if not (is_the_gpu_full and host.is_full_for(source.nbytes)):
            return None
        with device.lock:
            if (store := host.new_reflink(dense_bytes(source.detach()), gpu)) is None:
                return None
            self._taken[result := gain_class(Block.over(store, device, budget, Role.COPY, layout))] = None
        return result

    def _take(self, tensor: torch.Tensor, is_set: bool) -> None:
        device, is_plain = device_of(tensor.device), type(tensor) is torch.Tensor
        if is_plain and copies.can_adopt(tensor, device) and (budget := self._budget_on(tensor.device)):
            self._leave_room(tensor.nbytes, budget, device)
            copies.adopt_new(tensor, device, budget)
        elif is_plain and is_set and block_of(tensor):
            gain_class(tensor)
        if is_offloaded(tensor):
            self._taken[tensor] = None

    def _leave_room(self, nbytes: int, budget: Budget, device: Device) -> None:
        """An op allocates before any copy has made room for it."""
        if nbytes > self._largest or not budget.shares.unused:
            self._largest = max(self._largest, nbytes)
            limit = min(budget.limit, giving_way.room_for_good(budget, device))
            budget.leave_unused(budget.limit - limit + min(_TENSORS_AT_ONCE * self._largest, limit))

    def release_the_rest(self) -> None:
        """Deals with the tensors that a plan has not made weights. Small ones become plain tensors for good,
        as a kernel's workspace must be. Large ones, as a state dict's are, leave the GPU to the weights.
        """
        tensors: dict[Block, list[torch.Tensor]] = {}
        for tensor in list(self._taken):
            if is_offloaded(tensor) and (block := block_of(tensor)) and block.role is Role.COPY:
                tensors.setdefault(block, []).append(tensor)
        self._taken.clear()
        total = 0
        for block in sorted(tensors, key=lambda each: each.nbytes):
            total += block.nbytes
            with block.device.lock:
                if total <= max(block.budget.limit // _BUDGET_FOR_THE_REST, block.budget.free_bytes):
                    _make_plain_for_good(block, tensors[block])
                elif block.store.is_resident and block.can_move:
                    cache_of(block.device).evictions.evict(block)


def _layout_of_a_plain_upload(source: torch.Tensor, options: dict[str, Any]) -> torch.Tensor | None:
    """Returns the result of this `_to_copy` on the meta device, if it uploads the bytes as they are."""
    is_plain = type(source) in (torch.Tensor, torch.nn.Parameter) and source.is_cpu and has_storage(source)
    is_an_upload = is_plain and (gpu := options.get("device")) is not None and gpu.type == "cuda"
    if not (is_an_upload and is_dense(source)) or source.is_conj() or source.is_neg():
        return None
    layout = aten._to_copy.default(source, **options | {"device": torch.device("meta")})
    return layout if (layout.dtype, layout.stride()) == (source.dtype, source.stride()) else None


def _makes_new_tensors(op: Any) -> bool:
    return hasattr(op, "_schema") and not any(each.alias_info for each in op._schema.returns)


def _make_plain_for_good(block: Block, tensors: list[torch.Tensor]) -> None:
    if block.can_move and not block.store.is_resident:
        moves.move(block, Home("gpu"))
    if block.store.is_resident:
        block.give_out()
        block.note_plain_alias()
        for tensor in tensors:
            lose_class(tensor)
