"""A loop over `prefetch(loader)` gets the batches of a plain loop, and leaves the loader as that would."""

import gc
import itertools
import queue
import random
import weakref

import numpy as np
import pytest
import torch
from against_stock import PlainLoop
from torch.utils.data import DataLoader, IterableDataset

import fxpasses

pytestmark = pytest.mark.usefixtures("gpu")


def numbers(count=12):
    return (torch.tensor(number) for number in range(count))


def stateful(*args, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*args, **options)


class Restarts:
    def __iter__(self):
        return numbers()


class GoesOn(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 12:
            self.position += 1
            yield torch.tensor(self.position - 1)


class Resumable(GoesOn):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class IsItsOwnIterator:
    def __iter__(self):
        self.next = 0
        return self

    def __next__(self):
        self.next += 1
        return torch.tensor(self.next)


class ReadsAQueue:
    def __init__(self):
        self.queue = queue.SimpleQueue()
        for each in numbers():
            self.queue.put(each)

    def __iter__(self):
        while not self.queue.empty():
            yield self.queue.get()


class CountsEpochs:
    epoch = 0

    def __len__(self):
        return 4

    def __iter__(self):
        yield from (each + 100 * self.epoch for each in numbers(4))
        self.epoch += 1


def over_a_closure():
    stream = numbers()

    class Loader:
        def __iter__(self):
            return (each for each in stream)

    return Loader()


LOADERS = {
    "list": lambda: list(numbers()),
    "generator": numbers,
    "list iterator": lambda: iter(list(numbers())),
    "cycle": lambda: itertools.cycle(numbers(5)),
    "DataLoader": lambda: DataLoader(range(12), shuffle=True),
    "DataLoader's iterator": lambda: iter(DataLoader(range(12))),
    "DataLoader of a stream": lambda: DataLoader(GoesOn()),
    "DataLoader with a sampler that goes on": lambda: DataLoader(range(12), sampler=iter(range(12))),
    "torchdata": lambda: stateful(range(12), shuffle=True),
    "closure": over_a_closure,
    **{
        kind.__name__: kind
        for kind in (Restarts, GoesOn, Resumable, IsItsOwnIterator, ReadsAQueue, CountsEpochs)
    },
}


def assert_as_plain(program):
    def run(wrap):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return program(wrap)

    assert run(fxpasses.prefetch) == run(PlainLoop)


@pytest.mark.parametrize("wraps_again", [False, True])
@pytest.mark.parametrize("name", LOADERS)
def test_after_a_break_it_goes_on_where_the_loader_would(name, wraps_again):
    def program(wrap):
        wrapped = wrap(loader := LOADERS[name]())
        parts = (itertools.islice(wrap(loader) if wraps_again else wrapped, 3) for _ in range(3))
        return [int(batch) for part in parts for batch in part]

    assert_as_plain(program)


@pytest.mark.parametrize("name", ["list", "generator", "cycle", "DataLoader", "torchdata", "Restarts"])
def test_these_are_run_ahead(gpu, name):
    batches = iter(fxpasses.prefetch(LOADERS[name]()))
    for _ in range(4):
        next(batches)
    assert len(gpu.copies) == 6


RESUMABLE = {
    "own": Resumable,
    "torchdata": lambda: stateful(range(12), shuffle=True),
    "torchdata of a stream": lambda: stateful(Resumable()),
    "torchdata with a worker": lambda: stateful(range(12), num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize(
    "asked", ["the wrapper", "the loader", "the loader, after a break", "through a generator"]
)
@pytest.mark.parametrize("name", RESUMABLE)
def test_a_resumed_run_skips_nothing(name, asked):
    def program(wrap):
        first, second = RESUMABLE[name](), RESUMABLE[name]()
        wrapped = wrap((each for each in first) if asked == "through a generator" else first)
        batches = iter(wrapped)
        seen = [int(next(batches)) for _ in range(4)]
        if asked == "the loader, after a break":
            del batches
        wrap(second).load_state_dict((wrapped if asked == "the wrapper" else first).state_dict())
        return sorted(seen + [int(batch) for batch in wrap(second)])

    assert program(fxpasses.prefetch) == list(range(12))


def test_a_loader_that_is_then_used_without_prefetch_gives_its_own_state():
    loader, resumed = stateful(range(12)), stateful(range(12))
    list(itertools.islice(fxpasses.prefetch(loader), 4))
    list(itertools.islice(loader, 6))
    resumed.load_state_dict(loader.state_dict())
    assert int(next(iter(resumed))) == 6


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), random.random, np.random.rand])
def test_a_loader_and_a_loop_that_share_a_generator_draw_in_the_same_order(draw):
    def program(wrap):
        loader = (torch.tensor(draw()) for _ in range(9))
        return [(float(batch), step % 4 == 3 and draw()) for step, batch in enumerate(wrap(loader))]

    assert_as_plain(program)


def test_a_caught_error_does_not_end_the_epoch():
    loader = DataLoader([1, 2, 0, 3, 0, 6], collate_fn=lambda items: torch.tensor(12 // items[0]))
    batches, seen = iter(fxpasses.prefetch(loader)), []
    for _ in range(6):
        try:
            seen.append(int(next(batches)))
        except ZeroDivisionError:
            seen.append(None)
    assert seen == [12, 6, None, 4, None, 2] and list(batches) == []


def test_a_loader_that_delivers_on_the_gpu_is_asked_only_when_the_loop_asks():
    buffer = torch.zeros((), device="cuda")
    batches = fxpasses.prefetch(buffer.fill_(number) for number in range(5))
    assert [int(batch) for batch in batches] == [0, 1, 2, 3, 4]


def test_setting_an_attribute_reaches_the_loader():
    wrapped = fxpasses.prefetch(loader := CountsEpochs())
    wrapped.epoch = 2
    assert loader.epoch == 2 and int(next(iter(wrapped))) == 200


@pytest.mark.parametrize("make", [lambda batches: (each for each in batches), iter])
def test_what_was_fetched_early_is_freed_with_its_iterator(make):
    batches = list(numbers(3))
    references, iterator = list(map(weakref.ref, batches)), make(batches)
    list(itertools.islice(fxpasses.prefetch(iterator), 2))
    del batches, iterator
    gc.collect()
    assert [each() for each in references] == [None] * 3
