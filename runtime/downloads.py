"""Downloads gradients on a copy stream, beside the rest of backward."""

from collections import deque
from collections.abc import Sequence

import torch

from . import streams


class Downloads:
    """Those from one of the caller's streams."""

    def __init__(self, caller: torch.Stream, stream: torch.Stream) -> None:
        self._caller, self.stream = caller, stream
        # The sources that the caller's stream may not reuse yet, each with the end of its last reader.
        self._held: deque[tuple[torch.Tensor, torch.Event]] = deque()
        self._held_bytes = 0

    def start(self, target: torch.Tensor, source: torch.Tensor, after: Sequence[torch.Stream]) -> torch.Event:
        """Gives the end of the copy, which follows the work so far of the caller and of those `after`."""
        for stream in {each.stream_id: each for each in (self._caller, *after)}.values():
            self.stream.wait_event(stream.record_event())
        with streams.current(self.stream):
            target.copy_(source, non_blocking=True)
        return self.stream.record_event()

    def hold(self, source: torch.Tensor, until: torch.Event, room: int) -> None:
        """Keeps what another stream reads. The caller waits for the oldest, to stay within `room`."""
        # Another stream may have made it. Its memory is then kept until the caller has waited too.
        source.record_stream(self._caller)
        self._held.append((source, until))
        self._held_bytes += source.nbytes
        while self._held_bytes > room:
            self._caller.wait_event(self._held[0][1])
            self._held_bytes -= self._held.popleft()[0].nbytes

    def finish(self, reader: torch.Stream) -> None:
        """Has the reader wait for all of them, and lets go of their sources."""
        for _, event in self._held:
            for stream in (self._caller, reader):
                stream.wait_event(event)
        self._held, self._held_bytes = deque(), 0
