"""Downloads gradients on a copy stream, beside the rest of backward."""

from collections import deque

import torch

from . import streams

# A gradient stays on the GPU until this many later ones have set out.
_MOST_HELD = 2


class Downloads:
    """Those from one of the caller's streams."""

    def __init__(self, caller: torch.Stream, stream: torch.Stream) -> None:
        self._caller, self._stream = caller, stream
        # The sources that the caller's stream may not reuse yet, each with the end of its copy.
        self._held: deque[tuple[torch.Tensor, torch.Event]] = deque()

    def start(self, target: torch.Tensor, source: torch.Tensor, after: list[torch.Stream]) -> torch.Event:
        """Gives the end of the copy, which follows the work so far of the caller and of those `after`."""
        for stream in {each.stream_id: each for each in (self._caller, *after)}.values():
            self._stream.wait_event(stream.record_event())
        with streams.current(self._stream):
            target.copy_(source, non_blocking=True)
        # Another stream may have made it. Its memory is then kept until the caller has waited too.
        source.record_stream(self._caller)
        self._held.append((source, landing := self._stream.record_event()))
        if len(self._held) > _MOST_HELD:
            self._caller.wait_event(self._held[0][1])
            self._held.popleft()
        return landing

    def finish(self, reader: torch.Stream) -> None:
        """Has the reader wait for all of them, and lets go of their sources."""
        if self._held:
            for stream in (self._caller, reader):
                stream.wait_event(self._held[-1][1])
            self._held.clear()
