"""diffusers' and transformers' pipelines, offloaded whole and run unmodified."""

import copy

import numpy
import pytest
import torch
from offloaded_models import bytes_at, drawn, flux_pipeline, layers, transformer, uploaded_by, weight_bytes

import fxpasses

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::fxpasses.WeightBudgetWarning")]


def pair(pipeline, share=0.6, **options):
    resident = copy.deepcopy(pipeline).to("cuda")
    return resident, fxpasses.offload(pipeline, int(weight_bytes(pipeline.transformer) * share), **options)


@pytest.mark.parametrize("max_pinned_bytes", [None, 0])
def test_flux_draws_the_same_image_and_is_restored(max_pinned_bytes):
    resident, pipeline = pair(flux_pipeline(), max_pinned_bytes=max_pinned_bytes)
    expected = drawn(resident)
    for _ in range(3):
        torch.testing.assert_close(drawn(pipeline), expected)
    report = fxpasses.placement(pipeline)
    assert report.retained_bytes and "transformer.x_embedder.weight" in repr(report)
    torch.testing.assert_close(drawn(pipeline.to("cpu").to("cuda")), expected)
    assert bytes_at(pipeline, "gpu") <= report.max_weight_bytes
    assert fxpasses.restore(pipeline).device.type == "cpu"
    torch.testing.assert_close(drawn(pipeline), expected.cpu())


