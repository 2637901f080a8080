import re

import pytest
import torch
import transfer_programs as programs
from transfer_programs import arguments
from wrappers import steps, without_names

import fxpasses
from fxpasses.passes import LowerTransfers
from fxpasses.testing import assert_equivalent, assert_unchanged, capture, op_names

pytestmark = pytest.mark.inductor
STOCK = fxpasses.Pipeline([])


def emitted(function, **settings):
    return fxpasses.emit(function, *arguments(function), **settings)


def copies_of(gpu, program, args):
    start = len(gpu.copies)
    result = program(*args)
    return result, [(copy.direction, copy.blocking) for copy in gpu.copies[start:]]


@pytest.mark.parametrize("stage", ["pre_grad", "joint", "post_grad"])
def test_every_spelling_becomes_a_transfer_with_its_flag(gpu, stage):
    function = programs.every_upload_spelling
    module = capture(function, *arguments(function), stage=stage)
    LowerTransfers()(module, stage)
    copies = [
        node
        for node in module.graph.nodes
        if str(node.target).endswith(("s.transfer.default", "start_transfer.default"))
    ]
    assert sorted(node.args[2] for node in copies) == [False] * 4 + [True] * 4
    assert not {"to", "cuda", "type_as", "as_tensor", "prims::device_put"} & set(op_names(module))


@pytest.mark.parametrize("stage", ["pre_grad", "post_grad"])
@pytest.mark.parametrize(
    "name", ["every_upload_spelling", "in_place_download_then_host_read", "pin_then_upload"]
)
def test_it_keeps_the_contract_at_each_stage(gpu, name, stage):
    function = programs.PROGRAMS[name]
    assert_equivalent(LowerTransfers(), function, *arguments(function), stage=stage)


def test_a_move_that_returns_its_input_is_left_alone(gpu):
    module = capture(programs.same_device_move, *arguments(programs.same_device_move))
    assert LowerTransfers()(module) == []
    assert_unchanged(LowerTransfers(), module)


def test_a_copy_between_gpus_is_declined_at_its_line(gpu):
    module = capture(lambda d: d.to("cuda:1"), torch.ones(2, device="cuda"))
    (remark,) = LowerTransfers()(module)
    assert not remark.applied and "cuda:0 to cuda:1" in remark.message
    assert 'd.to("cuda:1")' in remark.line.code


def test_pin_then_upload_is_one_async_upload(gpu):
    function = programs.pin_then_upload
    _, copies = copies_of(gpu, emitted(function), arguments(function))
    assert copies == [("upload", False)]


def test_pin_memory_gives_pinned_memory(gpu):
    function = programs.pin_and_return
    assert emitted(function)(*arguments(function)).is_pinned()


@pytest.mark.parametrize("pipeline", [None, fxpasses.Pipeline([])], ids=["lowered", "left-to-inductor"])
def test_pinning_a_source_with_gaps_is_traced_with_eagers_strides(gpu, pipeline):
    def pinned_columns(h):
        pinned = h[:, ::2].pin_memory()
        return pinned.to("cuda", non_blocking=True) + pinned.stride(1)

    program = fxpasses.emit(pinned_columns, torch.ones(8, 8), pipeline=pipeline)
    programs.assert_matches_eager(program, pinned_columns)


def test_an_in_place_upload_is_one_async_copy_and_no_kernel(gpu):
    function = programs.upload_in_place
    program = emitted(function)
    assert steps(program.wrapper) == ["transfer_"]
    assert copies_of(gpu, program, arguments(function))[1] == [("upload", False)]
    assert steps(emitted(programs.upload_in_place_between_reads).wrapper) == ["mm", "transfer_", "mm"]


@pytest.mark.parametrize(
    "function", [programs.download_into_fresh_pinned, programs.download_into_slices_of_fresh_pinned]
)
def test_a_download_into_fresh_pinned_memory_stays_async_and_pinned(gpu, function):
    result, copies = copies_of(gpu, emitted(function), arguments(function))
    assert result.is_pinned()
    assert set(copies) == {("download", False)}


def test_an_in_place_download_stays_async(gpu):
    function = programs.download_in_place
    assert copies_of(gpu, emitted(function), arguments(function))[1] == [("download", False)]


def test_the_host_waits_once_just_before_its_first_read(gpu):
    def read_late(d, h):
        early = d.to("cpu", non_blocking=True)
        more = (d @ d).relu()
        return more, early @ h

    program, (d, h) = emitted(read_late), arguments(read_late)
    assert steps(program.wrapper) == ["start_transfer", "mm", "kernel", "wait_transfer", "mm"]
    waits = len(gpu.host_waits)
    _, product = program(d, h)
    assert len(gpu.host_waits) == waits + 1
    torch.testing.assert_close(product, d.cpu() @ h)
    assert gpu.hazards == []


def test_the_gradient_download_is_async_and_complete_when_backward_returns(gpu):
    def loss(p_g, d):
        return (p_g.to("cuda", non_blocking=True) @ d).sum()

    weight, d = arguments(loss)
    value = emitted(loss)(weight, d)
    _, copies = copies_of(gpu, value.backward, ())
    assert copies == [("download", False)]
    assert weight.grad.sum().isfinite()
    assert gpu.hazards == []


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_transposed_upload_is_one_copy_and_no_kernel(gpu, dynamic):
    function = programs.upload_transposed
    program = emitted(function, dynamic=dynamic)
    assert steps(program.wrapper) == ["async_copy"]
    assert program(*arguments(function)).stride() == (1, 8)


