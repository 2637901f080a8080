"""What the runtime knows of each offloaded model, and of each storage that belongs to one."""

import itertools
import math
import warnings
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from .compression_choice import Compression
from .extensions import has_torch_extension
from .host_memory import HostMemory
from .residency import Part, Residency

_ATTRIBUTE = "_fxpasses_weight"
# Orders writes and uploads on the host's side.
ticks = itertools.count()
# Reading a smaller weight in place costs no time to speak of.
_LARGE_BYTES = 2**20
# Fewer may be no part of the model's step, as a checksum is not.
_WHOLE_READS = 3
# A smaller tensor is not worth a page of host memory.
LEAST_BYTES = 4096
_WINDOWS_IN_THE_ROOM = 8


class WeightBudgetWarning(RuntimeWarning):
    """The model needs more of its weights on the GPU at once than `max_weight_bytes` has room for."""


class Norm(NamedTuple):
    """Of a gradient, from before it left the GPU."""

    taken_by: Callable[[torch.Tensor], torch.Tensor]
    strides: tuple[int, ...]
    value: torch.Tensor


class Cache(Protocol):
    """What the rest of the runtime needs of an `ExpertCache`."""

    expert_count: int
    is_captured: bool

    @property
    def nbytes(self) -> int: ...

    @property
    def slot_count(self) -> int: ...

    def counted_bytes(self) -> tuple[int, int]: ...

    def resize(self, slot_count: int) -> None: ...

    def forget(self, *, for_good: bool = False) -> None: ...

    def follow(self, weight: "Weight") -> None: ...


