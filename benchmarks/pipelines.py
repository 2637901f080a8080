"""Whole pipelines under one budget: FLUX.1's real shapes beside the peers, and parts that take turns.

Run it as `fxpasses simulate --time --card rtx4090 -m benchmarks.pipelines`, or with plain python on a GPU.
Each way to place FLUX.1 runs in a process of its own. mmgp takes part if it is installed.
"""

import concurrent.futures
import contextlib
import functools
import importlib.util
import multiprocessing
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import diffusers
import torch
from diffusers.hooks import apply_group_offloading
from torch import nn

import fxpasses
from fxpasses.runtime.device import device_of
from fxpasses.runtime.stores import disk

from .harness import seconds
from .host_usage import growth_of_memory, without_copying_values
from .shapes import flux, weight_bytes
from .timing import GIB, GPU, link_time, run_named, time_of

# FLUX.1's own: dev's, and schnell's for the runs from disk, which are slow.
STEPS, STEPS_FROM_DISK = 28, 4
TARGET, LITTLE_PINNED_TARGET = 1.2, 1.15


def by_groups(level: str, pipeline: Any, folder: str | None = None) -> None:
    """As diffusers' guide has it. T5 goes by leaf, since its blocks are not its own children."""
    options = {"use_stream": True, "record_stream": True}
    for name, by in (("transformer", level), ("text_encoder_2", "leaf_level")):
        count = {"num_blocks_per_group": 1} if by == "block_level" else {}
        path = folder and f"{folder}/{name}"
        apply_group_offloading(
            getattr(pipeline, name), GPU, offload_type=by, offload_to_disk_path=path, **count, **options
        )
    pipeline.vae.to(GPU), pipeline.text_encoder.to(GPU)


def _with_mmgp(budget_in_mib: int, pipeline: Any) -> None:
    from mmgp import offload

    options = {
        "pinnedMemory": True,
        "quantizeTransformer": False,
        "perc_reserved_mem_max": 4,
        "verboseLevel": 0,
    }
    offload.all(pipeline, budgets={"*": budget_in_mib}, **options)


class Outcome(NamedTuple):
    # To place the pipeline and draw one image, and for a later image.
    first_seconds: float
    seconds: float
    gpu_bytes: int
    host_bytes: int

    def __str__(self) -> str:
        gpu, host = self.gpu_bytes / GIB, self.host_bytes / GIB
        times = f"first image {self.first_seconds:.1f} s, later {self.seconds:.1f} s"
        return f"{times}, {gpu:.1f} GiB of GPU, {host:.1f} of host"


def _measured(place: Callable[[Any], Any], is_from_disk: bool) -> Outcome:
    """A later image is the third, or from disk the second. The host's bytes are measured only from disk.

    Else they are counted, as the pinned ones and the weights in pageable memory.
    """
    pipeline, steps, times = flux(), STEPS_FROM_DISK if is_from_disk else STEPS, []
    with growth_of_memory() as growth:
        with contextlib.nullcontext() if is_from_disk else without_copying_values():
            placing = seconds(lambda: place(pipeline))
        for _ in range(2 if is_from_disk else 3):
            torch.cuda.reset_peak_memory_stats()
            times.append(seconds(lambda: pipeline("a", num_inference_steps=steps, output_type="pt")))
    host_bytes = growth() if is_from_disk else _host_bytes(pipeline)
    return Outcome(placing + times[0], times[-1], torch.cuda.max_memory_allocated(), host_bytes)


def _host_bytes(pipeline: Any) -> int:
    parts = (part for part in pipeline.components.values() if isinstance(part, nn.Module))
    weights = [weight for part in parts for weight in part.parameters()]
    pageable = sum(weight.nbytes for weight in weights if weight.is_cpu and not weight.is_pinned())
    ours = device_of(GPU).runtime.host.slabs.nbytes
    return pageable + ours + torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0)


def _apart(place: Callable[[Any], Any], is_from_disk: bool = False) -> Outcome:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measured, place, is_from_disk).result()


def _ours(budget: int | None, pinned: int = 64 * GIB) -> Callable[[Any], Any]:
    return functools.partial(fxpasses.offload, max_weight_bytes=budget, max_pinned_bytes=pinned)


@functools.cache
def _activation_bytes() -> int:
    return _apart(_ours(GIB)).gpu_bytes - GIB


