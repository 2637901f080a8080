"""`offload` on other people's models, unmodified, against the same models on the GPU."""

import copy

import pytest
import torch
from offloaded_models import (
    CONFIGS,
    bytes_at,
    inputs_for,
    layers,
    resident_and_offloaded,
    transformer,
    weight_bytes,
)

import fxpasses

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fxpasses.WeightBudgetWarning")]


def generated(model, inputs, **options):
    settings = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    result = model.generate(**inputs, **settings, **options)
    return result.sequences, result.logits


@pytest.mark.parametrize("name", CONFIGS)
def test_a_transformer_generates_the_same_tokens(name):
    (resident, model), inputs = resident_and_offloaded(transformer(name), 0.6), inputs_for(name)
    assert model.device == resident.device
    torch.testing.assert_close(generated(model, inputs), generated(resident, inputs))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_compiled_llama_generates_the_same_tokens(cache):
    resident, model = resident_and_offloaded(transformer("llama", num_hidden_layers=2), 0.7)
    model.compile(backend="fxpasses")
    inputs, options = inputs_for("llama"), {"cache_implementation": cache, "disable_compile": True}
    torch.testing.assert_close(generated(model, inputs, **options), generated(resident, inputs, **options))


def test_save_pretrained_writes_the_plain_model(tmp_path):
    resident, model = resident_and_offloaded(transformer("qwen"))
    model.save_pretrained(tmp_path)
    loaded = fxpasses.offload(type(model).from_pretrained(tmp_path), weight_bytes(model) // 2)
    inputs = inputs_for("qwen")
    with torch.no_grad():
        torch.testing.assert_close(loaded(**inputs).logits, resident(**inputs).logits)


def unet_pipeline(diffusers):
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    unet = diffusers.UNet2DModel(
        8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks
    )
    return diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()), "unet", {}


def dit_pipeline(diffusers):
    dit = diffusers.DiTTransformer2DModel(2, 8, 4, 8, num_layers=3, sample_size=8, num_embeds_ada_norm=1000)
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    return (
        diffusers.DiTPipeline(dit.eval(), vae, diffusers.DDIMScheduler()),
        "transformer",
        {"class_labels": [1]},
    )


@pytest.mark.parametrize("make", [unet_pipeline, dit_pipeline])
def test_a_diffusers_pipeline_draws_the_same_image(make):
    pipeline, name, arguments = make(pytest.importorskip("diffusers"))
    resident = copy.deepcopy(pipeline).to("cuda")
    fxpasses.offload(getattr(pipeline, name), weight_bytes(getattr(pipeline, name)) // 3)
    images = [
        each(**arguments, num_inference_steps=2, output_type="np", generator=torch.manual_seed(0)).images
        for each in (pipeline.to("cuda"), resident)
    ]
    torch.testing.assert_close(*images)
    assert bytes_at(getattr(pipeline, name), "pinned")


@pytest.mark.parametrize("is_compiled", [False, True])
def test_quantized_weights_stream_and_are_restored(is_compiled, tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    model = layers()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    kind, x = type(model[0][0].weight), torch.randn(2, 64)
    expected = model(x)
    fxpasses.offload(model, 16_000)
    run = torch.compile(model, backend="fxpasses", fullgraph=True) if is_compiled else model
    torch.testing.assert_close(run(x.cuda()).cpu(), expected)
    assert bytes_at(model, "pinned")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    # torch 2.11 cannot make a parameter of a quantized weight whose parts are on another device.
    place = "cpu" if torch.__version__ < "2.16" else None
    model.load_state_dict(torch.load(tmp_path / "state.pt", place, weights_only=False), assign=True)
    model = model.cuda() if place else model
    torch.testing.assert_close(run(x.cuda()).cpu(), expected)
    for plain in (copy.deepcopy(model).cpu(), fxpasses.restore(model)):
        assert type(plain[0][0].weight) is kind
        torch.testing.assert_close(plain(x), expected)
