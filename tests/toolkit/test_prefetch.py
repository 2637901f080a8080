import collections
import dataclasses
import itertools
import threading

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

import fxpasses

Pair = collections.namedtuple("Pair", "x name")
LARGE = 2**19


@dataclasses.dataclass(frozen=True)
class Frozen:
    ids: list
    note: str = "kept"


def on_gpu(*tensors):
    return all(tensor.is_cuda for tensor in tensors)


@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.parametrize("length", [4, LARGE])
@pytest.mark.parametrize("depth", [1, 3])
def test_a_loader_that_refills_one_buffer_gives_each_batch_whole(gpu, pin, length, depth):
    def refilling():
        buffer = torch.empty(length, pin_memory=pin)
        for number in range(6):
            yield buffer.fill_(number)

    with torch.cuda.stream(torch.cuda.Stream()):
        means = [batch.mean() for batch in fxpasses.prefetch(refilling(), depth=depth)]
        assert torch.stack(means).tolist() == [0, 1, 2, 3, 4, 5]
    assert gpu.hazards == []


def test_a_data_loader_with_no_workers_may_refill_too(gpu):
    buffer = torch.empty(4, pin_memory=True)
    loader = torch.utils.data.DataLoader(range(4), batch_size=None, collate_fn=buffer.fill_)
    assert [batch.mean().item() for batch in fxpasses.prefetch(loader)] == [0, 1, 2, 3]
    assert gpu.hazards == []


def test_only_the_batches_still_to_come_are_in_flight_and_none_once_the_loop_ends(gpu):
    sources = [torch.ones(4).pin_memory() for _ in range(3)]
    batches = iter(fxpasses.prefetch(sources))
    next(batches)
    sources[0].zero_()
    with gpu._machine.hazards_apart() as in_flight:
        sources[1].zero_()
    batches.close()
    sources[1].zero_()
    assert in_flight and gpu.hazards == []


def test_the_next_batches_are_uploaded_on_another_stream_before_they_are_asked_for(gpu):
    batches = iter(fxpasses.prefetch([torch.ones(4).pin_memory()] * 9, depth=3))
    for _ in range(4):
        next(batches)
    assert len(gpu.copies) == 7 and not any(c.blocking or c.stream.stream_id == 0 for c in gpu.copies)


def test_a_nested_batch_keeps_its_types_and_its_host_only_leaves(gpu):
    x = torch.arange(6.0).view(2, 3).t()
    sequences = pack_sequence([torch.ones(3), torch.ones(2)])
    batch = collections.OrderedDict(pair=Pair(x, "a"), frozen=Frozen([x, 3]), sequences=sequences, none=None)
    (moved,) = fxpasses.prefetch([batch])
    assert type(moved) is type(batch) and moved["pair"].name == "a" and moved["frozen"].ids[1] == 3
    assert moved["pair"].x is not moved["frozen"].ids[0] and moved["pair"].x.stride() == x.stride()
    assert on_gpu(moved["pair"].x, moved["sequences"].data) and moved["sequences"].batch_sizes.is_cpu
    assert batch["pair"].x.is_cpu and batch["frozen"].ids[0].is_cpu


@pytest.mark.parametrize("kind", ["dict", "TensorDict", "BatchEncoding"])
def test_small_tensors_travel_as_one_copy_for_each_dtype(gpu, kind):
    import tensordict
    import transformers

    wrap = {"dict": dict, "TensorDict": tensordict.TensorDict, "BatchEncoding": transformers.BatchEncoding}[
        kind
    ]
    tensors = {f"t{i}": (torch.rand(2, i) * 9).to([torch.int64, torch.half][i % 2]) for i in range(20)}
    batch = wrap(dict(tensors))
    (moved,) = fxpasses.prefetch([batch])
    assert len(gpu.copies) == 2 and type(moved) is type(batch) and batch["t1"].is_cpu
    assert on_gpu(*moved.values())
    torch.testing.assert_close({name: moved[name].cpu() for name in tensors}, tensors)
    assert gpu.hazards == []


def test_a_write_to_one_packed_tensor_does_not_spoil_backward_through_another(gpu):
    (batch,) = fxpasses.prefetch([[torch.ones(3) for _ in range(8)]])
    weight = torch.ones(3, device="cuda", requires_grad=True)
    loss = (batch[0] * weight).sum()
    batch[1].zero_()
    loss.backward()
    assert weight.grad.tolist() == [1, 1, 1]


def test_it_keeps_the_loaders_length_and_attributes_for_each_epoch(gpu):
    loader = fxpasses.prefetch(DataLoader(TensorDataset(torch.arange(10)), batch_size=4), device=" CUDA:1 ")
    assert (len(loader), loader.batch_size) == (3, 4)
    for _ in range(2):
        batches = [x for (x,) in loader]
        assert torch.cat(batches).tolist() == list(range(10)) and batches[0].device.index == 1
    with pytest.raises(TypeError, match="generator"):
        len(fxpasses.prefetch(x for x in ()))


def test_the_loaders_exception_comes_after_the_batches_before_it(gpu):
    def failing():
        yield from (torch.ones(1), torch.ones(1))
        raise OSError("the disk is gone")

    seen = []
    with pytest.raises(OSError, match="the disk is gone"):
        seen.extend(fxpasses.prefetch(failing(), depth=4))
    assert len(seen) == 2


def test_a_break_leaves_no_thread_and_no_copy_behind(gpu):
    pinned = torch.ones(4).pin_memory()
    for number, _ in enumerate(fxpasses.prefetch(itertools.repeat([torch.ones(LARGE), pinned]))):
        if number == 2:
            break
    pinned.zero_()
    assert not any("prefetch" in thread.name for thread in threading.enumerate())
    assert gpu.hazards == []


def test_with_no_gpu_each_batch_is_passed_through(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    batch = {"x": torch.ones(2)}
    assert [each is batch for each in fxpasses.prefetch([batch])] == [True]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((3,), "iterable"),
        (([], "gpu"), "device must be"),
        (([], "cuda", 0), "depth"),
        (([], "cuda:7"), "no cuda:7"),
    ],
)
def test_a_bad_argument_is_named(gpu, arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        list(fxpasses.prefetch(*arguments))
