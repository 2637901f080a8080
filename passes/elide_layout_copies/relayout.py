"""Works out what the readers of a copy would get in its place, and whether that costs them anything."""

import heapq
import operator
from typing import Any

import torch
from torch import fx

from fxpasses.analysis.graph.aliases import is_view
from fxpasses.analysis.graph.nodes import argument, is_on_gpu, op_name, tensor_of, value_of
from fxpasses.analysis.graph.transfers import transfer_at
from fxpasses.analysis.shapes.layout import Layout, traced_layout
from fxpasses.analysis.torch_internals import storage_key
from fxpasses.passes.infra.builders import insert_call, insert_product, replace, set_value
from fxpasses.passes.infra.torch_internals import fake_result

aten = torch.ops.aten

# For each op, the positions of the operands that may be strided.
_MATMULS = {"aten::mm": (0, 1), "aten::bmm": (0, 1), "aten::addmm": (1, 2), "aten::baddbmm": (1, 2)}
_ATTENTIONS = {
    f"aten::_scaled_dot_product_{kind}": (0, 1, 2)
    for kind in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
}
# By overload, since `view.dtype` is none.
_RESHAPES = {aten.reshape.default, aten.view.default, aten._unsafe_view.default}
# Unlike `as_strided`, these give the same values whatever the strides.
_VIEWS = {
    *("aten::permute", "aten::t", "aten::transpose", "aten::expand", "aten::squeeze", "aten::unsqueeze"),
    *("aten::alias", "aten::slice", "aten::select", "aten::split", "aten::split_with_sizes"),
}
_INDIFFERENT = {"aten::sym_size", "aten::sym_numel"}


class Loss(Exception):
    """Why a reader needs the copy."""


def is_stored_as_traced(owner: fx.Node) -> bool:
    """Whether it is an input, or a result whose strides Inductor does not choose."""
    maker = owner.all_input_nodes[0] if owner.target is operator.getitem else owner
    is_library_call = op_name(maker) in _MATMULS or op_name(maker) in _ATTENTIONS
    return maker.op in ("placeholder", "get_attr") or is_library_call or transfer_at(maker) is not None


def takes_strided_input(node: fx.Node) -> bool:
    """Whether a matmul, attention or transfer reads the node, or a view of it."""
    return any(
        takes_strided_input(user)
        if is_view(user)
        else op_name(user) in _MATMULS or op_name(user) in _ATTENTIONS or transfer_at(user)
        for user in node.users
    )


