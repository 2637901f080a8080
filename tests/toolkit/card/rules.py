"""Holds `cuda_rules` against the calls that torch really makes. test_simulate.py starts it, with `--time`."""

import itertools
import warnings
from contextlib import suppress

import pytest
import torch
from op_samples import ops_and_samples
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fxpasses
from fxpasses.analysis.cuda_rules import hold_of, needs_a_device_temporary, needs_a_host_temporary
from fxpasses.card.driver import usage_so_far

COPIES = {"aten::_to_copy", "aten::copy_", "to"}
# Python code, which Dynamo traces into. It waits by uploading a constant, which Inductor makes on the device.
IN_PYTHON = ("masked.", "signal.windows.")


def waits_in(call):
    before = usage_so_far().host_waits
    result = call()
    return result, usage_so_far().host_waits > before


class Comparing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.wrong, self.holding = set(), set()

    def compare(self, name, args, kwargs, call):
        result, has_waited = waits_in(call)
        if name not in COPIES and has_waited != bool(hold_of(name, args, kwargs)):
            self.wrong.add(f"{name} {'waits' if has_waited else 'does not wait'}")
        self.holding.update([name] if has_waited else [])
        return result

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.compare(op._schema.name, args, kwargs or {}, lambda: op(*args, **kwargs or {}))


def test_the_calls_that_hold_the_host_are_those_that_the_rules_name():
    comparing, checked = Comparing(), set()
    warnings.simplefilter("ignore")
    for full_name, op, samples in ops_and_samples(most=4):
        # These only compile kernels of their own, for a second each.
        if full_name.startswith("jiterator"):
            continue
        name = op.name.replace("linalg.", "linalg_").rpartition(".")[2]
        try:
            for sample in samples:
                args, kwargs = (sample.input, *sample.args), sample.kwargs
                with comparing:
                    op(*args, **kwargs)
                if not full_name.startswith(IN_PYTHON):
                    comparing.compare(name, args, kwargs, lambda: op(*args, **kwargs))  # noqa: B023
                checked.add(full_name)
        except (RuntimeError, AssertionError, IndexError, ValueError):
            # It needs a library that the card lacks, or real values.
            continue
    assert len(checked) > 550 and {"aten::masked_select", "unique", "item"} <= comparing.holding
    assert not comparing.wrong, ", ".join(sorted(comparing.wrong))


EDGES = {
    **{
        name: (name, lambda ones: (ones(0).long(),))
        for name in ["tolist", "nonzero", "bincount", "to_sparse", "unique", "unique_consecutive", "where"]
    },
    "masked_select": ("masked_select", lambda ones: (ones(0), ones(0).bool())),
    "repeat_interleave": ("repeat_interleave", lambda ones: (ones(0), ones(0).long())),
    "allclose": ("allclose", lambda ones: (ones(0), ones(0))),
    "equal, to itself": ("equal", lambda ones: (x := ones(4), x[:])),
    "equal, to its transpose": ("equal", lambda ones: (x := ones(4, 4), x.t())),
    "equal, to another": ("equal", lambda ones: (ones(4), ones(4))),
    **{
        f"matrix_exp of {shape}": ("matrix_exp", lambda ones, shape=shape: (ones(shape),))
        for shape in [(0, 0), (1, 1), (3, 1, 1), (0, 2, 2), (2, 2)]
    },
}


@pytest.mark.parametrize("case", EDGES)
def test_the_rules_know_where_a_call_returns_early(case):
    name, make = EDGES[case]
    args = make(lambda *shape: torch.ones(*shape, device="cuda"))
    _, has_waited = waits_in(lambda: (getattr(torch, name, None) or getattr(torch.Tensor, name))(*args))
    assert has_waited == bool(hold_of(name, args, {}))


INDEXING = {
    "a GPU mask": lambda d, h: ("getitem", (d, d > 0)),
    "host integers": lambda d, h: ("getitem", (d, torch.tensor([0, 1]))),
    "GPU integers": lambda d, h: ("getitem", (d, torch.zeros(2, dtype=torch.long, device="cuda"))),
    "a number through a mask": lambda d, h: ("setitem", (d, d > 0, 2.0)),
    "values through a mask": lambda d, h: ("setitem", (d, d > 0, d[0, :1].clone())),
    "a host row": lambda d, h: ("setitem", (d, 0, h[0])),
    "a host scalar": lambda d, h: ("setitem", (d, 0, h[0, 0])),
    "a GPU row, on the host": lambda d, h: ("setitem", (h, 0, d[0])),
}


@pytest.mark.parametrize("case", INDEXING)
def test_indexing_holds_the_host_as_the_rules_say(case):
    name, args = INDEXING[case](torch.ones(4, 4, device="cuda"), torch.ones(4, 4))
    _, has_waited = waits_in(lambda: getattr(torch.Tensor, f"__{name}__")(*args))
    assert has_waited == bool(hold_of(name, args, {}))


LAYOUTS = {
    "contiguous": lambda x: x[:4],
    "transposed": lambda x: x[:4].t(),
    "strided": lambda x: x[::2],
    "broadcast": lambda x: x[0],
}


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_upload_has_the_temporaries_that_the_rules_say(dtype, non_blocking):
    for source_layout, target_layout in itertools.product(LAYOUTS, list(LAYOUTS)[:3]):
        source = LAYOUTS[source_layout](torch.ones(8, 4).pin_memory())
        target = LAYOUTS[target_layout](torch.empty(8, 4, dtype=dtype, device="cuda"))
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ) as run:
            target.copy_(source, non_blocking)
        on_host, on_device = (
            any(getattr(event, f"{place}_memory_usage") > 0 for event in run.events())
            for place in ("cpu", "device")
        )
        assert on_host == needs_a_host_temporary(target, source, True, non_blocking), (
            source_layout,
            target_layout,
        )
        if not non_blocking:
            assert on_device == needs_a_device_temporary(target, source), (source_layout, target_layout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_virtual_gpus_autocast_gives_the_cards_types(dtype):
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    covered = {name.removeprefix("aten::").partition(".")[0] for name in names}
    infos = [info for info in op_db if (info.aten_name or info.name.rpartition(".")[2]) in covered]

    def result_types(samples):
        types = {}
        for label, (info, sample) in samples.items():
            inputs = tree_map_only(
                torch.Tensor,
                lambda t: (t.to(dtype) if t.is_floating_point() else t).cuda(),
                (sample.input, sample.args, sample.kwargs),
            )
            with suppress(RuntimeError), torch.autocast("cuda"):
                types[label] = tree_leaves(info.op(inputs[0], *inputs[1], **inputs[2]))[0].dtype
        return types

    samples = {info.full_name: (info, next(iter(info.sample_inputs("cpu", torch.float32)))) for info in infos}
    on_the_card = result_types(samples)
    with fxpasses.virtual_gpu():
        virtual = result_types(samples)
    shared = on_the_card.keys() & virtual.keys()
    assert len(shared) > 60
    assert {name: virtual[name] for name in shared} == {name: on_the_card[name] for name in shared}
