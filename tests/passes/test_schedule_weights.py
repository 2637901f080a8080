"""`ScheduleWeights` on captured graphs of offloaded models."""

import pytest
import torch
from offloaded_models import layers

import fxpasses
from fxpasses.analysis.dialect import Fetch, HostGradient, ReleaseWeights
from fxpasses.passes import ScheduleWeights
from fxpasses.testing import capture


def captured(model, stage="post_grad"):
    return capture(model, torch.ones(2, 64, device="cuda"), stage=stage).graph


def test_each_weight_is_released_before_the_next_is_fetched(gpu):
    graph = captured(fxpasses.offload(layers(3), 40_000))
    remarks = ScheduleWeights()(graph)
    calls = [node.target for node in graph.nodes if node.target in (Fetch.op, ReleaseWeights.op)]
    assert calls == [Fetch.op, ReleaseWeights.op] * 3
    assert [remark.applied for remark in remarks] == [True] * 3
    assert ScheduleWeights()(graph) == []


def test_a_model_that_fits_is_left_alone_and_so_is_any_with_the_pass_off(gpu):
    assert ScheduleWeights()(captured(fxpasses.offload(layers(3), "1MiB"))) == []
    graph = captured(fxpasses.offload(layers(3), 40_000))
    with fxpasses.config.patch(disable={"schedule-weights"}):
        assert ScheduleWeights()(graph) == [] and not ReleaseWeights.all_in(graph)


def test_only_trained_weights_have_their_gradients_sent_away(gpu):
    model = fxpasses.offload(layers(3), 40_000)
    model[1].requires_grad_()
    ScheduleWeights()(graph := captured(model, "pre_grad"))
    assert len(HostGradient.all_in(graph)) == 1


@torch.library.custom_op("schedule_tests::product", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


product.register_fake(torch.mm)


def test_an_op_that_reads_in_place_is_named(gpu):
    model = fxpasses.offload(layers(3), 40_000)
    (remark,) = ScheduleWeights()(captured(lambda x: product(x, model[0][0].weight)))
    assert (
        not remark.applied and "schedule_tests::product reads these 16,384 bytes in place" in remark.message
    )


@pytest.mark.inductor
def test_the_weights_of_a_training_step_are_uploaded_ahead_in_both_directions(gpu):
    model, x = fxpasses.offload(layers(3), 40_000), torch.ones(2, 64, device="cuda", requires_grad=True)
    program = fxpasses.emit(model, x)
    for code in (program.wrapper, program.backward):
        assert "fetch.default.borrow" in code and "fetch.default.kernel" not in code
