"""Proves, op by op, that some rows of a result need only the same rows of the operands."""

import math
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple

import torch

from fxpasses.analysis.graph.effects import Effect

from .program import RANDOM, Call

aten, prims = torch.ops.aten, torch.ops.prims
# For each operand, its dimension that has the rows. None for one that every chunk needs whole.
Dims = list[int | None]


def _packets(namespace: object, names: str) -> set[object]:
    return {getattr(namespace, name) for name in names.split() if hasattr(namespace, name)}


RESHAPES = _packets(aten, "view reshape _unsafe_view squeeze unsqueeze")
# Their first argument after any tensor is the result's shape.
SIZED = _packets(aten, "expand full empty empty_permuted")
MATMULS = _packets(aten, "mm addmm bmm baddbmm")
FLASH_ATTENTION = aten._scaled_dot_product_flash_attention
ATTENTIONS = {
    FLASH_ATTENTION,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
}
_BROADCASTING = SIZED | _packets(aten, "clone alias copy _to_copy") | _packets(prims, "convert_element_type")
# Each works along its `dim`, and keeps the other dimensions as they are.
_ALONG_A_DIM = _packets(
    aten,
    "slice split split_with_sizes cat slice_scatter flip cumsum _softmax _log_softmax sort topk gather "
    "scatter",
)
# Each may drop its `dim`.
_REDUCING = _packets(
    aten, "sum mean amax amin var var_mean any argmax argmin max min logsumexp select unbind"
)


class Axis(NamedTuple):
    """A dimension whose index has an outer part, the row and an inner part, as a batch's tokens do."""

    dim: int
    row_count: int
    outer: int = 1


class Cut(NamedTuple):
    """How one call runs on a chunk."""

    row_count: int
    # Of its result. None if the chunks' results are combined instead.
    axis: Axis | None
    operands: list[Axis | None]
    combined_by: Literal["sum", "last"] | None = None


def packet_of(call: Call) -> object:
    """Returns the op without its overload. `view.dtype` stands alone: it is no reshape."""
    return call.op if call.op is aten.view.dtype else getattr(call.op, "overloadpacket", None)


def cuts_for(
    calls: list[Call], row_counts: Collection[int] = (), seeds: dict[Call, Axis] | None = None
) -> dict[Call, Cut]:
    """Follows rows through the calls. They start at any result with one of these sizes, or at the `seeds`."""
    cuts: dict[Call, Cut] = {}
    axes = dict(seeds or {})
    for call in calls:
        offered = [axes.get(each) for each in call.operands]
        if call.op is operator.getitem:
            cut = _of_one_result(call, cuts[call.operands[0]]) if call.operands[0] in cuts else None
        elif call.op is None or call.effect is not Effect.NONE or call.first_type is None:
            cut = None
        elif any(offered):
            cut = _following(call, offered, may_sum=not seeds)
        else:
            cut = None if call.is_a_view else _starting(call, row_counts)
        if cut:
            cuts[call] = cut
            axes.update({call: cut.axis} if cut.axis else {})
    return cuts


def _of_one_result(call: Call, whole: Cut) -> Cut:
    """Attention's random state is the same for each chunk."""
    assert whole.axis
    is_state = packet_of(call.operands[0]) in ATTENTIONS and call.args[1] > 1
    return (
        Cut(whole.row_count, None, [whole.axis], "last")
        if is_state
        else whole._replace(operands=[whole.axis])
    )


