"""Which kernels Inductor will make of a graph's nodes, and the memory that each touches. An estimate."""

from typing import NamedTuple

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from fxpasses.analysis.graph.aliases import is_view
from fxpasses.analysis.graph.effects import is_custom_op, is_functional_wrapper
from fxpasses.analysis.graph.nodes import is_on_gpu, op_name, tensors_of
from fxpasses.analysis.graph.transfers import hinted_bytes, writes_back_a_transfer
from fxpasses.analysis.torch_internals import OpOverload, is_left_to_torch, size_hint

# Inductor's defaults: a value with several readers is stored if it reads more buffers than this, and a
# `cat` of more inputs than this has a kernel for each, as has one of reductions.
_MOST_READS_TO_REPEAT, _MOST_INPUTS_TO_FUSE = 4, 8
# A reduction has a second kernel if it has fewer results than this, each from more elements than this.
_MOST_RESULTS_TO_SPLIT, _LEAST_ELEMENTS_TO_SPLIT = 256, 8192
_GATHERS = ("aten::embedding", "aten::index", "aten::gather", "aten::index_select")


class Kernel(NamedTuple):
    """No launches means that it joins the kernel before it."""

    launches: int
    nbytes: int


def is_opaque_call(node: fx.Node) -> bool:
    """A custom op or a user's Triton kernel on a GPU, of which only the operands are known."""
    if is_functional_wrapper(node):
        return all(tensor.is_cuda for operand in node.all_input_nodes for tensor in tensors_of(operand))
    return is_custom_op(node) and not has_a_flop_formula(node) and is_on_gpu(node)


def has_a_flop_formula(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in flop_registry


def is_library_call(node: fx.Node) -> bool:
    """A matmul, convolution, attention or opaque call on a GPU. Inductor fuses nothing across these."""
    return is_on_gpu(node) if has_a_flop_formula(node) else is_opaque_call(node)


def fused_kernels(graph: fx.Graph) -> dict[fx.Node, Kernel]:
    """By the nodes whose results are stored, on the host or on a GPU. Library calls are not among them."""
    views = {node for node in graph.nodes if is_view(node) or writes_back_a_transfer(node)}
    fusible = {node for node in graph.nodes if can_fuse(node)} - views
    stored, alone = set[fx.Node](), set(filter(runs_alone, fusible))
    joining = fusible - alone
    for node in reversed(graph.nodes):
        if node in alone or any(
            user in stored if user in views else user not in joining for user in node.users
        ):
            stored.add(node)

    kernels: dict[fx.Node, Kernel] = {}
    # For each value, the bytes that computing it reads of each stored one.
    reads: dict[fx.Node, dict[fx.Node, int]] = {}
    last_reads: dict[fx.Node, int] = {}
    # The values that a reduction has a part in, until they are stored.
    reduced: set[fx.Node] = set()
    for node in graph.nodes:
        own = sum(map(hinted_bytes, tensors_of(node)))
        if node not in fusible and node not in views:
            reads[node] = {node: own} if own else {}
            last_reads = {} if is_library_call(node) else last_reads
            continue
        read = {
            buffer: nbytes for operand in node.all_input_nodes for buffer, nbytes in reads[operand].items()
        }
        if node in views or op_name(node) in _GATHERS:
            read = {buffer: min(nbytes, 4 * own if node in views else own) for buffer, nbytes in read.items()}
        reads[node] = read
        is_write_back = node.target is torch.ops.aten.copy_.default
        is_costly = len(read) > (_MOST_READS_TO_REPEAT if len(node.users) > 1 else 2 * _MOST_INPUTS_TO_FUSE)
        is_split = node in fusible and _is_a_split_reduction(node)
        follows_a_reduction = not reduced.isdisjoint(node.all_input_nodes)
        launches = launches_of(node, follows_a_reduction)
        if node in fusible and (node in stored or is_write_back or is_costly or is_split or launches > 1):
            joins = launches == 1 and node not in alone and not last_reads.keys().isdisjoint(read)
            new = sum(nbytes for buffer, nbytes in read.items() if not (joins and buffer in last_reads))
            launches = 0 if joins else launches
            kernels[node] = Kernel(launches + 1 if is_split else launches, new + own)
            last_reads = last_reads if joins else {}
            last_reads |= read | {node: own}
            reads[node] = {node: own}
        elif follows_a_reduction or _is_a_reduction(node):
            reduced.add(node)
    return kernels


def _is_a_reduction(node: fx.Node) -> bool:
    return torch.Tag.reduction in getattr(node.target, "tags", ())


def _is_a_split_reduction(node: fx.Node) -> bool:
    if not _is_a_reduction(node) or not is_on_gpu(node):
        return False
    elements, results = (size_hint(tensors_of(each)[0].numel()) for each in (node.all_input_nodes[0], node))
    return results < _MOST_RESULTS_TO_SPLIT and elements > results * _LEAST_ELEMENTS_TO_SPLIT


def can_fuse(node: fx.Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload) or target.namespace not in ("aten", "prims", "inductor"):
        return False
    return op_name(node) != "prims::device_put" and not has_a_flop_formula(node) and bool(tensors_of(node))


def runs_alone(node: fx.Node) -> bool:
    """Whether an op with no flop formula is a kernel of its own all the same, as a grouped matmul is."""
    return is_left_to_torch(node.target) or op_name(node).removesuffix("_v2").endswith("_mm")


def launches_of(node: fx.Node, follows_a_reduction: bool = False) -> int:
    if node.target is not torch.ops.aten.cat.default:
        return 1
    inputs = len(node.all_input_nodes)
    return inputs if follows_a_reduction or inputs > _MOST_INPUTS_TO_FUSE else 1
