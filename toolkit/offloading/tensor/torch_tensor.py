"""A real CUDA tensor whose memory may be the host's, and which is uploaded for the reads that gain from it.

Every op, kernel and collective is right on that memory as it is. This class adds the speed. It acts below
autograd, so what autograd saves for backward is this tensor, and not its upload.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

from fxpasses.passes.gather_experts import is_left_to_tracing
from fxpasses.runtime import access, moves
from fxpasses.runtime.block import block_of
from fxpasses.runtime.budget import Role
from fxpasses.runtime.torch_storages import storage_of, untraced, view_of

from . import copies, copying, torch_dispatch
from .companions import has_a_class_of_its_own
from .torch_identity import (
    BASE,
    forget_plain,
    gain_class,
    is_only_comparing_addresses,
    is_traced,
    lose_class,
    making_data_for,
    past_our_class,
    plain_alias,
    set_data,
    unwrapped,
)

# Whether a CUDA graph can hold a tensor's uploads, and whether a compiled graph can write to it.
Traits = tuple[bool, bool]


def hidden_from_dynamo(function: Any) -> Any:
    """Eager code between two compiled graphs may call it, and Dynamo would then compile it too."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def _alias(tensor: torch.Tensor, *, is_inner: bool) -> torch.Tensor:
    """Returns a plain tensor with this one's layout and version counter, over one of its block's storages."""
    alias = plain_alias(tensor)
    if block := block_of(alias):
        with making_data_for(alias):
            set_data(alias, view_of(block.inner, alias) if is_inner else block.view(alias))
    return alias


@hidden_from_dynamo
def inner_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Returns what a compiled graph gets: a plain tensor over the block's inner storage."""
    with untraced():
        return _alias(tensor, is_inner=True)


