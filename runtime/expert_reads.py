"""What the ops that read chosen experts do when they run. Every tensor here is a plain one."""

import functools

import torch

from fxpasses.analysis.dialect.experts import MOST_EXPERTS, op_named, rows_of
from fxpasses.analysis.dialect.weights import REPEATED

from . import weight_access
from .compression.codec import BLOCK
from .compression.memory import CompressedMemory
from .experts import launches, parts
from .experts.launches import Found, Part
from .streams import is_capturing
from .torch_storages import with_flags_of
from .weights import Weight, weight_of

# A table of smaller rows is read in place, unless its shape says that it is a stack.
_LEAST_EXPERT_BYTES = 2**16
# Of a compressed table's rows. Each value takes about 20 bytes on its way.
_VALUES_AT_ONCE = 2**20


def fetch_rows(
    table: torch.Tensor, ids: torch.Tensor, wraps: bool, *for_the_compiler: object, keeps_address: bool = True
) -> torch.Tensor:
    """`table[ids]`, for which only the rows that are not on the GPU cross the link."""
    if (weight := weight_of(table)) is not None:
        weight_access.use(weight, table.device, keeps_address=keeps_address, only_reads=True)
    if weight is None or not (table.numel() and ids.numel()):
        return rows_of(table, ids, wraps)
    if _has_cache_for(table, weight, _LEAST_EXPERT_BYTES):
        return _gathered(table, weight, ids, wraps)
    if weight.is_addressable:
        return rows_of(table, ids, wraps)
    if isinstance(weight.host, CompressedMemory):
        return _expanded_rows(table, weight.host, ids, wraps, keeps_address)
    if is_capturing(table.device):
        return rows_of(weight_access.fetch(table), ids, wraps)
    # Kernels cannot reach the table, so the host collects the rows that it sends.
    rows = rows_of(weight_access.host_values(table, weight), ids.cpu(), wraps)
    return rows.to(table.device, non_blocking=True)


