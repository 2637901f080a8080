"""`prefetch` on real streams, beside a plain loop."""

import itertools
import threading

import pytest
import torch
from against_stock import prefetched
from torch import nn
from torch.utils.data import DataLoader

import fxpasses

pytestmark = pytest.mark.gpu


@prefetched
def test_accelerate_ends_an_accumulation_at_the_last_batch(wrap):
    accelerate = pytest.importorskip("accelerate")
    steps = []
    for places in (True, False):
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=4, device_placement=places)
        model, loader = accelerator.prepare(nn.Linear(1, 1), DataLoader(torch.arange(10.0)[:, None]))
        for index, _ in enumerate(wrap(loader)):
            with accelerator.accumulate(model):
                steps += [index] * accelerator.sync_gradients
    return steps


@prefetched
def test_a_download_that_is_still_under_way(wrap):
    def batches():
        for index in range(1, 5):
            values = {key: torch.full((64,), index, device="cuda") for key in range(10)}
            torch.cuda._sleep(5_000_000)
            yield {key: value.to("cpu", non_blocking=True) for key, value in values.items()}

    return [int(batch[9][0]) for batch in wrap(batches())]


@prefetched
def test_one_tensor_under_two_keys(wrap):
    ids = torch.arange(6)
    (batch,) = wrap([{"input_ids": ids, "labels": ids}])
    batch["labels"][:3] = -100
    return batch


class WaitsForTheCapture:
    """A large pageable batch, whose upload in the worker thread falls inside the capture."""

    def __init__(self, number, has_begun, is_done):
        self.x, self.has_begun, self.is_done = torch.full((2**22 * number,), number), has_begun, is_done

    def to(self, device):
        is_in_the_worker = threading.current_thread() is not threading.main_thread()
        assert not is_in_the_worker or self.has_begun.wait(60)
        try:
            return self.x.to(device)
        finally:
            if is_in_the_worker:
                self.is_done.set()


def test_its_thread_leaves_a_capture_whole():
    has_begun, is_done = threading.Event(), threading.Event()
    batches = iter(fxpasses.prefetch([WaitsForTheCapture(n, has_begun, is_done) for n in (1, 2, 3)]))
    first, graph = next(batches), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        has_begun.set()
        assert is_done.wait(60)
        doubled = first[:4] * 2
    graph.replay()
    assert doubled.tolist() == [2] * 4 and [int(batch[-1]) for batch in batches] == [2, 3]


def test_a_loop_may_be_dropped_during_a_capture():
    batches = iter(fxpasses.prefetch(itertools.repeat(torch.ones(4).pin_memory())))
    first, graph = next(batches), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del batches
        doubled = first * 2
    graph.replay()
    assert doubled.tolist() == [2] * 4
