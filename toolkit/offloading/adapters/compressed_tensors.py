"""What fxpasses knows of compressed-tensors, which expands a whole model at its first call.

An offloaded model gets packed weights instead, for which the library's own compressor is the recipe.
"""

from typing import Any

import torch
from torch import nn

from fxpasses.offloading.membership import offloader_of
from fxpasses.offloading.tensor.recipes import Recipe
from fxpasses.offloading.tensor.torch_packed import packed

from .patching import wrap

_SHAPE = "weight_shape"


def watch() -> None:
    module = "compressed_tensors.compressors.model_compressors.model_compressor"
    wrap(module, "ModelCompressor.decompress_model", _decompress_model)


def packed_weight(stored: dict[str, torch.Tensor], scheme: Any, format_name: str) -> torch.Tensor:
    """Returns the weight that the library would make of one module's stored tensors."""
    from compressed_tensors.compressors import BaseCompressor

    parts = {name: each for name, each in stored.items() if name.startswith("weight") and name != _SHAPE}
    # The library reads it on the host, which would wait for the GPU in each call.
    shape = tuple(stored[_SHAPE].tolist()) if _SHAPE in stored else None
    options = BaseCompressor.get_value_from_registry(format_name), scheme, tuple(parts), shape
    return packed(Recipe(_decompressed, options), list(parts.values()))


def _decompressed(*arguments: Any) -> torch.Tensor:
    *parts, compressor, scheme, names, shape = arguments
    stored = dict(zip(names, parts, strict=True)) | ({_SHAPE: shape} if shape else {})
    return compressor.decompress(stored, scheme)["weight"]


@torch.compiler.disable
def _decompress_model(decompress_model: Any, compressor: Any, model: nn.Module) -> None:
    """The library's own would also take every weight into its own offloading."""
    if not (offloaders := set(filter(None, map(offloader_of, model.modules())))):
        return decompress_model(compressor, model)
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.quantization import QuantizationStatus

    with torch.inference_mode(False), torch.no_grad():
        for module in model.modules():
            if getattr(module, "quantization_status", None) == QuantizationStatus.COMPRESSED:
                stored = {name: each.data for name, each in module.named_parameters(recurse=False)}
                decompress_module(module, compressor.force_compression_format)
                _pack_again(module, stored)
    if compressor.quantization_config is not None:
        compressor.quantization_config.quantization_status = QuantizationStatus.DECOMPRESSED
    compressor.remove_decompression_hook(model)
    for offloader in offloaders:
        offloader.place(is_asked=True)


def _pack_again(module: Any, stored: dict[str, torch.Tensor]) -> None:
    """The library has just expanded the module, and has left all else in it as it should be."""
    weight, scheme = getattr(module, "weight", None), module.quantization_scheme
    if weight is not None and ("weight" not in stored or stored["weight"].dtype != weight.dtype):
        module.weight = nn.Parameter(packed_weight(stored, scheme, scheme.format.value), weight.requires_grad)