@pytest.mark.parametrize(
    "name", ["download_transposed", "upload_channels_last", "copies_with_casts", "upload_mutated"]
)
def test_outputs_keep_stocks_strides(gpu, name):
    function = programs.PROGRAMS[name]
    ours, eager = (programs.outcome(run, arguments(function)) for run in (emitted(function), function))
    assert [tensor.stride() for tensor in ours] == [tensor.stride() for tensor in eager]


def test_the_caller_may_rely_on_a_later_blocking_copy(gpu):
    function = programs.async_copies_then_an_unrelated_blocking_one
    program, args = emitted(function), arguments(function)
    program(*args)
    for source in args[:2]:
        source.zero_()
    assert gpu.hazards == []
    assert "wait_on_host" not in steps(program.wrapper)


def test_the_host_waits_where_inductor_deletes_that_blocking_copy(gpu):
    def unused_last(p, h, d):
        product = d @ p.to("cuda", non_blocking=True)
        h.cuda()
        return product

    program, args = emitted(unused_last), arguments(unused_last)
    program(*args)
    args[0].zero_()
    assert gpu.hazards == [] and steps(program.wrapper) == ["blocking_copy", "mm"]


@pytest.mark.parametrize(
    "function",
    [
        programs.host_work_between_copies,
        programs.blocking_download_in_place_then_host_read,
        programs.in_place_download_then_host_read,
        programs.source_overwritten_after_upload,
    ],
)
def test_a_blocking_copy_before_the_hosts_work_stands_in_for_its_waits(gpu, function):
    program = emitted(function)
    assert {"wait_if_pinned", "wait_on_host"}.isdisjoint(steps(program.wrapper))
    programs.assert_matches_eager(program, function)
    assert gpu.hazards == []


def overwritten_before_the_blocking_copy(p1, p2, d):
    product = p1.to("cuda", non_blocking=True) @ d
    torch.mm(p2, p2, out=p1)
    return product, p1.cuda()


@pytest.mark.parametrize(
    ("function", "is_blocking"),
    [
        (programs.async_source_overwritten_after_a_blocking_copy, False),
        (overwritten_before_the_blocking_copy, True),
    ],
)
def test_an_upload_holds_the_host_only_if_nothing_else_does_before_its_source_is_overwritten(
    gpu, function, is_blocking
):
    assert copies_of(gpu, emitted(function), arguments(function))[1][0] == ("upload", is_blocking)
    assert gpu.hazards == []


def test_a_blocking_copy_that_may_be_empty_stands_in_for_no_wait(gpu):
    def masked_last(p, d):
        product = d @ p.to("cuda", non_blocking=True)
        return product, d[:0].cpu(), d.cpu().new_zeros(3)

    program, args = emitted(masked_last), arguments(masked_last)
    program(*args)
    args[0].zero_()
    assert gpu.hazards == [] and steps(program.wrapper)[0] == "blocking_copy"


def test_a_pinned_temporary_is_freed_after_its_upload_and_never_reused(gpu):
    def cast_on_the_host(h1, h2, d):
        return d @ (h1 + 1).to("cuda", non_blocking=True) @ (h2 + 1).to("cuda", non_blocking=True)

    program = emitted(cast_on_the_host)
    first, second = re.findall(r"(buf\d+) = empty_strided_cpu_pinned", program.wrapper)
    assert program.wrapper.index(f"del {first}\n") < program.wrapper.index(f"{second} =")
    programs.assert_matches_eager(program, cast_on_the_host)
    assert gpu.hazards == []


def test_a_staging_buffer_that_was_just_written_is_still_uploaded_async(gpu):
    def staged(p, h):
        p[:2] = h[:2]
        return p.to("cuda", non_blocking=True) * 2

    assert copies_of(gpu, emitted(staged), arguments(staged))[1] == [("upload", False)]


def test_an_upload_in_place_is_broadcast_on_the_gpu(gpu):
    function = programs.upload_broadcast_in_place
    program, (d, h) = emitted(function), arguments(function)
    program(d, h)
    assert gpu.copies[-1].nbytes == h[0].nbytes


def test_an_earlier_blocking_copy_adds_no_wait(gpu):
    def ids_first(h, p1, p2):
        return h.cuda() @ p1.to("cuda", non_blocking=True) @ p2.to("cuda", non_blocking=True)

    assert without_names(emitted(ids_first).wrapper) == without_names(
        emitted(ids_first, pipeline=STOCK).wrapper
    )


@pytest.mark.inductor
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("part", [slice(1, 3), (slice(None), 2), slice(None)], ids=str)
@pytest.mark.parametrize(("here", "there"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_copy_fills_the_right_part_of_an_input_that_starts_inside_its_storage(
    gpu, here, there, part, dynamic
):
    def fill(target, source):
        target[part].copy_(source)

    actual, expected = (torch.zeros(7, 4, device=here) for _ in range(2))
    source = torch.ones(expected[2:][part].shape, device=there)
    fxpasses.emit(fill, actual[2:], source, dynamic=dynamic)(actual[2:], source)
    fill(expected[2:], source)
    torch.testing.assert_close(actual, expected)
    assert gpu.hazards == []
