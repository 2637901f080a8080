"""Runs an op that has an offloaded operand: on an upload if it is a read that we know, and else in place."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass_type

from fxpasses.analysis.dialect.weights import ONCE, PART, REPEATED, UNKNOWN
from fxpasses.runtime import weight_access
from fxpasses.runtime.torch_storages import view_of
from fxpasses.runtime.weights import Budget, Weight, weight_of

from . import casts, chosen_rows, flat_vectors, gradient_ops, moving, torch_traced
from .known_ops import NOTHING, OpFacts
from .operands import map_values, values_in, written_arguments
from .torch_identity import plain_alias, set_data, tracking_versions, unwrapped

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_facts_of = functools.cache(OpFacts)


@functools.cache
def _has_kernel(op: Any, key: Any) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), key
    )


def dispatch(kind: Any, op: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if len(types) > 1 and any(
        not issubclass(each, kind) and is_traceable_wrapper_subclass_type(each) for each in types
    ):
        return NotImplemented  # a quantized weight, say, first takes itself apart
    if _has_kernel(op, _COMPOSITE) and not _has_kernel(op, "CUDA"):
        # Such as `linear` under inference mode, where autograd is not there to take it apart.
        with nullcontext() if _has_kernel(op, "ADInplaceOrView") else tracking_versions():
            return op._op_dk(_COMPOSITE, *args, **kwargs)
    facts = _facts_of(op)
    if facts.is_view and op.namespace in ("aten", "prims") and isinstance(args[0], kind):
        others = [*map(unwrapped, args[1:])]
        views = map_values(torch.Tensor, args[0].view_like, op(args[0].plain, *others, **kwargs))
        if type(args[0].plain) is not torch.Tensor:
            torch_traced.note_views(args[0], views, facts, lambda tensor: op(tensor, *others, **kwargs))
        return views
    tensors = values_in(torch.Tensor, (*args, *kwargs.values()))
    places = written_arguments(op)
    targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in places]
    written = values_in(kind, targets) if targets else []
    if torch_traced.is_tracing(tensor for tensor in tensors if isinstance(tensor, kind)):
        return torch_traced.run(kind, op, facts, args, kwargs, written)
    if op is aten._to_copy.default and (result := _downloaded(*args, **kwargs)) is not None:
        return result
    if op is aten._to_copy.default and (result := casts.undone(kind, *args, **kwargs)) is not None:
        return result
    if facts.may_choose_rows and (result := chosen_rows.run(kind, op, args, kwargs)) is not None:
        return result
    if facts.is_over_lists and _list_length(args) > 1 and "out" not in kwargs:
        return _run_on_each(op, args, kwargs)
    if op in gradient_ops.SHORTCUTS and (result := gradient_ops.run(op, args, kwargs)) is not NotImplemented:
        return result
    is_flat = not places and flat_vectors.makes_one(kind, facts, tensors)
    if is_flat and (result := flat_vectors.made_on_the_host(kind, op, tensors, args, kwargs)) is not None:
        return result
    try:
        if facts.reshapes:
            return _reshape(kind, op, args, kwargs)
        result = _Call(kind, facts, tensors, written).run(op, args, kwargs, is_flat)
        if op is aten._to_copy.default:
            casts.note(args[0], result)
        return result
    except RuntimeError as error:
        on_the_host = [each for each in written if (weight := weight_of(each)) and weight.host]
        if "not resizable" not in str(error) or not on_the_host:
            raise
    for tensor in on_the_host:
        set_data(tensor, plain_alias(tensor))  # the op may have got as far as changing the shape
        moving.bring_to_the_gpu(tensor, kind, "an offloaded tensor cannot grow in host memory")
    return op(*args, **kwargs)


class _Call:
    """One eager call of an op."""

    def __init__(self, kind: Any, facts: OpFacts, tensors: list[torch.Tensor], written: list[Any]) -> None:
        self._kind, self._facts, self._written = kind, facts, written
        self._access = facts.access_for(tensors)
        self._written_weights = [weight_of(tensor) for tensor in written]
        if written and self._access == ONCE:
            # An update's operands have just been written, so their uploads could not start ahead.
            self._access = PART
        if facts.name == "copy_" and any(weight and weight.host for weight in self._written_weights):
            self._access = ONCE  # CUDA holds the host for a copy within host memory
        self._originals: dict[int, torch.Tensor] = {}
        self._staged: dict[Weight, torch.Tensor] = {}
        self._budget: Budget | None = None
        self._has_uploads = False
        self._writes: list[tuple[Weight, torch.Stream]] = []

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], is_flat: bool) -> Any:
        if self._facts.name.startswith("_cudnn_rnn") and args[3] is not None:
            # cuDNN reads only the flat buffer, of which the weights in this list are views.
            args = (args[0], [unwrapped(weight) for weight in args[1]], *args[2:])
            operands = [arg if at == 1 else self._mapped(arg) for at, arg in enumerate(args)]
        else:
            operands = self._mapped(list(args))
        result = op(*operands, **self._mapped(kwargs)) if kwargs else op(*operands)
        del operands
        # Only now, or the fence could lie in front of the write.
        for weight, stream in self._writes:
            weight.note_write(stream)
        if self._has_uploads:
            weight_access.release_weights(self._device)
        for weight, copy in self._staged.items():
            if self._access == UNKNOWN:
                # A collective writes on a stream of its own.
                torch.accelerator.synchronize(copy.device.index)
            weight_access.write_back(weight, copy)
        for tensor in self._written:
            if tensor.shape != tensor.plain.shape:  # an `out` that the op has resized
                set_data(tensor, tensor.plain)
        if self._originals:
            return map_values(torch.Tensor, lambda each: self._originals.get(id(each), each), result)
        if (self._facts.makes_copies or is_flat) and self._budget:
            return map_values(torch.Tensor, self._kept_in_the_budget, result)
        return result

    def _mapped(self, values: Any) -> Any:
        return map_values(torch.Tensor, self._operand, values)

    def _operand(self, tensor: Any) -> torch.Tensor:
        if isinstance(tensor, self._kind):
            plain = tensor.plain
        elif self._access == REPEATED and type(tensor) is torch.Tensor and tensor.layout == torch.strided:
            plain = tensor  # C++ may have made it of a weight's storage
        else:
            return tensor
        if (weight := weight_of(plain)) is None:
            operand = plain
        elif self._facts.only_reads_matrices and plain.dim() > 1 and not self._written:
            operand = self._for_reading(plain, weight, REPEATED)
        elif self._access == UNKNOWN or weight in self._written_weights:
            operand = self._for_writing(plain, weight)
        else:
            operand = self._for_reading(plain, weight, self._access)
        if any(tensor is each for each in self._written):
            self._originals[id(operand)] = tensor
        return operand

    def _for_reading(self, plain: torch.Tensor, weight: Weight, access: str) -> torch.Tensor:
        self._budget, self._device = weight.budget, plain.device
        if access == NOTHING:
            if self._facts.name == "record_stream":
                weight.streams = None
            return plain
        operand = weight_access.for_reading(plain, weight, access)
        if operand is plain:
            weight.note_read_in_place(self._facts.name, is_expected=self._facts.is_listed)
        self._has_uploads |= operand is not plain
        return operand

    def _for_writing(self, plain: torch.Tensor, weight: Weight) -> torch.Tensor:
        stream = weight_access.use(weight, plain.device)
        if not weight.is_addressable:
            if weight not in self._staged:
                self._staged[weight] = weight_access.staged(weight, plain.device)
            return view_of(self._staged[weight].untyped_storage(), plain)
        if self._access == UNKNOWN:
            weight.note_unseen_write()
            weight.note_read_in_place(self._facts.name, is_expected=self._facts.name.startswith("c10d"))
        else:
            self._writes.append((weight, stream))
        return plain

    def _kept_in_the_budget(self, copy: torch.Tensor) -> torch.Tensor:
        """A cast or a clone of every weight, or an optimizer's state, would not fit on the GPU."""
        assert self._budget
        if type(copy) is torch.Tensor and copy.layout == torch.strided and copy.device == self._device:
            moving.adopt(copy, self._budget, self._kind, is_new=True)
            if weight_of(copy):
                return self._kind.over(copy)
        return copy


