"""`statically_known` beside torch's `statically_known_true`, on the listed claims."""

import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, statically_known_true

from fxpasses.analysis import statically_known

_FILE = Path(__file__).parents[1] / "tests" / "stride_claims.jsonl"
LISTED = [json.loads(line) for line in _FILE.read_text().splitlines()]
VERDICTS = {"always": True, "never": False, "sometimes": None}


def symbolic(case: dict[str, Any], backed: bool = False) -> tuple[Any, ShapeEnv]:
    """The claim as a SymBool in a ShapeEnv of its own, which knows the ranges and the assumptions."""
    shape_env, names = ShapeEnv(specialize_zero_one=False), {"min": torch.sym_min, "max": torch.sym_max}
    for name, (low, high) in case["symbols"].items():
        if backed:
            hint, source = case["hints"][name], torch._dynamo.source.ConstantSource(name)  # noqa: TID251
            symbol = shape_env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
            size = shape_env.create_symintnode(symbol, hint=hint, source=source)
        else:
            size = shape_env.create_unbacked_symint()
        torch._check(size >= low)
        torch._check(high is None or size <= high)
        names[name] = size
    for fact in case["assume"]:
        torch._check(eval(fact, names))
    return eval(case["claim"], names), shape_env


def measure() -> dict[str, Any]:
    figures = {}
    for name, ask in {"stock": statically_known_true, "fxpasses": statically_known}.items():
        seconds, proved, refuted = [], 0, 0
        for case in LISTED:
            claim, _ = symbolic(case, backed=True)
            start = time.perf_counter()
            answer = ask(claim)
            seconds.append(time.perf_counter() - start)
            proved += case["truth"] == "always" and bool(answer)
            refuted += case["truth"] == "never" and bool(ask(torch.sym_not(claim)))
        times = {"median_ms": statistics.median(seconds) * 1e3, "slowest_ms": max(seconds) * 1e3}
        figures[name] = {"proved": proved, "refuted": refuted, **times}
    counts = [sum(case["truth"] == truth for case in LISTED) for truth in ("always", "never")]
    description = f"{len(LISTED)} claims, {counts[0]} always and {counts[1]} never true, each asked once"
    return {"kind": "measured", "description": description, "figures": figures}
