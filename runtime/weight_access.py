"""Gets an offloaded weight ready for an op, in eager and compiled code. Every tensor here is a plain one."""

from collections.abc import Sequence

import torch

from fxpasses.analysis.dialect.weights import ONCE, REPEATED, UNKNOWN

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
    weight: Weight, device: torch.device, *, keeps_address: bool = True, scales_it: bool = False
) -> torch.Stream:
    """Notes that the current stream is about to use the weight where it lies, and gives that stream.

    With `scales_it`, the weight's `scaling` stays unapplied, and is the caller's concern.
    """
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
    if weight.landing is not None:
        with pool.runtime.driver.exempt_from_captures(), current(pool.own_stream("settling")):
            use(weight, device).synchronize()
        weight.landing = None


def for_reading(
    tensor: torch.Tensor, weight: Weight, access: str, *, keeps_address: bool = True
) -> torch.Tensor:
    """The tensor itself, or an upload of it if that is quicker or the only way. It is only for reading."""
    device = tensor.device
    caller = use(weight, device, keeps_address=keeps_address)
    if weight.host is None or not tensor.numel():
        return tensor
    if access not in (REPEATED, ONCE) and weight.is_addressable:
        return tensor
    pool, source = pool_of(device), _host_span(tensor, weight)
    capture = pool.runtime.driver.capture_id(caller)
    if source.nbytes == weight.nbytes and access in (REPEATED, ONCE):
        weight.note_whole_read()
    with pool.lock:
        window = pool.window(caller)
        if (
            access == ONCE
            and weight.is_addressable
            and not window.has_room(len(source), weight.budget, capture)
        ):
            return tensor
        weight.is_read_by_a_matmul |= access == REPEATED
        if weight.cache and not capture:
            start = int(source.storage_offset())
            return _laid_out_as(tensor, parts.uploaded(weight, start, start + source.nbytes))
        return _laid_out_as(tensor, window.upload(weight, source, capture))


def release_weights(device: torch.device) -> None:
    """Lets later uploads have the room of those that the current stream has finished with."""
    pool, caller = pool_of(device), torch.accelerator.current_stream(device.index)
    with pool.lock:
        pool.window(caller).release(pool.runtime.driver.capture_id(caller))


def drop_uploads(device: torch.device) -> None:
    """Ends a compiled graph that Inductor may capture, after which none of its memory may be held."""
    pool_of(device).reset_uploads()


def _host_span(tensor: torch.Tensor, weight: Weight) -> torch.Tensor:
    """The host's side of all the bytes from the tensor's first element to its last."""
    assert weight.host
    start = tensor.storage_offset() * tensor.itemsize
    return weight.host.bytes[start : start + _span_length(tensor) * tensor.itemsize]


def _span_length(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _laid_out_as(tensor: torch.Tensor, span: torch.Tensor) -> torch.Tensor:
    return with_flags_of(tensor, span.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()))


def host_values(tensor: torch.Tensor, weight: Weight) -> torch.Tensor:
    """The tensor on the CPU, once the current stream is done with it. It may be the weight's own memory."""
    caller = use(weight, tensor.device)
    if weight.host is None or not tensor.numel():
        return tensor.cpu()
    caller.synchronize()
    return _laid_out_as(tensor, _host_span(tensor, weight))


def staged(weight: Weight, device: torch.device) -> torch.Tensor:
    """Copies to the GPU all the bytes of a weight that kernels cannot reach. `write_back` stores them."""
    assert weight.host
    use(weight, device)
    return weight.host.bytes.to(device, non_blocking=True)


def write_back(weight: Weight, copy: torch.Tensor) -> None:
    assert weight.host
    weight.host.bytes.copy_(copy, non_blocking=weight.host.is_pinned)
    weight.note_write(torch.accelerator.current_stream(copy.device.index))


def downloaded(tensor: torch.Tensor, budget: Budget, *, is_beside: bool = False) -> torch.Tensor:
    """A copy of the tensor and its whole storage in host memory, which is still a CUDA tensor.

    With `is_beside`, the copy runs beside the caller's next kernels.
    """
    pool, caller = pool_of(tensor.device), torch.accelerator.current_stream(tensor.device.index)
    source = bytes_of(tensor.untyped_storage(), tensor.device)
    with pool.lock:
        storage, weight = pool.on_the_host(len(source), budget, may_reuse=True)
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
        downloads.hold(source, weight.landing, weight.budget.workspace_share)
    if weight.streams is not None:
        weight.streams[downloads.stream.stream_id] = downloads.stream
    if is_in_backward():
        at_the_end_of_backward(pool.finish_downloads)


def fetch(weight: torch.Tensor, *for_the_compiler: object, keeps_address: bool = True) -> torch.Tensor:
    """A copy that the caller may keep or overwrite, made on its own stream."""
    if (known := weight_of(weight)) is None or not weight.numel():
        return _clone(weight)
    use(known, weight.device, keeps_address=keeps_address)
    if known.host is None:
        return _clone(weight)
    return _laid_out_as(weight, _host_span(weight, known).to(weight.device, non_blocking=True))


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
    elif known.is_addressable:
        stream = use(known, weight.device)
        weight.copy_(value)
        known.note_write(stream)
    else:
        copy = staged(known, weight.device)
        view_of(copy.untyped_storage(), weight).copy_(value)
        write_back(known, copy)


def note_write(weight: torch.Tensor) -> None:
    if (known := weight_of(weight)) is not None:
        known.note_write(torch.accelerator.current_stream(weight.device.index))
