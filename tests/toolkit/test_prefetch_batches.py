"""Each batch arrives with its types and its values, and shares nothing that a plain loop's would not."""

import collections
import dataclasses
import types
from collections.abc import Mapping, MutableMapping

import numpy as np
import pytest
import torch

import fxpasses

pytestmark = pytest.mark.usefixtures("gpu")


class Tagged(list):
    def __init__(self, tag, items):
        super().__init__(items)
        self.tag = tag


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("read only")

    __getattr__ = dict.__getitem__


class Frozen(Mapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Wrapping(Frozen, MutableMapping):
    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor


class MovesInPlace:
    """As PyG's batches, it can be called."""

    def __init__(self, x):
        self.fields = {"x": x}

    def __call__(self):
        return self.fields["x"]

    def to(self, device):
        self.fields["x"] = self.fields["x"].to(device)


def model_output(x):
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(last_hidden_state=x)


def holding_itself(x):
    batch = {"x": x}
    batch["self"] = batch
    return batch


CONTAINERS = {
    "list with a constructor": (lambda x: Tagged("a", [x]), lambda b: b.tag == "a" and b[0]),
    "tuple with a constructor": (lambda x: Pair(x, torch.Size([2])), lambda b: b[1].numel() and b[0]),
    "torch's named results": (lambda x: torch.return_types.max([x, x]), lambda b: b.values),
    "dict that refuses writes": (lambda x: ReadOnly(x=x), lambda b: b.x),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), lambda b: b["new"] == [] and b["x"]),
    "Counter": (lambda x: collections.Counter({"n": 2, "x": x}), lambda b: b["n"] == 2 and b["x"]),
    "deque": (lambda x: collections.deque([x], 3), lambda b: b.maxlen == 3 and b[0]),
    "UserList": (lambda x: collections.UserList([x]), lambda b: b[0]),
    "ChainMap": (lambda x: collections.ChainMap({}, {"x": x}), lambda b: b["x"]),
    "mapping proxy": (lambda x: types.MappingProxyType({"x": x}), lambda b: b["x"]),
    "immutable mapping": (lambda x: Frozen(x=x), lambda b: b["x"]),
    "mapping over a dict": (lambda x: Wrapping(x=x), lambda b: b["x"]),
    "dataclass with slots": (Slotted, lambda b: b.x),
    "to in place": (MovesInPlace, lambda b: b()),
    "ModelOutput": (model_output, lambda b: b[0] is b.last_hidden_state and b[0]),
    "cycle": (holding_itself, lambda b: b["self"] is b and b["x"]),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_keeps_its_type_and_contents_and_the_loaders_own_is_unchanged(name):
    make, tensor_in = CONTAINERS[name]
    batch = make(x := torch.arange(3))
    (moved,) = fxpasses.prefetch([batch])
    assert type(moved) is type(batch) and tensor_in(batch) is x
    assert tensor_in(moved).is_cuda and tensor_in(moved).tolist() == [0, 1, 2]


class KeepsItsLengths:
    def __init__(self, lengths):
        self.lengths = lengths

    def to(self, device):
        return KeepsItsLengths(self.lengths[:])


REFILLED = {
    "array": (lambda: np.zeros(1), lambda part: part),
    "bytearray": (lambda: bytearray(1), lambda part: part),
    "list": (lambda: [0], lambda part: part),
    "any object": (lambda: types.SimpleNamespace(values=[0]), lambda part: part.values),
    "tensor that stays behind": (lambda: KeepsItsLengths(torch.zeros(1)), lambda part: part.lengths),
}


@pytest.mark.parametrize("name", REFILLED)
def test_what_the_loader_refills_arrives_with_the_values_that_it_had(name):
    make, values_of = REFILLED[name]

    def refilling(part):
        for number in range(5):
            values_of(part)[0] = number
            yield torch.ones(1), part

    assert [int(values_of(part)[0]) for _, part in fxpasses.prefetch(refilling(make()))] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("count", [2, 12])
def test_each_entry_has_memory_of_its_own(count):
    (batch,) = fxpasses.prefetch([[torch.arange(3) for _ in range(count // 2 + 3)] * 2])
    assert len({tensor.untyped_storage().data_ptr() for tensor in batch}) == len(batch)
    assert all(tensor.untyped_storage().nbytes() == 24 and tensor.tolist() == [0, 1, 2] for tensor in batch)


@pytest.mark.parametrize("count", [1, 10])
def test_a_download_that_is_still_under_way_arrives_whole(gpu, count):
    def downloads():
        for number in range(4):
            yield [torch.full((4,), number, device="cuda").to("cpu", non_blocking=True) for _ in range(count)]

    assert [int(batch[-1][0]) for batch in fxpasses.prefetch(downloads())] == [0, 1, 2, 3]
    assert gpu.hazards == []


def test_a_batch_that_needs_a_gradient_gets_it():
    x = torch.ones(2, requires_grad=True)
    for batch in fxpasses.prefetch([x] * 3):
        batch.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_batch_fetched_in_inference_mode_can_be_trained_on():
    batches = iter(fxpasses.prefetch([torch.ones(2)] * 3))
    with torch.inference_mode():
        next(batches)
    assert not next(batches).is_inference()
