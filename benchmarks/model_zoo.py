"""Other people's models at a small size, with random weights and no dropout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

VOCABULARY = 64
# DLRM's sparse features.
FEATURES = [f"feature{index}" for index in range(8)]


class Model(NamedTuple):
    module: nn.Module
    call: Callable[..., torch.Tensor]
    # Host inputs for a batch size, which is also a sequence's length less 2.
    inputs: Callable[[int], tuple[Any, ...]]


def _tokens(batch: int) -> tuple[torch.Tensor]:
    # Attention on a GPU compiles again when the length becomes a multiple of 8.
    return (torch.randint(VOCABULARY, (batch, batch + 4)),)


def _images(batch: int) -> tuple[torch.Tensor]:
    return (torch.randn(batch, 3, 16, 16),)


def _transformer(name: str, **settings: Any) -> nn.Module:
    import transformers

    kind = getattr(transformers, name)
    config = kind.config_class(**settings)
    for key in config.to_dict():
        if key.endswith(("dropout", "dropout_prob", "pdrop", "dropout_rate")):
            setattr(config, key, 0.0)
    return kind(config)


_ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def _logits(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, use_cache=False).logits


def gpt2() -> Model:
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    return Model(_transformer("GPT2LMHeadModel", **sizes, **_TEXT), _logits, _tokens)


def bert() -> Model:
    module = _transformer("BertForMaskedLM", max_position_embeddings=32, **_ENCODER, **_TEXT)
    return Model(module, lambda model, ids: model(ids, attention_mask=ids > 3).logits, _tokens)


def t5() -> Model:
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    module = _transformer("T5ForConditionalGeneration", **sizes, **_TEXT)
    return Model(
        module, lambda model, ids: model(ids, decoder_input_ids=ids, use_cache=False).logits, _tokens
    )


def llama() -> Model:
    return Model(
        _transformer("LlamaForCausalLM", num_key_value_heads=1, **_ENCODER, **_TEXT), _logits, _tokens
    )


def vit() -> Model:
    module = _transformer("ViTForImageClassification", image_size=16, patch_size=8, **_ENCODER)
    return Model(module, lambda model, images: model(images).logits, _images)


def whisper() -> Model:
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    sizes |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32}
    return Model(
        _transformer("WhisperForConditionalGeneration", decoder_start_token_id=1, **sizes, **_TEXT),
        lambda model, sound, ids: model(sound, decoder_input_ids=ids, use_cache=False).logits,
        lambda batch: (torch.randn(batch, 8, 20), *_tokens(batch)),
    )


def resnet() -> Model:
    from torchvision.models.resnet import BasicBlock, ResNet

    class Narrow(ResNet):
        def _make_layer(self, block: Any, planes: int, *args: Any, **kwargs: Any) -> nn.Sequential:
            return super()._make_layer(block, planes // 32, *args, **kwargs)

    module = Narrow(BasicBlock, [1, 1, 1, 1])
    module.fc = nn.Linear(module.inplanes, 10)
    return Model(module, lambda model, images: model(images), lambda batch: (torch.randn(batch, 3, 33, 33),))


def dlrm() -> Model:
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.models.dlrm import DLRM

    def inputs(batch: int) -> tuple[Any, ...]:
        lengths = torch.randint(1, 4, (len(FEATURES) * batch,))
        values = torch.randint(VOCABULARY, (int(lengths.sum()),))
        sparse = KeyedJaggedTensor(FEATURES, values, lengths=lengths, stride=batch).sync()
        return torch.randn(batch, 4), sparse

    tables = [
        EmbeddingBagConfig(name=name, embedding_dim=8, num_embeddings=VOCABULARY, feature_names=[name])
        for name in FEATURES
    ]
    module = DLRM(EmbeddingBagCollection(tables), 4, [16, 8], [16, 1])
    return Model(module, lambda model, dense, sparse: model(dense, sparse), inputs)


MODELS = {build.__name__: build for build in (gpt2, bert, t5, llama, vit, whisper, resnet, dlrm)}