def _starting(call: Call, row_counts: Collection[int]) -> Cut | None:
    shape = call.first_type.shape
    axes = [Axis(dim, size) for dim, size in enumerate(shape) if size in row_counts]
    if packet_of(call) in MATMULS or (shape and call.op.name() == RANDOM):
        axes += [Axis(0, count, shape[0] // count) for count in row_counts if not shape[0] % count]
    return next(filter(None, (_along(call, axis) for axis in axes)), None)


def _following(call: Call, offered: list[Axis | None], *, may_sum: bool) -> Cut | None:
    """Returns the cut that agrees with the most operands. Any other operand must first be made whole."""

    def agreement(cut: Cut) -> int:
        return sum(
            own is not None and own == wanted for own, wanted in zip(offered, cut.operands, strict=True)
        )

    cuts = [_along(call, axis) for axis in dict.fromkeys(_candidates(call, offered))]
    cuts += [_summed(call, axis) for axis in offered if axis and may_sum]
    best = max(filter(None, cuts), key=agreement, default=None)
    return best if best and agreement(best) else None


def _candidates(call: Call, offered: list[Axis | None]) -> Iterator[Axis]:
    shape = call.first_type.shape
    for operand, axis in zip(call.operands, offered, strict=True):
        if axis and packet_of(call) in RESHAPES:
            yield from filter(None, [_reshaped(axis, operand.first_type.shape, shape)])
        elif axis:
            yield from (axis._replace(dim=dim) for dim in range(len(shape)))


def _reshaped(axis: Axis, old: tuple[int, ...], new: tuple[int, ...]) -> Axis | None:
    """A reshape keeps the number of elements that come before the row in the index."""
    outer = math.prod(old[: axis.dim]) * axis.outer
    for dim, size in enumerate(new):
        if not size or not outer:
            return None
        if not size % (outer * axis.row_count):
            return Axis(dim, axis.row_count, outer)
        if outer % size:
            return None
        outer //= size
    return None


def _along(call: Call, axis: Axis) -> Cut | None:
    size = call.first_type.shape[axis.dim]
    if not call.first_type.nbytes or size % (axis.outer * axis.row_count):
        return None
    if packet_of(call) in RESHAPES:
        source = _reshaped(axis, call.type.shape, call.operands[0].type.shape)
        return source and Cut(axis.row_count, axis, [source])
    rule = _rule_for(call)
    if (
        rule is None
        or (dims := rule(call, axis.dim)) is None
        or not _have_all_results_the_rows(call, axis.dim)
    ):
        return None
    sizes = [each.type.shape[dim] for each, dim in zip(call.operands, dims, strict=True) if dim is not None]
    if packet_of(call) in ATTENTIONS:
        # A group of query heads goes with one head of keys. A causal mask needs the rows' own positions.
        is_plain = axis.dim != 2 or (size == axis.row_count or not call.argument("is_causal"))
        if not is_plain or any(each % (axis.outer * axis.row_count) for each in sizes):
            return None
    elif any(each != size for each in sizes):
        return None
    return Cut(axis.row_count, axis, [None if dim is None else axis._replace(dim=dim) for dim in dims])


def _have_all_results_the_rows(call: Call, dim: int) -> bool:
    if not isinstance(call.type, list):
        return True
    used = {user.args[1] if user.op is operator.getitem else None for user in call.users}
    kinds = [
        at is not None and call.type[at] for at in used if packet_of(call) not in ATTENTIONS or at in (0, 1)
    ]
    return all(kind and kind.shape[dim : dim + 1] == call.type[0].shape[dim : dim + 1] for kind in kinds)


def _summed(call: Call, axis: Axis) -> Cut | None:
    """A sum over the rows is the sum of the chunks' sums, as a weight's gradient is."""
    if call.op is aten.mm.default:
        return (
            Cut(axis.row_count, None, [axis._replace(dim=1), axis._replace(dim=0)], "sum")
            if (not call.operands[1].type.shape[0] % (axis.outer * axis.row_count))
            else None
        )
    is_a_sum = packet_of(call) is aten.sum and axis.dim in _dims_of(call)
    return Cut(axis.row_count, None, [axis], "sum") if is_a_sum else None


def _rule_for(call: Call) -> Callable[[Call, int], Dims | None] | None:
    packet = packet_of(call)
    if torch.Tag.pointwise in call.op.tags or packet in _BROADCASTING:
        return _broadcast
    kinds: list[tuple[Any, Callable[[Call, int], Dims | None]]] = [
        (_ALONG_A_DIM, _beside_a_dim),
        (_REDUCING, _reduced),
        (MATMULS, _matmul),
        (ATTENTIONS, _attention),
    ]
    return next((rule for packets, rule in kinds if packet in packets), _OTHER_RULES.get(call.op.name()))


def _from_the_right(operand: Call, call: Call, dim: int) -> int | None:
    own = dim + len(operand.type.shape) - len(call.first_type.shape)
    return own if own >= 0 and operand.type.shape[own] != 1 else None


def _broadcast(call: Call, dim: int) -> Dims:
    return [_from_the_right(each, call, dim) for each in call.operands]


def _dims_of(call: Call) -> set[int]:
    """Returns those of its first operand along which it works."""
    rank, given = max(len(call.operands[0].type.shape), 1), call.argument("dim")
    given = call.argument("dims") if given is None else given
    return {each % rank for each in ([given] if isinstance(given, int) else given or range(rank))}


def _beside_a_dim(call: Call, dim: int) -> Dims | None:
    # `cat` takes an empty vector beside tensors of any shape.
    if packet_of(call) is aten.cat:
        rank = len(call.type.shape)
        is_across = (
            call.argument("dim") % rank == dim and sum(bool(each.type.nbytes) for each in call.operands) > 1
        )
        return None if is_across else [dim if each.type.nbytes else None for each in call.operands]
    keeps_all = packet_of(call) is aten.slice and call.type.shape == call.operands[0].type.shape
    is_plain = keeps_all and not call.argument("start")
    return None if dim in _dims_of(call) and not is_plain else [dim] * len(call.operands)


def _reduced(call: Call, dim: int) -> Dims | None:
    rank, gone = len(call.operands[0].type.shape), _dims_of(call)
    if len(call.first_type.shape) == rank:
        return None if dim in gone else [dim]
    return [[each for each in range(rank) if each not in gone][dim]]


def _matmul(call: Call, dim: int) -> Dims:
    from_the_end = len(call.type.shape) - dim
    factors: Dims = [None if from_the_end == 1 else dim, None if from_the_end == 2 else dim]
    return [*(_from_the_right(bias, call, dim) for bias in call.operands[:-2]), *factors]


def _attention(call: Call, dim: int) -> Dims | None:
    """By batch, by heads or by queries. Only flash attention lets a causal chunk end where its keys do."""
    query, key = (each.type.shape for each in call.operands[:2])
    if (
        dim == 2
        and call.argument("is_causal")
        and not (packet_of(call) is FLASH_ATTENTION and query[2] == key[2])
    ):
        return None
    keys = None if dim == 2 else dim
    return (
        None
        if dim > 2
        else [dim, keys, keys, *(_from_the_right(bias, call, dim) for bias in call.operands[3:])]
    )


def _permuted(call: Call, dim: int) -> Dims:
    return [call.args[1][dim] % len(call.type.shape)]


def _reinterpreted(call: Call, dim: int) -> Dims | None:
    return [dim] if call.type.shape == call.operands[0].type.shape else None


def _looked_up(call: Call, dim: int) -> Dims | None:
    return [None, dim] if dim < len(call.operands[1].type.shape) else None


def _padded(call: Call, dim: int) -> Dims | None:
    at = 2 * (len(call.type.shape) - 1 - dim)
    return None if any(call.args[1][at : at + 2]) else [dim]


def _scattered_into_a_row(call: Call, dim: int) -> Dims | None:
    (own,) = _dims_of(call)
    return None if dim == own else [dim, dim - (dim > own)]


_OTHER_RULES: dict[str, Callable[[Call, int], Dims | None]] = {
    RANDOM: _broadcast,
    "aten::permute": _permuted,
    "aten::view.dtype": _reinterpreted,
    "aten::embedding": _looked_up,
    "fxpasses::fetch_rows": _looked_up,
    "aten::constant_pad_nd": _padded,
    "aten::select_scatter": _scattered_into_a_row,
    "prims::prepare_softmax_online": _reduced,
}
