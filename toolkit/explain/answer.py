"""What a report opens with: how fast the call is, what limits it, and what to change."""

from collections import Counter
from dataclasses import dataclass

from fxpasses.views.schedule import Schedule, format_bytes, format_seconds

from .parts import Part

CHANGES = {
    "fix-hazard": "mend the hazards first: each has its fix below",
    "offload": "let fxpasses.offload move the weights, in place of the code that copies outside the graphs",
    "pin": "pin the host tensors once, with pin_memory(), and upload them with non_blocking=True",
    "prefetch-budget": 'raise the option "fxpasses.max_prefetch_bytes", which holds the uploads back',
    "one-graph": "remove the graph breaks, so that copies can run beside the other graphs' compute",
    "tf32": 'call torch.set_float32_matmul_precision("high"), if TF32 is precise enough',
    "compute-on-gpu": "upload first and compute on the GPU, where the graph now computes on the host",
    "cuda-graphs": 'compile with mode="reduce-overhead", so that one launch replays all the kernels',
    "resident": "keep the uploaded weights on the GPU, as many as fit",
}
# A smaller share of the time is within the model's error.
_LEAST_SAVING = 0.05
_BOTTLENECKS = {"upload": "link", "download": "link", "compute": "compute", "host": "host"}


@dataclass(frozen=True)
class Advice:
    """One change, and the modelled time of the call after it, at best."""

    kind: str
    text: str
    seconds: float


@dataclass(frozen=True)
class Answer:
    """The opening of a report. The peaks include the inputs and the weights."""

    card: str
    # Stock's time over ours.
    speedup: float
    # "link", "compute" or "host".
    bottleneck: str
    bottleneck_share: float
    peak_device_bytes: int
    peak_pinned_bytes: int
    advice: Advice | None

    def rows(self, before: Schedule, after: Schedule) -> list[tuple[str, str]]:
        times = f"{format_seconds(after.seconds)} against stock's {format_seconds(before.seconds)}"
        device, pinned = format_bytes(self.peak_device_bytes), format_bytes(self.peak_pinned_bytes)
        change = f"none found that saves {_LEAST_SAVING:.0%}"
        if advice := self.advice:
            gain = (
                ""
                if advice.kind == "fix-hazard"
                else f" (down to {format_seconds(advice.seconds)}, modelled)"
            )
            change = advice.text + gain
        return [
            ("card", self.card),
            ("time", f"{times}: {self.speedup:.2f} times as fast, {after.kind}"),
            ("bottleneck", f"{self.bottleneck}, busy {self.bottleneck_share:.0%} of the time, modelled"),
            ("peak memory", f"{device} on the GPU and {pinned} pinned, with inputs and weights"),
            ("best change", change),
        ]


def bottleneck_of(call: Part) -> tuple[str, float]:
    ((busiest, seconds),) = call.busy.most_common(1)
    return _BOTTLENECKS[busiest], seconds / call.schedule.seconds


def _time_as_one_graph(call: Part) -> float:
    """Nothing can hide what comes before the first kernel, nor what follows the last upload."""
    bars, seconds = call.schedule.bars, call.schedule.seconds
    first_kernel = min((bar.start for bar in bars if bar.kind == "kernel"), default=0.0)
    last_upload = max((bar.end for bar in bars if bar.kind == "upload"), default=seconds)
    busy = call.busy
    return max(*busy.values(), first_kernel + busy["compute"], busy["upload"] + seconds - last_upload)


def best_change(call: Part, has_hazards: bool, copies_outside: bool, has_breaks: bool) -> Advice | None:
    seconds = call.schedule.seconds
    if has_hazards:
        return Advice("fix-hazard", CHANGES["fix-hazard"], seconds)
    savings: dict[str, float] = dict(call.savings)
    # With every copy beside the compute, the busiest of them all sets the time.
    if copies_outside:
        busy = call.busy - Counter(upload=call.savings["offload"])
        savings["offload"] = seconds - max(busy.values())
    elif has_breaks and (call.busy["upload"] or call.busy["download"]):
        savings["one-graph"] = seconds - _time_as_one_graph(call)
    useful = {kind: saved for kind, saved in savings.items() if saved >= _LEAST_SAVING * seconds}
    # Weights are seldom left on the host by mistake, so that change is the last resort.
    kind = max(useful, key=lambda kind: (kind != "resident", useful[kind]), default=None)
    return Advice(kind, CHANGES[kind], seconds - useful[kind]) if kind else None
