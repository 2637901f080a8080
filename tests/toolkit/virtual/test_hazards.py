import random
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import pytest
import torch
from stream_programs import PROGRAMS, pinned

import fxpasses
from fxpasses.analysis.shapes.regions import Region, RegionIndex, region_of


def kinds(gpu):
    return {hazard.kind for hazard in gpu.hazards}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_gets_exactly_its_verdict(name):
    program, verdict = PROGRAMS[name]
    with fxpasses.virtual_gpu(devices=2) as gpu:
        program()
    assert kinds(gpu) == ({verdict} if verdict else set())


def test_hazard_names_both_lines_and_the_fix(gpu):
    PROGRAMS["upload_used_without_a_wait"][0]()
    (hazard,) = gpu.hazards
    assert hazard.first.code == 'w = pinned().to("cuda", non_blocking=True)'
    assert hazard.second.code == "y = w * 2"
    assert "make the default stream of cuda:0 wait for stream 1 of cuda:0" in hazard.fix
    assert f"stream_programs.py:{hazard.second.lineno}" in str(hazard)


@pytest.mark.parametrize(
    ("first", "second", "overlap"),
    [
        (lambda x: x[:, ::2], lambda x: x[:, 1::2], False),
        (lambda x: x[:, :6], lambda x: x[:, 6:], False),
        (lambda x: x[:, :7], lambda x: x[:, 6:], True),
        (lambda x: x.diagonal(), lambda x: x.diagonal(1), False),
        (lambda x: x.t()[3], lambda x: x[5], True),
        (lambda x: x.view(-1)[::4], lambda x: x.view(-1)[2::6], True),
        (lambda x: x.view(-1)[::4], lambda x: x.view(-1)[1::6], False),
        (lambda x: x.view(torch.int16)[:, 1::4], lambda x: x[:, 1::2], False),
        (lambda x: x.view(torch.int16)[:, 3::4], lambda x: x[:, 1::2], True),
        (lambda x: x[3:3], lambda x: x, False),
    ],
)
def test_strided_views_race_only_where_they_share_bytes(gpu, first, second, overlap):
    x, side = torch.zeros(12, 12, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        first(x).fill_(1)
    second(x).fill_(2)
    assert kinds(gpu) == ({"race"} if overlap else set())


@pytest.mark.parametrize(("streams_between", "verdict"), [(30, {"race"}), (31, set())])
def test_the_33rd_stream_is_the_first_again(gpu, streams_between, verdict):
    first, *_, last = (torch.cuda.Stream() for _ in range(streams_between + 2))
    with first:
        x = torch.ones(4, device="cuda")
    with last:
        x.add_(1)
    assert kinds(gpu) == verdict


def test_a_wait_binds_to_the_record_of_its_moment(gpu):
    side, event = torch.cuda.Stream(), torch.cuda.Event()
    event.record(side)
    torch.cuda.current_stream().wait_event(event)
    with side:
        x = torch.ones(4, device="cuda")
        event.record()
    x.sum()
    assert kinds(gpu) == {"race"}


@pytest.mark.parametrize(
    "wait", [lambda x: x.sum().item(), lambda x: x.cpu(), lambda x: x.tolist(), lambda x: x.nonzero(), repr]
)
@pytest.mark.parametrize("same_stream", [True, False])
def test_a_blocking_read_waits_for_its_own_stream_only(gpu, wait, same_stream):
    x = torch.ones(4, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.current_stream() if same_stream else torch.cuda.Stream():
        host = x.to("cpu", non_blocking=True)
    wait(x)
    host.sum()
    assert kinds(gpu) == (set() if same_stream else {"host-race"})


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy, lambda h: h[0].item(), str])
def test_every_way_of_reading_a_download_early(gpu, read):
    read(torch.ones(4, device="cuda").to("cpu", non_blocking=True))
    assert kinds(gpu) == {"host-race"}


def test_wait_stream_does_not_hold_the_host(gpu):
    with torch.cuda.Stream() as side:
        host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    host.sum()
    assert kinds(gpu) == {"host-race"}


def test_metadata_and_views_of_a_download_are_free_to_use(gpu):
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    assert torch.zeros_like(host.view(2, 2).t()).shape == (2, 2)
    assert not gpu.hazards


@pytest.mark.parametrize("waited", [True, False])
def test_numpy_writes_to_a_source_in_flight(gpu, waited):
    source = pinned()
    array = source.numpy()
    source.to("cuda", non_blocking=True)
    if waited:
        torch.cuda.synchronize()
    array[3] = -1
    torch.cuda.synchronize()
    assert kinds(gpu) == (set() if waited else {"host-race"})


def test_a_cast_during_an_upload_reads_the_source_late(gpu):
    source = pinned()
    source.to("cuda", torch.float16, non_blocking=True)
    source.zero_()
    assert kinds(gpu) == {"host-race"}


def test_resizing_a_storage_to_zero_frees_it(gpu):
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with side:
        x.sum()
    x.untyped_storage().resize_(0)
    assert kinds(gpu) == {"use-after-free"}


def test_recording_a_view_covers_its_block(gpu):
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with side:
        x.sum()
    x[:1].record_stream(side)
    del x
    assert not gpu.hazards


