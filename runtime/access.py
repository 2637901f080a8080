"""Gets a block ready for an op, in eager and compiled code. Every tensor here is a plain one."""

import functools
import warnings

import torch

from fxpasses.analysis.dialect.weights import ONCE, REPEATED, UNKNOWN, WATCHED

from . import host_tensors, moves
from .block import ANY_STREAM, Block, block_of
from .budget import Role
from .cache import giving_way
from .cache.device_cache import cache_of
from .cache.experts import batches
from .device import device_of
from .graphs import Graph
from .stores.compressed import CompressedStore
from .torch_storages import is_in_backward, laid_out_as, span_of, view_of

# What Inductor takes for granted of a buffer's address.
_ALIGNMENT = 16
# Reading a smaller weight in place costs no time to speak of.
_LARGE_BYTES = 2**20
_SPAN_FOR_EACH_OWN_BYTE = 2


def use(block: Block, *, keeps_address: bool = True) -> torch.Stream:
    """Notes that the current stream is about to use the block, and returns that stream.

    Only Inductor's CUDA graphs do not keep the address, since it captures again when a weight has moved.
    """
    device = block.device
    caller = device.current_stream()
    block.check()
    if graph := device.graph_being_captured(caller):
        _note_capture(block, graph, keeps_address)
    elif block.pending_event is not None and caller.stream_id not in (block.streams or ()):
        caller.wait_event(block.pending_event)
    if not keeps_address:
        _note_graph(block, keeps_uploads=False)
    block.note_use(caller)
    return caller


def _note_capture(block: Block, graph: Graph, keeps_address: bool) -> None:
    with block.device.lock:
        if keeps_address:
            cache_of(block.device).settle(block)
        if block.store.home.place == "disk":
            raise RuntimeError(
                "a CUDA graph cannot capture an offloaded weight that is not pinned: raise max_pinned_bytes"
            )
        block.note_graph(graph, holds_the_address=keeps_address)
        _note_graph(block, keeps_uploads=keeps_address)


def _note_graph(block: Block, *, keeps_uploads: bool) -> None:
    block.budget.note_graph(keeps_uploads=keeps_uploads)
    if block.usage.part:
        block.usage.part.is_in_graphs = True


def note_write_on(block: Block, stream_id: int) -> None:
    """Notes a write that has just been queued. A CUDA graph repeats one with no word to us."""
    block.note_write(stream_id)
    if block.store.is_addressable and block.device.driver.is_capturing():
        block.give_out()


def for_reading(
    tensor: torch.Tensor, block: Block, access: str, *, keeps_address: bool = True
) -> torch.Tensor:
    """Returns the tensor to read, or an upload of it if that is quicker or the only way."""
    with block.device.lock:
        caller = use(block, keeps_address=keeps_address)
        reads_all = access in (REPEATED, ONCE)
        if block.role is Role.WEIGHT and reads_all:
            _note_read(block, access, keeps_address)
        store = block.store
        if store.is_resident or (store.is_addressable and not (reads_all and tensor.numel())):
            return tensor
        if not tensor.numel():
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
        start, stop = span_of(tensor)
        if _is_sparse_slice(tensor, block) and not cache_of(block.device).retention(block.budget).of(block):
            return _own_bytes(tensor, block)
        if stop - start == block.nbytes and reads_all:
            _note_whole_read(block)
        if isinstance(store, CompressedStore) and store.home.is_packed:
            return laid_out_as(tensor, _expanded(block, store, start, stop, caller))
        cache, is_optional = cache_of(block.device), access == ONCE and store.is_addressable
        if not block.cache or cache.window(caller).capture_id:
            span = cache.upload(block, store, start, stop, caller, is_optional=is_optional)
        elif not is_optional or cache.window(caller).has_room(stop - start, block.budget):
            span = batches.uploaded(block, start, stop)
        else:
            span = None
        return tensor if span is None else laid_out_as(tensor, span)


def _is_sparse_slice(tensor: torch.Tensor, block: Block) -> bool:
    """Whether most of the bytes that it spans are not its own. A stack of experts has its cache."""
    start, stop = span_of(tensor)
    is_sparse = _SPAN_FOR_EACH_OWN_BYTE * tensor.nbytes <= stop - start and all(tensor.stride())
    return is_sparse and block.store.is_addressable and not (block.store.is_resident or block.cache)


def _own_bytes(tensor: torch.Tensor, block: Block) -> torch.Tensor:
    """Returns a copy with the same strides, whose gaps hold nothing."""
    block.budget.trace.uploaded_bytes += tensor.nbytes
    source = view_of(block.inner, tensor)
    return host_tensors.copy_to(source.new_empty_strided(source.shape, source.stride()), source, block.store)


def _note_read(block: Block, access: str, keeps_address: bool) -> None:
    budget, usage = block.budget, block.usage
    usage.is_read_by_a_matmul |= access == REPEATED
    starts_a_pass = budget.trace.note_read(usage, is_in_backward())
    if starts_a_pass and budget.trace.judge_parts() and (not budget.shares.room or budget.uses_the_disk):
        budget.outdate("other parts now run most")
    # Inductor's CUDA graphs let nothing else allocate, even while they warm up.
    if keeps_address:
        giving_way.note_read(budget, block.device, starts_a_pass=starts_a_pass)


def _note_whole_read(block: Block) -> None:
    was_read_whole = block.usage.is_read_whole
    block.usage.whole_reads += 1
    if block.cache and block.usage.is_read_whole and not was_read_whole:
        block.budget.outdate(f"{block.name} has turned out to be no stack of experts")


