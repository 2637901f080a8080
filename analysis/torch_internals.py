"""The private parts of torch that the analyses use."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import sympy
import torch
from torch import fx
from torch._guards import TracingContext
from torch._inductor import lowering
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import symbolic_shapes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "tree_leaves",
    "tree_map_only",
]

_UNKNOWN_SIZE = 1024


def is_left_to_torch(op: Any) -> bool:
    """Whether Inductor calls torch's own kernel for the op, and generates none."""
    return op in lowering.fallbacks or op not in lowering.lowerings


def current_stream_index() -> int | None:
    """Where Dynamo's table of streams and events has the caller's stream; None in torch 2.11."""
    return getattr(torch._dynamo.graph_bytecode_inputs, "CURRENT_STREAM_INDEX", None)


def stream_or_event_at(index: int) -> Any:
    return torch._dynamo.graph_bytecode_inputs.get_external_object_by_index(index)


def live_stream_or_event(index: int) -> Any:
    """None outside a compile, when the table belongs to some other graph."""
    with suppress(AssertionError):
        return stream_or_event_at(index) if TracingContext.try_get() else None
    return None


def stock_waits_for_each_download() -> bool:
    """Newer versions of Inductor have the host wait for an async download at once."""
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    return hasattr(PythonWrapperCodegen, "sync_d2h_copy")


def draws_by_position() -> bool:
    """Whether each of Inductor's random numbers depends only on its seed and its position, as by default."""
    from torch._inductor import config

    return not any(getattr(config, name, False) for name in ("use_rand4x", "align_random_eager"))


def size_hint(size: int | torch.SymInt) -> int:
    """The example size, for estimates only. It adds no guard, and guesses a data-dependent size."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    return hint_of(size.node.expr, size.node.shape_env)


def hint_of(term: sympy.Expr, shape_env: Any) -> int:
    examples = shape_env.backed_var_to_val if shape_env else {}
    return int(term.xreplace({symbol: examples.get(symbol, _UNKNOWN_SIZE) for symbol in term.free_symbols}))


def expression_of(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)


def shape_env_of(*values: Any) -> symbolic_shapes.ShapeEnv | None:
    for value in tree_leaves(values):
        if isinstance(value, FakeTensor):
            return value.fake_mode.shape_env
        if isinstance(value, torch.SymInt):
            return value.node.shape_env
    return None


def without_guards(*values: Any) -> AbstractContextManager[None]:
    shape_env = shape_env_of(*values)
    return shape_env.suppress_guards() if shape_env else nullcontext()


def device_of(tensor: torch.Tensor) -> torch.device:
    """A fake tensor's `device` and `is_cuda` go through the dispatcher, which is ten times slower."""
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device


def storage_key(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def is_parameter_or_buffer(node: fx.Node) -> bool:
    """For a node of Dynamo's graph."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def has_pytree_signature(graph: fx.Graph) -> bool:
    return isinstance(graph._codegen, fx.graph._PyTreeCodeGen)
