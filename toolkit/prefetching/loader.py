"""Runs ahead in a loader, and hands each batch over to the caller's stream."""

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader

from fxpasses.batches import record_stream, tensors_in
from fxpasses.devices import device_named, with_index
from fxpasses.runtime import pool, streams

from .uploading import uploaded

Batch = TypeVar("Batch")
# A larger pageable upload holds its thread for longer than it takes to pass the batch to another.
_MOST_BYTES_INLINE = 2**20


def prefetch(
    loader: Iterable[Batch], device: torch.device | str | int = "cuda", depth: int = 2
) -> "Prefetcher[Batch]":
    """Gives the loader's batches on `device`, with up to `depth` later ones uploading beside your step.

    A batch is any nesting of containers, dataclasses and objects with a `to` method. With no GPU, each is
    passed through as it is.

    >>> import fxpasses
    >>> with fxpasses.virtual_gpu():
    ...     batches = fxpasses.prefetch([{"x": torch.ones(2), "name": "a"}] * 3)
    ...     len(batches), next(iter(batches))
    (3, {'x': tensor([1., 1.], device='cuda:0'), 'name': 'a'})
    """
    return Prefetcher(loader, device, depth)


class Prefetcher(Generic[Batch]):
    """What `prefetch` gives. It has the loader's length and attributes, and can be iterated as often."""

    def __init__(self, loader: Iterable[Batch], device: torch.device | str | int, depth: int) -> None:
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"prefetch takes an iterable of batches, not a {type(loader).__name__}")
        if isinstance(depth, bool) or not hasattr(depth, "__index__") or depth < 1:
            raise ValueError(f"depth must be a whole number of batches, 1 or more, not {depth!r}")
        self.loader, self.device, self.depth = loader, device_named(device), operator.index(depth)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Batch]:
        if self.device.type == "cpu" or not torch.cuda.is_available():
            return iter(self.loader)
        return _prefetched(iter(self.loader), with_index(self.device), self.depth, _may_refill(self.loader))


Upload = Future[tuple[Any, torch.Event]]


def _may_refill(loader: Iterable[Any]) -> bool:
    """Whether asking for a batch runs the user's code here, which may write to the tensors of the last."""
    if type(loader) is DataLoader:
        return loader.num_workers == 0
    return type(loader) not in (list, tuple)


def _prefetched(
    batches: Iterator[Batch], device: torch.device, depth: int, may_refill: bool
) -> Iterator[Batch]:
    ahead: deque[Upload] = deque()
    steps: deque[torch.Event] = deque()
    latest: Upload | None = None
    # What ended the loader. It is raised once the batches before it are handed over.
    end: Exception | None = None
    with ThreadPoolExecutor(1, "fxpasses-prefetch") as worker:
        try:
            while True:
                # Two at most, so that the first step does not wait for all `depth` of them.
                for _ in range(min(2, depth + 1 - len(ahead))):
                    if end is None:
                        if may_refill:
                            _finish(latest)
                        try:
                            ahead.append(latest := _begin(next(batches), device, worker))
                        except Exception as error:
                            end = error
                if not ahead:
                    break
                yield _handed_over(ahead.popleft(), device)
                # A batch's memory is free only when its step is over, so the host must not run far ahead.
                steps.append(torch.accelerator.current_stream(device.index).record_event())
                if len(steps) > depth:
                    steps.popleft().synchronize()
        finally:
            # The caller may now overwrite the loader's tensors.
            worker.shutdown()
            pool.own_stream(device, "prefetch").synchronize()
    if not isinstance(end, StopIteration) and end is not None:
        raise end


def _begin(batch: Any, device: torch.device, worker: ThreadPoolExecutor) -> Upload:
    stream, tensors = pool.own_stream(device, "prefetch"), list(tensors_in(batch))
    if not all(tensor.is_cpu for tensor in tensors):
        stream.wait_stream(torch.accelerator.current_stream(device.index))

    def upload() -> tuple[Any, torch.Event]:
        with streams.current(stream):
            return uploaded(batch, tensors, device), stream.record_event()

    large = (t for t in tensors if t.is_cpu and t.numel() * t.itemsize > _MOST_BYTES_INLINE)
    if any(tensor.layout == torch.strided and not tensor.is_pinned() for tensor in large):
        return worker.submit(upload)
    done: Upload = Future()
    done.set_result(upload())
    return done


def _finish(upload: Upload | None) -> None:
    if upload and not upload.exception():
        upload.result()[1].synchronize()


def _handed_over(upload: Upload, device: torch.device) -> Any:
    batch, arrival = upload.result()
    caller = torch.accelerator.current_stream(device.index)
    caller.wait_event(arrival)
    return record_stream(batch, caller)