def _list_length(args: Sequence[Any]) -> int:
    return next(len(arg) for arg in args if isinstance(arg, (list, tuple)))


def _run_on_each(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
    """An optimizer's op over all the weights must not have all their results on the GPU at once."""
    results: list[torch.Tensor] = []
    for index in range(_list_length(args)):
        parts = [arg[index : index + 1] if isinstance(arg, (list, tuple)) else arg for arg in args]
        results += op(*parts, **kwargs) or []
    return results if op._schema.returns else None


def _reshape(kind: Any, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For an op that gives a tensor another shape or another storage."""
    tensors = values_in(kind, (args, kwargs))
    budgets = [weight.budget for tensor in tensors if (weight := weight_of(tensor))]
    for tensor in tensors:
        if not (weight := weight_of(tensor)):
            continue
        weight_access.use(weight, tensor.device)
        if op.overloadpacket is aten.set_ and not isinstance(args[0], kind):
            tensor.expose()
        elif op is aten._cudnn_rnn_flatten_weight.default:
            upload = weight_access.for_reading(tensor.plain, weight, PART)
            set_data(tensor, upload if upload is tensor.plain else upload.clone())
    result = op(*map_values(kind, unwrapped, args), **map_values(kind, unwrapped, kwargs))
    for tensor in tensors:
        if budgets and tensor.plain.is_cuda:
            moving.adopt(tensor.plain, budgets[0], kind)
        set_data(tensor, tensor.plain)
    return args[0] if result is unwrapped(args[0]) else result


def _downloaded(tensor: Any, **options: Any) -> torch.Tensor | None:
    """A copy for the host need not cross the link twice."""
    weight = weight_of(tensor)
    is_for_the_host = options.get("device") == torch.device("cpu") and not options.get("non_blocking")
    if weight and weight.host and is_for_the_host and options.get("dtype") in (None, tensor.dtype):
        return aten._to_copy.default(weight_access.host_values(tensor.plain, weight), **options)
    return None
