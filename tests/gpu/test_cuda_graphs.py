"""Under mode="reduce-overhead", an upload lands where the CUDA graph reads it."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from late_streams import assert_right_when_late, seeds
from transfer_programs import PROGRAMS, arguments

from fxpasses.passes.inductor import cuda_graphs

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def captured(function, backend="fxpasses", **settings):
    return torch.compile(function, backend=backend, mode="reduce-overhead", **settings)


def one_upload(p):
    return p.to("cuda", non_blocking=True).cos()


def an_upload_that_the_host_waits_for(p, h):
    return p.to("cuda", non_blocking=True).cos() + h.cuda()


def packed_uploads(h1, h2):
    return sum(row.to("cuda", non_blocking=True).cos() for row in (*h1, *h2) * 2)


def an_upload_on_both_sides_of_host_work(p):
    uploaded = p.cuda()
    return uploaded @ (uploaded @ uploaded).cpu().cos().cuda()


def a_returned_upload(p, h):
    uploaded = p.to("cuda", non_blocking=True)
    return uploaded[1:], uploaded.cos() + h.cuda()


def inputs_copied_at_a_replay(compiled, function, monkeypatch):
    copied, copy = [], torch._foreach_copy_
    for call in range(4):
        args = arguments(function, seed=next(seeds))
        if call == 3:
            monkeypatch.setattr(torch, "_foreach_copy_", lambda to, of: copied.extend(of) or copy(to, of))
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(compiled(*args), function(*args))
    monkeypatch.setattr(torch, "_foreach_copy_", copy)
    return len(copied)


@pytest.mark.parametrize(
    "function",
    [one_upload, an_upload_that_the_host_waits_for, packed_uploads, an_upload_on_both_sides_of_host_work],
)
def test_a_replay_copies_no_upload_again(function, monkeypatch):
    assert inputs_copied_at_a_replay(captured(function), function, monkeypatch) == 0


def test_stock_copies_it_again(monkeypatch):
    assert inputs_copied_at_a_replay(captured(one_upload, "inductor"), one_upload, monkeypatch) == 1


def test_code_from_the_cache_copies_none_either(monkeypatch):
    for _ in range(2):
        torch.compiler.reset()
        assert inputs_copied_at_a_replay(captured(one_upload), one_upload, monkeypatch) == 0


def test_with_dynamic_sizes_each_upload_is_copied_once(monkeypatch):
    function = an_upload_that_the_host_waits_for
    assert inputs_copied_at_a_replay(captured(function, dynamic=True), function, monkeypatch) == 2


def test_past_the_limit_an_upload_is_copied_once(monkeypatch):
    function = an_upload_that_the_host_waits_for
    monkeypatch.setattr(cuda_graphs, "MOST_BYTES_HELD", arguments(function)[0].nbytes)
    with torch._inductor.config.patch(fx_graph_cache=False):
        assert inputs_copied_at_a_replay(captured(function), function, monkeypatch) == 1


def test_a_returned_upload_gets_no_fixed_buffer(monkeypatch):
    assert inputs_copied_at_a_replay(captured(a_returned_upload), a_returned_upload, monkeypatch) == 1


@pytest.mark.parametrize("name", ["upload_mutated", "trained_host_weights", "host_work_between_copies"])
def test_a_captured_program_is_right_when_the_gpu_is_late(name):
    function = PROGRAMS[name]
    make_arguments = functools.partial(arguments, function, 8)
    assert_right_when_late(captured(function), function, make_arguments, [[torch.cuda.current_stream()]], 3)


def test_a_call_in_inference_mode_may_come_first():
    compiled, args = captured(one_upload), arguments(one_upload)
    for mode in (torch.inference_mode, torch.no_grad, torch.no_grad):
        with mode():
            torch.testing.assert_close(compiled(*args), one_upload(*args))


def test_each_thread_uploads_into_a_buffer_of_its_own():
    inputs = cuda_graphs.graph_inputs.GraphInputs()
    inputs.apply(lambda wrappers: None, [functools.partial(dict, static_input_idxs=())])
    buffer = functools.partial(inputs.buffer, "buf0", (4,), (1,), torch.float32, 0)
    with ThreadPoolExecutor(1) as other_thread:
        assert buffer() is buffer() is not other_thread.submit(buffer).result()


def test_a_reset_frees_the_buffers():
    def allocated_after_a_reset():
        torch.compiler.reset()
        gc.collect()
        return torch.cuda.memory_allocated()

    before, compiled = allocated_after_a_reset(), captured(one_upload)
    for _ in range(3):
        compiled(*arguments(one_upload))
    assert allocated_after_a_reset() <= before