@pytest.mark.slow
def test_flux_with_compiled_blocks():
    resident, pipeline = pair(flux_pipeline())
    pipeline.transformer.compile_repeated_blocks(backend="fxpasses", fullgraph=True)
    expected = drawn(resident)
    torch.testing.assert_close(drawn(pipeline), expected, atol=1e-4, rtol=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(drawn(pipeline), expected, atol=1e-4, rtol=1e-4)


def test_a_transformers_pipeline_sends_its_inputs_to_the_gpu():
    transformers, model = pytest.importorskip("transformers"), transformer("llama")
    pipeline = transformers.pipeline(
        "text-generation", model, tokenizer=flux_pipeline().tokenizer, device="cpu"
    )
    options = {"max_new_tokens": 3, "do_sample": False, "return_tensors": True}
    expected = pipeline("abc", **options)
    fxpasses.offload(pipeline, weight_bytes(model) // 2)
    assert pipeline.device == model.device == torch.device("cuda", 0) and bytes_at(pipeline, "pinned")
    assert pipeline("abc", **options) == expected == fxpasses.restore(pipeline)("abc", **options)


def lora(pipeline, seed):
    generator, state = torch.Generator().manual_seed(seed), {}
    for name, module in pipeline.transformer.named_modules():
        if name.endswith(("to_q", "to_v", "proj_mlp")):
            for half, shape in (("A", (4, module.in_features)), ("B", (module.out_features, 4))):
                state[f"transformer.{name}.lora_{half}.weight"] = torch.randn(shape, generator=generator) / 4
    return state


@pytest.mark.parametrize("max_pinned_bytes", [None, 0])
def test_loras_load_swap_and_fuse(max_pinned_bytes):
    pytest.importorskip("peft")

    def images(pipeline):
        yield drawn(pipeline)
        pipeline.load_lora_weights(lora(pipeline, 1), adapter_name="first")
        yield drawn(pipeline)
        pipeline.load_lora_weights(lora(pipeline, 2), adapter_name="first", hotswap=True)
        yield drawn(pipeline)
        pipeline.load_lora_weights(lora(pipeline, 3), adapter_name="second")
        pipeline.set_adapters(["first", "second"], [0.5, 1.0])
        pipeline.fuse_lora()
        yield drawn(pipeline)
        pipeline.unfuse_lora()
        pipeline.set_adapters("second")
        pipeline.fuse_lora(safe_fusing=True)
        pipeline.unload_lora_weights()
        yield drawn(pipeline)

    resident, pipeline = pair(flux_pipeline(), max_pinned_bytes=max_pinned_bytes)
    expected = list(images(resident))
    assert not any(map(torch.allclose, expected, expected[1:]))
    torch.testing.assert_close(list(images(pipeline)), expected)
    assert bytes_at(pipeline, "gpu") <= fxpasses.placement(pipeline).max_weight_bytes


def cast_by_layer(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32, skip_modules_pattern=("norm_[qk]",))


def quantized_by_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())


def quantized_as_gguf(model):
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    for name, old in list(model.named_modules()):
        if type(old) is torch.nn.Linear and old.in_features % 32 == 0:
            kind = gguf.GGMLQuantizationType.Q8_0 if "attn" in name else gguf.GGMLQuantizationType.Q4_1
            blocks = numpy.array(gguf.quantize(old.weight.detach().numpy(), kind))
            new = GGUFLinear(old.in_features, old.out_features, compute_dtype=torch.float32)
            new.weight, new.bias = GGUFParameter(torch.from_numpy(blocks), quant_type=kind), old.bias
            model.set_submodule(name, new)


@pytest.mark.parametrize("shrink", [cast_by_layer, quantized_by_torchao, quantized_as_gguf])
def test_small_dtypes_cross_the_link_at_their_stored_size(shrink):
    torch.manual_seed(0), shrink((resident := flux_pipeline()).transformer)
    torch.manual_seed(0), shrink((pipeline := flux_pipeline()).transformer)
    kinds = [type(each) for each in pipeline.transformer.parameters()]
    fxpasses.offload(pipeline, 350_000)
    torch.testing.assert_close(drawn(pipeline), drawn(resident.to("cuda")))
    stored = bytes_at(pipeline.transformer, "pinned")
    steps = [uploaded_by(lambda count=count: drawn(pipeline, count)) for count in (3, 3, 4)]
    downloaded = fxpasses.testing.link_bytes()[1]
    assert 0 < steps[2] - steps[1] <= 1.01 * stored < weight_bytes(flux_pipeline().transformer) / 2
    drawn(pipeline)
    # A layer that is cast back is new memory, which goes down once.
    most = 2.02 * stored * (shrink is cast_by_layer) + 4096
    assert fxpasses.testing.link_bytes()[1] - downloaded < most
    assert [type(each) for each in fxpasses.restore(pipeline).transformer.parameters()] == kinds


def test_a_lora_on_gguf_weights():
    pytest.importorskip("peft")
    images = []
    for place in (lambda each: each.to("cuda"), lambda each: fxpasses.offload(each, 200_000)):
        torch.manual_seed(0), quantized_as_gguf((pipeline := flux_pipeline()).transformer)
        place(pipeline).load_lora_weights(lora(pipeline, 1))
        images.append(drawn(pipeline))
    torch.testing.assert_close(*images)


@pytest.mark.parametrize("shrink", [cast_by_layer, quantized_as_gguf])
def test_a_layer_of_a_small_dtype_compiles(shrink):
    results, x = [], torch.randn(2, 64, device="cuda")
    for place in (lambda each: each.cuda(), lambda each: fxpasses.offload(each, 100_000)):
        torch.manual_seed(0), shrink(model := flux_pipeline().transformer), torch.compiler.reset()
        layer = place(model).transformer_blocks[0].ff
        with torch.no_grad():
            results.append(torch.compile(layer, backend="fxpasses", fullgraph=shrink is quantized_as_gguf)(x))
    torch.testing.assert_close(results[1], results[0].as_subclass(torch.Tensor), atol=1e-3, rtol=1e-3)


def test_a_weight_written_between_two_casts_keeps_the_write():
    resident, pipeline = pair(flux_pipeline())
    for each in (resident, pipeline):
        for layer in each.transformer.modules():
            if isinstance(layer, torch.nn.Linear):
                before = layer.weight.detach() if layer.in_features > 64 else None
                layer.double().weight.data.mul_(2)
                layer.float()
                assert before is None or torch.equal(before * 2, layer.weight)
    torch.testing.assert_close(drawn(pipeline), drawn(resident))


def test_layers_that_are_cast_for_each_call_keep_their_biases_on_the_gpu():
    hooks = pytest.importorskip("diffusers.hooks")
    model = torch.nn.Sequential(*(torch.nn.Linear(*sizes) for sizes in [(32, 4096), (4096, 32)] * 4))
    hooks.apply_layerwise_casting(model.requires_grad_(False), torch.float8_e4m3fn, torch.float32)
    x = torch.randn(2, 32)
    expected, x = model(x), x.cuda()
    fxpasses.offload(model, weight_bytes(model) // 2)
    torch.testing.assert_close(model(x).cpu(), expected)
    sent = uploaded_by(lambda: model(x))
    downloaded = fxpasses.testing.link_bytes()[1]
    assert uploaded_by(lambda: model(x)) == sent == fxpasses.placement(model).step_bytes
    assert fxpasses.testing.link_bytes()[1] - downloaded <= weight_bytes(model)


@torch.no_grad()
def test_layerwise_casting_sends_nothing_down():
    from diffusers.hooks import apply_layerwise_casting

    models, x = [layers(6, 128) for _ in range(2)], torch.ones(2, 128, device="cuda")
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)
    models[0].cuda(), fxpasses.offload(models[1], 5 * 128 * 128)(x), uploaded_by(torch.cuda.synchronize)
    before, result = fxpasses.testing.link_bytes()[1], models[1](x)
    assert fxpasses.testing.link_bytes()[1] == before and torch.equal(result, models[0](x))
    assert {each.dtype for each in models[1].parameters()} == {torch.float8_e4m3fn}
