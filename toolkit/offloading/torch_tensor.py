"""A real CUDA tensor whose memory may be the host's, and which is uploaded for the reads that gain from it.

Every op, kernel and collective is right on that memory as it is. This class adds the speed, and sees the
writes. It acts below autograd, so what autograd saves for backward is this tensor, and not its upload.
"""

import functools
import re
import sys
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch.optim import optimizer
from torch.utils import _foreach_utils

from fxpasses.passes.gather_experts import is_left_to_tracing
from fxpasses.runtime import weight_access
from fxpasses.runtime.weights import Weight, weight_of

from . import copying, moving, optimizer_state, torch_dispatch, torch_higher_order
from .torch_identity import change_class, plain_alias, set_data, track, untrack, unwrapped

_BASE: Any = torch._C.TensorBase
# Whether a CUDA graph can hold a tensor's uploads, and whether a compiled graph can write to it.
Traits = tuple[bool, bool]
# The modules that take an address only to tell tensors apart, or to save them.
_ONLY_READERS = re.compile(
    r"torch\.(_dynamo|_functorch|_subclasses|fx|serialization)\b|safetensors\b|huggingface_hub\.serialization"
    r"|transformers\.(modeling_utils|pytorch_utils)|accelerate\.utils\.(modeling|other)|peft\.utils\.other"
)


def _is_called_by_a_reader() -> bool:
    """For a method to ask of its own caller."""
    return bool(_ONLY_READERS.match(sys._getframe(2).f_globals.get("__name__", "")))


