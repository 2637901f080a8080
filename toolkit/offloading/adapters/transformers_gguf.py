"""Keeps a GGUF file's weights packed as transformers loads them. Its own routine for torch is the recipe.

For most architectures it expands each tensor in numpy, and a processor then renames, permutes or joins them.
Here that processor gets the packed rows instead. For the first layer of each kind it also gets the expanded
ones, and a weight stays packed only if both ways give the same values.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy
import torch

from fxpasses.devices import with_index
from fxpasses.offloading.tensor.recipes import Recipe
from fxpasses.offloading.tensor.torch_packed import packed
from fxpasses.runtime.device import device_of
from fxpasses.runtime.moves import parked_on_disk
from fxpasses.runtime.stores.memory_limits import available_memory

_NUMBER = re.compile(r"\d+")
# A file up to this share of the available RAM may have its converted tensors wait there.
_SHARE_THAT_NEEDS_NO_DISK = 0.25
Tensors = dict[str, torch.Tensor]


def _expanded(blocks: torch.Tensor, ggml_type: int, dtype: torch.dtype) -> torch.Tensor:
    from transformers.integrations.gguf.dequant import dequantize

    return dequantize(blocks, ggml_type, dtype).reshape(*blocks.shape[:-1], -1)


def _recipe(ggml_type: int, dtype: torch.dtype) -> Recipe:
    return Recipe(_expanded, (int(ggml_type), dtype), is_by_rows=True)


def convert(original: Any, op: Any, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Dequantize.convert`, which the architectures with a mapping of their own use."""
    name, tensors = kwargs.get("full_layer_name"), list(input_dict.values())
    blocks = [each[0] if isinstance(each, list) else each for each in tensors]
    if (ggml_type := op.ggml_types.get(name)) is None or any(each.dim() < 2 for each in blocks):
        return original(op, input_dict, *args, **kwargs)
    weights = [packed(_recipe(ggml_type, op.dtype), [each]) for each in blocks]
    return dict(zip([name] if len(weights) == 1 else input_dict, weights, strict=True))


def state_dict(original: Any, quantizer: Any, path: str, model: torch.nn.Module) -> Any:
    """Stands in for the quantizer's `get_state_dict`."""
    if quantizer.supported:
        return original(quantizer, path, model)
    import gguf
    from transformers import modeling_gguf_pytorch_utils as library

    reader = gguf.GGUFReader(path)
    architecture = library.read_field(reader, "general.architecture")[0]
    config = library.load_gguf_checkpoint(path)["config"]
    processor = library.TENSOR_PROCESSORS.get(architecture, library.TensorProcessor)(config=config)
    names = library.get_gguf_hf_weights_map(model, processor)

    def processed(tensors: list[Any], read: Callable[[Any], numpy.ndarray]) -> Tensors:
        found: dict[str, Any] = {"config": config, "tensors": {}}
        for each in tensors:
            result = processor.process(
                weights=read(each), name=each.name, tensor_key_mapping=names, parsed_parameters=found
            )
            if result.name in names:
                with warnings.catch_warnings(action="ignore"):  # that the file's mapping is read-only
                    found["tensors"][names[result.name]] = torch.from_numpy(
                        numpy.ascontiguousarray(result.weights)
                    )
        return found["tensors"]

    layers, kinds, state = defaultdict(list), dict[Any, dict[str, Recipe]](), Tensors()
    for each in reader.tensors:
        layers[match.group() if (match := re.match(r".*?\.\d+\.", each.name)) else each.name].append(each)
    for tensors in layers.values():
        kind = tuple((_NUMBER.sub("", each.name), each.tensor_type, each.data.shape) for each in tensors)
        if kind not in kinds:
            kinds[kind] = _proven_recipes(tensors, processed)
        made = processed(tensors, _packed_matrices if kinds[kind] else _expanded_in_numpy)
        for name, each in made.items():
            recipe = kinds[kind].get(_NUMBER.sub("", name))
            # A view of the file is not ours to keep, and a large copy may not stay in RAM.
            is_the_files = numpy.may_share_memory(each.numpy(), reader.data)
            if not is_the_files and reader.data.nbytes > _SHARE_THAT_NEEDS_NO_DISK * available_memory():
                each = parked_on_disk(each, device_of(with_index(torch.device("cuda"))))
            each = each.clone() if is_the_files and not recipe else each
            is_as_made = recipe is None or quantizer.dtype == torch.float32
            recipe = recipe if is_as_made else recipe.cast_to(quantizer.dtype)  # type: ignore[union-attr]
            state[name] = packed(recipe, [each]) if recipe else each.to(quantizer.dtype)
    return state


def _expanded_in_numpy(tensor: Any) -> numpy.ndarray:
    import gguf

    try:
        return gguf.dequantize(tensor.data, tensor.tensor_type)
    except NotImplementedError:
        raise ValueError(
            f"{tensor.name} is stored as {tensor.tensor_type.name}, which gguf cannot expand"
        ) from None


def _packed_matrices(tensor: Any) -> numpy.ndarray:
    from transformers.integrations.gguf.dequant import GGML_BLOCK

    return (
        tensor.data
        if tensor.tensor_type in GGML_BLOCK and tensor.data.ndim > 1
        else _expanded_in_numpy(tensor)
    )


def _proven_recipes(tensors: list[Any], processed: Callable[..., Tensors]) -> dict[str, Recipe]:
    """Returns a layer's recipes, by its weights' names without numbers, if all its values are right."""
    wanted, recipes = processed(tensors, _expanded_in_numpy), {}
    types = {each.tensor_type for each in tensors if _packed_matrices(each).dtype == numpy.uint8}
    try:
        stored = processed(tensors, _packed_matrices)
    except (ValueError, RuntimeError):
        return {}
    for name, values in wanted.items():
        if stored[name].dtype == values.dtype and torch.equal(stored[name], values):
            continue
        choices = (_recipe(each, torch.float32) for each in types)
        if (recipe := next((each for each in choices if _gives(each, stored[name], values)), None)) is None:
            return {}
        recipes[_NUMBER.sub("", name)] = recipe
    return recipes


def _gives(recipe: Recipe, blocks: torch.Tensor, values: torch.Tensor) -> bool:
    try:
        return blocks.dtype == torch.uint8 and torch.equal(recipe(blocks), values)
    except RuntimeError:  # the rows are no whole blocks of that type
        return False
