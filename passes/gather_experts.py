"""The pass that has a graph read only the chosen experts of an offloaded weight."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import fx

from fxpasses.analysis.cost.fusion import can_fuse
from fxpasses.analysis.dialect import Fetch, FetchChosen, FetchRows, Store
from fxpasses.analysis.dialect.experts import GROUPED_OPS, chosen_read, grouped_operands
from fxpasses.analysis.graph.aliases import owner_of
from fxpasses.analysis.graph.effects import Effect, effect_of
from fxpasses.analysis.graph.nodes import Stage, argument, op_name, tensor_of, value_of
from fxpasses.analysis.graph.transfers import hinted_bytes
from fxpasses.analysis.shapes.prover import statically_known

from .inductor.patches import is_a_tool_tracing
from .infra.base import Pass
from .infra.builders import insert, insert_call, replace
from .infra.remarks import Remark
from .infra.switches import config
from .infra.torch_internals import is_in_a_hook

aten = torch.ops.aten
_CASTS = ("prims::convert_element_type", "aten::_to_copy")
_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.clone.default)


@dataclass(frozen=True)
class GatherExperts(Pass):
    """Finds the reads of an offloaded weight that depend on data, and sends them through its cache.

    They are `weight[ids]`, `index_select`, `embedding`, and a grouped matmul with its offsets, also behind
    a dequantization. Without the pass a grouped matmul needs every expert, and a gather gets no hits.

    >>> import torch
    >>> import fxpasses
    >>> with fxpasses.virtual_gpu():
    ...     model = fxpasses.offload(torch.nn.Embedding(64, 32).requires_grad_(False), 4096)
    ...     report = fxpasses.explain(model, torch.tensor([3, 5], device="cuda"))
    >>> [remark.message for remark in report.remarks if remark.pass_name == "gather-experts"]
    ['of these 8,192 bytes, only the chosen rows that are not on the GPU cross the link']
    """

    stages: ClassVar[tuple[Stage, ...]] = ("post_grad",)

    def may_change(self, graph: fx.Graph) -> bool:
        return bool(Fetch.all_in(graph))

    def rewrite(self, graph: fx.Graph, stage: Stage) -> Iterator[Remark]:
        stores = Store.all_in(graph)
        for fetch in Fetch.all_in(graph):
            writes = [store.node for store in stores if owner_of(store.weight) is owner_of(fetch.weight)]
            for user in list(fetch.node.users):
                steps, reader = _steps_to_a_reader(fetch.node, user)
                # A read that moved past a write would see the new values.
                is_written_between = any(fetch.node < write < reader for write in writes)
                if hasattr(reader.target, "_schema") and not is_written_between:
                    yield from self._rewrite_read(fetch, steps, reader)
            if not fetch.node.users:
                graph.erase_node(fetch.node)
        for product in graph.find_nodes(op="call_function", target=aten.bmm.default):
            has_one_row = statically_known(value_of(product).shape[1] == 1)
            if (
                has_one_row
                and value_of(product).dtype != torch.float64
                and _is_expanded_from_rows(argument(product, 1, "mat2"))
            ):
                yield self.applied(_as_a_sum(product), "these experts are multiplied as they are expanded")

    def _rewrite_read(self, fetch: Fetch, steps: list[fx.Node], reader: fx.Node) -> Iterator[Remark]:
        these = f"these {hinted_bytes(value_of(fetch.node)):,} bytes"
        if new := _read_directly(fetch, reader) or _fetch_chosen(fetch, steps, reader):
            yield self.applied(
                new, f"of {these}, only the chosen rows that are not on the GPU cross the link"
            )
        elif op_name(reader) in GROUPED_OPS and value_of(fetch.node).dim() > 2:
            reason = f"this form of {op_name(reader)} reads all {these}"
            yield self.declined(reader, reason, "give it the rows first, the stack second, and offs")


def is_left_to_tracing() -> bool:
    """Whether an offloaded weight must do this pass's work as it is traced, since no pipeline will.

    So stock's backend gets the cache too. `generate` compiles with that one. The graphs of tools such as
    `capture` show only what the caller's own passes have done.
    """
    name = GatherExperts().name
    return not (is_a_tool_tracing() or config.is_off(name) or is_in_a_hook(name))


def _read_directly(fetch: Fetch, reader: fx.Node) -> fx.Node | None:
    if read := chosen_read(reader.target, reader.args, reader.kwargs, value_of):
        kind, position, operands = read
        if operands[position] is fetch.node and operands.count(fetch.node) == 1:
            operands[position] = fetch.weight
            replace(reader, new := insert_call(kind.op, *operands, fetch.is_pinned, before=reader))
            return new
    return None


def _fetch_chosen(fetch: Fetch, steps: list[fx.Node], reader: fx.Node) -> fx.Node | None:
    """For a grouped op with further operands, or one whose experts are first dequantized."""
    operands = grouped_operands(reader.target, reader.args, reader.kwargs, value_of)
    if operands is None or operands[1] is not [fetch.node, *steps][-1]:
        return None
    rows, _, offsets = operands
    new = insert(FetchChosen(fetch.weight, rows, offsets, fetch.is_pinned), before=reader)
    [*steps, reader][0].replace_input_with(fetch.node, new)
    # They now depend on the offsets.
    for step in steps:
        reader.prepend(step)
    return new


def _is_expanded_from_rows(experts: fx.Node) -> bool:
    """Whether kernels that Inductor can fuse make them of the chosen rows of a quantized weight."""
    seen, unvisited = set(), [experts]
    while unvisited:
        if (node := unvisited.pop()).target is FetchRows.op:
            if value_of(node).itemsize == 1 or not value_of(node).is_floating_point():
                return True
        elif node not in seen and can_fuse(node):
            seen.add(node)
            unvisited += node.all_input_nodes
    return False


def _as_a_sum(product: fx.Node) -> fx.Node:
    """A library's matmul would need the expanded experts in memory, which is many times their bytes."""
    call, cast = functools.partial(insert_call, before=product), torch.ops.prims.convert_element_type.default
    rows, experts = (call(cast, each, torch.float32) for each in product.args)
    terms = call(aten.mul.Tensor, rows, call(aten.permute.default, experts, [0, 2, 1]))
    sums = call(cast, call(aten.sum.dim_IntList, terms, [2]), value_of(product).dtype)
    replace(product, new := call(aten.unsqueeze.default, sums, 1))
    return new


def _steps_to_a_reader(weight: fx.Node, user: fx.Node) -> tuple[list[fx.Node], fx.Node]:
    """Follows the ops that work on each expert by itself, as long as each result has one user."""
    steps: list[fx.Node] = []
    while len(user.users) == 1 and _keeps_experts_apart(user, steps[-1] if steps else weight):
        steps.append(user)
        user = next(iter(user.users))
    return steps, user


def _keeps_experts_apart(node: fx.Node, operand: fx.Node) -> bool:
    before, after = value_of(operand), tensor_of(node)
    if after is None or not (before.dim() and after.dim()) or effect_of(node) is not Effect.NONE:
        return False
    if not statically_known(before.shape[0] == after.shape[0]):
        return False
    if node.target is aten.permute.default:
        return argument(node, 1, "dims")[0] == 0
    is_pointwise = op_name(node) in _CASTS or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return node.target in _RESHAPES or (is_pointwise and before.dim() == after.dim())
