"""Several models under one budget, whose room follows the one that runs."""

import copy
import gc
import io
import itertools

import native
import pytest
import torch
from offloaded_models import bytes_at, uploaded_by
from torch import nn
from torch._dynamo.utils import counters

import fxpasses
from fxpasses.runtime.driver import Driver, Memory

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fxpasses.WeightBudgetWarning")]
WIDTH, DEPTH = 128, 12
MATRIX = WIDTH * WIDTH * 4
PART, BUDGET = DEPTH * MATRIX, 9 * MATRIX
# Of the budget's nine matrices, the window takes up to three.
LATER_PASS = PART - 6 * MATRIX


class Layer(nn.Module):
    """With no matmul, whose workspace would count in the peak. Its one activation is as large as a matrix."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5, requires_grad=False)

    def forward(self, x):
        return (self.weight * x[0]).sum(1).expand_as(x)


def layers(count):
    return nn.Sequential(*(Layer() for _ in range(count)))


def parts(count=3):
    made = [layers(DEPTH) for _ in range(count)]
    return [copy.deepcopy(each).cuda() for each in made], made


def batch():
    return torch.randn(2, WIDTH, device="cuda")


def run(models, order, x):
    for index in order:
        x = models[index](x)
    return x


@pytest.mark.parametrize("together", [list, tuple, nn.ModuleList])
def test_the_part_that_runs_most_keeps_the_room(together):
    resident, models = parts()
    given, order, x = together(models), [0, *[1] * 6, 2], batch()
    assert fxpasses.offload(given, BUDGET) is given
    for _ in range(2):
        torch.testing.assert_close(run(models, order, x), run(resident, order, x))
    assert uploaded_by(lambda: run(models, order, x)) <= 2 * PART + 6 * LATER_PASS + MATRIX
    report = fxpasses.placement(given)
    assert 6 * MATRIX <= report.retained_bytes <= BUDGET and "Retained" in repr(report)
    assert report.max_weight_bytes == BUDGET and report.weights[0].name == "0.0.weight"
    assert fxpasses.restore(given) is given
    assert all(type(each) is nn.Parameter and each.is_cpu for model in models for each in model.parameters())


@pytest.mark.parametrize(
    ("order", "most"),
    [
        ([0] * 5 + [1] * 5, 2 * PART + 8 * LATER_PASS),
        ([0, 1] * 5, 5 * (PART + LATER_PASS)),
        ([0, 0, 0, 0, 1] * 2, 2 * (PART + 4 * LATER_PASS) + 2 * MATRIX),
    ],
    ids=["one after the other", "in turn", "draft and target"],
)
def test_parts_neither_hog_the_room_nor_fight_for_it(order, most):
    resident, models = parts(2)
    x = batch()
    expected = run(resident, order, x)
    fxpasses.offload(models, BUDGET)
    before = torch.cuda.memory_allocated() - fxpasses.placement(models).resident_bytes
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        torch.testing.assert_close(run(models, order, x), expected)
    assert torch.cuda.max_memory_allocated() - before <= BUDGET + 1.2 * MATRIX
    assert uploaded_by(lambda: run(models, order, x)) <= most


@pytest.mark.parametrize("backend", ["fxpasses", "inductor"])
def test_compiled_parts_swap_with_no_recompile(backend):
    models = [layers(4) for _ in range(2)]
    resident, order, x = copy.deepcopy(nn.ModuleList(models)).cuda(), [0, 0, 0, 1, 1, 1], batch()
    torch.compiler.reset()
    fxpasses.offload(models, 5 * MATRIX)
    compiled = [torch.compile(each, backend=backend, fullgraph=True) for each in models]
    run(compiled, [0, 1], x)
    graphs = counters["stats"]["unique_graphs"]
    for _ in range(2):
        torch.testing.assert_close(run(compiled, order, x), run(resident, order, x))
    assert counters["stats"]["unique_graphs"] == graphs
    assert uploaded_by(lambda: run(compiled, order, x)) <= 9 * MATRIX


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "through data": lambda weight: weight.data[3:9].neg_(),
    "through its address": lambda weight: torch.from_dlpack(weight).mul_(2),
    "new data": lambda weight: setattr(weight, "data", weight.data * 2),
    "compiled": lambda weight: torch.compile(lambda each: each.mul_(2), backend="fxpasses")(weight),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_a_retained_weight_and_its_aliases(write):
    resident, models = parts(2)
    fxpasses.offload(models, BUDGET)
    states, x = [each[0].state_dict() for each in (models, resident)], batch()
    run(models, [1, 0, 0], x)
    for each in (models, resident):
        for block in each[0]:
            WRITES[write](block.weight)
    torch.testing.assert_close(run(models, [0, 0, 1, 1, 0], x), run(resident, [0, 0, 1, 1, 0], x))
    torch.testing.assert_close(*states)


def test_a_cuda_graph_keeps_what_was_retained_while_other_parts_run():
    resident, models = parts(2)
    fxpasses.offload(models, BUDGET)
    x, graph = batch(), torch.cuda.CUDAGraph()
    run(models, [0, 1, 1], x)
    with torch.cuda.graph(graph):
        y = models[1](x)
    torch.testing.assert_close(run(models, [0] * 9, x), run(resident, [0] * 9, x))
    for each in (models, resident):
        for weight in each[1].parameters():
            weight.mul_(1.5)
    assert uploaded_by(graph.replay) <= LATER_PASS
    torch.testing.assert_close(y, resident[1](x))
    assert bytes_at(models, "gpu") <= BUDGET


def test_inductors_cuda_graphs_get_resident_weights():
    models = [layers(4) for _ in range(2)]
    resident, order, x = copy.deepcopy(nn.ModuleList(models)).cuda(), [0, *[1] * 5], batch()
    fxpasses.offload(models, 5 * MATRIX)
    graphed = torch.compile(models[1], backend="fxpasses", mode="reduce-overhead")
    running = [models[0], lambda x: graphed(x).clone()]
    for _ in range(3):
        torch.testing.assert_close(run(running, order, x), run(resident, order, x))
    assert bytes_at(models[1], "gpu") >= 2 * MATRIX > bytes_at(models[0], "gpu")


def test_a_native_write_reaches_a_retained_weight():
    resident, models = parts()
    fxpasses.offload(models, BUDGET)
    order, x = [0, *[1] * 6, 2], batch()
    run(models, [*order, 1, 1], x)
    for block, twin in zip(models[1], resident[1], strict=True):
        native.halve(block.weight), twin.weight.mul_(0.5)
    torch.testing.assert_close(run(models, order, x), run(resident, order, x))
    assert "its address has been given out" in repr(fxpasses.placement(models))


@pytest.mark.parametrize("disturbance", ["an extension", "a second stream"])
def test_neither_an_extension_nor_a_second_stream_changes_the_traffic(disturbance):
    models, order, x, side = parts()[1], [0, *[1] * 6, 2], batch(), torch.cuda.Stream()
    fxpasses.offload(models, BUDGET)

    def image(streams):
        for index, stream in zip(order, itertools.cycle(streams)):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                models[index](x)

    streams = [torch.cuda.current_stream()]
    usual = [uploaded_by(lambda: image(streams)) for _ in range(3)][-1]
    native.halve(batch()) if disturbance == "an extension" else streams.append(side)
    assert uploaded_by(lambda: image(streams)) == usual


def test_one_part_trains_beside_a_frozen_one():
    resident, models = parts(2)
    fxpasses.offload(models, BUDGET)
    x = batch()
    for teacher, student in (resident, models):
        optimizer = torch.optim.AdamW(student.requires_grad_().parameters())
        for _ in range(3):
            (student(x) - teacher(x)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(models[1].state_dict(), resident[1].state_dict())


def test_copies_and_pickles_of_the_parts_share_a_budget_of_their_own():
    resident, models = parts(2)
    fxpasses.offload(models, BUDGET)
    torch.save(models, file := io.BytesIO())
    x = batch()
    for twins in (copy.deepcopy(models), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        torch.testing.assert_close(run(twins, [0, 1, 1], x), run(resident, [0, 1, 1], x))
        assert fxpasses.placement(twins).max_weight_bytes == BUDGET
        assert fxpasses.placement([*models, *twins]).max_weight_bytes == 2 * BUDGET


@pytest.fixture
def card_of(monkeypatch, own_runtime):
    """Makes the GPU seem to have this much memory free. Gives what is allocated already."""

    def limit(nbytes):
        gc.collect(), gc.collect()
        before = torch.cuda.memory_allocated()
        monkeypatch.setattr(Driver, "capacity", lambda *_: nbytes)
        # The allocator's segments are larger than such a GPU, so its fragments are left out.
        monkeypatch.setattr(
            Driver, "memory", lambda *_: Memory(held := torch.cuda.memory_allocated() - before, 0, held)
        )
        torch.cuda.reset_peak_memory_stats()
        return before

    return limit


def test_models_offloaded_apart_with_no_budget_share_the_card(card_of):
    resident, models = parts()
    x, before = batch(), card_of(20 * MATRIX)
    assert bytes_at(fxpasses.offload(models[0]), "pinned") == 0
    fxpasses.offload(models[1]), fxpasses.offload(models[2])
    assert fxpasses.placement(models).max_weight_bytes == 20 * MATRIX
    for index in (2, 0, 1):
        torch.testing.assert_close(run(models, [index] * 3, x), run(resident, [index] * 3, x))
        assert uploaded_by(lambda index=index: models[index](x)) == 0
    assert torch.cuda.max_memory_allocated() - before <= 20 * MATRIX
    del models[1:]
    gc.collect()
    assert bytes_at(models[0], "pinned") == 0


def test_a_later_model_does_not_move_one_that_a_cuda_graph_uses(card_of):
    resident, models = parts(2)
    x, graph, _ = batch(), torch.cuda.CUDAGraph(), card_of(24 * MATRIX)
    fxpasses.offload(models[0])
    with torch.cuda.graph(graph):
        y = models[0](x)
    torch.testing.assert_close(fxpasses.offload(models[1])(x), resident[1](x))
    graph.replay()
    torch.testing.assert_close(y, resident[0](x))
    assert bytes_at(models[0], "gpu") == PART > bytes_at(models[1], "gpu")


class Decoder(nn.Module):
    """Its activations take `rows` times 4 matrices' memory."""

    def __init__(self):
        super().__init__()
        self.layers = layers(1)

    def forward(self, x):
        return self.layers(x).sum() + torch.ones(len(x), MATRIX, device="cuda")[0, 0]


