"""A limit on the GPU memory of some models' weights, and the count of what is held against it."""

import enum
import itertools
import logging
import weakref
from collections.abc import Callable
from typing import Any

from .planning.plan import Shares
from .trace import Trace, Usage

log = logging.getLogger("fxpasses.offload")
# A smaller tensor is not worth a page of host memory.
LEAST_BYTES = 4096
_WINDOWS_IN_THE_ROOM = 8
_SENT_FOR_EACH_REUSED = 3
_numbers = itertools.count()


class WeightBudgetWarning(RuntimeWarning):
    """The model needs more of its weights on the GPU at once than `max_weight_bytes` has room for."""


class Role(enum.IntEnum):
    """What a block is to the program."""

    # A parameter or a buffer, which a plan has placed.
    WEIGHT = 0
    GRADIENT = 1
    # Of an optimizer.
    STATE = 2
    # Made of weights, as a cast or a clone is. The oldest ones leave the GPU when newer ones need the room.
    COPY = 3


class Budget:
    """Each block under it holds it, so its limits last as long as any weight does."""

    def __init__(self, limit: int, pin_limit: int | None, compresses: bool) -> None:
        self.limit, self.pin_limit, self.compresses = limit, pin_limit, compresses
        self.number, self.trace = next(_numbers), Trace()
        self.shares = Shares()
        # For each role: how many blocks have it, and their bytes on the GPU.
        self.counts, self.held = [0] * len(Role), [0] * len(Role)
        # Of all its blocks, wherever they are.
        self.nbytes = 0
        self.blocks: weakref.WeakSet[Any] = weakref.WeakSet()
        self.expert_caches: weakref.WeakSet[Any] = weakref.WeakSet()
        # The reason for which a new plan is due. Empty if none is.
        self.why_outdated = ""
        self.uses_the_disk = False
        # Gives its `Offloader`, while any of its modules lives.
        self.offloader: Callable[[], Any] = lambda: None

    @property
    def is_in_force(self) -> bool:
        return bool(self.counts[Role.WEIGHT]) or self.offloader() is not None

    @property
    def cache_bytes(self) -> int:
        return sum(cache.nbytes for cache in self.expert_caches)

    @property
    def firm_bytes(self) -> int:
        """What it has on the GPU that is no upload."""
        return sum(self.held) + self.cache_bytes

    @property
    def free_bytes(self) -> int:
        """What neither a share nor a weight, a gradient or an optimizer has taken."""
        shares, held = self.shares, sum(self.held) - self.held[Role.COPY] + self.cache_bytes
        shared_out = max(shares.window, shares.room) + shares.workspace + shares.scratch + shares.unused
        return self.limit - shared_out - held

    @property
    def workspace_share(self) -> int:
        """Backward has three: for the gradient being made, for those leaving, and for weights' casts."""
        return self.shares.workspace // 3

    @property
    def room_for_copies(self) -> int:
        """They get what is free, and a share of the workspace or else half of the window."""
        has_a_share = self.shares.workspace > self.shares.window
        return max(self.free_bytes, 0) + (self.workspace_share if has_a_share else self.shares.window // 2)

    @property
    def window_left(self) -> int:
        """The part of the window that copies have not taken."""
        if not self.held[Role.COPY] or self.shares.workspace > self.shares.window:
            return self.shares.window
        return self.shares.window - max(self.held[Role.COPY] - max(self.free_bytes, 0), 0)

    def has_room_for(self, nbytes: int) -> bool:
        """Whether a gradient, or a tensor of an optimizer's state, may stay on the GPU."""
        return nbytes < LEAST_BYTES or nbytes <= self.free_bytes

    def set_limits(self, limit: int, pin_limit: int | None, compresses: bool) -> None:
        self.limit, self.pin_limit, self.compresses = limit, pin_limit, compresses
        self.outdate("the limits have changed")

    def outdate(self, reason: str) -> None:
        """Asks for a new plan, which the models' next call makes."""
        self.why_outdated = self.why_outdated or reason

    def divide(self, shares: Shares) -> None:
        """Takes the shares of a new plan."""
        self.shares, self.why_outdated = shares, ""

    def set_window(self, nbytes: int) -> None:
        """Within a plan, the window varies with the running part, and may take the room of caches."""
        self.shares = self.shares._replace(window=nbytes)

    def leave_unused(self, nbytes: int) -> None:
        """Keeps copies out of this much of it, until the next plan."""
        self.shares = self.shares._replace(unused=max(self.shares.unused, nbytes))
        self.outdate("a model is being loaded")

    def note_disk(self, is_used: bool) -> None:
        self.uses_the_disk = is_used

    def note_training(self) -> None:
        if not self.trace.is_training:
            self.trace.is_training = True
            self.outdate("training has begun")

    def note_trained(self, usage: Usage) -> None:
        """Notes that a weight requires a gradient, which it may not have at the last plan."""
        if not usage.is_trained:
            usage.is_trained = True
            self.outdate(f"{usage.name} is now trained")

    def note_reuse(self, nbytes: int) -> None:
        """Notes that backward has uploaded a weight twice, as it would not with a window of this size."""
        # So much more travels in forward too, so it pays only if that is little.
        sent = self.trace.uploaded_bytes
        if self.trace.least_window < nbytes <= min(self.limit // 4, sent // _SENT_FOR_EACH_REUSED):
            self.trace.least_window = nbytes
            if not self.shares.room:
                self.outdate(f"backward reads weights again after {nbytes:,} bytes")

    def expect_graphs(self) -> None:
        """Asks for resident weights now, since no plan comes between a graph's warm-up and capture."""
        if self.shares.room and not self.trace.is_in_graphs:
            self.trace.is_in_graphs = True
            self.outdate("a model is compiled for CUDA graphs")

    def note_graph(self, *, keeps_uploads: bool) -> None:
        """Ends the retaining of uploads, since a replay tells nobody which part runs.

        Unless the graph `keeps_uploads` that are retained, all the matrices travel until the next plan.
        """
        self.trace.is_in_graphs = True
        if room := self.shares.room:
            window = max(self.shares.window, 0 if keeps_uploads else room // _WINDOWS_IN_THE_ROOM)
            self.shares = self.shares._replace(room=0, window=window)
            self.outdate("a CUDA graph uses a part")
