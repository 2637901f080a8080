"""The time from `offload` to the first token, beside the slowest of reading, pinning and the link.

Run it as `fxpasses simulate --time --card rtx4090 -m benchmarks.quick_start`, or with plain python on a GPU.
"""

import functools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import fxpasses
from fxpasses.runtime.device import device_of
from fxpasses.runtime.stores import disk

from .harness import seconds
from .large_models import offloaded
from .shapes import llama_3_8b, qwen_2_32b, weight_bytes
from .timing import GIB, GPU, forward, link_time, run_named

TARGET = 0.8


def _pinning_time(nbytes: int) -> float:
    kept = []
    return (
        seconds(lambda: kept.append(device_of(GPU).runtime.host.new_pinned(GIB, GPU, 2**50))) * nbytes / GIB
    )


def _report(time: float, limits: dict[str, float]) -> bool:
    listed = ", ".join(f"{name} {each:.2f} s" for name, each in limits.items())
    print(f"  {time:.2f} s, which is {max(limits.values()) / time:.0%} of the slowest: {listed}", flush=True)
    return max(limits.values()) >= TARGET * time


def _host_limits(model: Any) -> dict[str, float]:
    pinned = sum(each.nbytes for each in fxpasses.placement(model).weights if each.place == "pinned")
    return {"pinning": _pinning_time(pinned), "the link": link_time(weight_bytes(model))}


def without_reading() -> bool:
    """Qwen2.5 32B. On the card, the host's copies are left out."""
    forward(llama_3_8b(GPU, layers=1), 1)(), torch.cuda.empty_cache()
    model = qwen_2_32b()
    return _report(seconds(lambda: forward(offloaded(model, None), 1)()), _host_limits(model))


def _uncached(path: Path) -> Path:
    with path.open("rb") as file:
        os.fsync(file.fileno()), os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


def from_disk(is_on_load: bool) -> bool:
    """12 layers of Llama 3 8B in a third of their size, from a file that is not in the page cache."""
    models, load = [], transformers.AutoModelForCausalLM.from_pretrained
    forward(llama_3_8b(GPU, layers=1), 1)(), torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory(dir=disk.folder()) as folder:
        llama_3_8b().save_pretrained(folder)
        path, buffer = Path(folder, "model.safetensors"), bytearray(2**24)

        def start() -> None:
            if is_on_load:
                with fxpasses.offload_on_load(path.stat().st_size // 3):
                    models.append(load(folder, device_map="auto"))
            else:
                models.append(fxpasses.offload(load(folder), path.stat().st_size // 3))
            forward(models[0], 1)()

        with _uncached(path).open("rb", buffering=0) as file:
            reading = seconds(lambda: sum(iter(lambda: file.readinto(buffer), 0)))
        _uncached(path)
        return _report(seconds(start), {"reading": reading} | _host_limits(models[0]))


RUNS: dict[str, Callable[[], bool]] = {
    "32b": without_reading,
    "offload": functools.partial(from_disk, is_on_load=False),
    "on-load": functools.partial(from_disk, is_on_load=True),
}

if __name__ == "__main__":
    sys.exit(run_named(RUNS, "quick_start", __doc__))
