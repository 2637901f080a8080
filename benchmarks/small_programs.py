"""fxpasses against stock on the programs that the tests use to check each kind of copy.

    fxpasses simulate --time -m benchmarks.small_programs [size ...]

They were written to be hard to get right, and at small sizes every call of ours shows in their time.
"""

import statistics
import sys

import torch

from tests.transfer_programs import PROGRAMS, arguments

from .harness import Example, Workload, measure

SIZES = (16, 640)
# Stock cannot trace `pin_memory`.
_LEFT_OUT = ("pin_then_upload", "pin_and_return")


def times_stock(name: str, size: int) -> float:
    torch.compiler.reset()
    variants = Example(PROGRAMS[name], tuple(arguments(PROGRAMS[name], size))).variants()
    del variants["eager"]
    figures = measure(Workload(name, variants, [], calls_per_sample=4), rounds=9, least_seconds=0.3)
    return figures["fxpasses"]["times_stock"]


def main(sizes: list[int]) -> None:
    for size in sizes:
        speeds = {name: times_stock(name, size) for name in PROGRAMS if name not in _LEFT_OUT}
        print(f"{len(speeds)} programs on {size}x{size}, times stock")
        print(f"  {'geometric mean':50} {statistics.geometric_mean(speeds.values()):.2f}")
        for name in sorted(speeds, key=speeds.__getitem__):
            print(f"  {name:50} {speeds[name]:.2f}", flush=True)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or list(SIZES))
