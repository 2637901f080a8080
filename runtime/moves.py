"""Makes blocks in host memory, and moves blocks between stores while the host waits.

The caller holds the device's lock. A move beside the kernels is an eviction: see `cache.evictions`.
"""

import warnings
from collections.abc import Callable

import torch

from .block import ANY_STREAM, Block
from .budget import Budget, Role, WeightBudgetWarning, log
from .device import Device
from .planning.items import Home, Place
from .stores.compressed import CompressedStore
from .stores.compression import launches
from .stores.compression.encoder import Encoder, Reader, staging_bytes
from .stores.file import FileStore
from .stores.gpu import GpuStore
from .stores.store import HostStore, Store
from .torch_storages import dense_bytes, is_dense, storage_of, untraced

WOULD_NOT_SHRINK = "it would not shrink"
USED_OTHERWISE = "it has been written to, or given to unknown code"
_PARKED = "_fxpasses_parked"


def can_compress_on(device: Device) -> bool:
    """The virtual GPU expands with torch's own ops."""
    return not device.driver.can_launch_triton() or launches.are_possible(device.torch_device)


def from_the_cpu(
    tensor: torch.Tensor, device: Device, budget: Budget, role: Role, home: Home
) -> torch.Tensor:
    """Returns what `tensor.to(device)` gives, but in that home. It is plain if it would not shrink."""
    layout = torch.empty_like(tensor, device="meta")
    store: Store | None = None
    if home.is_compressed:
        source = dense_bytes(tensor if is_dense(tensor) else tensor.clone())
        read = lambda start, stop: source[start:stop].to(device.torch_device)  # noqa: E731
        store = compressed(read, layout.nbytes, device, budget, home)
    elif home.place == "disk" and (store := parked_store(tensor)):
        store.ring = device.runtime.host.ring(device.torch_device)
    elif home.place == "disk" and is_dense(tensor):
        store = device.runtime.host.new_reflink(dense_bytes(tensor), device.torch_device)
    if store is None:
        store = device.runtime.host.new_store(
            layout.nbytes, device.torch_device, may_pin=home.place != "disk"
        )
        _fill(store, tensor, layout)
    return Block.over(store, device, budget, role, layout)


def _fill(store: HostStore, tensor: torch.Tensor, layout: torch.Tensor) -> None:
    if is_dense(tensor):
        store.write(dense_bytes(tensor))
    else:
        store.bytes.view(tensor.dtype).as_strided(layout.shape, layout.stride()).copy_(tensor.detach())


def parked_on_disk(tensor: torch.Tensor, device: Device) -> torch.Tensor:
    """Returns a copy of a CPU tensor that takes no RAM. If it is bound for the disk, it is there already."""
    layout = torch.empty_like(tensor, device="meta")
    _fill(
        store := device.runtime.host.new_file(layout.nbytes, device.torch_device, has_ring=False),
        tensor,
        layout,
    )
    parked = torch.from_numpy(store.bytes.numpy()).view(tensor.dtype)
    setattr(storage_of(parked), _PARKED, store)
    return parked.as_strided(layout.shape, layout.stride())


def parked_store(tensor: torch.Tensor) -> FileStore | None:
    return getattr(storage_of(tensor), _PARKED, None)


def _new_store(nbytes: int, device: Device, place: Place) -> Store:
    if place == "gpu":
        return GpuStore.empty(nbytes, device.torch_device)
    return device.runtime.host.new_store(nbytes, device.torch_device, may_pin=place == "pinned")


def compressed(
    read: Reader, nbytes: int, device: Device, budget: Budget, home: Home
) -> CompressedStore | None:
    if not (encoder := Encoder(read, nbytes, budget.limit)).pays:
        return None
    payload = _new_store(encoder.payload_bytes, device, home.place)
    for start, piece in encoder.pieces():
        payload.write(piece, start)
    device.current_stream().synchronize()
    staging = staging_bytes(budget.limit)
    return CompressedStore(nbytes, payload, encoder.starts, staging, home.is_packed, device.driver)


def _filled_from(source: Store, target: Store) -> Store:
    if target.is_resident:
        source.upload([(target.on_the_gpu, 0)])
    elif isinstance(source, CompressedStore):
        for start, piece in source.pieces(0, source.nbytes):
            target.write(piece, start)
    else:
        target.write(source.on_the_gpu if source.is_resident else source.on_the_cpu(0, source.nbytes))
    return target


