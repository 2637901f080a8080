"""Runs workloads in a worker process, so that one that fails, crashes or hangs loses no other."""

import json
import math
import select
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fxpasses.analysis.cost.cards import DEFAULT_CARD
from fxpasses.simulating import simulation

# None is this process's own.
Environment = Mapping[str, str] | None
Result = dict[str, Any]
WORKER = (sys.executable, "-m", "benchmarks.worker")


@contextmanager
def timing_card(card: str = DEFAULT_CARD) -> Iterator[Environment]:
    with simulation(card, is_timing=True) as simulated:
        yield simulated.environment


def results(
    names: Iterable[str],
    environment: Environment = None,
    is_small: bool = False,
    seconds_each: float = math.inf,
    deadline: float = math.inf,
    has_peers: bool = True,
) -> Iterator[tuple[str, Result]]:
    """Each as it comes: "figures", "error" or "left_out". The deadline is on `time.monotonic`."""
    pending = list(names)
    while pending and time.monotonic() < deadline:
        command = [
            *WORKER,
            *pending,
            *(["--small"] if is_small else []),
            *([] if has_peers else ["--no-peers"]),
        ]
        # Unbuffered, or `select` would not see a line that was read ahead.
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, bufsize=0) as worker:
            try:
                result: Result = {}
                while pending and "error" not in result and time.monotonic() < deadline:
                    result = _next_result(worker, seconds_each, deadline)
                    yield pending.pop(0), result
            finally:
                worker.kill()
    for name in pending:
        yield name, {"left_out": "the time was up"}


def _next_result(worker: subprocess.Popen[bytes], seconds_each: float, deadline: float) -> Result:
    assert worker.stdout
    patience = max(min(seconds_each, deadline - time.monotonic()), 0)
    if not select.select([worker.stdout], [], [], None if patience == math.inf else patience)[0]:
        if patience < seconds_each:
            return {"left_out": "the time was up"}
        return {"error": f"it took more than {seconds_each:g} s"}
    line = worker.stdout.readline()
    return json.loads(line) if line else {"error": f"the process ended with status {worker.wait()}"}
