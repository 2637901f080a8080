"""Has what backward needs wait in host memory, in the calls that may run out of memory.

Nothing leaves before the weights have. From then on the model knows how much may stay, and the rest leaves
as it is saved, beside the kernels. Backward brings each back while it works on the one before.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks

from fxpasses.offloading.tensor.torch_identity import set_data
from fxpasses.offloading.tensor.torch_tensor import hidden_from_dynamo
from fxpasses.runtime import streams
from fxpasses.runtime.block import block_of
from fxpasses.runtime.budget import Budget
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.device import Device
from fxpasses.runtime.host_tensors import is_on_the_host
from fxpasses.runtime.stores.store import Store
from fxpasses.runtime.torch_storages import (
    bytes_of,
    has_storage,
    storage_of,
    tensor_count,
    view_of,
    without_modes,
)

# A tensor that takes less of the GPU is not worth moving.
_LEAST_SHARE = 1 / 4096
_ATTRIBUTE = "_fxpasses_saved"


class _Saved:
    """One storage. It leaves only while no tensor is over it, so nobody can write to it meanwhile."""

    def __init__(self, storage: torch.UntypedStorage, device: Device, budget: Budget) -> None:
        self.device, self.budget, self.nbytes = device, budget, storage.nbytes()
        self.storage: torch.UntypedStorage | None = None
        self._streams = {device.current_stream()}
        self._copy: Store | None = None
        # The end of its download or its upload.
        self._copied: torch.Event | None = None
        self._hold(storage)

    def _hold(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        setattr(storage, _ATTRIBUTE, weakref.ref(self))

    @property
    def can_leave(self) -> bool:
        return self.storage is not None and not tensor_count(self.storage)

    @property
    def is_leaving(self) -> bool:
        return self.storage is not None and self._copy is not None

    def _on_the_side(self, copy: Callable[[torch.Tensor], None], purpose: str) -> None:
        assert self.storage is not None
        stream, memory = self.device.own_stream(purpose), bytes_of(self.storage, self.device.torch_device)
        for user in {*self._streams, self.device.current_stream()}:
            stream.wait_stream(user)
        if self._copied:
            stream.wait_event(self._copied)
        streams.run_on(stream, lambda: copy(memory))
        self._copied = stream.record_event()

    def start_leaving(self) -> None:
        if self._copy is None:
            stream = self.device.own_stream("evictions")
            self._copy = self.device.runtime.host.new_store_for(stream, self.nbytes)
            self._copy.retire({each.stream_id: each for each in (stream, self.device.own_stream("saved"))})
            self._on_the_side(self._copy.write, "evictions")

    def _wait(self) -> None:
        """Whichever stream the allocator gives the memory to next is behind the copy."""
        self._streams.add(self.device.current_stream())
        for stream in self._streams if self._copied else ():
            stream.wait_event(self._copied)  # type: ignore[arg-type]

    def leave(self) -> None:
        self.start_leaving()
        self._wait()
        self.storage = None

    def start_returning(self) -> None:
        if self.storage is None:
            new = giving_way.retrying(self._new_storage, self.budget, self.device)
            self._hold(new)
            self._on_the_side(lambda memory: self._copy.upload([(memory, 0)]), "saved")  # type: ignore[union-attr]

    def _new_storage(self) -> torch.UntypedStorage:
        self._streams.add(self.device.current_stream())
        return torch.empty(self.nbytes, dtype=torch.uint8, device=self.device.torch_device).untyped_storage()

    def view(self, layout: torch.Tensor) -> torch.Tensor:
        self.start_returning()
        self._wait()
        # Backward may write to it.
        self._copy = self._copied = None
        assert self.storage is not None
        return view_of(self.storage, layout, None, self.device.torch_device)

    def __del__(self) -> None:
        if self.storage is not None and self._copied:
            self._wait()


class _Packed(NamedTuple):
    # The tensor, or for one that may leave an empty one with its version counter.
    tensor: torch.Tensor
    version: int
    saved: _Saved | None = None
    layout: torch.Tensor | None = None


# The oldest first.
_all_saved: weakref.WeakKeyDictionary[_Saved, None] = weakref.WeakKeyDictionary()
# What may stay on the GPU, for each budget whose model has run out of room.
_bytes_kept: weakref.WeakKeyDictionary[Budget, int] = weakref.WeakKeyDictionary()


def _on_the_gpu(device: Device) -> list[_Saved]:
    return [each for each in list(_all_saved) if each.device is device and each.storage is not None]


def _give(nbytes: int, device: Device) -> None:
    for saved in _on_the_gpu(device):
        if nbytes > 0 and saved.can_leave:
            saved.leave()
            nbytes -= saved.nbytes
            _bytes_kept[saved.budget] = sum(each.nbytes for each in _on_the_gpu(device) if each.can_leave)


giving_way.LAST_RESORTS["saved tensors"] = _give


class _Hooks(saved_tensors_hooks):
    def __init__(self, budget: Budget, device: Device) -> None:
        least = _LEAST_SHARE * device.driver.capacity(device.torch_device)
        super().__init__(lambda tensor: _pack(tensor, least, budget, device), _unpack)


@hidden_from_dynamo
def _pack(tensor: torch.Tensor, least_bytes: float, budget: Budget, device: Device) -> _Packed:
    # As without hooks, backward sees data that a parameter gets meanwhile.
    if isinstance(tensor, torch.nn.Parameter):
        return _Packed(tensor, tensor._version)
    alias, version = tensor.detach(), tensor._version
    is_plain = type(tensor) is torch.Tensor and tensor.device == device.torch_device and has_storage(tensor)
    if (
        not is_plain
        or tensor.is_nested
        or tensor.is_conj()
        or tensor.is_neg()
        or storage_of(tensor).nbytes() < least_bytes
    ):
        return _Packed(alias, version)
    if block_of(tensor) or is_on_the_host(tensor) or device.driver.is_capturing():
        return _Packed(alias, version)
    with device.lock, without_modes(), torch.no_grad():
        known = getattr(storage := storage_of(tensor), _ATTRIBUTE, None)
        _all_saved[saved := (known and known()) or _Saved(storage, device, budget)] = None
        layout = torch.empty(storage.nbytes() // tensor.itemsize, dtype=tensor.dtype, device="meta")
        layout = layout.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        set_data(alias, tensor.new_empty(0))
        if budget in _bytes_kept:
            _send_off_the_excess(_bytes_kept[budget], device)
    return _Packed(alias, version, saved, layout)


def _send_off_the_excess(most_bytes: int, device: Device) -> None:
    """The newest download goes on beside the kernels, and those before it are waited for."""
    movable = [each for each in _on_the_gpu(device) if each.can_leave]
    excess, leaving = sum(each.nbytes for each in movable) - most_bytes, []
    for saved in movable:
        if excess > 0:
            leaving.append(saved)
            excess -= saved.nbytes
    for saved in leaving:
        saved.leave() if saved.is_leaving and saved is not leaving[-1] else saved.start_leaving()


@hidden_from_dynamo
def _unpack(packed: _Packed) -> torch.Tensor:
    # torch leaves this check to the hooks.
    if packed.tensor._version != packed.version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"it is at version {packed.tensor._version}, and was saved at version {packed.version}"
        )
    if (saved := packed.saved) is None:
        return packed.tensor
    with saved.device.lock, without_modes(), torch.no_grad():
        tensor = saved.view(packed.layout)  # type: ignore[arg-type]
        if saved.budget in _bytes_kept:
            gone = (
                each
                for each in reversed(list(_all_saved))
                if each.storage is None and each.device is saved.device
            )
            is_ahead = any(each.is_leaving for each in _on_the_gpu(saved.device))
            if (
                not is_ahead
                and (following := next(gone, None))
                and giving_way.free_bytes(saved.device, with_weights=True) > 4 * following.nbytes
            ):
                following.start_returning()
    return tensor


class _Thread(threading.local):
    hooks: _Hooks | None = None
    pack: Any = None


_thread = _Thread()


def _innermost_pack() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]
    return hooks and hooks[0]


def has_run_out(budget: Budget) -> bool:
    return budget in _bytes_kept


def start(budget: Budget, device: Device) -> None:
    """Takes what this thread saves from now on, unless the program has hooks of its own."""
    stop()
    is_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled() and not budget.trace.is_in_graphs  # type: ignore[attr-defined]
    if torch.is_grad_enabled() and is_allowed and not _innermost_pack():
        _thread.hooks = _Hooks(budget, device)
        _thread.hooks.__enter__()
        _thread.pack = _innermost_pack()


def stop() -> None:
    """After an interrupt, the next call ends the hooks of the one before."""
    if _thread.hooks and _innermost_pack() is _thread.pack:
        hooks, _thread.hooks, _thread.pack = _thread.hooks, None, None
        hooks.__exit__()


def before_a_transform(disable: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Stands in for the call with which `torch.func` refuses such hooks."""
    stop()
    disable(*args, **kwargs)
