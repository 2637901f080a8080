"""Holds the static analysis, the virtual GPU and torch's sanitizer against each other.

FXPASSES_TEST_SEEDS=500 tries more programs.
"""

import os
import re

import pytest
import torch
from random_streams import EVENTS, STREAMS, Generator, arguments, finished
from torch.cuda import _sanitizer

import fxpasses
from fxpasses.analysis import find_hazards
from fxpasses.testing import capture

pytestmark = pytest.mark.inductor
SEEDS = int(os.environ.get("FXPASSES_TEST_SEEDS", "30"))


def eager_hazards(program):
    with fxpasses.virtual_gpu() as gpu:
        finished(program, arguments())
    return gpu.hazards


def static_hazards(program):
    with fxpasses.virtual_gpu():
        return find_hazards(capture(program, *arguments()))


def summary(hazards):
    # A graph has no line for a free, so it is known by the use that it cuts short.
    return {
        (h.kind, h.first.lineno, None if h.kind == "use-after-free" else h.second.lineno) for h in hazards
    }


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_the_analysis_finds_what_a_run_finds(seed, tmp_path):
    program = Generator(seed).load(tmp_path)
    seen, predicted = summary(eager_hazards(program)), summary(static_hazards(program))
    assert seen <= predicted
    # A run says nothing of the free of a tensor that has raced.
    assert bool(seen) == bool(predicted)
    # A run forgets a read once its stream overwrites the bytes, so only the racing lines must agree.
    assert {second for _, _, second in predicted} - {None} == {second for _, _, second in seen} - {None}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_repaired_program_has_no_hazard_left(seed, tmp_path, gpu):
    program = Generator(seed).load(tmp_path)
    args = arguments()
    emitted = fxpasses.emit(program, *args, options={"fxpasses.insert_waits": True})
    results = finished(emitted, args)
    assert gpu.hazards == []
    # The virtual GPU computes in program order, which is what the repair must give.
    torch.testing.assert_close(results, finished(program, arguments()), rtol=1e-4, atol=1e-4)


def test_the_programs_are_of_every_kind(tmp_path):
    kinds = [{hazard.kind for hazard in eager_hazards(Generator(seed).load(tmp_path))} for seed in range(60)]
    assert set().union(*kinds) == {"race", "host-race", "use-after-free"}
    assert set() in kinds


def first_race_of_the_sanitizer(statements):
    handler, numbers = (
        _sanitizer.EventHandler(),
        {name: n for n, name in enumerate((*STREAMS, *EVENTS, "any"))},
    )
    for name in STREAMS[1:]:
        handler._handle_stream_creation(numbers[name])
    for name in (*EVENTS, "any"):
        handler._handle_event_creation(numbers[name])
    for statement in statements:
        if statement.writes:
            reads, writes = ({hash(name) for name in names} for names in (statement.reads, statement.writes))
            names = {pointer: [] for pointer in reads | writes}
            if handler._handle_kernel_launch(
                numbers[statement.stream], reads - writes, writes, set(), "", names
            ):
                return statement.text
            continue
        target, method, other = re.fullmatch(r"(\w+)\.(\w+)\((\w*)\)", statement.text).groups()
        if method == "wait_stream":
            handler._handle_event_record(numbers["any"], numbers[other])
            handler._handle_event_wait(numbers["any"], numbers[target])
        elif method == "synchronize":
            kind = "event" if target in EVENTS else "stream"
            getattr(handler, f"_handle_{kind}_synchronization")(numbers[target])
        else:
            getattr(handler, f"_handle_event_{method}")(numbers[target], numbers[other])
    return None


@pytest.mark.parametrize("seed", range(SEEDS))
def test_torchs_sanitizer_agrees_on_the_first_race(seed, tmp_path):
    generator = Generator(seed, plain=True)
    program = generator.load(tmp_path)
    expected = first_race_of_the_sanitizer(generator.statements)
    for hazards in (eager_hazards(program), static_hazards(program)):
        lines = sorted((h.second for h in hazards if h.kind == "race"), key=lambda line: line.lineno)
        assert (lines[0].code.rpartition("): ")[2] if lines else None) == expected
