"""Host waits, and uploads that run beside the call before."""

import sys

import pytest
import torch
import transfer_programs as programs
from transfer_programs import arguments, assert_matches_eager
from wrappers import steps

import fxpasses
from fxpasses.analysis import DeviceProfile

pytestmark = pytest.mark.inductor
OVERLAPPED = {"fxpasses.always_overlap": True}
PROMISED = OVERLAPPED | {"fxpasses.inputs_are_ready": True}


def host_waits_of(gpu, program, args):
    before = len(gpu.host_waits)
    program(*args)
    return len(gpu.host_waits) - before


def test_blocking_copies_both_ways_hold_the_host_only_for_the_downloads(gpu):
    def chunks(p, d):
        return [(chunk.cuda() @ d).cpu() for chunk in p.chunk(4)]

    p, d = arguments(chunks)
    program = fxpasses.emit(chunks, p, d, options=OVERLAPPED)
    assert (host_waits_of(gpu, chunks, (p, d)), host_waits_of(gpu, program, (p, d))) == (8, 4)
    assert len({copy.stream.stream_id for copy in gpu.copies[-8:]} - {0}) == 2
    torch.cat(program(p, d))
    p.zero_()
    assert gpu.hazards == []


def test_blocking_uploads_that_stay_on_the_callers_stream_share_one_wait(gpu):
    def three(p1, p2, p3):
        return p1.cuda() @ p2.cuda() @ p3.cuda()

    args = arguments(three)
    program = fxpasses.emit(three, *args)
    assert host_waits_of(gpu, program, args) == 1
    assert steps(program.wrapper) == ["async_copy", "async_copy", "mm", "blocking_copy", "mm"]
    for source in args:
        source.zero_()
    assert gpu.hazards == []


def step(x, weight):
    return x.to("cuda", non_blocking=True) @ weight


@pytest.mark.parametrize(
    ("pin", "options", "runs_ahead"),
    [(False, OVERLAPPED, True), (True, OVERLAPPED, False), (True, PROMISED, True)],
)
def test_an_upload_runs_beside_the_last_call_only_where_that_is_safe(gpu, pin, options, runs_ahead):
    x, weight = torch.randn(8, 8, pin_memory=pin), torch.randn(8, 8, device="cuda")
    program = fxpasses.emit(step, x, weight, options=options)
    main = torch.cuda.current_stream().lane
    for _ in range(5):
        results = [program(x, weight) for _ in range(2)]
        upload, last_call = gpu.copies[-1].stream.lane, main.clock[main].tick - 1
        seen = upload.clock[main].tick if main in upload.clock else 0
        assert (seen < last_call) == runs_ahead
        # The host is never more than two calls ahead, so neither is the memory that it takes.
        assert not runs_ahead or gpu._machine.host_clock[main].tick >= last_call - 1
    torch.testing.assert_close(results, [step(x, weight)] * 2)
    assert gpu.hazards == []


@pytest.mark.parametrize(("options", "kinds"), [(OVERLAPPED, []), (PROMISED, ["race"])])
def test_a_broken_promise_is_a_race(gpu, options, kinds):
    x, weight = torch.randn(8, 8, pin_memory=True), torch.randn(8, 8, device="cuda")
    program = fxpasses.emit(step, x, weight, options=options)
    x.copy_(weight, non_blocking=True)
    program(x, weight)
    assert [hazard.kind for hazard in gpu.hazards] == kinds


@pytest.mark.parametrize("options", [{}, PROMISED], ids=["in-order", "promised"])
@pytest.mark.parametrize("count", [1, 16], ids=["one", "coalesced"])
def test_under_the_callers_capture_the_streams_do_all_the_work(gpu, monkeypatch, count, options):
    """Only a real GPU can capture, so this holds the program to the rules of a capture."""

    def stacked(rows, weight):
        return torch.stack([row.to("cuda", non_blocking=True) for row in rows]) @ weight

    rows, weight = [torch.randn(8).pin_memory() for _ in range(count)], torch.randn(8, 8, device="cuda")
    program = fxpasses.emit(stacked, rows, weight, options=options)
    assert ("join" in steps(program.wrapper)) == (count > 1)
    expected = program(rows, weight).cpu()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    waits = len(gpu.host_waits)
    # No hazard shows that each copy forks from the caller's stream.
    rows[0].copy_(rows[0].to("cuda", non_blocking=True), non_blocking=True)
    result = program(rows, weight)
    assert len(gpu.host_waits) == waits and gpu.hazards == []
    # A hazard shows that a stream reads the source, as a replay would, and not the host.
    rows[-1].zero_()
    assert [hazard.kind for hazard in gpu.hazards if hazard.first.filename != __file__] == ["host-race"]
    torch.testing.assert_close(result.cpu(), expected)


def test_a_large_pageable_source_goes_in_chunks_if_the_profile_says_so(gpu, tmp_path):
    function, path = programs.pageable_layers, tmp_path / "profile.json"
    DeviceProfile(staging_chunk_bytes=100).save(path)
    program = fxpasses.emit(
        function, *arguments(function), options=OVERLAPPED | {"fxpasses.profile": str(path)}
    )
    program(*arguments(function))
    assert [copy.nbytes for copy in gpu.copies[-9:]] == [100, 100, 56] * 3
    assert_matches_eager(program, function)
    assert gpu.hazards == []


def test_the_profile_decides_what_pays(gpu):
    function = programs.streamed_layers
    slow = DeviceProfile(link_bytes_per_second=1e5, float_flops=4e5)
    programs_ = [
        fxpasses.emit(function, *arguments(function), options={"fxpasses.profile": p})
        for p in (DeviceProfile(), slow)
    ]
    assert ["start_transfer" in steps(program.wrapper) for program in programs_] == [False, True]


@pytest.mark.parametrize("name", ["streamed_layers", "download_between_matmuls", "many_small_uploads"])
def test_under_reduce_overhead_an_overlapped_graph_is_not_captured(gpu, monkeypatch, name):
    monkeypatch.setattr(sys.modules["fxpasses.emit.program"], "check_settings", lambda settings: None)
    for name_in_torch in ("cudagraph_partition_post_compile", "cudagraph_post_compile"):
        monkeypatch.setattr(
            f"torch._inductor.output_code.{name_in_torch}", lambda *args: pytest.fail("captured")
        )
    function = programs.PROGRAMS[name]
    options = programs.forced(name) | {"triton.cudagraphs": True}
    program = fxpasses.emit(function, *arguments(function), options=options)
    assert_matches_eager(program, function)
    assert gpu.hazards == []
