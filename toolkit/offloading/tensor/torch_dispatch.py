"""Runs an op that has an offloaded operand: on an upload if it is a read that we know, and else in place."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass_type

from fxpasses.analysis.dialect.weights import ONCE, PART, REPEATED, UNKNOWN
from fxpasses.runtime import access, moves
from fxpasses.runtime.block import ANY_STREAM, Block, block_of, lent
from fxpasses.runtime.budget import Role
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.streams import rebuilt
from fxpasses.runtime.torch_storages import is_in_backward, tensor_count, view_of
from fxpasses.runtime.unknown_reads import WatchedUpload, is_worth_an_upload

from . import chosen_rows, copies, flat_vectors, gradient_ops, torch_traced
from .known_ops import NOTHING, OpFacts, facts_of_a_kernel
from .operands import map_values, values_in, written_arguments
from .torch_identity import (
    forget_plain,
    gain_class,
    is_offloaded,
    is_traced,
    past_our_class,
    plain_alias,
    set_data,
    tracking_versions,
    unwrapped,
)

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
facts_of = functools.cache(OpFacts)


@functools.cache
def _has_kernel(op: Any, key: Any) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), key
    )


def decomposed(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op that is made of others, such as `linear` under inference mode, where autograd is not there
    to take it apart. Returns NotImplemented for any other.
    """
    if not _has_kernel(op, _COMPOSITE) or _has_kernel(op, "CUDA"):
        return NotImplemented
    with nullcontext() if _has_kernel(op, "ADInplaceOrView") else tracking_versions():
        return op._op_dk(_COMPOSITE, *args, **kwargs)