class Relayout:
    """Raises `Loss` unless the copy can go. Only `apply` changes the graph."""

    def __init__(self, copy: fx.Node, owner: fx.Node) -> None:
        self._copy, self._owner = copy, owner
        self._values = {copy: value_of(argument(copy, 0, "self"))}
        # The reshapes that torch cannot tell are views.
        self._steps: dict[fx.Node, list[int | None]] = {}
        readers, self._seen = sorted(copy.users), set(copy.users)
        while readers:
            if (value := self._new_value(node := heapq.heappop(readers))) is not None:
                self._values[node] = value
                for user in node.users.keys() - self._seen:
                    self._seen.add(user)
                    heapq.heappush(readers, user)

    def apply(self) -> None:
        for node in self._seen:
            set_value(node, self._values.get(node, value_of(node)))
        replace(self._copy, argument(self._copy, 0, "self"))
        for reshape, steps in self._steps.items():
            operand, shape, strides = argument(reshape, 0, "self"), argument(reshape, 1, "shape"), list[Any]()
            for dim, step in reversed(list(enumerate(steps))):
                if step is None:
                    strides.insert(0, insert_product(strides[0], shape[dim + 1], before=reshape))
                elif isinstance(stride := value_of(operand).stride(step), int):
                    strides.insert(0, stride)
                else:
                    strides.insert(0, insert_call(aten.sym_stride.int, operand, step, before=reshape))
            replace(
                reshape, insert_call(aten.as_strided.default, self._owner, shape, strides, before=reshape)
            )

    def _new_value(self, node: fx.Node) -> Any:
        """None where the node's result is as it was."""
        name = op_name(node)
        if node.op == "output":
            raise Loss("the graph returns it, saves it for backward, or returns a result laid out like it")
        if name in _INDIFFERENT or (name == "aten::clone" and node.kwargs.get("memory_format")):
            return None
        if node.target is operator.getitem:
            return self._if_changed(node, self._values[node.all_input_nodes[0]][argument(node, 1, "index")])
        if node.target in _RESHAPES:
            return self._reshaped(node)
        if name in _VIEWS and "unbacked_bindings" not in node.meta:
            return self._rerun(node)
        if transfer_at(node):
            if not self._layout(node.all_input_nodes[0]).dense:
                raise Loss("a transfer needs a dense source")
            if transfer_at(node).direction == "upload":  # type: ignore[union-attr]
                raise Loss("an upload takes it as a snapshot of its source")
            return self._if_changed(node, self._rerun(node))
        strided = _MATMULS.get(name) or _ATTENTIONS.get(name) or ()
        others = [arg for position, arg in enumerate(node.args) if position not in strided]
        fx.node.map_arg((others, node.kwargs), lambda operand: self._refuse_if_changed(operand, name))
        for operand in (operand for operand in node.all_input_nodes if operand in self._values):
            check = _check_matrix if name in _MATMULS else _check_attention
            check(self._layout(operand), _layout(value_of(operand)), is_on_gpu(node))
        return self._rerun(node) if name in _ATTENTIONS else None

    def _refuse_if_changed(self, operand: fx.Node, reader: str) -> fx.Node:
        if operand in self._values:
            raise Loss(f"{reader.removeprefix('aten::')} is not known to take another layout for free")
        return operand

    def _reshaped(self, node: fx.Node) -> torch.Tensor:
        operand, shape = node.all_input_nodes[0], value_of(node).shape
        layout, value = self._layout(operand), self._values[operand]
        if not layout.viewable_as(shape):
            missing = layout.would_settle(shape)
            raise Loss(
                f"the reshape is a view only given {missing}" if missing else "the reshape cannot be a view"
            )
        view = fake_result(aten.reshape.default, (value, shape), {})
        if storage_key(view) == storage_key(value):
            return view
        steps, whole = layout.view_steps(shape), value_of(self._owner)
        # Versions of Inductor differ on the offset of an `as_strided`.
        is_at_start = storage_key(value) == storage_key(whole) and layout.offset == _layout(whole).offset
        if steps is None or not is_at_start or -1 in argument(node, 1, "shape"):
            raise Loss("the reshape is a view, but not one that Inductor can be given")
        strides: list[Any] = []
        for dim, step in reversed(list(enumerate(steps))):
            strides.insert(0, strides[0] * shape[dim + 1] if step is None else value.stride(step))
        self._steps[node] = steps
        return fake_result(aten.as_strided.default, (whole, shape, strides), {})

    def _rerun(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: self._values.get(n, value_of(n)))
        return fake_result(node.target, args, kwargs)  # type: ignore[arg-type]

    def _if_changed(self, node: fx.Node, value: Any) -> Any:
        is_same = tensor_of(node) is None or _layout(value) == _layout(value_of(node))
        return None if is_same and not is_view(node) else value

    def _layout(self, node: fx.Node) -> Layout:
        return _layout(self._values[node])


def _layout(value: Any) -> Layout:
    if (layout := traced_layout(value)) is None:
        raise Loss("it is not a strided tensor")
    return layout


def _check_matrix(new: Layout, old: Layout, on_gpu: bool) -> None:
    """BLAS takes rows or columns that are each contiguous, and otherwise torch copies after all."""
    if not any(
        new.holds(new.strides[unit], "==", 1) and new.holds(new.strides[other], ">=", new.sizes[unit])
        for unit, other in ((-1, -2), (-2, -1))
    ):
        raise Loss("a matmul needs contiguous rows or contiguous columns")
    _check_alignment(new, old, on_gpu)


def _check_attention(new: Layout, old: Layout, on_gpu: bool) -> None:
    if not (new.holds(new.strides[-1], "==", 1) and new.non_overlapping):
        raise Loss("attention needs contiguous heads that do not overlap")
    _check_alignment(new, old, on_gpu)


def _check_alignment(new: Layout, old: Layout, on_gpu: bool) -> None:
    def is_aligned(layout: Layout) -> bool:
        return bool(layout.aligned) and all(
            step == 1 or layout.is_aligned_step(step) for step in layout.strides
        )

    if on_gpu and not is_aligned(new) and is_aligned(old):
        raise Loss("its source's rows are not known to start on 16 bytes, as tensor cores need")