class OffloadedTensor(torch.Tensor):
    is_offloaded = True

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """Libraries make a weight's replacement with `type(weight)(data)`, and mean a parameter."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return torch_dispatch.dispatch(OffloadedTensor, op, types, args, kwargs or {})

    # To a compiler it is a wrapper of a plain tensor.

    plain = functools.cached_property(inner_alias)

    @staticmethod
    def wrapping(plain: torch.Tensor, traits: Traits) -> "OffloadedTensor":
        """Makes the offloaded tensor whose `plain` this is."""
        if type(plain) is torch.Tensor:
            return gain_class(_alias(plain, is_inner=False))
        layout = plain.shape, plain.stride(), plain.storage_offset()
        traced = torch.Tensor._make_wrapper_subclass(
            OffloadedTensor, *layout, dtype=plain.dtype, device=plain.device
        )
        vars(traced).update(plain=plain, _traced_traits=traits)
        return traced

    def view_like(self, plain: torch.Tensor) -> "OffloadedTensor":
        # A view is an inference tensor only if its base is one.
        with torch.inference_mode(torch.is_inference_mode_enabled() and self.is_inference()):
            return self.wrapping(plain, self.traits)

    @property
    def traits(self) -> Traits:
        """What a compiled graph may do with it. A model's weights all agree, so that its blocks share one."""
        if is_traced(self):
            return vars(self)["_traced_traits"]
        if (block := block_of(self)) is None:
            return True, True
        budget, is_compressed = block.budget, block.store.home.is_compressed
        is_pinned = not budget.uses_the_disk and block.store.payload.is_addressable
        may_be_compressed = budget.compresses and not (budget.trace.is_training and self.requires_grad)
        # A CUDA graph copies an input that is no parameter, straight from its address.
        can_be_captured = is_pinned and (isinstance(self, nn.Parameter) or not is_compressed)
        is_plain = not (is_compressed or (may_be_compressed and block.role is Role.WEIGHT))
        return can_be_captured, is_pinned and is_plain

    @property
    def can_be_captured(self) -> bool:
        return self.traits[0]

    @property
    def can_be_written_by_a_graph(self) -> bool:
        return self.traits[1]

    def __tensor_flatten__(self) -> tuple[list[str], Traits]:
        return ["plain"], self.traits

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], context: Traits, *layout: Any) -> Any:
        return OffloadedTensor.wrapping(inner["plain"], context)

    def _stable_hash_for_caching(self) -> str:
        layout = self.shape, self.stride(), self.storage_offset()
        traced_as = self.traits, is_left_to_tracing()
        return f"{layout} {self.dtype} {self.device} {self.requires_grad} {traced_as}"

    def _is_view(self) -> bool:
        # Dynamo would replay a subclass's view with its index as a symbol, on which it then cannot guard.
        return is_traced(self) and super()._is_view()

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        # torch 2.11 gives a traced subclass the storage that it shares with another, and fails.
        is_meta = args and isinstance(args[0], torch.UntypedStorage) and args[0].device.type == "meta"
        return self if is_meta and is_traced(self) else super().set_(*args, **kwargs)

    # What follows reaches a tensor without the dispatcher.

    @property  # type: ignore[override]
    @hidden_from_dynamo
    def data(self) -> torch.Tensor:
        return BASE.data.__get__(self)

    @data.setter
    @hidden_from_dynamo
    def data(self, value: torch.Tensor) -> None:
        block, value = block_of(self), unwrapped(value)
        if type(value) not in (torch.Tensor, nn.Parameter) or value.layout != torch.strided or value.is_meta:
            BASE.data.__set__(self, value)  # which torch may well refuse
            forget_plain(self)
            return
        set_data(self, value)
        if block and block is not block_of(self):
            copies.replace(block, self)
        if not value.is_cuda and self.is_leaf:
            lose_class(self)

    @property  # type: ignore[override]
    def grad(self) -> torch.Tensor | None:
        return BASE.grad.__get__(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        BASE.grad.__set__(self, value)
        if value is not None and not is_traced(self) and (block := block_of(self)):
            copies.keep_on_the_gpu(value, block)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @hidden_from_dynamo
    def data_ptr(self) -> int:
        if not is_traced(self) and (block := block_of(self)):
            if is_only_comparing_addresses():
                return self.plain.data_ptr()
            access.give_out(block)
        return BASE.data_ptr(self)

    @hidden_from_dynamo
    def const_data_ptr(self) -> int:
        return self.data_ptr()

    @hidden_from_dynamo
    def untyped_storage(self) -> torch.UntypedStorage:
        if not is_traced(self) and (block := block_of(self)):
            if is_only_comparing_addresses():
                return storage_of(self.plain)
            # Most callers only want its size, so this must not need room on the GPU.
            moves.make_addressable(block, may_use_the_gpu=False)
            access.use(block)
            block.note_plain_alias()
        return storage_of(self)

    def as_subclass(self, kind: Any) -> Any:
        if is_traced(self):
            return super().as_subclass(kind)
        with past_our_class():
            made = super().as_subclass(getattr(kind, "plain_class", kind))
        if made.is_leaf and has_a_class_of_its_own(made):
            return gain_class(made)
        if block := block_of(self):
            access.share_plainly(block)
        return made

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        self.data_ptr()
        return copying.as_plain(self, plain_alias(self)).__dlpack__(*args, **kwargs)

    def tolist(self) -> Any:
        return self.clone().tolist() if is_traced(self) else self.detach().cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return (self.detach().cpu() if force else unwrapped(self)).numpy(force=force)

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        contents = f"size={tuple(self.shape)}" if is_traced(self) else tensor_contents
        return super().__repr__(tensor_contents=contents)  # type: ignore[call-arg]

    def __format__(self, specification: str) -> str:
        return (
            format(self.item(), specification) if not self.dim() else object.__format__(self, specification)
        )

    def __copy__(self) -> torch.Tensor:
        return copying.as_plain(self, gain_class(plain_alias(self)))

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        return copying.deep_copy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if is_traced(self):
            # Or torch 2.11, which pickles a graph's inputs for its cache's key, would log a traceback.
            raise BypassAOTAutogradCache("a traced offloaded weight has no pickle")
        return copying.for_saving(self).__reduce_ex__(protocol)
