import dataclasses

import pytest
import stream_cases as cases
import torch
from stream_cases import CASES, arguments
from wrappers import statements, steps, without_line

import fxpasses
from fxpasses.analysis import find_hazards
from fxpasses.analysis.graph.user_streams import Streams
from fxpasses.passes import RecordStreams, StreamRaceWarning
from fxpasses.testing import assert_unchanged, capture, op_names

pytestmark = pytest.mark.inductor


def records(module):
    streams = Streams(module.graph)
    return [
        (record[0].name, record[1]) for node in module.graph.nodes if (record := streams.recorded_at(node))
    ]


def never_joined(x, w, side, other):
    a = x @ w
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return a[2:].t().sin()


def missing_wait(x, w, side, other):
    a = x @ w
    with torch.cuda.stream(side):
        b = a.sin()
    torch.cuda.current_stream().wait_stream(side)
    return b


def test_a_view_read_by_another_stream_gets_one_record_on_its_storage(gpu):
    module = capture(never_joined, *arguments())
    assert [hazard.kind for hazard in find_hazards(module)] == ["use-after-free"]
    RecordStreams()(module)
    ((tensor, stream),) = records(module)
    assert (tensor, stream.partition(":")[0]) == ("a", "user")
    assert find_hazards(module) == []


def test_none_is_added_where_a_join_precedes_the_free(gpu):
    module = capture(cases.joined_before_the_free, *arguments())
    RecordStreams()(module)
    assert records(module) == []
    assert find_hazards(module) == []


def test_a_stream_of_another_device_does_not_read_the_tensor(gpu):
    x, w, *_ = arguments()
    module = capture(never_joined, x, w, torch.cuda.Stream("cuda:1"), None)
    RecordStreams()(module)
    assert records(module) == []


@pytest.mark.parametrize(
    ("device", "expected"), [("cpu", 0), ("meta", 0), ("cuda", 1), ("xpu", 1), ("mtia", 1)]
)
def test_only_devices_with_streams_get_records(device, expected):
    from torch._subclasses import FakeTensor, FakeTensorMode

    graph, mode = torch.fx.Graph(), FakeTensorMode()
    x = graph.placeholder("x")
    read = graph.call_function(torch.ops.aten.sin.default, (x,))
    graph.output(read)
    for node in (x, read):
        node.meta["val"] = FakeTensor(mode, torch.empty(4, device="meta"), torch.device(device, 0))
    read.meta["custom"] = {"stream": 1}
    RecordStreams()(graph)
    assert op_names(graph).count("fxpasses::record_stream") == expected


def test_host_leaves_are_skipped(gpu):
    def record_all(batch, side):
        for leaf in batch.values():
            leaf.record_stream(side)
        return batch["device"] * 2

    batch, side = {"host": torch.ones(2), "device": torch.ones(2, device="cuda")}, torch.cuda.Stream()
    program = fxpasses.emit(record_all, batch, side)
    assert steps(program.wrapper).count("record_stream") == 1
    assert program(batch, side).tolist() == [2, 2]


def test_records_that_do_nothing_are_reported(gpu):
    def useless(x, w, side, other):
        a = x @ w
        a.record_stream(torch.cuda.current_stream())
        a.record_stream(side)
        return a.sin()

    remarks = [
        remark for remark in RecordStreams()(capture(useless, *arguments())) if "nothing" in remark.message
    ]
    assert [remark.message.rpartition(": ")[2] for remark in remarks] == [
        "that stream allocated the tensor",
        "that stream never uses the tensor",
    ]
    assert remarks[1].line.code == "a.record_stream(side)"


def test_a_missing_wait_is_added_with_a_warning_that_has_both_lines(gpu):
    args = arguments()
    with pytest.warns(StreamRaceWarning, match=r"(?s)a = x @ w.*b = a\.sin\(\)"):
        program = fxpasses.emit(missing_wait, *args)
    program(*args)
    assert gpu.hazards == []
    assert [hazard.kind for hazard in fxpasses.explain(missing_wait, *args).hazards] == ["race"]


@pytest.mark.filterwarnings("error::fxpasses.passes.StreamRaceWarning")
def test_a_missing_wait_is_added_silently_on_request(gpu):
    args = arguments()
    fxpasses.emit(missing_wait, *args, options={"fxpasses.insert_waits": True})(*args)
    assert gpu.hazards == []


@pytest.mark.parametrize("name", CASES)
def test_a_second_run_changes_nothing(gpu, name):
    module = capture(CASES[name], *arguments())
    RecordStreams()(module)
    assert_unchanged(RecordStreams(), module)


@pytest.mark.filterwarnings("error::fxpasses.passes.StreamRaceWarning")
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", CASES)
def test_two_calls_of_the_emitted_program_match_eager_with_no_hazard(gpu, name, dynamic):
    function, args, eager_args = CASES[name], arguments(), arguments()
    program = fxpasses.emit(function, *args, dynamic=dynamic)
    results = [program(*args).cpu() for _ in range(2)], args[0].cpu()
    assert gpu.hazards == []
    torch.testing.assert_close(
        results, ([function(*eager_args).cpu() for _ in range(2)], eager_args[0].cpu())
    )


