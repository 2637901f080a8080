"""`Block`: the one record of a storage, for its whole life.

A block is a storage of a weight, of a gradient, of an optimizer's state or of a copy of one of those.

- Its **store** is where its bytes are. A move points the storage at another store, and changes nothing else.
- Its **address** is private, given out or captured. Only a private block moves.
- Its **version** changes with each write that is seen. A tripwire tells of all the others: whoever asks for
  the writable address, but for an op that it has been **lent** to, is taken to keep it.
- Its **inner storage** is a second one at the same address, with no tripwire. Compiled graphs get that.

Only the methods here change a block. The caller holds the device's lock.
"""

import enum
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from . import torch_structs
from .budget import Budget, Role, log
from .device import Device
from .graphs import Graph
from .stores.gpu import GpuStore
from .stores.store import Store, Streams
from .torch_storages import has_storage, storage_of, tensor_count, view_of
from .trace import Usage

_BLOCK, _OUTER = "_fxpasses_block", "_fxpasses_outer"
# Orders writes and uploads on the host's side.
ticks = itertools.count(1)
# Stands for the stream of a write that may come on any stream, up to the next read.
ANY_STREAM = -1
# A resident weight up to this size is not missed by the plan when it goes.
SMALL_BYTES = 2**18
_BARRED = (
    "this offloaded tensor is compressed, on disk or not mapped, so it has no address that native code could "
    "use. Pass its clone(), or call its data_ptr() first"
)


class Address(enum.Enum):
    """Who may hold a block's address. Each value is the reason for which the block then cannot move."""

    PRIVATE = ""
    # It was on the GPU before we met it. It turns private once only tensors that we know are over it.
    UNPROVEN = "tensors from outside the model share its memory, and may have given out its address"
    # For good. No copy of the block is trusted, and no upload of it starts ahead of its reader.
    GIVEN_OUT = "its address has been given out"
    # For as long as the graph lives.
    CAPTURED = "a CUDA graph has its address"


class Copy(Protocol):
    """A copy of some of a block's bytes that kernels keep track of, as a cache of experts is."""

    def forget(self, *, for_good: bool = False) -> None: ...


