"""Lists a model's weights by their memory, and sorts them by how a step reads them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from fxpasses.analysis.dialect.experts import MOST_EXPERTS
from fxpasses.runtime.compression_choice import USUAL_SHARE
from fxpasses.runtime.experts.cache import can_cache_on
from fxpasses.runtime.placement import Item, Kind, cache_table_bytes
from fxpasses.runtime.residency import Part
from fxpasses.runtime.weights import Weight, weight_of

from .gguf_weights import is_gguf
from .moving import storage_of
from .torch_identity import is_offloaded
from .torch_subclasses import parts_of

# Up to this size, an upload costs more in latency than in bytes.
SMALL_BYTES = 2**18
# A matrix counts as small beside one that is this many times its size.
_MUCH_LARGER = 8
# Trainable weights that take no more than this share of the budget, such as adapters, stay on the GPU.
_ADAPTERS_SHARE = 0.25
# Of an expert's matrix. A weight with a shorter side is more likely a convolution's, or a scale.
_LEAST_SIDE = 8


class Slot(NamedTuple):
    """One place where a module holds a parameter or a buffer."""

    module: nn.Module
    path: str
    name: str
    tensor: torch.Tensor

    @property
    def full_name(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")


def slots_of(model: nn.Module) -> list[Slot]:
    return [
        Slot(module, path, name, tensor)
        for path, module in model.named_modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    ]


def tensors_in(model: nn.Module) -> list[torch.Tensor]:
    """Its parameters and buffers, with the parts of a quantized one in its place."""
    return [part for slot in slots_of(model) for part in parts_of(slot.tensor)]


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it can be offloaded. A sparse one, or one of a class of its own, lives on the GPU."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) or is_offloaded(tensor) or is_gguf(tensor)
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_plain and is_dense and tensor.is_leaf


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
    # The plan has it compressed wherever it is, and so counts fewer bytes for it.
    is_packed: bool = False

    @property
    def weight(self) -> Weight | None:
        return None if self.kind is Kind.FIXED else weight_of(self.tensors[0])

    @property
    def stored(self) -> Weight | None:
        """That which holds its bytes: its payload if it is compressed."""
        return (weight := self.weight) and (weight.payload or weight)

    @property
    def compressed_bytes(self) -> int:
        """For planning. It is mostly the same before and after, so that compressing changes no plan."""
        payload = self.weight and self.weight.payload
        return max(int(USUAL_SHARE * self.nbytes), payload.nbytes if payload else 0)

    @property
    def pinned_bytes(self) -> int:
        host = self.stored and self.stored.host
        return host.page_bytes if host and host.is_pinned else 0

    @property
    def is_hot(self) -> bool:
        return self.part is None or self.part.is_hot

    @property
    def name(self) -> str:
        return self.slots[0].full_name

    @property
    def is_trained(self) -> bool:
        return any(slot.tensor.requires_grad for slot in self.slots)

    @property
    def item(self) -> Item:
        return Item(self.compressed_bytes if self.is_packed else self.nbytes, self.kind, self.expert_count)


def entries_of(model: nn.Module, device: torch.device, budget: int, *, with_cpu: bool = False) -> list[Entry]:
    """Those on the device, and with `with_cpu` those yet to come, in the order of the model's modules."""
    found: dict[int, Entry] = {}
    for slot in slots_of(model):
        for part in parts_of(slot.tensor):
            if nn.parameter.is_lazy(part) or not (part.device == device or (with_cpu and part.is_cpu)):
                continue
            if is_ordinary(part) and part.is_cuda:
                key, nbytes = storage_of(part)._cdata, storage_of(part).nbytes()
            else:
                key, nbytes = id(part), _bytes_of(part)
            entry = found.setdefault(key, Entry(nbytes))
            entry.slots.append(slot)
            entry.tensors += [part] * all(part is not other for other in entry.tensors)
    entries = [entry for entry in found.values() if entry.nbytes]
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
    if not all(map(is_ordinary, entry.tensors)):
        return Kind.FIXED
    is_vector = sum(size > 1 for size in entry.tensors[0].shape) <= 1 and len(entry.tensors) == 1
    is_minor = entry.nbytes * _MUCH_LARGER <= largest or (is_vector and entry.nbytes < largest)
    if (entry.nbytes <= SMALL_BYTES and is_minor) or (has_adapters and entry.is_trained):
        return Kind.SMALL
    weight = weight_of(entry.tensors[0])
    is_looked_up = all(isinstance(slot.module, (nn.Embedding, nn.EmbeddingBag)) for slot in entry.slots)
    return Kind.TABLE if is_looked_up and not (weight and weight.is_read_by_a_matmul) else Kind.MATRIX


def _expert_count(entry: Entry) -> int:
    """As its reads have shown, or until then as its shape suggests. 0 for what is no stack of experts."""
    tensor, weight = entry.tensors[0], weight_of(entry.tensors[0])
    if weight and (weight.expert_count or weight.is_read_whole):
        return weight.expert_count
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
    layers = [
        (each.nbytes // (each.expert_count or 1) + vectors.get(each.slots[0].path, 0), each.slots[0])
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
