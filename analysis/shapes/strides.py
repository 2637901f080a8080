"""Follows a graph to find the nodes whose traced strides are also eager's.

torch works out a fake result's strides by other code than eager's kernels use. They agree for views, for
most pointwise ops and for contiguous operands, but not, say, for `cat` of channels-last tensors.
"""

import dataclasses
import functools
import operator

import torch
from torch import fx

from fxpasses.analysis.graph.aliases import viewed_by
from fxpasses.analysis.graph.nodes import op_name, tensor_of, tensors_of, value_of

from .layout import Layout, traced_layout

LAYOUT_KEY = "fxpasses_layout"
# What that layout was worked out from.
_BASIS_KEY = "fxpasses_layout_basis"

# The tests hold these lists against eager, on torch's OpInfo samples.
_AGREE_ON_ANY_LAYOUT = set(
    """
    to cuda cpu float double half bfloat16 long int bool type type_as _to_copy device_put convert_element_type
    transfer start_transfer clone contiguous reshape flatten add sub mul div truediv maximum minimum
    eq ne lt le gt ge where linear matmul mm addmm bmm baddbmm embedding sum mean amax amin conv2d convolution
    """.split()  # noqa: SIM905
)
_POINTWISE_THAT_DIFFER = {"floor_divide", "floordiv", "dropout"}
_DIFFER_EVEN_IF_CONTIGUOUS = ("linalg_", "_linalg_", "fft_", "_fft_")

NodeLayout = Layout | tuple[Layout | None, ...] | None


class Layouts:
    """Answers for the nodes of one graph. Most share a few layouts, so each is worked out once."""

    def __init__(self) -> None:
        self._shared: dict[Layout, Layout] = {}
        self._doubts: dict[fx.Node, str | None] = {}

    def of(self, node: fx.Node) -> NodeLayout:
        unsettled = [node]
        while unsettled:
            earlier = [operand for operand in _operands(unsettled[-1]) if operand not in self._doubts]
            unsettled += earlier
            if not earlier and (last := unsettled.pop()) not in self._doubts:
                self._doubts[last] = self._doubt(last)
        value, doubt = value_of(node), self._doubts[node]
        if isinstance(value, (list, tuple)):
            return tuple(self._layout(item, doubt) for item in value)
        return self._layout(value, doubt)

    def _layout(self, value: object, doubt: str | None = None) -> Layout | None:
        if (layout := traced_layout(value)) is None:
            return None
        layout = dataclasses.replace(layout, doubt=doubt) if doubt else layout
        return self._shared.setdefault(layout, layout)

    def _doubt(self, node: fx.Node) -> str | None:
        name, operands = op_name(node).rpartition("::")[2], _operands(node)
        inherited = next(filter(None, map(self._doubts.get, operands)), None)
        if not operands or _names_its_format(node, name):
            return None
        if node.target is operator.getitem and tensor_of(operands[0]) is None:
            return inherited
        if (viewed := viewed_by(node)) is not None:
            return (
                inherited if viewed not in operands or name in _AGREE_ON_ANY_LAYOUT else self._doubts[viewed]
            )
        if inherited or _is_known_to_agree(node, name):
            return inherited
        tensors = [tensor for each in (node, *operands) for tensor in tensors_of(each)]
        is_plain = all(_is_plainly_contiguous(self._layout(tensor)) for tensor in tensors)
        if is_plain and not name.startswith(_DIFFER_EVEN_IF_CONTIGUOUS):
            return None
        return f"{name or node.name}, whose traced strides may not be eager's"


def note_layout(node: fx.Node, layout: NodeLayout) -> None:
    node.meta[LAYOUT_KEY], node.meta[_BASIS_KEY] = layout, _basis(node)


def _basis(node: fx.Node) -> tuple[object, ...]:
    operands = (node, *_operands(node))
    return op_name(node), node.kwargs.get("memory_format"), *(traced_layout(value_of(n)) for n in operands)


def _noted_layout(node: fx.Node) -> NodeLayout:
    """None if a pass has since changed the node's op, its layout or an operand's."""
    layout = node.meta.get(LAYOUT_KEY)
    return layout if layout and node.meta.get(_BASIS_KEY) == _basis(node) else None


def layout_of(node: fx.Node) -> Layout | None:
    """Returns a tensor's `Layout`, without adding a guard.

    Args:
        node: A node with a fake value. `PropagateStrides` need not have run.
    """
    layout = _noted_layout(node) or Layouts().of(node)
    return layout if isinstance(layout, Layout) else None


def compiled_layout(node: fx.Node) -> Layout | None:
    """The layout that Inductor gives a node where its strides matter, whatever eager's would be."""
    noted, traced = node.meta.get(LAYOUT_KEY), traced_layout(value_of(node))
    # The noted one may have its facts proved already.
    return noted if noted == traced else traced


def _operands(node: fx.Node) -> list[fx.Node]:
    return [operand for operand in node.all_input_nodes if tensors_of(operand)]


def _names_its_format(node: fx.Node, name: str) -> bool:
    is_named = node.kwargs.get("memory_format") not in (None, torch.preserve_format)
    return name == "contiguous" or (is_named and name == "clone")


def _is_known_to_agree(node: fx.Node, name: str) -> bool:
    if name in _POINTWISE_THAT_DIFFER or node.kwargs.get("rounding_mode"):
        return False
    return name in _AGREE_ON_ANY_LAYOUT or (len(_operands(node)) == 1 and is_pointwise(name))


def is_packed_for_a_copy(node: fx.Node) -> bool:
    """Whether it is known to have gaps or repeats, so that a kernel first makes one dense range of it."""
    layout = traced_layout(value_of(node))
    return layout is not None and layout.dense is False


@functools.cache
def is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _is_plainly_contiguous(layout: Layout | None) -> bool:
    """Not one that passes for channels-last too, where the strides of its size-1 dimensions decide."""
    return bool(layout and layout.contiguous and not layout.channels_last)