def test_with_no_budget_a_decoder_gets_the_room_that_it_needs(card_of):
    models = [layers(DEPTH), layers(2 * DEPTH), Decoder()]
    before = card_of(30 * MATRIX)
    fxpasses.offload(models)

    def image(rows):
        run(models, [0, 1, 1, 1, 2], torch.ones(rows, WIDTH, device="cuda"))

    # Such a card refuses nothing, so the first large call passes its size.
    image(1), image(6), torch.cuda.reset_peak_memory_stats()
    for rows in (1, 1, 6, 6, 1, 6, 1, 1, 1, 1):
        image(rows)
    assert torch.cuda.max_memory_allocated() - before <= 30 * MATRIX
    assert uploaded_by(lambda: image(1)) < uploaded_by(lambda: (image(6), image(6))) / 2 - 4 * MATRIX


@pytest.mark.parametrize("function", [fxpasses.offload, fxpasses.restore, fxpasses.placement])
def test_what_holds_no_model_is_refused(function):
    with pytest.raises(TypeError, match="or a list of those, not a str"):
        function([layers(1), "vae"])
    with pytest.raises(ValueError, match="list with no"):
        function([])


def test_a_module_that_is_listed_twice_or_inside_another_counts_once():
    resident, models = parts(2)
    fxpasses.offload([*models, models[0], models[1][2]], BUDGET)
    assert sum(each.nbytes for each in fxpasses.placement(models).weights) == 2 * PART
    x = batch()
    torch.testing.assert_close(run(models, [0, 1], x), run(resident, [0, 1], x))


@torch.no_grad()
def test_a_head_that_takes_its_tokens_in_chunks_is_not_pushed_out_by_the_next_pass(monkeypatch):
    class InChunks(torch.nn.Sequential):
        def forward(self, x):
            for layer in self[:-1].children():
                x = layer(x)
            return [self[-1](each) for each in x.chunk(8)]

    monkeypatch.setattr("fxpasses.runtime.cache.device_cache.LEAST_WORTH_TUNING", 0)
    model, x = InChunks(*(torch.nn.Linear(256, 256) for _ in range(16))), torch.ones(16, 256, device="cuda")
    size = sum(each.nbytes for each in model.parameters())
    fxpasses.offload(model, size // 4)
    assert [uploaded_by(lambda: model(x)) for _ in range(8)][-1] <= size
