"""Gets an offloaded weight ready for an op, in eager and compiled code. Every tensor here is a plain one."""

from collections.abc import Sequence

import torch

from fxpasses.analysis.dialect.weights import ONCE, REPEATED, UNKNOWN

from . import following
from .compression.converting import make_plain
from .compression.memory import CompressedMemory
from .experts import parts
from .pool import pool_of
from .streams import current, is_capturing
from .torch_storages import (
    at_the_end_of_backward,
    bytes_of,
    is_in_backward,
    unset_fake_temporarily,
    view_of,
    with_flags_of,
)
from .weights import Budget, Weight, weight_of

# What Inductor takes for granted of a buffer's address.
_ALIGNMENT = 16


def use(
    weight: Weight,
    device: torch.device,
    *,
    keeps_address: bool = True,
    scales_it: bool = False,
    only_reads: bool = False,
) -> torch.Stream:
    """Notes that the current stream is about to use the weight where it lies, and gives that stream.

    With `scales_it`, the weight's `scaling` stays unapplied, and is the caller's concern. A compressed weight
    is made plain, unless the caller `only_reads` it, through uploads.
    """
    if not only_reads and isinstance(weight.host, CompressedMemory):
        make_plain(weight, device)
    caller = torch.accelerator.current_stream(device.index)
    if is_capturing(device):
        if weight.host and not weight.host.is_pinned:
            raise RuntimeError(
                "a CUDA graph cannot capture an offloaded weight that is not pinned: raise max_pinned_bytes"
            )
        weight.is_captured |= keeps_address
        _settle_outside_the_capture(weight, device)
    else:
        if weight.landing is not None:
            caller.wait_event(weight.landing)
        if weight.scaling is not None and not scales_it:
            _apply_scaling(weight, caller)
    if weight.streams is not None:
        weight.streams[caller.stream_id] = caller
    return caller


def _apply_scaling(weight: Weight, stream: torch.Stream) -> None:
    assert weight.scaling and weight.host and weight.host.device_address
    storage = pool_of(stream.device).runtime.driver.storage_at(
        weight.host.device_address, weight.nbytes, stream.device
    )
    # A tracer that looks at the gradient's storage gets here too.
    with unset_fake_temporarily():
        weight.scaling(bytes_of(storage, stream.device))
    weight.scaling, weight.landing = None, stream.record_event()
    weight.note_write(stream)


def _settle_outside_the_capture(weight: Weight, device: torch.device) -> None:
    """A CUDA graph can neither wait for earlier work nor scale a gradient only once."""
    pool = pool_of(device)
    pool.has_captured = True
    weight.note_graph()
    if isinstance(weight.host, CompressedMemory):
        weight.host.is_in_graphs = True
        pool.runtime.addresses_in_graphs.add(weight.host.address)
    if weight.landing is not None:
        with pool.runtime.driver.exempt_from_captures(), current(pool.own_stream("settling")):
            use(weight, device).synchronize()
        weight.landing = None


def for_reading(
    tensor: torch.Tensor, weight: Weight, access: str, *, keeps_address: bool = True
) -> torch.Tensor:
    """The tensor itself, or an upload of it if that is quicker or the only way. It is only for reading."""
    device = tensor.device
    caller = use(weight, device, keeps_address=keeps_address, only_reads=access != UNKNOWN)
    pool = pool_of(device)
    if not keeps_address:
        weight.note_graph()
    if isinstance(weight.host, CompressedMemory) and weight.host.is_expanded_by_its_reader and tensor.numel():
        weight.is_read_by_a_matmul |= access == REPEATED
        if (span := _expanded(weight, weight.host, *_span(tensor), keeps_address)) is not None:
            return _laid_out_as(tensor, span)
    if weight.part and (weight.host is None or access in (REPEATED, ONCE)):
        with pool.lock:
            following.note_read(weight, pool)
    if weight.host is None or not tensor.numel():
        return tensor
    if access not in (REPEATED, ONCE) and weight.is_addressable:
        return tensor
    start, stop = _span(tensor)
    capture = pool.runtime.driver.capture_id(caller)
    if stop - start == weight.nbytes and access in (REPEATED, ONCE):
        weight.note_whole_read()
    with pool.lock:
        window = pool.window(caller)
        weight.is_read_by_a_matmul |= access == REPEATED
        if (whole := window.reused(weight, capture)) is not None:
            return _laid_out_as(tensor, whole[start:stop])
        retains = not capture and following.admits(weight, window)
        is_optional = access == ONCE and weight.is_addressable and not retains
        if is_optional and not window.has_room(stop - start, weight.budget, capture):
            return tensor
        if weight.cache and not capture:
            return _laid_out_as(tensor, parts.uploaded(weight, start, stop))
        return _laid_out_as(tensor, window.upload(weight, start, stop, capture, retains))


def _expanded(
    weight: Weight, memory: CompressedMemory, start: int, stop: int, keeps_address: bool
) -> torch.Tensor | None:
    """These bytes, expanded on the current stream. None for a part that had better travel alone."""
    payload = weight.payload
    assert payload
    if 2 * (stop - start) > weight.nbytes:
        stored = for_reading(memory.payload, payload, REPEATED, keeps_address=keeps_address)
        whole = memory.expanded(stored)
        return whole if stop - start == whole.nbytes else whole[start:stop]
    return memory.uploaded(memory.payload.device, start, stop) if payload.host is None else None


