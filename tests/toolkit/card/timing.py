"""Tests that run on an A100 with `--time`. They read the card's own books, and never the host's clock."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from offloaded_models import transformer, weight_bytes

import fxpasses
from benchmarks import cost_model, harness, offloaded_adam, round_trip, streamed_weights
from fxpasses.analysis import DeviceProfile
from fxpasses.analysis.cost.cards import load_card
from fxpasses.card.driver import usage_so_far
from fxpasses.card.usage import ENGINES
from fxpasses.runtime.device import device_of
from fxpasses.testing import link_bytes

CARD = load_card("a100")


def half(*shape, **place):
    return torch.empty(shape, dtype=torch.bfloat16, **place or {"device": "cuda"})


def busy(call, engine="compute"):
    call()
    torch.cuda.synchronize()
    before = usage_so_far()
    call()
    torch.cuda.synchronize()
    after, index = usage_so_far(), ENGINES.index(engine)
    assert after.unsized_kernels == before.unsized_kernels
    return after.busy_seconds[0][index] - before.busy_seconds[0][index]


def near(seconds):
    return pytest.approx(seconds, rel=0.05)


def test_it_is_the_card_that_was_asked_for():
    assert torch.cuda.get_device_capability() == (8, 0)
    assert torch.cuda.mem_get_info()[1] == CARD.total_memory


@pytest.mark.parametrize(("dtype", "rate"), [(torch.bfloat16, "half_flops"), (torch.float32, "float_flops")])
def test_a_matmul_takes_its_flops(dtype, rate):
    x = half(4096, 4096).to(dtype)
    assert busy(lambda: x @ x) == near(2 * 4096**3 / getattr(CARD, rate))


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_takes_its_flops(is_causal):
    q = half(4, 16, 4096, 64)
    flops = 4 * q.numel() * 4096 / (2 if is_causal else 1)
    assert busy(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=is_causal)) == near(
        flops / CARD.half_flops / CARD.attention_share
    )


def test_a_convolution_takes_its_flops():
    x, weight = half(32, 256, 64, 64), half(256, 256, 3, 3)
    assert busy(lambda: F.conv2d(x, weight, padding=1)) == near(2 * x.numel() * 256 * 9 / CARD.half_flops)


@triton.jit
def add_one(source, target, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at) + 1)


def by_hand(x):
    add_one[(x.numel() // 1024,)](x, torch.empty_like(x), BLOCK=1024)


@pytest.mark.parametrize(
    "kernel",
    [
        torch.sin,
        torch.compile(lambda x: x.sin().cos() + 1),
        torch.compile(lambda x: x.softmax(-1), dynamic=True),
        by_hand,
    ],
    ids=["torch", "fused", "dynamic reduction", "triton"],
)
def test_other_kernels_take_their_bytes(kernel):
    for rows in (2**16, 2**17):
        x = half(rows, 1024)
        assert busy(lambda: kernel(x)) == near(2 * x.nbytes / CARD.memory_bytes_per_second)  # noqa: B023


def test_a_broadcast_takes_its_elements_where_that_is_longer():
    x, rate = (
        half(2**16, 1024),
        CARD.unvectorized_elements_per_clock * CARD.multiprocessors * CARD.clock_hertz,
    )
    assert busy(lambda: x + x[0]) == near(x.numel() / rate)


def test_a_lookup_takes_the_rows_that_it_reads_and_not_the_table():
    table, ids = half(2**22, 256), torch.empty(2**16, dtype=torch.long, device="cuda")
    for lookup in (F.embedding, torch.compile(F.embedding)):
        assert busy(lambda: lookup(ids, table)) == near(2 * 2**16 * 512 / CARD.memory_bytes_per_second)  # noqa: B023


@pytest.mark.parametrize("engine", ["upload", "download"])
def test_a_pinned_copy_takes_the_link(engine):
    host, device = half(2**24, pin_memory=True), half(2**24)
    target, source = (device, host) if engine == "upload" else (host, device)
    seconds = busy(lambda: target.copy_(source, non_blocking=True), engine)
    assert seconds == near(host.nbytes / CARD.link_bytes_per_second)


def mapped(*shape):
    like = half(*shape)
    store = device_of(like.device).runtime.host.new_store(like.nbytes, like.device)
    like.set_(store.storage, 0, shape).store = store
    return like


@pytest.mark.parametrize("kernel", [torch.sin, by_hand], ids=["torch", "triton"])
def test_a_kernel_reads_host_memory_at_a_rate_of_its_own(kernel):
    x = mapped(2**14, 1024)
    assert busy(lambda: kernel(x)) == near(x.nbytes / CARD.link_bytes_per_second / CARD.mapped_read_share)


def seconds_side_by_side(*calls):
    """Each call gets a stream, and all start at one moment."""
    start, ends = torch.cuda.Event(enable_timing=True), []
    torch.cuda._sleep(int(CARD.clock_hertz / 5))
    start.record()
    for call in calls:
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait(), call()
            ends.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for end in ends]


@pytest.mark.parametrize("order", [1, -1])
def test_the_two_directions_slow_each_other_while_both_are_in_use(order):
    host, device = half(3, 2**24, pin_memory=True), half(3, 2**24)
    copies = (
        lambda: device[:2].copy_(host[:2], non_blocking=True),
        lambda: host[2].copy_(device[2], non_blocking=True),
    )
    upload, download = seconds_side_by_side(*copies[::order])[::order]
    alone = host[0].nbytes / CARD.link_bytes_per_second
    assert (upload, download) == (near(alone / CARD.duplex_share + alone), near(alone / CARD.duplex_share))


def test_a_kernel_that_reads_host_memory_shares_the_link_with_an_upload():
    x, host, device = mapped(2**24), half(2**24, pin_memory=True), half(2, 2**24)
    calls = lambda: torch.sin(x, out=device[0]), lambda: device[1].copy_(host, non_blocking=True)
    assert max(seconds_side_by_side(*calls)) >= 2 * host.nbytes / CARD.link_bytes_per_second


def test_touched_huge_pages_are_pinned_quicker_than_others():
    def pinning(pin):
        before = usage_so_far().pinning_seconds
        pin(2**28)
        return usage_so_far().pinning_seconds - before

    torch_s = pinning(lambda nbytes: torch.empty(nbytes * 2, dtype=torch.uint8, pin_memory=True)) / 2
    assert torch_s == near(2**28 / CARD.pinning_bytes_per_second)
    assert pinning(lambda nbytes: mapped(nbytes // 2)) == near(
        2**28 / CARD.huge_page_pinning_bytes_per_second
    )


@pytest.mark.parametrize(("rows", "reads"), [(1, 1), (1024, 8)])
def test_a_matmul_reads_host_memory_again_for_each_tile_of_rows(rows, reads):
    x, weight, before = half(rows, 4096), mapped(4096, 4096), link_bytes()
    F.linear(x, weight)
    assert link_bytes() == (before[0] + reads * weight.nbytes, before[1])


def test_generating_ends_and_sends_what_the_placement_says():
    model = transformer("llama", hidden_size=256, intermediate_size=512)
    fxpasses.offload(model, weight_bytes(model) // 2)
    ids, before = torch.ones(1, 4, dtype=torch.long, device="cuda"), link_bytes()[0]
    assert model.generate(ids, max_new_tokens=5).shape == (1, 9)
    assert link_bytes()[0] - before == near(5 * fxpasses.placement(model).step_bytes)


def test_a_copy_on_another_stream_ends_before_a_long_kernel_that_was_queued_first():
    x, host, side = half(2**16, 2**15), half(2**20, pin_memory=True), torch.cuda.Stream()
    start, computed, copied = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    start.record()
    x @ x.t()
    computed.record()
    with torch.cuda.stream(side):
        host.to("cuda", non_blocking=True)
        copied.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(copied) < start.elapsed_time(computed)
    assert start.elapsed_time(computed) / 1e3 >= 2 * 2**47 / CARD.half_flops


def test_all_the_memory_can_be_used_and_no_more():
    torch.cuda.empty_cache()
    held = torch.zeros(CARD.total_memory * 9 // 10, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty_like(held)
    with open("/proc/self/status") as status:
        peak_kib = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert peak_kib * 1024 < held.nbytes / 4


@pytest.mark.parametrize(
    "make",
    [streamed_weights.example, round_trip.example, lambda: offloaded_adam.example(count=3)],
    ids=["streamed weights", "round trip", "adam"],
)
def test_the_cost_model_is_within_15_percent_of_the_card_where_the_card_is_the_limit(make):
    example = make()
    compiled, modelled = example.variants()["fxpasses"], example.modelled("a100")["fxpasses"].seconds
    compiled()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # All is queued while the stream is held back, so the host's pace has no part in the time.
    torch.cuda._sleep(int(CARD.clock_hertz))
    start.record(), compiled(), end.record()
    end.synchronize()
    assert modelled == pytest.approx(start.elapsed_time(end) / 1e3, rel=0.15)


@pytest.mark.parametrize("name", cost_model.EXAMPLES)
def test_the_cost_model_has_each_engines_work_to_within_15_percent(name):
    torch.compiler.reset()
    example, profile = cost_model.EXAMPLES[name](), DeviceProfile.load("a100")
    call = harness.whole_call(example.variants(profile=profile)["fxpasses"])
    taken, bars = [busy(call, engine) for engine in ENGINES], example.modelled(profile)["fxpasses"].bars
    modelled = [
        sum(bar.end - bar.start for bar in bars if bar.kind == kind)
        for kind in ("kernel", "upload", "download")
    ]
    # An engine that is all but idle has no part in the call's time.
    assert modelled == pytest.approx(taken, rel=cost_model.TOLERANCE, abs=max(taken) / 50)


def test_a_lookup_of_experts_is_priced_as_all_misses(monkeypatch):
    monkeypatch.setattr("fxpasses.runtime.cache.experts.cache._SECONDS_FOR_A_WAIT", 1)  # so a kernel fetches
    stacks = torch.nn.ParameterList([half(16, 1024, 1024, device="cpu")]).requires_grad_(False)
    (stack,), ids = fxpasses.offload(stacks, "24MiB"), torch.arange(4, device="cuda")
    assert busy(lambda: stack[ids], "upload") == near(stack.nbytes / 4 / CARD.link_bytes_per_second)


def test_a_grouped_matmul_reads_only_the_groups_that_its_rows_can_reach():
    stack, offsets = half(64, 2048, 2048).transpose(1, 2), torch.zeros(64, dtype=torch.int32, device="cuda")
    few, many = half(16, 2048), half(2**16, 2048)
    seconds = [busy(lambda x=x: torch.nn.functional.grouped_mm(x, stack, offs=offsets)) for x in (few, many)]
    assert seconds[0] == near(stack.nbytes / 4 / CARD.memory_bytes_per_second)
    assert seconds[1] == near(2 * many.numel() * 2048 / CARD.half_flops)
