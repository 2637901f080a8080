"""No library's model reads a matrix over the link, but for the rows or elements that it needs."""

import pytest
import torch
from offloaded_models import CONFIGS, inputs_for, transformer, weight_bytes
from torch import nn

import fxpasses

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::fxpasses.WeightBudgetWarning")]
# Each reads an element once at most.
ONCE = {
    "_to_copy",
    "clone",
    "cat",
    "stack",
    "index",
    "index_select",
    "embedding",
    "add",
    "mul",
    "linalg_vector_norm",
}


def ones(*shape):
    return torch.ones(shape, device="cuda")


def from_timm(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=4, **options), lambda m: m(
        ones(2, 3, 32, 32)
    )


def from_transformers(name):
    decoder = {"decoder_input_ids": ones(2, 2).long()} if name in ("t5", "whisper") else {}
    return transformer(name), lambda model: model(**inputs_for(name), **decoder).logits


def with_peft(kind, **options):
    peft = pytest.importorskip("peft")
    config = getattr(peft, kind)(target_modules=["q_proj", "up_proj"], **options)
    return peft.get_peft_model(transformer("llama"), config), from_transformers("llama")[1]


def with_torchao(kind):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))).requires_grad_(False)
    quantization.quantize_(model, getattr(quantization, kind)())
    return model, lambda model: model(ones(32, 64))


def unet():
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        8, block_out_channels=(32, 32), layers_per_block=1, cross_attention_dim=32, **blocks
    )
    return model, lambda model: model(ones(2, 4, 8, 8), 1, ones(2, 3, 32)).sample


def flux():
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(
        1, 4, None, 1, 1, 16, 2, joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 4, 8)
    )
    inputs = ones(2, 4, 4), ones(2, 3, 32), ones(2, 32), ones(2), ones(4, 3), ones(3, 3)
    return model, lambda model: model(*inputs).sample


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 4), lambda model: model(ones(2, 3, 32))


MODELS = {
    **{name: lambda name=name: from_transformers(name) for name in CONFIGS},
    "vit": lambda: from_timm("test_vit", img_size=32),
    "convnext": lambda: from_timm("test_convnext"),
    "efficientnet": lambda: from_timm("test_efficientnet"),
    "nfnet": lambda: from_timm("test_nfnet"),
    "unet": unet,
    "flux": flux,
    "lora": lambda: with_peft("LoraConfig"),
    "dora": lambda: with_peft("LoraConfig", use_dora=True),
    "loha": lambda: with_peft("LoHaConfig"),
    "int8 weights": lambda: with_torchao("Int8WeightOnlyConfig"),
    "int8 activations": lambda: with_torchao("Int8DynamicActivationInt8WeightConfig"),
    "encoder": encoder,
    "lstm": lambda: (nn.LSTM(32, 32, 4), lambda model: model(ones(3, 2, 32))[0]),
    "gru": lambda: (nn.GRU(32, 32, 4), lambda model: model(ones(3, 2, 32))[0]),
}


@pytest.mark.parametrize("name", MODELS)
def test_no_op_reads_a_weight_in_place_more_than_once(name):
    model, run = MODELS[name]()
    fxpasses.offload(model, weight_bytes(model) * 2 // 3 if "int8" not in name else 16384)
    with torch.no_grad():
        run(model.eval())
    if (result := run(model.train())).requires_grad:
        result.sum().backward()
    report = fxpasses.placement(model)
    matrices = {name for name, weight in model.named_parameters() if sum(n > 1 for n in weight.shape) > 1}
    readers = {op for op, counts in report.reads_in_place.items() if matrices & counts.keys()}
    assert report.step_bytes and readers <= ONCE
