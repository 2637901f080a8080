"""diffusers' group offloading with streams, unmodified, on the virtual GPU."""

import pytest
import torch
from mutating import without

diffusers = pytest.importorskip("diffusers")
from diffusers.hooks import apply_group_offloading, group_offloading  # noqa: E402


def assert_offloaded_model_matches(**how):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "embedding_dim": 8, "num_embeddings": 3}
    model = diffusers.PriorTransformer(num_layers=3, **sizes).eval()
    inputs = torch.randn(1, 8), torch.tensor([3]), torch.randn(1, 8), torch.randn(1, 3, 8)
    with torch.no_grad():
        expected = model(*inputs)[0]
        apply_group_offloading(model, torch.device("cuda"), use_stream=True, **how)
        on_the_gpu = [value.cuda() for value in inputs]
        # The first call only learns the order of the layers; the later ones prefetch.
        results = [model(*on_the_gpu)[0] for _ in range(3)]
    for result in results:
        torch.testing.assert_close(result.cpu(), expected)


@pytest.mark.parametrize("record_stream", [False, True])
@pytest.mark.parametrize("offload_type", ["leaf_level", "block_level"])
def test_group_offloading_has_no_hazard(gpu, offload_type, record_stream):
    assert_offloaded_model_matches(
        offload_type=offload_type, num_blocks_per_group=1, record_stream=record_stream
    )
    assert gpu.hazards == []
    assert any(copy.stream != torch.cuda.default_stream() and not copy.blocking for copy in gpu.copies)


@pytest.mark.parametrize(
    ("method", "kind"), [("_onload_from_memory", "race"), ("_offload_to_memory", "use-after-free")]
)
def test_a_wait_taken_out_is_caught(gpu, method, kind):
    with without(getattr(group_offloading.ModuleGroup, method), "synchronize"):
        assert_offloaded_model_matches(offload_type="leaf_level")
    assert kind in {hazard.kind for hazard in gpu.hazards}
