"""`make gpu-check`: the tests and the benchmarks that need a GPU, with one file of results."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from fxpasses.cli.calibrating import measure_profile

from .__main__ import GPU_BENCHMARKS, machine, run

# In seconds, so that the whole check ends within 8 minutes.
LAST_START = 330


def run_tests() -> dict[str, object]:
    workers = ["-n", str(min(os.cpu_count() or 1, 14))] if importlib.util.find_spec("xdist") else []
    settings = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    # The other tests import packages that the machine may lack.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--disable-warnings",
        *workers,
        "tests/gpu",
    ]
    done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout, flush=True)
    return {"passed": done.returncode == 0, "summary": done.stdout.strip().rpartition("\n")[2]}


def main(results_file: str) -> int:
    if not torch.cuda.is_available():
        print(
            "gpu-check needs a CUDA device. With none, `make benchmark` gives modelled figures.",
            file=sys.stderr,
        )
        return 2
    start = time.perf_counter()
    tests = run_tests()
    report = {"command": "make gpu-check", "machine": machine(), "tests": tests, "benchmarks": {}}
    report["profile"] = dataclasses.asdict(measure_profile())
    for name in GPU_BENCHMARKS:
        if time.perf_counter() - start > LAST_START:
            print(f"{name} is left out for time: run `python -m benchmarks {name}`")
            continue
        report["benchmarks"] |= run([name])
        report["seconds"] = round(time.perf_counter() - start)
        # Written as it goes, so that a benchmark that fails loses none of the earlier ones.
        Path(results_file).write_text(json.dumps(report, indent=1) + "\n")
    return 0 if tests["passed"] else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
