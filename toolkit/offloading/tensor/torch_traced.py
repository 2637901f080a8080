"""Turns an op on an offloaded weight into ops of the dialect, while a graph is being traced."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import Unsupported
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import return_and_correct_aliasing

from fxpasses.analysis.dialect import Fetch, HostGradient, NoteWrite, ParkGradient, Store
from fxpasses.analysis.dialect.op import library
from fxpasses.analysis.dialect.weights import PART, REPEATED, UNKNOWN, WATCHED
from fxpasses.passes.gather_experts import is_left_to_tracing
from fxpasses.runtime.torch_storages import is_in_backward

from . import chosen_rows
from .known_ops import NOTHING, OpFacts
from .operands import map_values, values_in
from .torch_identity import is_compiling_here, is_offloaded, is_traced

aten = torch.ops.aten
_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY
_VIEW_OF = "_traced_view_of"


def is_tracing(tensors: Iterable[Any] = ()) -> bool:
    is_in_a_mode = any(torch._C._get_dispatch_mode(key) for key in _MODES)
    return is_in_a_mode or any(map(is_traced, tensors))


def is_transforming() -> bool:
    """Whether a tracer or a function transform is at work, and may have put its own tensors in a model."""
    return is_tracing() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def is_describing() -> bool:
    """Whether a compiler or a tracer is at work, which looks at a storage only to describe it."""
    return is_compiling_here() or is_tracing()


def fetched(tensor: Any, after: torch.Tensor | None) -> torch.Tensor:
    """Returns the upload of a traced offloaded tensor, and any other as it is."""
    if not is_offloaded(tensor):
        return tensor
    source, take_view = vars(tensor).get(_VIEW_OF, (tensor.plain, _itself))
    return take_view(Fetch.op(source, REPEATED, is_in_backward(), after, tensor.can_be_captured))


def _inner(tensor: Any) -> Any:
    return tensor.plain if is_offloaded(tensor) else tensor


def view(op: Any, facts: OpFacts, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a view op on a traced weight."""
    base, others = args[0], [*map(_inner, args[1:])]
    views = map_values(torch.Tensor, base.view_like, op(base.plain, *others, **kwargs))
    _note_views(base, views, facts, lambda tensor: op(tensor, *others, **kwargs))
    return views


def _note_views(base: Any, views: Any, facts: OpFacts, take: Callable[[torch.Tensor], Any]) -> None:
    """Inductor makes some views with a kernel, which would read in place. Those are taken of the fetch."""
    made = values_in(torch.Tensor, [views])
    is_restrided = facts.only_restrides and all(each.itemsize == base.itemsize for each in made)
    if is_restrided and _VIEW_OF not in vars(base):
        return
    source, take_base = vars(base).get(_VIEW_OF, (base.plain, _itself))

    def take_one(index: int, fetched: torch.Tensor) -> torch.Tensor:
        return values_in(torch.Tensor, [take(take_base(fetched))])[index]

    for index, each in enumerate(made):
        vars(each)[_VIEW_OF] = source, functools.partial(take_one, index)


def _itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def run(
    kind: Any, op: Any, facts: OpFacts, args: Sequence[Any], kwargs: dict[str, Any], written: list[Any]
) -> Any:
    if facts.reshapes or facts.access == NOTHING:
        result = op(*map_values(kind, _inner, args), **map_values(kind, _inner, kwargs))
        is_of_a_weight = facts.reshapes and isinstance(args[0], kind)
        return return_and_correct_aliasing(op, tuple(args), kwargs, args[0]) if is_of_a_weight else result
    if not all(tensor.can_be_written_by_a_graph for tensor in written):
        # The graph's own kernels write an input back. Dynamo answers this with a graph break.
        raise Unsupported(
            "a graph cannot write to offloaded memory that may be compressed, or is not pinned. "
            "Leave out compress=True, or raise max_pinned_bytes"
        )
    tensors = values_in(torch.Tensor, (args, kwargs))
    others = [tensor for tensor in tensors if not isinstance(tensor, kind) and tensor.is_cuda]
    may_choose = facts.may_choose_rows and is_left_to_tracing()
    if may_choose and (result := chosen_rows.run(op, args, kwargs, is_traced=True)) is not None:
        return result
    access, uploads = facts.access_for(tensors), dict[int, torch.Tensor]()
    after = next((tensor for tensor in others if tensor.dim() > 1), None)

    def fetch(tensor: Any) -> torch.Tensor:
        if id(tensor) not in uploads:
            how = PART if any(tensor is each for each in written) else access
            # It is most likely a matmul, which would be slow in place.
            if how == UNKNOWN and facts.keeps_operands is not True and _is_quantized(tensor):
                how = WATCHED
            source, take_view = vars(tensor).get(_VIEW_OF, (tensor.plain, _itself))
            uploads[id(tensor)] = take_view(
                Fetch.op(source, how, is_in_backward(), after, tensor.can_be_captured)
            )
        return uploads[id(tensor)]

    if op is aten.copy_.default and written:
        # AOTAutograd writes a mutated input back this way, once the graph is no longer being functionalized.
        if isinstance(args[0].plain, FakeTensor):
            aten.copy_.default(args[0].plain, _inner(args[1]))
            NoteWrite.op(args[0].plain)
        else:
            Store.op(args[0].plain, map_values(kind, fetch, args[1]))
        return args[0]
    result = op(*map_values(kind, fetch, args), **map_values(kind, fetch, kwargs))
    for tensor in written:
        Store.op(tensor.plain, uploads[id(tensor)])
        result = tensor if result is uploads[id(tensor)] else result
    return result


def _is_quantized(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and (tensor.itemsize == 1 or not tensor.is_floating_point())


class _WithParkedGradient(torch.autograd.Function):
    """In a compiled backward, which would otherwise hold every gradient on the GPU until its end."""

    @staticmethod
    def forward(context: Any, weight: torch.Tensor) -> torch.Tensor:
        context.weight = weight.detach()
        return weight.view_as(weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        weight = context.weight
        if is_offloaded(gradient) or gradient.layout != torch.strided:
            return gradient
        if gradient.stride() != weight.stride():
            # Or autograd would copy it once more, to give it the weight's strides.
            gradient = torch.empty_like(weight.plain).copy_(gradient)
        return weight.view_like(ParkGradient.op(gradient, weight.plain))


library.impl(HostGradient.name, lambda weight: _WithParkedGradient.apply(weight), "CompositeImplicitAutograd")


def wants_cuda_graphs() -> bool:
    """Whether the frame that Dynamo is tracing is to become CUDA graphs, under stock's backend or ours."""
    from torch._dynamo import symbolic_convert
    from torch._inductor import config, list_mode_options

    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    backend = tracer.output.compiler_fn if tracer else None
    settings: dict[str, Any] = {"triton.cudagraphs": config.triton.cudagraphs}
    # Each wrapper around a backend takes over its attributes.
    given = getattr(backend, "kwargs", None) or {}
    settings |= list_mode_options(given["mode"]) if given.get("mode") else {}
    settings |= given.get("options") or getattr(backend, "config", None) or {}
    return bool(settings["triton.cudagraphs"])
