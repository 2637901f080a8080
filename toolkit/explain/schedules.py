"""The schedule of one call on a real GPU, from torch's profiler."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from fxpasses.analysis.cost.timeline import HOST
from fxpasses.analysis.torch_internals import tree_leaves
from fxpasses.views.schedule import Bar, Schedule

_COPIES = {"Memcpy HtoD": "upload", "Memcpy DtoH": "download"}


def measured(
    function: Callable[..., Any], args: Any, kwargs: Any, tensors: list[torch.Tensor], **settings: Any
) -> Schedule:
    """`tensors` keep their gradients, even if the function calls `backward` itself."""
    gradients = {tensor: tensor.grad for tensor in tensors if tensor.requires_grad and tensor.is_leaf}
    try:
        for tensor in gradients:
            tensor.grad = None
        return _profiled(torch.compile(function, **settings), args, kwargs)
    finally:
        for tensor, gradient in gradients.items():
            tensor.grad = gradient


def _leaves_of(results: list[torch.Tensor]) -> list[torch.Tensor]:
    nodes: list[Any] = [get_gradient_edge(result).node for result in results]
    seen = set(nodes)
    for node in nodes:
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        nodes += earlier
        seen |= earlier
    return [node.variable for node in seen if hasattr(node, "variable")]


def with_backward(returned: Any) -> None:
    """Completes the call that a report describes: backward runs too, if a result needs a gradient."""
    if results := [leaf for leaf in tree_leaves(returned) if getattr(leaf, "requires_grad", False)]:
        gradients = [*map(torch.ones_like, results)]
        torch.autograd.grad(results, _leaves_of(results), gradients, allow_unused=True)


def _profiled(compiled: Callable[..., Any], args: Any, kwargs: Any) -> Schedule:
    def call() -> None:
        with_backward(compiled(*args, **kwargs))

    for _ in range(2):
        call()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return replace(from_events(profile.events()), peak_bytes=torch.cuda.max_memory_allocated() - held)


def from_events(events: Iterable[Any]) -> Schedule:
    """The profiler gives no bytes, and does not say which stream waits for which."""
    bars = []
    for event in events:
        times = event.time_range.start / 1e6, event.time_range.end / 1e6
        if event.device_type == torch.autograd.DeviceType.CUDA:
            bars.append(
                Bar(
                    f"stream {event.device_resource_id}",
                    _COPIES.get(event.name[:11], "kernel"),
                    event.name,
                    *times,
                )
            )
        elif event.name in ("cudaStreamSynchronize", "cudaEventSynchronize"):
            bars.append(Bar(HOST, "wait", event.name, *times))
    first = min((bar.start for bar in bars), default=0.0)
    bars = [replace(bar, start=bar.start - first, end=bar.end - first) for bar in bars]
    return Schedule("measured", max((bar.end for bar in bars), default=0.0), bars, [])