def _expanded(
    block: Block, store: CompressedStore, start: int, stop: int, caller: torch.Stream
) -> torch.Tensor:
    """Returns these bytes, expanded on the current stream. A small part travels alone."""
    if 2 * (stop - start) <= block.nbytes:
        return store.uploaded(start, stop)
    payload = store.payload
    if payload.is_resident:
        stored: torch.Tensor | None = payload.on_the_gpu
    else:
        stored = cache_of(block.device).upload(block, payload, 0, payload.nbytes, caller, is_optional=False)
    assert stored is not None
    whole = store.expanded(stored)
    return whole if stop - start == whole.nbytes else whole[start:stop]


def note_read_in_place(block: Block, reader: str, *, is_expected: bool) -> None:
    """Counts a read over the link for the report, and warns of one that keeps slowing the model down."""
    if block.store.is_resident or block.role is not Role.WEIGHT:
        return
    counts = block.budget.trace.reads_in_place[reader]
    counts[block.name] += 1
    if counts[block.name] == 2 and block.nbytes >= _LARGE_BYTES and not is_expected:
        message = (
            f"{reader} reads offloaded weights in place, over the link. That is slow if it reads them "
            "as a matmul does: give it weight.clone(). fxpasses.placement(model) lists the weights"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def give_out(block: Block) -> None:
    """Prepares for code that takes the address, and so may read or write the block at any later time."""
    with block.device.lock:
        moves.make_addressable(block)
        use(block)
        block.give_out()
    note_read_in_place(block, "code that took its address", is_expected=True)


def share_plainly(block: Block) -> None:
    """Prepares for a tensor over the block that is not of our class. Its writes trip the wire."""
    with block.device.lock:
        moves.make_addressable(block)
        use(block)
        block.note_plain_alias()


def host_values(tensor: torch.Tensor, block: Block) -> torch.Tensor:
    """Returns the tensor on the CPU, once the current stream is done with it. It may be the store itself."""
    caller, store = use(block), block.store
    if not tensor.numel():
        return torch.empty_like(tensor, device="cpu")
    caller.synchronize()
    return laid_out_as(tensor, store.on_the_cpu(*span_of(tensor)))


def staged(block: Block) -> torch.Tensor:
    """Copies to the GPU all the bytes of a block that kernels cannot reach. `write_back` stores them."""
    use(block)
    return block.store.uploaded()


def write_back(block: Block, copy: torch.Tensor) -> None:
    block.store.write(copy)
    block.note_write(block.device.current_stream().stream_id)


# What the dialect's ops do.


def fetch(weight: torch.Tensor, *for_the_compiler: object, keeps_address: bool = True) -> torch.Tensor:
    """Returns a copy that the caller may keep or overwrite, made on its own stream."""
    if not weight.numel():
        return weight.new_empty_strided(weight.shape, weight.stride())
    if (block := block_of(weight)) is None:
        return _clone(weight)
    with block.device.lock:
        use(block, keeps_address=keeps_address)
        if _is_sparse_slice(weight, block):
            return _own_bytes(weight, block)
        span = lambda: block.store.uploaded(*span_of(weight))  # noqa: E731
        copy = giving_way.retrying(span, block.budget, block.device) if keeps_address else span()
        block.budget.trace.uploaded_bytes += copy.nbytes * (not block.store.is_resident)
        return laid_out_as(weight, copy)


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    """With the very same strides, also where the tensor has gaps or is expanded."""
    start, stop = span_of(tensor)
    span = tensor.as_strided([(stop - start) // tensor.itemsize], [1])
    return span.clone().as_strided(tensor.shape, tensor.stride())


def borrow(
    weight: torch.Tensor, access: str, *for_the_compiler: object, keeps_address: bool = True
) -> torch.Tensor:
    """`fetch` for a graph that only reads the result, which may then be the weight itself."""
    result, access = weight, UNKNOWN if access == WATCHED else access
    if (block := block_of(weight)) is not None:
        if access == UNKNOWN:
            moves.make_plain(block)
        read = functools.partial(for_reading, weight, block, access, keeps_address=keeps_address)
        result = giving_way.retrying(read, block.budget, block.device) if keeps_address else read()
        if access == UNKNOWN:
            note_write_on(block, ANY_STREAM)
        if result is weight:
            note_read_in_place(block, "a compiled graph", is_expected=access != UNKNOWN)
    return _clone(result) if result.data_ptr() % _ALIGNMENT else result


def release_weights(device: torch.device) -> None:
    """Lets later uploads have the room of those that the current stream has finished with."""
    owner = device_of(device)
    with owner.lock:
        cache, caller = cache_of(owner), owner.current_stream()
        cache.window(caller).release()
        if (budget := cache.running_budget()) and not budget.trace.is_in_graphs:
            cache.read_ahead(budget, caller)


def drop_uploads(device: torch.device) -> None:
    """Ends a compiled graph that Inductor may capture, after which none of its memory may be held."""
    owner = device_of(device)
    with owner.lock:
        if owner.driver.is_capturing():
            cache_of(owner).end_capture(owner.current_stream())
        else:
            cache_of(owner).drop_uploads()


def store_(weight: torch.Tensor, value: torch.Tensor) -> None:
    if (block := block_of(weight)) is None:
        weight.copy_(value)
        return
    with block.device.lock:
        moves.make_plain(block)
        if block.store.is_addressable:
            stream = use(block)
            weight.copy_(value)
            note_write_on(block, stream.stream_id)
        else:
            copy = staged(block)
            view_of(copy.untyped_storage(), weight).copy_(value)
            write_back(block, copy)


def note_write(weight: torch.Tensor) -> None:
    if (block := block_of(weight)) is not None:
        with block.device.lock:
            note_write_on(block, use(block).stream_id)