def reading(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
    """Calls a function that only reads its tensors, with uploads of the offloaded ones."""
    return _Call(facts_of(aten.mm.default), list(tensors), []).run(function, tensors, {})


def launch(run: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the launch of a Triton kernel, which takes each address for that launch only."""
    tensors = values_in(torch.Tensor, (*args, *kwargs.values()))
    if not any(map(is_offloaded, tensors)) or torch_traced.is_tracing(tensors) or kwargs.get("warmup"):
        return run(kernel, *args, **kwargs)
    return _Call(facts_of_a_kernel(kernel.__name__), tensors, []).run(
        functools.partial(run, kernel), args, kwargs
    )


def dispatch(kind: Any, op: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if len(types) > 1 and any(
        not issubclass(each, kind) and is_traceable_wrapper_subclass_type(each) for each in types
    ):
        return NotImplemented  # a quantized weight, say, first takes itself apart
    if (result := decomposed(op, args, kwargs)) is not NotImplemented:
        return result
    facts = facts_of(op)
    if facts.is_view and op.namespace in ("aten", "prims") and isinstance(args[0], kind):
        if is_traced(args[0]):
            return torch_traced.view(op, facts, args, kwargs)
        with past_our_class():
            return map_values(torch.Tensor, gain_class, op(*args, **kwargs))
    tensors = values_in(torch.Tensor, (*args, *kwargs.values()))
    places = written_arguments(op)
    targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in places]
    written = values_in(kind, targets) if targets else []
    if torch_traced.is_tracing(tensor for tensor in tensors if isinstance(tensor, kind)):
        return torch_traced.run(kind, op, facts, args, kwargs, written)
    if op is aten._to_copy.default and (result := _downloaded(*args, **kwargs)) is not None:
        return result
    if facts.may_choose_rows and (result := chosen_rows.run(op, args, kwargs)) is not None:
        return result
    if facts.is_over_lists and _list_length(args) > 1 and "out" not in kwargs:
        return _run_on_each(op, args, kwargs)
    if op in gradient_ops.SHORTCUTS and (result := gradient_ops.run(op, args, kwargs)) is not NotImplemented:
        return result
    is_flat = not places and flat_vectors.makes_one(facts, tensors)
    if is_flat and (result := flat_vectors.made_on_the_host(op, tensors, args, kwargs)) is not None:
        return result
    if op is aten.record_stream.default:
        return record_stream(*args)
    if facts.reshapes:
        return _reshape(op, args, kwargs, tensors)
    try:
        result = (call := _Call(facts, tensors, written)).run(op, args, kwargs)
    except torch.OutOfMemoryError:
        # Only torch's own ops are known to allocate before they have any effect.
        if op.namespace != "aten" or not (
            call.source and giving_way.gives_more(call.source.budget, call.source.device)
        ):
            raise
        return dispatch(kind, op, types, args, kwargs)
    if call.source and not places and (facts.makes_copies or is_flat):
        return map_values(torch.Tensor, lambda each: copies.adopt_result(each, call.source), result)  # type: ignore[arg-type]
    if facts.may_make_a_weight and not places and (source := _weight_remade_by(tensors, result)):
        return map_values(
            torch.Tensor, lambda each: copies.adopt_result(each, source, is_a_step=True), result
        )
    return result


class _Call:
    """One eager call of an op, which is lent each block that it uses in place."""

    def __init__(self, facts: OpFacts, tensors: list[torch.Tensor], written: list[Any]) -> None:
        self._facts, self._written = facts, written
        self._access = facts.access_for(tensors)
        self._written_blocks = [block_of(tensor) for tensor in written]
        if written and self._access == ONCE:
            # An update's operands have just been written, so their uploads could not start ahead.
            self._access = PART
        if facts.name == "copy_" and any(
            each and not each.store.is_resident for each in self._written_blocks
        ):
            self._access = ONCE  # CUDA holds the host for a copy within host memory
        # The last block that it has read.
        self.source: Block | None = None
        # By the id of each operand that stands for a written tensor: both.
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # Each with its storage, which the op may take from its last tensor.
        self._lent: list[tuple[Block, torch.UntypedStorage]] = []
        self._staged: dict[Block, torch.Tensor] = {}
        self._watched: dict[Block, WatchedUpload] = {}
        self._has_uploads = False
        # Each block that is written in place, with the stream that does so and the tensors over it before.
        self._writes: dict[Block, tuple[int, int]] = {}

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            if self._facts.name.startswith("_cudnn_rnn") and args[3] is not None:
                # cuDNN reads only the flat buffer, of which the weights in this list are views.
                operands = [
                    [*map(unwrapped, arg)] if at == 1 else self._mapped(arg) for at, arg in enumerate(args)
                ]
            else:
                operands = self._mapped(list(args))
            result = op(*operands, **self._mapped(kwargs)) if kwargs else op(*operands)
            del operands
            result = self._finish(result)
        finally:
            for block, _ in self._lent:
                with block.device.lock:
                    # Only now, or an upload could be ordered in front of the write.
                    if block in self._writes:
                        access.note_write_on(block, self._writes[block][0])
                    block.take_back()
        for block, (stream_id, tensors_before) in self._writes.items():
            is_unknown = stream_id == ANY_STREAM and self._facts.could_keep_operands
            if is_unknown and tensor_count(block.storage) > tensors_before:
                block.note_plain_alias()
                self._facts.keeps_operands = True
        if self._writes and self._facts.keeps_operands is None:
            self._facts.keeps_operands = False
        return result

    def _store_changes(self) -> None:
        while self._watched:
            block, upload = self._watched.popitem()
            with block.device.lock:
                upload.store_changes()
            if self._facts.could_keep_operands and tensor_count(upload.storage) > 1:
                self._facts.keeps_operands = True
                raise RuntimeError(
                    f"{self._facts.name} has kept a view of the offloaded {block.name}, and that is of a "
                    "copy. Call it again, and it will get the weight itself"
                )

    def _finish(self, result: Any) -> Any:
        self._store_changes()
        if self._has_uploads and self.source:
            access.release_weights(self.source.store.device)
        for block, copy in self._staged.items():
            if self._access == UNKNOWN:
                # A collective writes on a stream of its own.
                block.device.synchronize()
            if copy.untyped_storage().nbytes() == block.nbytes:
                access.write_back(block, copy)
        if not self._stand_ins:
            return result
        stand_ins, self._stand_ins = self._stand_ins, {}
        for operand, tensor in stand_ins.values():
            if operand.shape != tensor.shape:  # an `out` that the op has resized
                set_data(tensor, operand)
        return map_values(torch.Tensor, lambda each: stand_ins.get(id(each), (each, each))[1], result)

    def _mapped(self, values: Any) -> Any:
        return map_values(torch.Tensor, self._operand, values)

    def _operand(self, tensor: Any) -> torch.Tensor:
        if is_offloaded(tensor):
            block = block_of(tensor)
        elif self._access == REPEATED and type(tensor) is torch.Tensor and tensor.layout == torch.strided:
            # C++ may have made it of a weight's storage.
            if (block := block_of(tensor)) is None:
                return tensor
        else:
            return tensor
        is_only_read = self._facts.only_reads_matrices and tensor.dim() > 1 and not self._written
        if block is None:
            operand = plain_alias(tensor)
        elif not is_only_read and (self._access == UNKNOWN or block in self._written_blocks):
            operand = self._for_writing(tensor, block)
        else:
            operand = self._for_reading(tensor, block, REPEATED if is_only_read else self._access)
        if self._written and any(tensor is each for each in self._written):
            self._stand_ins[id(operand)] = operand, tensor
        return operand

    def _lend(self, tensor: torch.Tensor, block: Block) -> torch.Tensor:
        block.lend()
        self._lent.append((block, block.storage))
        return plain_alias(tensor)

    def _for_reading(self, tensor: torch.Tensor, block: Block, how: str) -> torch.Tensor:
        self.source = block
        if not block.usage.is_trained and tensor.requires_grad and block.role is Role.WEIGHT:
            block.budget.note_trained(block.usage)
        with block.device.lock:
            if how != NOTHING and (upload := access.for_reading(tensor, block, how)) is not tensor:
                self._has_uploads = True
                return upload
            if how != NOTHING:
                access.note_read_in_place(block, self._facts.name, is_expected=self._facts.is_listed)
            if not block.store.is_addressable:
                return view_of(block.inner, tensor)  # for an op that needs only its layout
            return self._lend(tensor, block)

    def _may_get_an_upload(self, tensor: torch.Tensor, block: Block) -> bool:
        """For an op that we do not know. Its first call shows whether it keeps a view of an operand."""
        is_in_place = block in self._written_blocks or block in self._writes or block in self._staged
        keeps = self._facts.keeps_operands
        keeps_nothing = keeps is False or (keeps is None and not block.store.is_addressable)
        return keeps_nothing and not is_in_place and is_worth_an_upload(tensor, block)

    def _for_writing(self, tensor: torch.Tensor, block: Block) -> torch.Tensor:
        with block.device.lock:
            moves.make_plain(block)
            if block in self._watched or self._may_get_an_upload(tensor, block):
                self.source, self._has_uploads = block, True
                upload = self._watched[block] = self._watched.get(block) or WatchedUpload(block)
                return upload.view(tensor)
            if not block.store.is_addressable:
                if block not in self._staged:
                    self._staged[block] = access.staged(block)
                return view_of(self._staged[block].untyped_storage(), tensor)
            stream_id = access.use(block).stream_id
            if self._access == UNKNOWN:
                stream_id = ANY_STREAM
                access.note_read_in_place(
                    block, self._facts.name, is_expected=self._facts.name.startswith("c10d")
                )
            self._writes.setdefault(block, (stream_id, tensor_count(block.storage)))
            return self._lend(tensor, block)


def _weight_remade_by(operands: list[torch.Tensor], result: Any) -> Block | None:
    """Returns the block of the matrix of which the result is another version, as pruning makes one.

    A plain operand of its size would be an activation, and the result another.
    """
    made = result[0] if isinstance(result, tuple) else result
    if not isinstance(made, torch.Tensor) or made.dim() < 2 or is_in_backward():
        return None
    alike = [each for each in operands if each.shape == made.shape]
    return block_of(alike[0]) if alike and all(map(is_offloaded, alike)) else None


def _list_length(args: Sequence[Any]) -> int:
    return next(len(arg) for arg in args if isinstance(arg, (list, tuple)))


def _run_on_each(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
    """An optimizer's op over all the weights must not have all their results on the GPU at once."""
    results: list[torch.Tensor] = []
    for index in range(_list_length(args)):
        parts = [arg[index : index + 1] if isinstance(arg, (list, tuple)) else arg for arg in args]
        results += op(*parts, **kwargs) or []
    return results if op._schema.returns else None


def _reshape(op: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
    """Runs an op that gives a tensor another shape or another storage, on the tensor itself."""
    blocks = [(each, block) for each in tensors if is_offloaded(each) and (block := block_of(each))]
    with ExitStack() as loans:
        for tensor, block in blocks:
            if op.overloadpacket is aten.set_ and not is_offloaded(args[0]):
                access.share_plainly(block)
            elif facts_of(op).copies_to_reshape:
                moves.make_addressable(block, is_brief=True)
            access.use(block)
            loans.enter_context(lent([block]))
            block.disarm()
            forget_plain(tensor)
        with past_our_class():
            result = op(*args, **kwargs)
    if op is aten._cudnn_rnn_flatten_weight.default and blocks and type(result) is torch.Tensor:
        copies.adopt_result(result, blocks[0][1])
        for tensor in tensors if is_offloaded(result) else ():
            gain_class(tensor)
    for tensor, block in blocks:
        if block_of(tensor) is not block:
            copies.replace(block, tensor)
    return result


def record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """Before torch 2.14, its allocator does not know an armed storage."""
    if (block := block_of(tensor)) is None:
        return aten.record_stream.default(plain_alias(tensor), stream)
    with lent([block]):
        block.note_use(rebuilt(torch.Stream, stream))
        if block.store.is_resident:
            block.disarm()
            aten.record_stream.default(plain_alias(tensor), stream)


def _downloaded(tensor: Any, **options: Any) -> torch.Tensor | None:
    """A copy for the host need not cross the link twice."""
    block = block_of(tensor)
    is_for_the_host = options.get("device") == torch.device("cpu") and not options.get("non_blocking")
    if (
        block
        and not block.store.is_resident
        and is_for_the_host
        and options.get("dtype") in (None, tensor.dtype)
    ):
        return aten._to_copy.default(access.host_values(tensor, block), **options)
    return None