@pytest.mark.parametrize("name", ["two_branches", "one_event_two_readers", "halves_written_by_two_streams"])
def test_training_matches_eager_with_no_hazard(gpu, name):
    function, args = CASES[name], arguments(requires_grad=True)
    program = fxpasses.emit(function, *args)
    gradients = [[g.cpu() for g in torch.autograd.grad(program(*args).sum(), args[:2])] for _ in range(2)]
    assert gpu.hazards == []
    assert "enter_stream" in steps(program.backward)
    torch.testing.assert_close(
        gradients[1], [g.cpu() for g in torch.autograd.grad(function(*args).sum(), args[:2])]
    )


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older Inductor runs everything on one stream")
def test_stock_inductors_own_reuse_adds_a_race(gpu):
    function, args = cases.recorded_then_same_size_allocated, arguments()
    fxpasses.emit(function, *args, pipeline=fxpasses.Pipeline([]))(*args)
    args[0].cpu()
    assert "extern_kernels.mm(" in gpu.hazards[0].second.code


def test_the_pass_alone_before_autograd_keeps_a_recorded_buffer_from_reuse(gpu):
    function, args = cases.recorded_then_same_size_allocated, arguments()
    with torch._inductor.config.patch(pre_grad_custom_pass=RecordStreams()):
        program = fxpasses.emit(function, *args, pipeline=fxpasses.Pipeline([]))
    result = program(*args).cpu()
    assert gpu.hazards == []
    assert "# reuse" not in program.wrapper
    torch.testing.assert_close(result, function(*args).cpu())


def test_work_runs_on_its_stream_and_an_event_follows_its_producer(gpu):
    def produce(p, side, done):
        with torch.cuda.stream(side):
            result = p.to("cuda", non_blocking=True).sin()
            done.record(side)
        return result

    p, side, done = torch.ones(4).pin_memory(), torch.cuda.Stream(), torch.cuda.Event()
    program = fxpasses.emit(produce, p, side, done)
    result = program(p, side, done)
    assert gpu.copies[-1].stream == side
    done.wait()
    torch.testing.assert_close(result.cpu(), p.sin())
    assert gpu.hazards == []
    assert any("switches streams" in remark.message for remark in program.remarks)


def test_an_exception_on_a_side_stream_leaves_the_callers_stream_current(gpu):
    def lookup(x, index, side):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return x[index]

    args = torch.ones(4, device="cuda"), torch.tensor([9], device="cuda"), torch.cuda.Stream()
    with pytest.raises(RuntimeError, match="device-side assert"):
        fxpasses.emit(lookup, *args)(*args)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_a_misaligned_input_is_not_copied_on_a_side_stream(gpu):
    def side_first(x, w, side, other):
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            a = x.sin()
        b = x.cos()
        main.wait_stream(side)
        return a + b

    program = fxpasses.emit(side_first, *arguments())
    assert not any("copy_if_misaligned(" in line for line in program.wrapper.splitlines())


def test_each_wait_and_record_of_the_output_is_missed_when_deleted():
    function = cases.one_event_two_readers
    with fxpasses.virtual_gpu():
        program = fxpasses.emit(function, *arguments())
    lines = program.wrapper.splitlines()
    guards = ("fxpasses.sync.", "fxpasses.record_stream.")
    needed = [
        n
        for n, line in enumerate(lines)
        if any(g in line for g in guards) and line.strip() in statements(program.wrapper)
    ]
    assert len(needed) >= 7
    for number in needed:
        with fxpasses.virtual_gpu() as gpu, gpu._machine.hazards_apart() as hazards:
            without_line(program, number)(*arguments())
        assert hazards, lines[number]


@pytest.mark.parametrize("name", ["one_event_two_readers", "joined_before_the_free"])
def test_each_hold_is_missed_when_deleted(gpu, name):
    module = capture(CASES[name], *arguments())
    RecordStreams()(module)
    assert find_hazards(module) == []
    (hold,) = module.graph.find_nodes(op="call_function", target=torch.ops.fxpasses.keep_alive.default)
    module.graph.erase_node(hold)
    assert {hazard.kind for hazard in find_hazards(module)} == {"use-after-free"}


def test_the_helper_records_the_device_leaves_of_any_nesting(gpu):
    @dataclasses.dataclass(slots=True)
    class Batch:
        dense: object
        jagged: object

    class Jagged:
        def __init__(self, values):
            self.values, self.lengths, self.me = values, torch.ones(2), self

    def consume(record):
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            leaves = [torch.ones(2, device="cuda") for _ in range(2)]
        torch.cuda.current_stream().wait_stream(side)
        record(Batch({"a": (leaves[0], None, "text")}, [Jagged([leaves[1]]), torch.ones(2, device="cuda:1")]))
        total = leaves[0] + leaves[1]
        for leaf in leaves:
            leaf.untyped_storage().resize_(0)
        with torch.cuda.stream(side):
            return total, torch.ones(2, device="cuda")

    consume(fxpasses.record_stream)
    consume(lambda batch: fxpasses.record_stream(batch, torch.cuda.current_stream()))
    assert gpu.hazards == []
    consume(lambda batch: None)
    assert {hazard.kind for hazard in gpu.hazards} == {"use-after-free"}
