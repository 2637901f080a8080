"""Lists a model's weights by their memory, and sorts them by how a step reads them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from fxpasses.analysis.dialect.experts import MOST_EXPERTS
from fxpasses.runtime import moves, torch_structs
from fxpasses.runtime.block import SMALL_BYTES, Address, Block, block_of
from fxpasses.runtime.budget import Budget
from fxpasses.runtime.cache.experts.cache import can_cache_on
from fxpasses.runtime.device import Device
from fxpasses.runtime.planning.compression import USUAL_SHARE
from fxpasses.runtime.planning.items import Home, Item, Kind
from fxpasses.runtime.planning.residents import cache_table_bytes
from fxpasses.runtime.stores.compression.codec import BLOCK_BYTES
from fxpasses.runtime.torch_storages import storage_of, tensor_count
from fxpasses.runtime.trace import Part, Usage

from .tensor.companions import companions_in
from .tensor.torch_identity import is_ordinary
from .tensor.torch_packed import PackedWeight
from .tensor.torch_subclasses import parts_of

# A matrix counts as small beside one that is this many times its size.
_MUCH_LARGER = 8
# Trainable weights that take no more than this share of the budget, such as adapters, stay on the GPU.
_ADAPTERS_SHARE = 0.25
# Of an expert's matrix. A weight with a shorter side is more likely a convolution's, or a scale.
_LEAST_SIDE = 8


class Slot(NamedTuple):
    """One place where a module holds a parameter, a buffer or a companion of one."""

    module: nn.Module
    path: str
    name: str
    tensor: torch.Tensor

    @property
    def full_name(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    named = (*module._parameters.items(), *module._buffers.items())
    return {name: tensor for name, tensor in named if tensor is not None} | companions_in(module)


def slots_of(model: nn.Module) -> list[Slot]:
    return [
        Slot(module, path, name, tensor)
        for path, module in model.named_modules()
        for name, tensor in own_tensors(module).items()
    ]


def have_guards_look_again(module: nn.Module) -> None:
    """For a module whose tensors have changed class. Dynamo checks none in a table that is unchanged."""
    for table in (module._parameters, module._buffers):
        # In one call, so that no other thread sees the gap.
        table.update([pair for name, tensor in table.items() for pair in ((name, None), (name, tensor))])  # type: ignore[misc]


def tensors_in(model: nn.Module) -> list[torch.Tensor]:
    """Its parameters and buffers, with the parts of a quantized one in its place."""
    return [part for slot in slots_of(model) for part in parts_of(slot.tensor)]


def packed_weights(slots: list[Slot]) -> list[PackedWeight]:
    return [
        *{id(each.tensor): each.tensor for each in slots if isinstance(each.tensor, PackedWeight)}.values()
    ]


@dataclass(eq=False)
class Entry:
    """One storage on the GPU, or one tensor on the CPU, since `to` parts tensors that share memory."""

    nbytes: int
    slots: list[Slot] = field(default_factory=list)
    # Those over it. Each is a slot's tensor, or a part of one, as a quantized weight's scale is.
    tensors: list[torch.Tensor] = field(default_factory=list)
    kind: Kind = Kind.MATRIX
    # Of a stack.
    expert_count: int = 0
    part: Part | None = None

    @property
    def is_on_the_cpu(self) -> bool:
        return self.tensors[0].is_cpu

    @property
    def block(self) -> Block | None:
        return None if self.kind is Kind.FIXED else block_of(self.tensors[0])

    @property
    def usage(self) -> Usage:
        return block.usage if (block := self.block) else _UNUSED

    @property
    def name(self) -> str:
        return self.slots[0].full_name

    @property
    def is_trained(self) -> bool:
        return self.usage.is_trained or any(slot.tensor.requires_grad for slot in self.slots)

    @property
    def home(self) -> Home:
        return block.store.home if (block := self.block) else Home("gpu")

    @property
    def is_watched(self) -> bool:
        """Whether all the tensors over it have our class, or can be given it."""
        block = self.block
        return block is None or block.streams is not None or tensor_count(block.storage) <= len(self.tensors)


_UNUSED = Usage()


def item_of(entry: Entry, budget: Budget, device: Device) -> Item:
    """Describes the weight to the planner."""
    block, part = entry.block, entry.part
    stored = block.store.payload.nbytes if block and block.store.home.is_compressed else 0
    item = Item(
        entry.nbytes,
        entry.kind,
        entry.expert_count,
        entry.is_trained,
        part=id(part) if part else None,
        is_hot=part is None or part.is_hot,
        is_looked_up=any(isinstance(slot.module, nn.Embedding) for slot in entry.slots),
        # Mostly the same before and after, so that compressing changes no plan.
        compressed_bytes=max(int(USUAL_SHARE * entry.nbytes), stored),
        why_plain=why_plain(entry, budget, device) if budget.compresses else "",
        is_resident=block is not None and block.store.is_resident,
    )
    if not (reason := why_it_stays(entry)):
        return item
    if entry.home.place == "gpu":
        item = item._replace(nbytes=stored or entry.nbytes, kind=Kind.FIXED)
    return item._replace(stays=entry.home, why_it_stays=reason)


def why_it_stays(entry: Entry) -> str:
    """Returns the reason for which the weight cannot move. Empty if it can, or is small and stays anyway."""
    if entry.kind is Kind.FIXED:
        return "it is sparse, or of a class that cannot be offloaded"
    if (block := entry.block) is None or (entry.kind is Kind.SMALL and block.store.is_resident):
        return ""
    return block.address.value or "an op is using it" * (not block.can_move)


def why_plain(entry: Entry, budget: Budget, device: Device) -> str:
    """Returns the reason for which the weight cannot be compressed. Empty if it can."""
    block, dtypes = entry.block, {tensor.dtype for tensor in entry.tensors}
    if dtypes != {torch.bfloat16}:
        return f"{entry.tensors[0].dtype} does not pay"
    if entry.kind is Kind.SMALL:
        return "it is small"
    if entry.usage.why_plain or (block and block.address is Address.GIVEN_OUT) or not entry.is_watched:
        return entry.usage.why_plain or moves.USED_OTHERWISE
    if why_it_stays(entry) or not torch_structs.are_known():
        return "it cannot move"
    if budget.trace.is_training and entry.is_trained:
        return "it is trained"
    if not all(isinstance(tensor, nn.Parameter) for tensor in entry.tensors):
        return "it is no parameter"
    if any(isinstance(slot.module, nn.EmbeddingBag) for slot in entry.slots):
        return "its reader takes rows in place"
    if entry.expert_count and entry.nbytes % (entry.expert_count * BLOCK_BYTES):
        return f"an expert is no multiple of {BLOCK_BYTES:,} bytes"
    return "" if moves.can_compress_on(device) else "Triton cannot run here"


def entries_of(slots: list[Slot], device: Device, budget: int, *, with_cpu: bool = False) -> list[Entry]:
    """Returns those on the device, and with `with_cpu` those yet to come, in the order of the slots."""
    found: dict[int, Entry] = {}
    for slot in slots:
        for part in parts_of(slot.tensor):
            if nn.parameter.is_lazy(part) or not (
                part.device == device.torch_device or (with_cpu and part.is_cpu)
            ):
                continue
            if is_ordinary(part) and part.is_cuda:
                key, nbytes = storage_of(part)._cdata, storage_of(part).nbytes()
            else:
                key, nbytes = id(part), _bytes_of(part)
            entry = found.setdefault(key, Entry(nbytes))
            entry.slots.append(slot)
            entry.tensors += [part] * all(part is not other for other in entry.tensors)
    entries = [entry for entry in found.values() if entry.nbytes]
    for entry in entries:
        entry.kind = Kind.MATRIX if all(map(is_ordinary, entry.tensors)) else Kind.FIXED
    largest = max((entry.nbytes for entry in entries), default=0)
    has_adapters = sum(entry.nbytes for entry in entries if entry.is_trained) <= _ADAPTERS_SHARE * budget
    fits = sum(entry.nbytes for entry in entries) <= budget
    for entry in entries:
        entry.kind = _kind_of(entry, largest, has_adapters)
        is_read_in_part = entry.kind in (Kind.MATRIX, Kind.TABLE) and (count := _expert_count(entry))
        if is_read_in_part and not fits and can_cache_on(device):
            entry.kind, entry.expert_count = Kind.STACK, count
    return entries


def _bytes_of(tensor: torch.Tensor) -> int:
    if tensor.layout == torch.strided:
        return tensor.numel() * tensor.itemsize
    return tensor._nnz() * (tensor.itemsize + tensor.dim() * torch.int64.itemsize)


def _kind_of(entry: Entry, largest: int, has_adapters: bool) -> Kind:
    if entry.kind is Kind.FIXED:
        return Kind.FIXED
    is_vector = sum(size > 1 for size in entry.tensors[0].shape) <= 1 and len(entry.tensors) == 1
    is_minor = entry.nbytes * _MUCH_LARGER <= largest or (is_vector and entry.nbytes < largest)
    is_looked_up = all(isinstance(slot.module, (nn.Embedding, nn.EmbeddingBag)) for slot in entry.slots)
    # A quantized model's embedding requires a gradient only because nobody has frozen it.
    is_an_adapter = has_adapters and entry.is_trained and (is_minor or not is_looked_up)
    if (entry.nbytes <= SMALL_BYTES and is_minor) or is_an_adapter:
        return Kind.SMALL
    return Kind.TABLE if is_looked_up and not entry.usage.is_read_by_a_matmul else Kind.MATRIX


def _expert_count(entry: Entry) -> int:
    """As its reads have shown, or until then as its shape suggests. 0 for what is no stack of experts."""
    tensor, usage = entry.tensors[0], entry.usage
    if usage.expert_count or usage.is_read_whole:
        return usage.expert_count
    # Packed experts have more dimensions.
    is_stack = tensor.dim() == 3 or (tensor.dim() > 3 and not tensor.is_floating_point())
    if not is_stack or any(hasattr(slot.module, "kernel_size") for slot in entry.slots):
        return 0
    count, has_matrices = tensor.shape[0], sum(size >= _LEAST_SIDE for size in tensor.shape[1:]) > 1
    are_apart = count * tensor.stride(0) * tensor.itemsize == entry.nbytes
    return count if has_matrices and are_apart and 1 < count <= MOST_EXPERTS else 0


def refuse_a_budget_too_small(entries: list[Entry], budget: int) -> None:
    """There must be room for what cannot move, and for any one matrix or expert with its layer's vectors."""
    if sum(entry.nbytes for entry in entries) <= budget:
        return
    fixed = [entry for entry in entries if entry.kind is Kind.FIXED]
    vectors: dict[str, int] = {}
    for entry in entries:
        if entry.kind is Kind.SMALL:
            vectors[entry.slots[0].path] = vectors.get(entry.slots[0].path, 0) + entry.nbytes
    # cuDNN may have joined several weights in one storage.
    layers = [
        (
            min(each.nbytes, max(map(_bytes_of, each.tensors))) // (each.expert_count or 1)
            + vectors.get(each.slots[0].path, 0),
            each.slots[0],
        )
        for each in entries
        if each.kind in (Kind.MATRIX, Kind.STACK)
    ]
    needed, slot = max(layers, key=lambda layer: layer[0], default=(0, None))
    needed += sum(cache_table_bytes(entry.expert_count) for entry in entries if entry.expert_count)
    if budget >= (least := needed + sum(entry.nbytes for entry in fixed)):
        return
    reasons = [f"the layer {slot.path or type(slot.module).__name__} takes {needed:,}"] if slot else []
    if fixed:
        tensor = fixed[0].tensors[0]
        kind = type(tensor).__name__ if tensor.layout == torch.strided else f"{tensor.layout} tensor"
        reasons.append(f"weights such as {fixed[0].name}, a {kind}, cannot be offloaded")
    raise ValueError(
        f"max_weight_bytes is {budget:,}, and must be at least {least:,}: {', and '.join(reasons)}"
    )


def refuse_sharded(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if getattr(module, "_is_fsdp_managed_module", False):
            where = f"the module {path}" if path else "the model"
            raise ValueError(
                f"{where} is sharded by FSDP, which places its weights itself. "
                "Use FSDP2's CPUOffloadPolicy, or fxpasses.offload with DDP"
            )