def _store_in(home: Home, block: Block) -> Store | None:
    """Returns a store in that home with the block's values. None if it would not shrink."""
    old, device = block.store, block.device
    if not home.is_compressed:
        return _filled_from(old, _new_store(old.nbytes, device, home.place))
    if not isinstance(old, CompressedStore):
        return compressed(old.uploaded, old.nbytes, device, block.budget, home)
    if old.home.place == home.place and not block.graphs:
        return old.with_payload(old.payload, home.is_packed)
    payload = _filled_from(old.payload, _new_store(old.payload.nbytes, device, home.place))
    return old.with_payload(payload, home.is_packed)


def move(block: Block, home: Home, target: Store | None = None) -> None:
    """Moves a block that can move. One with tensors that nobody watches only goes where kernels reach it.

    A `target` is an empty store in that home.
    """
    block.device.synchronize()
    with torch.inference_mode(False):
        store = _filled_from(block.store, target) if target else _store_in(home, block)
    if store is None:
        block.usage.why_plain = WOULD_NOT_SHRINK
        block.budget.outdate(f"{block.name} would not shrink")
        if block.store.is_resident and home.place != "gpu":
            move(block, Home(home.place))
    elif store.is_addressable or block.streams is not None:
        block.device.current_stream().synchronize()
        _enter(block, store)


def _enter(block: Block, store: Store) -> None:
    """Nothing is queued on either store."""
    if block.streams is not None:
        block.note_watched(block.device.current_stream())
    block.move_to(store)


def make_plain(block: Block) -> None:
    """Expands a compressed block into host memory, for a use that is no known read."""
    if isinstance(block.store, CompressedStore):
        _leave_for(block, lambda: _new_store(block.nbytes, block.device, "pinned"))


def make_addressable(block: Block, *, may_use_the_gpu: bool = True, is_brief: bool = False) -> None:
    """Moves the block to pinned memory if kernels cannot reach it, or to the GPU if there is no such room."""
    if block.store.is_addressable:
        return

    def new_store() -> Store | None:
        host, device = block.device.runtime.host, block.store.device
        if (pinned := host.new_pinned(block.nbytes, device)) and pinned.is_addressable:
            host.slabs.earlier_streams(device, holds_the_host=True)
            return pinned
        return GpuStore.empty(block.nbytes, device) if may_use_the_gpu else None

    _leave_for(block, new_store)
    if block.store.is_resident and not is_brief:
        message = (
            f"the address of {block.name} is needed, and pinned memory has no room for it. So it is moved to "
            "the GPU, where other weights make room at the next call. Raise max_pinned_bytes to avoid that"
        )
        warnings.warn(message, WeightBudgetWarning, stacklevel=1)


def _leave_for(block: Block, new_store: Callable[[], Store | None]) -> None:
    """Moves a block that has no address, so that nobody can hold one. Graphs that expand it follow."""
    old, device = block.store, block.device
    if device.driver.is_capturing():
        raise RuntimeError(
            f"{block.name} has no address yet, and this use needs one: run it once before the capture"
        )
    # A tracer that looks at the weight's storage gets here too.
    with device.lock, untraced(), torch.inference_mode(False):
        if (store := new_store()) is None:
            return
        is_followed = isinstance(old, CompressedStore) and block.is_held_by_a_graph
        if is_followed and not store.is_addressable:
            raise RuntimeError(
                f"a CUDA graph reads {block.name} compressed, and this use needs it plain and pinned: "
                "raise max_pinned_bytes"
            )
        device.synchronize()
        _filled_from(old, store)
        if is_followed:
            device.synchronize()
            old.forward_to(store.on_the_gpu.data_ptr())  # type: ignore[attr-defined]
        device.synchronize()
        _enter(block, store)
        block.note_write(ANY_STREAM)
    block.usage.why_plain = USED_OTHERWISE
    block.budget.outdate(f"{block.name} was needed at an address")


def _serve_native_code(block: Block) -> None:
    """torch's hook cannot raise. With no memory to be had, the caller gets an address that faults."""
    try:
        with warnings.catch_warnings(action="ignore"):
            make_addressable(block)
        block.give_out()
    except Exception:
        log.exception("native code asked for the address of %s, which could not be given one", block.name)


Block.on_request = _serve_native_code