class Block:
    # Called when native code asks for the address of a block that has none. `moves` sets it.
    on_request: Callable[["Block"], None]

    def __init__(
        self, storage: torch.UntypedStorage, store: Store, device: Device, budget: Budget, role: Role
    ) -> None:
        """Use `over` or `adopt`. The storage holds the block, which holds neither of its storages."""
        self.device, self.budget, self.role, self.store = device, budget, role, store
        self.number = self.version = next(ticks)
        # The id of the stream whose write the copy stream may still be in front of.
        self.last_writer: int | None = None
        # None if tensors that are not of our class are over it, whose uses nobody sees.
        self.streams: Streams = {}
        # The end of the download that filled its store, which a stream waits for before its first use.
        self.pending_event: torch.Event | None = None
        self.usage = Usage()
        self.cache: Copy | None = None
        self._address, self._borrowers = Address.PRIVATE, 0
        # Each graph that uses it, and whether that holds the address. Inductor's captures again after a move.
        self._graphs: weakref.WeakKeyDictionary[Graph, bool] = weakref.WeakKeyDictionary()
        self._storage = weakref.ref(storage)
        self._inner: Callable[[], torch.UntypedStorage | None] = lambda: None
        self._wire = torch_structs.Tripwire(storage) if torch_structs.are_known() else None
        self.usage.block = weakref.ref(self)
        setattr(storage, _BLOCK, self)
        self._count(1)
        budget.blocks.add(self)
        self._guard() if self._wire else self.give_out()

    @classmethod
    def over(
        cls, store: Store, device: Device, budget: Budget, role: Role, layout: torch.Tensor
    ) -> torch.Tensor:
        """Makes the block of a store that is not the GPU's. Returns a plain tensor with that layout."""
        if torch_structs.are_known():
            # One of torch's own, so that it can still be resized.
            storage = torch.empty(0, device=store.device).untyped_storage()
            device.driver.point(storage, store.storage)
        else:
            storage = device.driver.twin_of(store.storage, store.device)
        return cls(storage, store, device, budget, role).view(layout, 0)

    @classmethod
    def adopt(
        cls,
        storage: torch.UntypedStorage,
        device: Device,
        budget: Budget,
        role: Role,
        *,
        is_new: bool = False,
    ) -> "Block":
        """Makes the block of a storage on the GPU. `is_new` says that the current stream has just made it."""
        store = GpuStore(device.driver.twin_of(storage, device.torch_device), device.torch_device)
        block = cls(storage, store, device, budget, role)
        if is_new:
            block.note_use(device.current_stream())
        else:
            block.streams = None
            block._address = Address.UNPROVEN if block._address is Address.PRIVATE else block._address
        return block

    @property
    def nbytes(self) -> int:
        return self.store.nbytes

    @property
    def name(self) -> str:
        return self.usage.name or "a tensor"

    @property
    def storage(self) -> torch.UntypedStorage:
        storage = self._storage()
        assert storage is not None
        return storage

    @property
    def is_held(self) -> bool:
        """Whether any tensor is over it."""
        storage = self._storage()
        return storage is not None and (tensor_count(storage) > 0 or self._inner() is not None)

    @property
    def inner(self) -> torch.UntypedStorage:
        if (inner := self._inner()) is None:
            inner = self.device.driver.twin_of(self.store.storage, self.store.device)
            vars(inner).update({_BLOCK: self, _OUTER: self.storage})
            self._inner = weakref.ref(inner)
        return inner

    def view(self, like: torch.Tensor, offset: int | None = None) -> torch.Tensor:
        """Returns a plain tensor over its storage, laid out as `like`."""
        with lent([self]):
            self.disarm()
            return view_of(self.storage, like, offset, self.store.device)

    # Its budget.

    def assign(self, budget: Budget, role: Role) -> None:
        if budget is not self.budget:
            self.budget.blocks.discard(self)
            budget.blocks.add(self)
            if self.cache:
                self.budget.expert_caches.discard(self.cache)
                budget.expert_caches.add(self.cache)
        self._count(-1)
        self.budget, self.role = budget, role
        self._count(1)

    def succeed(self, other: "Block") -> None:
        """Takes over what is known of the weight whose cast it is."""
        self.usage, other.usage = other.usage, self.usage
        self.usage.block, other.usage.block = weakref.ref(self), weakref.ref(other)

    def set_cache(self, cache: Copy | None) -> None:
        self.cache = cache

    def _count(self, sign: int) -> None:
        self.budget.counts[self.role] += sign
        self.budget.nbytes += sign * self.store.nbytes
        self.budget.held[self.role] += sign * self.store.payload.nbytes * self.store.payload.is_resident

    # Its address.

    @property
    def address(self) -> Address:
        self.check()
        is_captured = self._address is not Address.GIVEN_OUT and self.is_held_by_a_graph
        return Address.CAPTURED if is_captured else self._address

    @property
    def is_held_by_a_graph(self) -> bool:
        return bool(self._graphs) and any(self._graphs.values())

    @property
    def can_move(self) -> bool:
        return self.address is Address.PRIVATE and not self._borrowers

    @property
    def is_trusted(self) -> bool:
        """Whether all its writes are seen, so that a copy is current for as long as the version stays."""
        self.check()
        return self._address is Address.PRIVATE and not (self._wire and self._wire.is_tripped)

    @property
    def graphs(self) -> list[Graph]:
        return list(self._graphs)

    def check(self) -> None:
        """Learns of any request for the address since the last look."""
        if self._wire and not self._borrowers and self._wire.is_tripped:
            self._follow_a_resize()
            self.give_out()

    def give_out(self) -> None:
        """Any state to GIVEN_OUT. Its store must be one that kernels can address."""
        if self._address is not Address.GIVEN_OUT:
            self._address = Address.GIVEN_OUT
            if self.role is Role.WEIGHT and not self.store.is_resident:
                log.info(
                    "the address of %s has been given out: it stays, and is not uploaded ahead", self.name
                )
            if self._wire:
                self._wire.disarm(self.storage)
            if self.cache:
                self.cache.forget(for_good=True)

    def prove(self, known_tensors: int) -> bool:
        """Tells whether no more tensors are over it than the caller knows of. If so, UNPROVEN to PRIVATE."""
        are_all_known = tensor_count(self.storage) <= known_tensors
        if are_all_known and self._address is Address.UNPROVEN:
            self._address = Address.PRIVATE
        return are_all_known

    def note_graph(self, graph: Graph, *, holds_the_address: bool) -> None:
        """To CAPTURED if the graph holds the address, until that graph is gone."""
        self._graphs[graph] = holds_the_address or self._graphs.get(graph, False)
        self.store.note_graph()

    def lend(self) -> None:
        """Lets one op have the address. The block does not move until it is taken back."""
        self.check()
        self._borrowers += 1

    def take_back(self) -> None:
        assert self._borrowers
        self._borrowers -= 1
        if self._wire and not self._borrowers and self._wire.is_tripped:
            self._follow_a_resize()
            self._guard()

    def disarm(self) -> None:
        """For the rest of a loan. torch's `set_` looks even at an address that it will not use."""
        assert self._borrowers
        if self._wire:
            self._wire.disarm(self.storage)

    def _guard(self) -> None:
        assert self._wire
        if not self.store.is_addressable:
            _barred[self.storage._cdata] = self
            self._wire.bar(self.storage, _BARRED, _serve_request)
        elif self._address is not Address.GIVEN_OUT:
            self._wire.arm(self.storage)

    # Its uses.

    def note_use(self, stream: torch.Stream) -> None:
        if self.streams is not None:
            self.streams[stream.stream_id] = stream

    def note_plain_alias(self) -> None:
        """Notes a tensor over it that is not of our class."""
        self.streams = None

    def note_watched(self, stream: torch.Stream) -> None:
        """Notes that all its tensors are of our class, and that only this stream may have work on it."""
        self.streams = {stream.stream_id: stream}

    def note_write(self, stream_id: int) -> None:
        """Notes a write that has been queued on that stream."""
        self.version, self.last_writer = next(ticks), stream_id
        if self.cache:
            self.cache.forget()

    def note_write_awaited(self) -> None:
        """Notes that the copy stream is behind the last write."""
        self.last_writer = None

    # Its store.

    def move_to(self, store: Store, pending_event: torch.Event | None = None) -> None:
        """Points all its tensors at a store with the same values. Nobody may hold the old address."""
        assert self._wire and store.nbytes == self.nbytes
        assert self.can_move or not self.store.is_addressable
        driver, storage = self.device.driver, self.storage
        self._wire.disarm(storage)
        if self.store.is_resident:
            driver.trade_ownership(storage, self.store.storage)
        driver.point(storage, store.storage)
        if store.is_resident:
            driver.trade_ownership(storage, store.storage)
        self._replace_store(store)
        self.pending_event = pending_event
        self._guard()

    def _follow_a_resize(self) -> None:
        """torch gives a storage new memory on the GPU when it resizes it."""
        storage, old = self.storage, self.store
        address_of = torch_structs.address_of
        if (address_of(storage), storage.nbytes()) != (address_of(old.storage), old.nbytes):
            self.streams = None
            self._replace_store(GpuStore(self.device.driver.twin_of(storage, old.device), old.device))
            self.note_write(ANY_STREAM)
            self.budget.outdate(f"{self.name} has been resized")

    def _replace_store(self, store: Store) -> None:
        if (inner := self._inner()) is not None:
            self.device.driver.point(inner, store.storage)
        self._count(-1)
        old, self.store = self.store, store
        self._count(1)
        for graph, holds_the_address in self._graphs.items():
            if holds_the_address:
                graph.kept_alive += [old, self.cache]
                store.note_graph()
        if store.is_resident:
            self.cache = None
        old.retire(self.streams)

    def __del__(self) -> None:
        self._count(-1)
        if self.role is Role.WEIGHT and (self.nbytes > SMALL_BYTES or not self.store.is_resident):
            self.budget.outdate("a weight is gone")
        if not self.store.payload.is_resident:
            self.store.retire(self.streams)