class Budget:
    """The GPU memory that the weights of one or several models may take, and how it is being used."""

    def __init__(
        self, limit: int, pin_limit: int | None = None, window: int = 0, compresses: bool = False
    ) -> None:
        self.limit, self.pin_limit = limit, pin_limit
        # None unless its weights may be compressed. And the part of the limit that is for expanding them.
        self.compression, self.scratch = Compression() if compresses else None, 0
        # The part of the limit that is for uploads, and the most that they have been seen to need at once.
        self.window, self.least_window = window, 0
        # The part that is for gradients on their way and for updates, and the most that one update needs.
        self.workspace = self.least_workspace = 0
        # Of the weights on the GPU, and of the gradients and optimizer state that have found room there.
        self.resident_bytes = self.kept_bytes = 0
        # An optimizer or a gradient has been seen. And the last call, if any, could have led to a gradient.
        self.is_training, self.may_train = False, True
        # The limit may not hold all that training takes.
        self.is_tight = False
        # Computes the norm that the program last took of a gradient in host memory.
        self.wanted_norm: Callable[[torch.Tensor], torch.Tensor] | None = None
        self.caches: weakref.WeakSet[Cache] = weakref.WeakSet()
        # A weight has been read in another way than its placement expected.
        self.is_outdated = False
        # False if some of the model's host memory is not pinned.
        self.is_pinned = True
        # The tensors on the GPU that no placement has put there, such as a weight's clone, oldest first.
        self.unplaced: deque[weakref.ref[Weight]] = deque()
        # By its size: the host memory of gradients and copies that are gone, which the next ones take.
        self.spare: dict[int, list[HostMemory]] = defaultdict(list)
        # For each op that read a weight over the link, how often it did so to each weight.
        self.reads_in_place: dict[str, Counter[str]] = defaultdict(Counter)
        # Of what keeps each model under this budget, for as long as the model lives.
        self.keeper_references: list[weakref.ref[Any]] = []
        self.residency = Residency()
        # A CUDA graph uses its weights or may come to, and a replay does so with no word to us.
        self.is_in_graphs = False

    def __reduce__(self) -> Any:
        return Budget, (self.limit, self.pin_limit, self.window, self.compression is not None)

    @property
    def keepers(self) -> list[Any]:
        keepers = (reference() for reference in self.keeper_references)
        return [keeper for keeper in keepers if keeper is not None and keeper.model is not None]

    @property
    def sees_all_writes(self) -> bool:
        """Whether an upload of a trusted weight stays right until we hear of a write."""
        return not (self.is_in_graphs or has_torch_extension())

    @property
    def cache_bytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches)

    @property
    def free_bytes(self) -> int:
        held = self.resident_bytes + self.cache_bytes + self.kept_bytes
        return self.limit - max(self.window, self.residency.room) - self.workspace - self.scratch - held

    @property
    def workspace_share(self) -> int:
        """Backward has three: for the gradient being made, for those leaving, and for weights' casts."""
        return self.workspace // 3

    @property
    def room_for_copies(self) -> int:
        """For the casts and clones of weights that no placement has put on the GPU."""
        return max(self.free_bytes, self.workspace_share if self.workspace > self.window else self.window)

    def note_graph(self) -> None:
        self.is_in_graphs = True
        self.stop_following()

    def stop_following(self) -> None:
        """Retains no more uploads. Until the next placement, all the matrices travel."""
        if self.residency.room:
            self.window, self.is_outdated = (
                max(self.window, self.residency.room // _WINDOWS_IN_THE_ROOM),
                True,
            )
            self.residency.start_over(0)

    def note_training(self) -> None:
        self.is_outdated |= not self.is_training
        self.is_training = self.may_train = True

    def has_room_for(self, nbytes: int) -> bool:
        """Whether a gradient, or a tensor of an optimizer's state, may stay on the GPU."""
        return nbytes < LEAST_BYTES or nbytes <= self.free_bytes

    def keep(self, tensor: torch.Tensor) -> None:
        """Counts such a tensor for as long as it lives."""
        weight = weight_of(tensor) or Weight(torch.Tensor.untyped_storage(tensor), self)
        if not (weight.is_kept or weight.name):
            weight.is_kept = True
            weight.budget.kept_bytes += weight.nbytes

    def widen_window(self, nbytes: int) -> None:
        """Takes the room from the caches of experts, which unlike weights can go in the middle of a call."""
        for cache in list(self.caches):
            if self.window < nbytes and not cache.is_captured:
                before = cache.nbytes
                cache.resize(0)
                self.window += before - cache.nbytes
                self.is_outdated = True


class Weight:
    """One storage of a weight, or of a gradient or a copy of one. It lives as long as that storage."""

    def __init__(self, storage: torch.UntypedStorage, budget: Budget, host: HostMemory | None = None) -> None:
        self.budget, self.nbytes = budget, storage.nbytes()
        # None if it is in the GPU's own memory.
        self.host = host
        # A placement has put it where it is, and has given it this name. Else empty.
        self.name = ""
        # It tells this weight from all others, also from those that are gone.
        self.number = next(ticks)
        # The part of a pipeline that it belongs to, if its budget has several.
        self.part: Part | None = None
        # The offloaded tensors over it that are no parameters, by their ids.
        self.views: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        # Its place in the order of first reads.
        self.turn: int | None = None
        # The fence that an upload must not pass: the stream and the tick of the last write.
        self.last_write: tuple[int, float] | None = None
        # The end of the download or the update that it takes part in, if that is on a stream of ours.
        self.landing: torch.Event | None = None
        self.is_a_gradient = self.is_kept = False
        # Of a gradient in host memory: the scaling that it still lacks, which its next user applies.
        self.scaling: Callable[[torch.Tensor], Any] | None = None
        self.norm: Norm | None = None
        # The streams that have used it, by their ids. None if others may have too.
        self.streams: dict[int, torch.Stream] | None = None
        # A CUDA graph has its address, so it must never move.
        self.is_captured = False
        # Somebody has taken its address, so only a new placement may move it.
        self.is_exposed = False
        # False once such code may have kept the address, so that no copy of the weight can be reused.
        self.is_trusted = True
        self.is_read_by_a_matmul = False
        # The reason for which it must not be compressed, if one has turned up.
        self.why_plain = ""
        # How many experts it holds, if a read has chosen among them. And the reads of all of it before that.
        self.expert_count = self.whole_reads = 0
        self.cache: Cache | None = None
        # Of its tensor, at the model's last call.
        self.version = 0
        # If it is an exact cast of a weight, what `casts` needs to undo that.
        self.cast_from: Any = None
        # Gives the CPU storage that stands for it in a pickle that is being written.
        self.saved_as: Callable[[], torch.UntypedStorage | None] = lambda: None
        setattr(storage, _ATTRIBUTE, self)

    @property
    def is_addressable(self) -> bool:
        return self.host is None or self.host.device_address is not None

    @property
    def payload(self) -> "Weight | None":
        """That which holds its bytes, if it is compressed."""
        return None if self.host is None or self.host.payload is None else weight_of(self.host.payload)

    def place(self, budget: Budget, name: str) -> None:
        """Counts it as that weight of the budget's model. With no name, it no longer counts as one."""
        if self.host is None:
            self._uncount()
            budget.resident_bytes += self.nbytes if name else 0
        budget.is_in_graphs |= self.budget.is_in_graphs
        if payload := self.payload:
            payload.place(budget, name)
        if self.cache:
            self.budget.caches.discard(self.cache)
            budget.caches.add(self.cache)
        self.budget, self.name, self.turn, self.streams, self.part = budget, name, None, None, None
        self.cast_from = None

    def _uncount(self) -> None:
        self.budget.resident_bytes -= self.nbytes if self.name else 0
        self.budget.kept_bytes -= self.nbytes if self.is_kept else 0
        self.is_kept = False

    def note_graph(self) -> None:
        self.budget.note_graph()
        if part := (self.payload or self).part or self.part:
            part.is_in_graphs = True

    def note_write(self, stream: torch.Stream) -> None:
        """For a write that has been queued on the stream."""
        self.norm = None
        if self.host:
            self.host.note_write()
        if self.last_write is None or self.last_write[1] != math.inf:
            self.last_write = stream.stream_id, next(ticks)
        if self.cache:
            self.cache.forget()

    def note_unseen_write(self, *, may_recur: bool = True) -> None:
        """For a write that may come on any stream before the next read, and with `may_recur` later too."""
        self.last_write, self.is_exposed, self.norm = (0, math.inf), True, None
        if self.host:
            self.host.note_write()
        if may_recur and self.is_trusted:
            self.is_trusted = False
            if self.cache:
                self.cache.forget(for_good=True)

    @property
    def is_read_whole(self) -> bool:
        """Whether a weight with the shape of a stack of experts has turned out to be none."""
        return not self.expert_count and self.whole_reads >= _WHOLE_READS

    def note_whole_read(self) -> None:
        self.whole_reads += 1
        self.budget.is_outdated |= self.cache is not None and self.whole_reads == _WHOLE_READS

    def note_read_in_place(self, reader: str, *, is_expected: bool) -> None:
        """Counts a read over the link for the report, and warns of one that keeps slowing the model down."""
        if not (self.host and self.name):
            return
        counts = self.budget.reads_in_place[reader]
        counts[self.name] += 1
        if counts[self.name] == 2 and self.nbytes >= _LARGE_BYTES and not is_expected:
            message = (
                f"{reader} reads offloaded weights in place, over the link. That is slow if it reads them "
                "as a matmul does: give it weight.clone(). fxpasses.placement(model) lists the weights"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def __del__(self) -> None:
        if self.host is None:
            self._uncount()
        elif self.streams is not None and self.budget.keepers and not self.is_captured:
            self.host.earlier_streams = list(self.streams.values())
            self.budget.spare[self.nbytes].append(self.host)


def weight_of(tensor: torch.Tensor) -> Weight | None:
    """None for a tensor that has nothing to do with an offloaded model."""
    return getattr(torch.Tensor.untyped_storage(tensor), _ATTRIBUTE, None)


def weight_in(storage: torch.UntypedStorage) -> Weight | None:
    return getattr(storage, _ATTRIBUTE, None)
