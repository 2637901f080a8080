"""The cost model plans for the GPU that is there."""

from types import SimpleNamespace

import pytest
import torch

import fxpasses
from fxpasses.analysis.cost.cards import load_card
from fxpasses.analysis.cost.devices import card_with


def test_an_unknown_gpu_gets_a_relatives_rates_scaled_by_its_properties():
    """NVIDIA gives the L40S 864 GB/s, and 91.6 TFLOPS in float32 against the RTX 4090's 82.6."""
    sizes = {"multi_processor_count": 142, "total_memory": 48 << 30, "memory_bus_width": 384}
    clocks = {"clock_rate": 2_520_000, "memory_clock_rate": 9_001_000}
    card = card_with(SimpleNamespace(name="NVIDIA L40S", major=8, minor=9, **sizes, **clocks))
    assert card.memory_bytes_per_second == pytest.approx(864e9, rel=0.01)
    assert card.float_flops / load_card("rtx4090").float_flops == pytest.approx(91.6 / 82.6, rel=0.02)


@pytest.mark.inductor
def test_the_passes_weigh_a_graph_by_the_card_that_it_is_compiled_for(gpu):
    def reasons(**settings):
        x, weight = torch.ones(4096, 1024, device="cuda"), torch.ones(1024, 1024)
        program = fxpasses.emit(lambda x, weight: x @ weight.cuda(), x, weight, **settings)
        return [each.message for each in program.remarks if each.pass_name == "overlap-transfers"]

    assert reasons(arch="l4") == reasons(arch="l4", options={"fxpasses.profile": "l4"}) != reasons()