# By the address of each one's StorageImpl, which is all that torch tells its hook.
_barred: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()


@torch_structs.Hook  # type: ignore[untyped-decorator]
def _serve_request(storage_address: Any) -> None:
    Block.on_request(_barred[storage_address])


def explain_a_refused_read(error: BaseException | None) -> None:
    """torch 2.16 refuses a barred storage's read-only address with an assertion about copying on write."""
    if isinstance(error, RuntimeError) and "COW" in str(error) and _barred:
        error.add_note(f"fxpasses: {_BARRED}")


@contextmanager
def lent(blocks: Sequence[Block]) -> Iterator[None]:
    """Lends the blocks to some code that keeps no address. It takes the locks itself, and keeps none."""
    # With their storages, which their last tensors may drop meanwhile.
    loans = []
    try:
        for block in blocks:
            with block.device.lock:
                block.lend()
                loans.append((block, block.storage))
        yield
    finally:
        for block, _ in loans:
            with block.device.lock:
                block.take_back()


def block_of(tensor: torch.Tensor) -> Block | None:
    """Returns the block of a strided tensor. None if it has nothing to do with an offloaded model."""
    return getattr(storage_of(tensor), _BLOCK, None)


def is_inner(tensor: torch.Tensor) -> bool:
    """Whether it is a plain tensor over a block's inner storage."""
    return type(tensor) is torch.Tensor and has_storage(tensor) and hasattr(storage_of(tensor), _OUTER)


def block_in(storage: torch.UntypedStorage) -> Block | None:
    return getattr(storage, _BLOCK, None)
