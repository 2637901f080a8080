"""Holds Inductor's scheduler to the order that the passes gave the graph."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import fx
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from fxpasses.analysis.dialect import EnterStream, Sync
from fxpasses.analysis.graph.nodes import value_of
from fxpasses.analysis.torch_internals import expression_of
from fxpasses.passes.infra.ordering import HELD_IN_PLACE

from . import patches
from .node_facts import is_dense, is_returned


class Chain:
    """Our ops in one graph, each made to depend on the one before.

    Left alone, the scheduler puts each wait next to its start. Library calls keep their place between
    the links. Kernels that can fuse stay free, so that the graph has the same kernels as without us,
    unless it switches streams: then no work at all crosses a link.
    """

    def __init__(self, graph: Any) -> None:
        self.is_strict = any(node.target in (Sync.op, EnterStream.op) for node in graph.module.graph.nodes)
        self.last_link: Any = None
        self._seen = 0
        self._unrealized = deque(node for node in graph.module.graph.nodes if node.meta.get(HELD_IN_PLACE))
        self._long_kernels: set[str] = set()

    @property
    def _last(self) -> str | None:
        return None if self.last_link is None else self.last_link.get_name()

    def _is_long(self, operation: Any) -> bool:
        return isinstance(operation, ir.ComputedBuffer) and operation.get_name() in self._long_kernels

    def catch_up(self, graph: Any, with_kernels: bool = False) -> list[str]:
        """Orders the operations lowered since the last link after it, and gives their buffers."""
        buffers = []
        for operation in graph.operations[self._seen :]:
            device = operation.get_device()
            is_on_gpu = (
                device is not None and device.type != "cpu" and not isinstance(operation, ir.MultiOutput)
            )
            is_held = self.is_strict or (
                is_on_gpu
                and (isinstance(operation, (ir.ExternKernel, ir.TemplateBuffer)) or self._is_long(operation))
            )
            if is_held and self._last:
                graph.additional_buffer_deps[operation.get_operation_name()].add(self._last)
            if is_held or (is_on_gpu and with_kernels):
                buffers += [buffer.get_name() for buffer in operation.get_outputs()[:1]]
        self._seen = len(graph.operations)
        return buffers

    @contextmanager
    def link(self, graph: Any, blocks_the_host: bool) -> Iterator[None]:
        """Adds the operation that is lowered in the block."""
        for node, values in list(graph.env.items()) if self.is_strict else ():
            for value in tree_leaves(values):
                if isinstance(value, ir.TensorBox):
                    _settle(value, node)
        while self._unrealized and self._unrealized[0] < graph.current_node:
            if isinstance(value := graph.env.get(self._unrealized.popleft()), ir.TensorBox):
                value.realize()
                self._long_kernels.add(storage_box(value).get_name())
        earlier = self.catch_up(graph, with_kernels=blocks_the_host)
        yield
        link = next(
            op for op in reversed(graph.operations[self._seen :]) if isinstance(op, ir.FallbackKernel)
        )
        # Were the scheduler to drop a link whose result is unused, the chain would come apart there.
        link.has_side_effects = lambda: True  # type: ignore[method-assign]
        if link.get_device() is None:
            # The scheduler holds host kernels back to fuse them, until it meets a call that has a device.
            devices = (operation.get_device() for operation in reversed(graph.operations))
            link.layout = ir.NoneLayout(device=next(filter(None, devices), None))
        graph.additional_buffer_deps[link.get_operation_name()].update(filter(None, (*earlier, self._last)))
        self.last_link, self._seen = link, len(graph.operations)


_chains: WeakKeyDictionary[Any, Chain] = WeakKeyDictionary()


def chain_of(graph: Any) -> Chain:
    if graph not in _chains:
        _chains[graph] = Chain(graph)
        patches.wrap_method(graph, "init_wrapper_code", patches.unwrap_host_scalars)
        patches.keep_order_when_host_kernels_fuse(graph)
    return _chains[graph]


def writes_python() -> bool:
    return not (V.graph.cpp_wrapper or V.graph.fx_wrapper)


def call_directly(op: Any, *args: Any) -> Any:
    """Lowers one of our ops to a call of its Python kernel, past the dispatcher and with no asserts."""
    first = len(V.graph.operations)
    result = ir.FallbackKernel.create(op, *args)
    for operation in V.graph.operations[first:] if writes_python() else ():
        if isinstance(operation, ir.FallbackKernel) and operation.op_overload is op:
            operation.python_kernel_name = f"torch.ops.{op}.kernel"
            patches.wrap_method(operation, "codegen_size_asserts", _write_nothing)
            patches.wrap_method(operation, "codegen_alignment_asserts", _write_nothing)
        elif isinstance(operation, ir.MultiOutput):
            operation.skip_size_stride_alignment_checks = True
    return result


def _write_nothing(*args: Any) -> None:
    pass


def call_in_order(op: Any, *args: Any, blocks_the_host: bool = False) -> Any:
    with chain_of(V.graph).link(V.graph, blocks_the_host):
        result = call_directly(op, *args)
    return None if result is None else ir.TensorBox.create(result)


def storage_box(tensor: Any) -> Any:
    return tensor.data.unwrap_view() if isinstance(tensor.data, ir.BaseView) else tensor.data


def _settle(value: Any, node: fx.Node) -> None:
    """Or its reader would compute it, or a later `cat` would hand it memory, on another stream."""
    value.realize()
    storage = storage_box(value)
    buffer = storage.data if isinstance(storage, ir.StorageBox) else storage
    if isinstance(buffer, ir.Buffer) and isinstance(buffer.layout, ir.FlexibleLayout):
        # Inductor would copy a returned view of a buffer whose strides it has chosen itself.
        is_the_nodes_buffer = value is V.graph.env[node] and storage is value.data
        if is_the_nodes_buffer and is_returned(node) and is_dense(node):
            buffer.freeze_layout_with_exact_strides([*map(expression_of, value_of(node).stride())])
        else:
            buffer.decide_layout()