def hidden_from_dynamo(function: Any) -> Any:
    """Eager code between two compiled graphs may call it, and Dynamo would then compile it too."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


class OffloadedTensor(torch.Tensor):
    is_offloaded = True

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """Libraries make a weight's replacement with `type(weight)(data)`, and mean a parameter."""
        return nn.Parameter(data, requires_grad)

    @staticmethod
    def over(plain: torch.Tensor, traits: Traits = (True, True)) -> "OffloadedTensor":
        """Makes one that shares the plain tensor's memory."""
        if type(plain) is torch.Tensor:
            track(self := torch.Tensor._make_subclass(OffloadedTensor, plain))
            return self
        layout = plain.shape, plain.stride(), plain.storage_offset()
        traced = torch.Tensor._make_wrapper_subclass(
            OffloadedTensor, *layout, dtype=plain.dtype, device=plain.device
        )
        vars(traced).update(plain=plain, _traced_traits=traits)
        return traced

    def view_like(self, plain: torch.Tensor) -> "OffloadedTensor":
        if type(plain) is torch.Tensor:
            return self.over(plain)
        # A view is an inference tensor only if its base is one.
        with torch.inference_mode(torch.is_inference_mode_enabled() and self.is_inference()):
            return self.over(plain, self.traits)

    @functools.cached_property
    def plain(self) -> torch.Tensor:
        """Made on first use, since a view gets its base's version counter only after it has been made."""
        return plain_alias(self)

    @property
    @hidden_from_dynamo
    def settled(self) -> torch.Tensor:
        """`plain`, with nothing left unfinished on it. A compiled graph gets this, and may write it."""
        plain = self.plain
        if type(plain) is torch.Tensor and (weight := weight_of(plain)) and weight.landing is not None:
            weight_access.use(weight, plain.device, keeps_address=False, only_reads=True)
        return plain

    @property
    def traits(self) -> Traits:
        """What a compiled graph may do with it. A model's weights all agree, so that its blocks share one."""
        if "_traced_traits" in vars(self):
            return vars(self)["_traced_traits"]
        if (weight := weight_of(self)) is None:
            return True, True
        budget, is_compressed = weight.budget, weight.payload is not None
        is_pinned = budget.is_pinned and (weight.is_addressable or is_compressed)
        may_be_compressed = budget.compression is not None and not (budget.is_training and self.requires_grad)
        # A CUDA graph copies an input that is no parameter, straight from its address.
        can_be_captured = is_pinned and (self._is_param or not is_compressed)
        return can_be_captured, is_pinned and not (is_compressed or (may_be_compressed and bool(weight.name)))

    @property
    def can_be_captured(self) -> bool:
        return self.traits[0]

    @property
    def can_be_written_by_a_graph(self) -> bool:
        return self.traits[1]

    def __tensor_flatten__(self) -> tuple[list[str], Traits]:
        return ["settled"], self.traits

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], context: Traits, *layout: Any) -> Any:
        return OffloadedTensor.over(inner["settled"], context)

    def _stable_hash_for_caching(self) -> str:
        layout = self.shape, self.stride(), self.storage_offset()
        traced_as = self.traits, is_left_to_tracing()
        return f"{layout} {self.dtype} {self.device} {self.requires_grad} {traced_as}"

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return torch_dispatch.dispatch(OffloadedTensor, op, types, args, kwargs or {})

    # What follows reaches a tensor without the dispatcher.

    @property
    def _is_param(self) -> bool:
        return vars(self).get("_is_parameter", False)

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        vars(self)["_is_parameter"] = value
        if value:
            untrack(self)

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return _BASE.data.__get__(self)

    @data.setter
    @hidden_from_dynamo
    def data(self, value: torch.Tensor) -> None:
        weight, value = weight_of(self), unwrapped(value)
        if type(value) not in (torch.Tensor, nn.Parameter) or value.layout != torch.strided or value.is_meta:
            _BASE.data.__set__(self, value)  # which torch may well refuse
            vars(self).pop("plain", None)
        elif not value.is_cuda and self.is_leaf:
            change_class(self, torch.Tensor, value)
        else:
            if weight and value.is_cuda:
                moving.adopt(value, weight.budget, OffloadedTensor)
            # A graph that has saved the old values for backward must not keep this tensor's new shape.
            vars(self).pop("plain", None)
            set_data(self, value)

    @property  # type: ignore[override]
    def grad(self) -> torch.Tensor | None:
        return _BASE.grad.__get__(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        _BASE.grad.__set__(self, value)
        # The program may count on that very tensor being added to, so it is never sent to the host.
        vars(self)["_given_gradient"] = value is not None

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        # An optimizer asks this of each weight that it is given. torch has no hook for a new optimizer.
        caller = sys._getframe(1)
        if caller.f_code.co_qualname == "Optimizer.add_param_group":
            optimizer_state.watch(caller.f_locals["self"], [self], OffloadedTensor)
        return _BASE.is_leaf.__get__(self)

    def expose(self, *, may_keep: bool = True) -> None:
        """Prepares for code that takes its address, and so may read or write it unseen."""
        if (weight := weight_of(self)) is not None:
            weight_access.use(weight, self.device, only_reads=not may_keep)
            # Savers only compare addresses, and must not need room on the GPU.
            if may_keep and not weight.is_addressable:
                reason = "the address of an offloaded tensor is needed, which is not in pinned memory"
                weight = moving.bring_to_the_gpu(self, OffloadedTensor, reason)
            self._hand_out(weight, may_keep)
            weight.note_read_in_place("code that took its address", is_expected=True)

    def _hand_out(self, weight: Weight, may_keep: bool) -> None:
        weight_access.use(weight, self.device, only_reads=not may_keep)
        weight.note_unseen_write(may_recur=may_keep)

    @hidden_from_dynamo
    def data_ptr(self) -> int:
        self.expose(may_keep=not _is_called_by_a_reader())
        return _BASE.data_ptr(self)

    @hidden_from_dynamo
    def untyped_storage(self) -> torch.UntypedStorage:
        # Savers compare storages to find tied weights, so this must not need room on the GPU.
        if (weight := weight_of(self)) is not None:
            self._hand_out(weight, not _is_called_by_a_reader())
        return moving.storage_of(self)

    def _is_view(self) -> bool:
        # Dynamo would replay a subclass's view with its index as a symbol, on which it then cannot guard.
        return type(self.plain) is not torch.Tensor and super()._is_view()

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        # torch 2.11 gives a traced subclass the storage that it shares with its inner tensor, and fails.
        is_traced = type(self.plain) is not torch.Tensor
        if is_traced and args and isinstance(args[0], torch.UntypedStorage) and args[0].device.type == "meta":
            return self
        return super().set_(*args, **kwargs)

    def as_subclass(self, kind: Any) -> Any:
        self.expose()
        return super().as_subclass(kind)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        self.expose()
        return copying.as_plain(self, self.plain).__dlpack__(*args, **kwargs)

    def tolist(self) -> Any:
        return self.detach().cpu().tolist() if type(self.plain) is torch.Tensor else self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return (self.detach().cpu() if force else self.plain).numpy(force=force)

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        contents = tensor_contents if type(self.plain) is torch.Tensor else f"size={tuple(self.shape)}"
        return super().__repr__(tensor_contents=contents)  # type: ignore[call-arg]

    def __format__(self, specification: str) -> str:
        return (
            format(self.item(), specification) if not self.dim() else object.__format__(self, specification)
        )

    def __copy__(self) -> torch.Tensor:
        return copying.as_plain(self, self.over(self.plain))

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        return copying.deep_copy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self.plain) is not torch.Tensor:
            # Or torch 2.11, which pickles a graph's inputs for its cache's key, would log a traceback.
            raise BypassAOTAutogradCache("a traced offloaded weight has no pickle")
        return copying.for_saving(self).__reduce_ex__(protocol)


@functools.cache
def watch_data_assignments() -> torch.library.Library:
    """After `plain.data = weight`, the plain tensor can write to the weight. Only this op tells of that."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    @hidden_from_dynamo
    def is_compatible(target: torch.Tensor, source: torch.Tensor) -> bool:
        is_aliased = isinstance(source, OffloadedTensor) and not isinstance(target, OffloadedTensor)
        if is_aliased:
            source.expose()  # type: ignore[attr-defined]
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, source)

    # Only calls with a subclass among their operands have this key.
    library = torch.library.Library("aten", "IMPL")
    library.impl(op, is_compatible, "PythonTLSSnapshot")
    return library


torch_higher_order.add_rules(OffloadedTensor)
ForkingPickler.register(OffloadedTensor, copying.for_another_process)
# As DTensor does. Or optimizers would choose other kernels than on the GPU, which round differently.
optimizer._foreach_supported_types.append(OffloadedTensor)
_foreach_utils._foreach_supported_types.append(OffloadedTensor)  # type: ignore[arg-type]
