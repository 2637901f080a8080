"""Keeps packed, in `offload_on_load`, the formats that transformers expands as it loads them.

It does so for GGUF, and for MXFP4 and FP8 where it has no kernel, and for compressed-tensors' experts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxpasses.offloading.tensor.recipes import Recipe
from fxpasses.offloading.tensor.torch_packed import being_loaded, packed

from . import compressed_tensors, transformers_gguf
from .patching import wrap

_LOADER = "convert_and_load_state_dict_in_model"


def watch(is_loading: Callable[[], Any]) -> None:
    def while_loading(replacement: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if is_loading() else original(*args, **kwargs)

    def watch_the_formats() -> None:
        for (module, path), replacement in _REPLACEMENTS.items():
            wrap(f"transformers.{module}", path, functools.partial(while_loading, replacement))

    def converting(convert: Any, *args: Any, **kwargs: Any) -> Any:
        # By now it has imported the format's module.
        watch_the_formats()
        with being_loaded():
            return convert(*args, **kwargs)

    watch_the_formats()
    wrap("transformers.modeling_utils", _LOADER, functools.partial(while_loading, converting))


def packed_mxfp4(blocks: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(packed(Recipe(_expanded_mxfp4, (dtype,), is_by_rows=True), [blocks, scales]))


def _expanded_mxfp4(blocks: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # The public one would go on with the CPU when the GPU is full, where weights can give way.
    from transformers.integrations.mxfp4 import _convert_moe_packed_tensors

    return _convert_moe_packed_tensors(blocks, scales, dtype=dtype)


def _fp8(
    dequantize: Any, op: Any, weight: torch.Tensor, scales: torch.Tensor, output_dtype: Any = None
) -> Any:
    return packed(Recipe(_expanded_fp8, (dequantize, type(op), output_dtype)), [weight, scales])


def _expanded_fp8(weight: torch.Tensor, scales: torch.Tensor, dequantize: Any, kind: type, dtype: Any) -> Any:
    return dequantize(kind(None), weight, scales, dtype)


def _compressed_experts(convert: Any, op: Any, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Each key has a list with one tensor for each expert."""
    from transformers.integrations.compressed_tensors import get_experts_scheme

    names = [key for key in input_dict if "weight_packed" in key and key != "weight_packed"]
    shapes = [input_dict.get(key.replace("weight_packed", "weight_shape")) for key in names]
    if not names or not all(each and each[0].numel() for each in shapes):
        return convert(op, input_dict, *args, **kwargs)
    config = op.hf_quantizer.compressor.quantization_config
    scheme = op.scheme or get_experts_scheme(config)

    def expert(key: str, at: int) -> torch.Tensor:
        kinds = ("weight_packed", "weight_scale", "weight_shape")
        stored = {kind: input_dict[key.replace("weight_packed", kind)][at] for kind in kinds}
        return compressed_tensors.packed_weight(stored, scheme, scheme.format or config.format)

    return {key: torch.stack([expert(key, at) for at in range(len(input_dict[key]))]) for key in names}


def _known_format(is_known: Any, config: dict[str, Any]) -> bool:
    """transformers would go on with a warning, and with random weights."""
    if not is_known(config):
        raise ValueError(f"transformers does not know the quantization {config.get('quant_method')!r}")
    return True


_REPLACEMENTS = {
    ("quantizers.auto", "AutoHfQuantizer.supports_quant_method"): _known_format,
    ("integrations.mxfp4", "dequantize_convertops"): lambda _, *args, **kwargs: packed_mxfp4(*args, **kwargs),
    ("integrations.finegrained_fp8", "Fp8Dequantize._dequantize_one"): _fp8,
    ("integrations.compressed_tensors", "CompressedTensorsDequantize.convert"): _compressed_experts,
    ("integrations.gguf.gguf_conversion_mapping", "Dequantize.convert"): transformers_gguf.convert,
    ("quantizers.quantizer_gguf", "GgufHfQuantizer.get_state_dict"): transformers_gguf.state_dict,
}
