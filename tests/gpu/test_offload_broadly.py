"""The contract of `offload`, on torch's own samples and on drawn sequences of what people do."""

import os

import offload_sequences
import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]
PARTS, SAMPLES = 4, int(os.environ.get("FXPASSES_TEST_SAMPLES", 1))


@pytest.mark.parametrize("seed", range(int(os.environ.get("FXPASSES_TEST_SEEDS", 12))))
def test_a_drawn_sequence_gives_the_resident_models_bits(seed):
    if fault := offload_sequences.first_fault(seed):
        raise fault


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_torchs_samples_give_the_same_with_offloaded_operands(part):
    pytest.importorskip("expecttest")
    import offload_samples

    counts, faults = offload_samples.main(SAMPLES, part, PARTS)
    assert faults == {} and counts["op"] > 300 and counts["module"] > 10