def release_weights(device: torch.device) -> None:
    """Lets later uploads have the room of those that the current stream has finished with."""
    pool, caller = pool_of(device), torch.accelerator.current_stream(device.index)
    with pool.lock:
        pool.window(caller).release(pool.runtime.driver.capture_id(caller))


def drop_uploads(device: torch.device) -> None:
    """Ends a compiled graph that Inductor may capture, after which none of its memory may be held."""
    pool_of(device).reset_uploads()


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Where the bytes from the tensor's first element to its last start and stop in its storage."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + _span_length(tensor) * tensor.itemsize


def _span_length(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _laid_out_as(tensor: torch.Tensor, span: torch.Tensor) -> torch.Tensor:
    return with_flags_of(tensor, span.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()))


def host_values(tensor: torch.Tensor, weight: Weight) -> torch.Tensor:
    """The tensor on the CPU, once the current stream is done with it. It may be the weight's own memory."""
    caller = use(weight, tensor.device, only_reads=True)
    if weight.host is None or not tensor.numel():
        return tensor.cpu()
    caller.synchronize()
    return _laid_out_as(tensor, weight.host.on_the_cpu(*_span(tensor)))


def staged(weight: Weight, device: torch.device) -> torch.Tensor:
    """Copies to the GPU all the bytes of a weight that kernels cannot reach. `write_back` stores them."""
    assert weight.host
    use(weight, device)
    return weight.host.uploaded(device)


def write_back(weight: Weight, copy: torch.Tensor) -> None:
    assert weight.host
    weight.host.bytes.copy_(copy, non_blocking=weight.host.is_pinned)
    weight.note_write(torch.accelerator.current_stream(copy.device.index))


def downloaded(
    tensor: torch.Tensor, budget: Budget, *, is_beside: bool = False, may_pin: bool = True
) -> torch.Tensor:
    """A copy of the tensor and its whole storage in host memory, which is still a CUDA tensor.

    With `is_beside`, the copy runs beside the caller's next kernels.
    """
    pool, caller = pool_of(tensor.device), torch.accelerator.current_stream(tensor.device.index)
    source = bytes_of(tensor.untyped_storage(), tensor.device)
    with pool.lock:
        storage, weight = pool.on_the_host(len(source), budget, may_reuse=may_pin, may_pin=may_pin)
        assert weight.host
        weight.streams = {caller.stream_id: caller}
        if is_beside and weight.host.is_pinned:
            download_beside(weight, source, weight.host.earlier_streams)
        else:
            for stream in weight.host.earlier_streams:
                caller.wait_stream(stream)
            write_back(weight, source)
    return view_of(storage, tensor)


def download_beside(weight: Weight, source: torch.Tensor, after: Sequence[torch.Stream] = ()) -> None:
    """Fills a pinned weight beside the caller's next kernels. In backward, it lands before that ends."""
    assert weight.host
    pool = pool_of(source.device)
    with pool.lock:
        downloads = pool.downloads(torch.accelerator.current_stream(source.device.index))
        weight.landing = downloads.start(weight.host.bytes, source, after)
        weight.host.note_write()
        downloads.hold(source, weight.landing, weight.budget.workspace_share)
    if weight.streams is not None:
        weight.streams[downloads.stream.stream_id] = downloads.stream
    if is_in_backward():
        at_the_end_of_backward(pool.finish_downloads)


def fetch(weight: torch.Tensor, *for_the_compiler: object, keeps_address: bool = True) -> torch.Tensor:
    """A copy that the caller may keep or overwrite, made on its own stream."""
    if (known := weight_of(weight)) is None or not weight.numel():
        return _clone(weight)
    use(known, weight.device, keeps_address=keeps_address, only_reads=True)
    if known.host is None:
        return _clone(weight)
    return _laid_out_as(weight, known.host.uploaded(weight.device, *_span(weight)))


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    """With the very same strides, also where the tensor has gaps or is expanded."""
    return tensor.as_strided([_span_length(tensor)], [1]).clone().as_strided(tensor.shape, tensor.stride())


def borrow(
    weight: torch.Tensor, access: str, *for_the_compiler: object, keeps_address: bool = True
) -> torch.Tensor:
    """`fetch` for a graph that only reads the result, which may then be the weight itself."""
    result = weight
    if (known := weight_of(weight)) is not None:
        result = for_reading(weight, known, access, keeps_address=keeps_address)
        if access == UNKNOWN:
            known.note_unseen_write()
        if result is weight:
            known.note_read_in_place("a compiled graph", is_expected=access != UNKNOWN)
    return _clone(result) if result.data_ptr() % _ALIGNMENT else result


def store_(weight: torch.Tensor, value: torch.Tensor) -> None:
    if (known := weight_of(weight)) is None:
        weight.copy_(value)
        return
    stream = use(known, weight.device)
    if known.is_addressable:
        weight.copy_(value)
        known.note_write(stream)
    else:
        copy = staged(known, weight.device)
        view_of(copy.untyped_storage(), weight).copy_(value)
        write_back(known, copy)


def note_write(weight: torch.Tensor) -> None:
    if (known := weight_of(weight)) is not None:
        if is_capturing(weight.device):
            known.note_graph()
        known.note_write(torch.accelerator.current_stream(weight.device.index))
