"""Finds a checkpoint's safetensors files, and maps their tensors with no copy."""

import json
import os
from pathlib import Path

import safetensors
import torch

_INDEX = ".safetensors.index.json"
# As transformers and diffusers name theirs. A folder may also hold variants, or another format's copy.
_USUAL_STEMS = ("model", "diffusion_pytorch_model")


def mapped_tensors(checkpoint: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for path in _files(Path(checkpoint).expanduser()):
        try:
            with safetensors.safe_open(path, "pt") as file:
                found = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is cut short, or is no safetensors file: {error}") from None
        if twice := found.keys() & tensors.keys():
            raise ValueError(
                f"{path.parent} has {min(twice)} in {path.name} and in another file. "
                "Pass the file or the index that you mean as the checkpoint"
            )
        tensors |= found
    return tensors


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"the checkpoint {path} does not exist")
    if not path.is_dir():
        return _shards(path) if path.suffix == ".json" else [path]
    usual = (path / (stem + ending) for stem in _USUAL_STEMS for ending in (".safetensors", _INDEX))
    if found := next(filter(Path.exists, usual), None):
        return _files(found)
    if len(indexes := list(path.glob("*.safetensors.index*.json"))) == 1:
        return _shards(indexes[0])
    if not (files := sorted(each for each in path.glob("*.safetensors") if not each.name.startswith("."))):
        raise FileNotFoundError(f"the checkpoint {path} has no .safetensors file")
    return files


def _shards(index: Path) -> list[Path]:
    try:
        shards = [
            index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is no index of safetensors files: {error!r}") from None
    for shard in shards:
        if not shard.exists():
            raise FileNotFoundError(f"{index} lists the shard {shard.name}, which does not exist")
    return shards