def _within(peer: Outcome) -> int:
    """The budget with which the GPU's peak is no higher than the peer's."""
    return max(peer.gpu_bytes - _activation_bytes(), GIB // 4)


def _beside(name: str, place: Callable[[Any], Any]) -> bool:
    ours = _apart(_ours(_within(theirs := _apart(place))))
    print(f"  {name}: {theirs}; fxpasses: {ours}", flush=True)
    return ours.seconds <= theirs.seconds


def by_default() -> bool:
    print(f"  fxpasses with no budget: {_apart(_ours(None))}", flush=True)
    return True


def beside_diffusers() -> bool:
    peers = {
        "enable_model_cpu_offload": diffusers.DiffusionPipeline.enable_model_cpu_offload,
        "groups with streams, by block": functools.partial(by_groups, "block_level"),
        "groups with streams, by leaf": functools.partial(by_groups, "leaf_level"),
    }
    return all([_beside(name, place) for name, place in peers.items()])


def beside_mmgp() -> bool:
    if not importlib.util.find_spec("mmgp"):
        print("  mmgp is not installed")
        return True
    return all([_beside(f"mmgp, {mib} MiB", functools.partial(_with_mmgp, mib)) for mib in (3000, 12000)])


def from_disk() -> bool:
    with tempfile.TemporaryDirectory(dir=disk.folder()) as folder:
        theirs = _apart(functools.partial(by_groups, "block_level", folder=folder), is_from_disk=True)
    ours = _apart(_ours(_within(theirs), theirs.host_bytes), is_from_disk=True)
    print(f"  groups with streams, by block, from disk: {theirs}; fxpasses: {ours}", flush=True)
    return ours.seconds <= theirs.seconds


def _later_image_time(pinned: int) -> float:
    """Our files are never written here, so the page cache makes their pages of zeros."""
    pipeline = flux()
    with (
        without_copying_values(),
        mock.patch.object(disk.DiskFile, "write"),
        warnings.catch_warnings(action="ignore"),
    ):
        fxpasses.offload(pipeline, max_pinned_bytes=pinned)
    return [seconds(lambda: pipeline("a", num_inference_steps=STEPS, output_type="pt")) for _ in range(3)][-1]


def with_little_pinned() -> bool:
    """As under Windows or WSL, where the rest of the weights is in the page cache."""
    times = []
    for pinned in (64 * GIB, GIB):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            times.append(process.submit(_later_image_time, pinned).result())
    print(
        f"  {times[1]:.1f} s with 1 GiB pinned: {times[1] / times[0]:.2f} times its pinned time", flush=True
    )
    return times[1] <= LITTLE_PINNED_TARGET * times[0]


def _stacks(widths: list[int], device: torch.device | str = "cpu") -> list[nn.Module]:
    with torch.device("meta"):
        linear = functools.partial(nn.Linear, bias=False, dtype=torch.bfloat16)
        stacks = [nn.Sequential(*(linear(width, width) for _ in range(48))) for width in widths]
    return [stack.to_empty(device=device).requires_grad_(False) for stack in stacks]


def in_turn() -> bool:
    """Stacks of layers. The bound gives each the whole budget, and uploads the rest of it in each call."""
    has_met = True
    for widths, calls, rows in (
        ([3072, 4096, 1024], [1, 20, 1], 64),
        ([4096, 4096], [10, 10], 64),
        ([4096, 4096], [2, 2], 8192),
    ):

        def image(
            stacks: list[nn.Module], widths: Any = widths, calls: Any = calls, rows: int = rows
        ) -> None:
            for stack, width, count in zip(stacks, widths, calls, strict=True):
                for _ in range(count):
                    stack(torch.empty(rows, width, dtype=torch.bfloat16, device=GPU))

        sizes = [*map(weight_bytes, stacks := _stacks(widths))]
        budget = max(sizes) * 2 // 3
        least = sum(
            size + (count - 1) * max(size - budget, 0) for size, count in zip(sizes, calls, strict=True)
        )
        bound = max(link_time(least), time_of(functools.partial(image, _stacks(widths, GPU))))
        with without_copying_values():
            fxpasses.offload(stacks, budget)
        ratio = time_of(functools.partial(image, stacks)) / bound
        has_met &= ratio <= TARGET
        print(f"  widths {widths}, calls {calls}, {rows} rows: {ratio:.2f} times the bound", flush=True)
    return has_met


RUNS: dict[str, Callable[[], bool]] = {
    "in-turn": in_turn,
    "default": by_default,
    "diffusers": beside_diffusers,
    "mmgp": beside_mmgp,
    "disk": from_disk,
    "little-pinned": with_little_pinned,
}

if __name__ == "__main__":
    sys.exit(run_named(RUNS, "pipelines", __doc__))