@pytest.mark.parametrize(("is_joined", "expected"), [(True, set()), (False, {"use-after-free"})])
def test_a_record_covers_what_the_recorded_stream_has_waited_for(gpu, is_joined, expected):
    x, reader, recorded = torch.ones(4, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    reader.wait_stream(torch.cuda.current_stream())
    with reader:
        x.sum()
    if is_joined:
        recorded.wait_stream(reader)
    x.record_stream(recorded)
    del x
    assert kinds(gpu) == expected


def test_each_thread_has_its_own_current_stream(gpu):
    with torch.cuda.Stream():
        x = torch.ones(4, device="cuda")
        thread = threading.Thread(target=lambda: x.add_(1))
        thread.start()
        thread.join()
    assert kinds(gpu) == {"race"}


def test_a_copy_between_devices_orders_both_current_streams(gpu):
    assert (torch.ones(4, device="cuda:0").to("cuda:1") * 2).sum().item() == 8
    assert not gpu.hazards


def test_backward_follows_forward_streams_and_joins_the_caller(gpu):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    seen = []

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            seen.append(torch.cuda.current_stream())
            return gradient * 1

    weight = torch.ones(4, device="cuda", requires_grad=True)
    a = Spy.apply(weight)
    side.wait_stream(main)
    with side:
        b = Spy.apply(a) * 2
    main.wait_stream(side)
    (a * 3 + b).sum().backward()
    assert weight.grad.tolist() == [5] * 4
    assert seen == [side, main]
    assert torch.cuda.current_stream() == main
    assert not gpu.hazards


def test_gradients_of_a_backward_on_a_side_stream_need_a_wait(gpu):
    weight, side = torch.ones(4, device="cuda", requires_grad=True), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with side:
        (weight * 2).sum().backward()
    weight.grad.sum()
    assert kinds(gpu) == {"race"}


def test_stream_code_inside_a_custom_op_is_watched(gpu):
    @torch.library.custom_op("fxpasses_tests::double_aside", mutates_args=())
    def double_aside(x: torch.Tensor) -> torch.Tensor:
        with torch.cuda.Stream():
            return x * 2

    assert double_aside(torch.ones(4, device="cuda")).is_cuda
    assert kinds(gpu) == {"race"}


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_the_cost_of_a_step_does_not_grow_with_history(gpu, monkeypatch, dim):
    comparisons = []
    overlaps = Region.overlaps
    monkeypatch.setattr(Region, "overlaps", lambda a, b: comparisons.append(1) or overlaps(a, b))
    rows, streams = (
        torch.zeros([400 if d == dim else 3 for d in range(3)], device="cuda").unbind(dim),
        [torch.cuda.Stream(), torch.cuda.Stream()],
    )
    torch.cuda.synchronize()
    for step, row in enumerate(rows):
        with streams[step % 2]:
            row.add_(1)
    assert len(comparisons) <= 8 * len(rows)
    assert not gpu.hazards
    with streams[0]:
        rows[101][1, 2].add_(1)
    assert kinds(gpu) == {"race"}


def test_the_index_of_regions_misses_no_overlap():
    rng, base = random.Random(0), torch.empty(6, 7, 8, dtype=torch.int16)

    def region():
        parts = [slice(rng.randrange(6), rng.choice([None, 6]), rng.choice([1, 1, 2, 9])) for _ in range(3)]
        return region_of(base.view(rng.choice([(6, 7, 8), (8, 7, 6)]))[tuple(parts)])

    index, regions = RegionIndex(), {region() for _ in range(100)}
    for each in regions:
        index.add(each, base.nbytes)
    for other in (region() for _ in range(100)):
        assert set(filter(other.overlaps, regions)) <= set(index.near(other))


def test_uploads_from_a_buffer_that_numpy_has_seen_are_compared_once_each(gpu, monkeypatch):
    source, comparisons, allclose = torch.zeros(200, 2).pin_memory(), [], torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda *args, **kw: comparisons.append(1) or allclose(*args, **kw))
    array = source.numpy()
    for step, row in enumerate(source):
        array[step] = step
        row.to("cuda", non_blocking=True)
    torch.cuda.synchronize()
    assert len(comparisons) == len(source) and not gpu.hazards


def test_a_comment_silences_only_the_kinds_that_it_names(gpu):
    one = torch.ones(1, device="cuda")
    one.to("cpu", non_blocking=True).sum()  # fxpasses: ignore
    one.to("cpu", non_blocking=True).sum()  # fxpasses: ignore[race]
    one.to("cpu", non_blocking=True).sum(), "# fxpasses: ignore"
    assert (len(gpu.silenced), len(gpu.hazards)) == (1, 2)


def test_a_pools_thread_is_watched_whenever_it_was_started():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        for _ in range(2):
            with fxpasses.virtual_gpu() as gpu:
                pool.submit(PROGRAMS["upload_used_without_a_wait"][0]).result()
            assert kinds(gpu) == {"race"}


def test_a_thread_from_an_earlier_block_is_watched_and_an_older_one_is_refused():
    def start():
        jobs, results = Queue(), Queue()

        def serve():
            try:
                results.put(jobs.get()())
            except NotImplementedError as error:
                results.put(error)

        threading.Thread(target=serve).start()
        return lambda job: jobs.put(job) or results.get()

    older = start()
    with fxpasses.virtual_gpu():
        earlier = start()
    with fxpasses.virtual_gpu() as gpu:
        earlier(PROGRAMS["upload_used_without_a_wait"][0])
        assert "started before" in str(older(PROGRAMS["upload_used_without_a_wait"][0]))
    assert kinds(gpu) == {"race"}


def test_the_host_and_each_gpu_have_a_generator_of_their_own(gpu):
    state = torch.get_rng_state()
    torch.cuda.manual_seed(5)
    first = torch.rand(3, device="cuda")
    torch.cuda.manual_seed(5)
    assert torch.rand(3, device="cuda").equal(first) and not torch.rand(3, device="cuda").equal(first)
    assert torch.get_rng_state().equal(state)