def _expanded_rows(
    table: torch.Tensor, memory: CompressedMemory, ids: torch.Tensor, wraps: bool, keeps_address: bool
) -> torch.Tensor:
    if not (
        memory.is_reachable and table.dim() == 2 and table.is_contiguous() and table.dtype == torch.bfloat16
    ):
        return rows_of(weight_access.fetch(table, keeps_address=keeps_address), ids, wraps)
    count, width = table.shape
    # torch's own gather checks the ids.
    starts = rows_of(torch.arange(count, device=table.device)[:, None], ids, wraps).flatten()
    starts = starts * width + table.storage_offset()
    rows = [
        memory.rows(some, width, int(table.storage_offset()))
        for some in starts.split(max(_VALUES_AT_ONCE // max(width, BLOCK), 1))
    ]
    return (rows[0] if len(rows) == 1 else torch.cat(rows)).view(table.dtype).view(*ids.shape, width)


def _gathered(stack: torch.Tensor, weight: Weight, ids: torch.Tensor, wraps: bool) -> torch.Tensor:
    cache, flat, shape = parts.cache_of(weight), ids.contiguous().view(-1), (*ids.shape, *stack.shape[1:])

    def gather_into(words: torch.Tensor) -> torch.Tensor:
        read = functools.partial(launches.gather, result=words, ids=flat, wraps=wraps)
        parts.read_chosen(weight, flat, flat.numel(), read)
        return words

    if stack.is_contiguous() and not (stack.is_conj() or stack.is_neg()):
        result = stack.new_empty(shape)
        gather_into(cache.as_rows(result.view(-1)))
        return result
    # With the strides that torch would give, since the next op may choose its kernel by them.
    result = torch.empty_like(rows_of(_as_meta(stack), _as_meta(ids), wraps), device=stack.device)
    return result.copy_(_as_experts_of(stack, gather_into(cache.new_rows(flat.numel()))).view(shape))


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def multiply_experts(
    rows: torch.Tensor,
    stack: torch.Tensor,
    offsets: torch.Tensor,
    matmul: str,
    *for_the_compiler: object,
    keeps_address: bool = True,
) -> torch.Tensor:
    """Runs the grouped matmul on the cache's slots, with the rows put into the order of those."""
    op, weight = op_named(matmul), weight_of(stack)
    if weight is None:
        return op(rows, stack, offsets)
    if not _is_grouped_by_its_cache(rows, stack, offsets, weight):
        result = op(rows, weight_access.borrow(stack, REPEATED, keeps_address=keeps_address), offsets)
        weight_access.release_weights(stack.device)
        return result
    weight_access.use(weight, stack.device, keeps_address=keeps_address, only_reads=True)
    offsets, by_place, results = offsets.contiguous(), _empty_like(rows), list[torch.Tensor]()

    def read(part: Part, found: Found) -> None:
        part_offsets = offsets.new_empty(part.words.shape[0])
        launches.regroup(rows, by_place, offsets, found, part, part_offsets)
        products = op(by_place, _as_experts_of(stack, part.words), part_offsets)
        if not results:
            # The rows past the last offset belong to no expert.
            results.append(_empty_like(products).zero_())
        launches.regroup(products, results[0], offsets, found, part)

    parts.read_chosen(weight, offsets, rows.shape[0], read, are_offsets=True)
    return results[0]


def fetch_chosen(
    stack: torch.Tensor,
    rows: torch.Tensor,
    offsets: torch.Tensor,
    *for_the_compiler: object,
    keeps_address: bool = True,
) -> torch.Tensor:
    """For a reader that needs the whole stack's shape. The copy takes its room from the budget."""
    weight = weight_of(stack)
    if weight is None or not _is_grouped_by_its_cache(rows, stack, offsets, weight) or stack.storage_offset():
        return weight_access.fetch(stack, keeps_address=keeps_address)
    caller = weight_access.use(weight, stack.device, keeps_address=keeps_address, only_reads=True)
    cache = parts.cache_of(weight)
    with cache.pool.lock:
        capture = cache.pool.runtime.driver.capture_id(caller)
        cache.pool.window(caller).make_room(weight.nbytes, weight.budget, capture)
    words, every = cache.new_rows(cache.expert_count), torch.arange(cache.expert_count, device=stack.device)
    read = functools.partial(launches.gather, result=words, ids=every)
    parts.read_chosen(weight, offsets.contiguous(), rows.shape[0], read, are_offsets=True)
    return _as_experts_of(stack, words)


def _is_grouped_by_its_cache(
    rows: torch.Tensor, stack: torch.Tensor, offsets: torch.Tensor, weight: Weight
) -> bool:
    """torch itself reports offsets of the wrong length."""
    has_work = rows.numel() and stack.numel() and offsets.numel() == stack.shape[0]
    return bool(has_work) and _has_cache_for(stack, weight, 0)


def _has_cache_for(view: torch.Tensor, weight: Weight, least_bytes: int) -> bool:
    """Whether the view's rows are the experts of the weight's cache. If they might be, placement is told."""
    count, row_bytes = view.shape[0], view.stride(0) * view.itemsize
    sizes = zip(view.shape[1:], view.stride()[1:], strict=True)
    last = view.storage_offset() + sum((size - 1) * stride for size, stride in sizes)
    if count * row_bytes != weight.nbytes or last >= view.stride(0) or not 1 < count <= MOST_EXPERTS:
        return False
    has_cache = weight.cache is not None and weight.cache.expert_count == count
    if not weight.expert_count and weight.name and (has_cache or row_bytes >= least_bytes):
        weight.expert_count = count
        weight.budget.is_outdated |= weight.host is not None and not has_cache
    return has_cache


def _as_experts_of(stack: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
    """Views each row of the words as the stack does one of its experts."""
    shape = (words.shape[0], *stack.shape[1:])
    experts = words.view(stack.dtype).as_strided(shape, stack.stride(), stack.storage_offset())
    return with_flags_of(stack, experts)


def _empty_like(matrix: torch.Tensor) -> torch.Tensor:
    """With the padding between its rows or columns, which a grouped matmul wants for alignment."""
    (inner, length), (outer, _) = sorted(zip(matrix.stride(), matrix.shape, strict=True))
    if inner == 1 and outer >= length:
        return matrix.new_empty_strided(matrix.shape, matrix.stride())
    return torch.empty_like(matrix)
