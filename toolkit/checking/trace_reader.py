"""The checker's front end for the simulated card: it plays the trace of one process.

Each message is a JSON list: the name of a method here, and its arguments. A stream is [its address, its
device, whether it is the default one], an event is its address, and an extent is as `card.footprints.Extent`.
"""

import bisect
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fxpasses.analysis.graph.source_lines import SourceLine
from fxpasses.analysis.hazards.blocks import Access, Block
from fxpasses.analysis.hazards.checker import Checker
from fxpasses.analysis.hazards.clocks import Clock, Lane
from fxpasses.analysis.shapes.regions import strided_region

Stream = Sequence[int]
Extents = Sequence[Sequence[Any]]
# For a query, and for what the card cannot place.
_NO_LINE = 0


class _AddressMap:
    def __init__(self) -> None:
        self._starts: list[int] = []
        self._blocks: dict[int, tuple[int, Block]] = {}

    def add(self, address: int, size: int, block: Block) -> None:
        if address not in self._blocks:
            bisect.insort(self._starts, address)
        self._blocks[address] = address + size, block

    def remove(self, address: int) -> Block | None:
        if address not in self._blocks:
            return None
        del self._starts[bisect.bisect_left(self._starts, address)]
        return self._blocks.pop(address)[1]

    def find(self, address: int) -> Block | None:
        place = bisect.bisect_right(self._starts, address)
        stop, block = self._blocks[self._starts[place - 1]] if place else (0, None)
        return block if address < stop else None


class TraceReader:
    def __init__(self, shown_names: dict[str, str]) -> None:
        """`shown_names` gives some files another name than their full path."""
        self.checker = Checker(lambda: self._lines[self._line])
        self.exception: str | None = None
        self._shown_names = shown_names
        self._lines, self._line = {_NO_LINE: SourceLine("<native code>", 0)}, _NO_LINE
        self._lanes: dict[int, Lane] = {}
        self._side_streams: Counter[int] = Counter()
        self._events: dict[int, Clock] = {}
        # Tensors' blocks lie within what CUDA has mapped.
        self._allocated, self._mapped = _AddressMap(), _AddressMap()
        self._unfinished = b""

    def read(self, data: bytes) -> None:
        *messages, self._unfinished = (self._unfinished + data).split(b"\n")
        for message in messages:
            kind, *arguments = json.loads(message)
            getattr(self, f"on_{kind}")(*arguments)

    def on_line(self, number: int, filename: str, lineno: int) -> None:
        self._lines[number] = SourceLine(self._shown_names.get(filename, filename), lineno)

    def on_exception(self, text: str) -> None:
        self.exception = text

    def on_map(self, address: int, size: int) -> None:
        self._mapped.add(address, size, self.checker.new_block(None))

    def on_unmap(self, address: int) -> None:
        self._mapped.remove(address)

    def on_allocate(self, address: int, size: int, stream: Stream) -> None:
        self._allocated.add(address, size, self.checker.new_block(self._lane(stream)))

    def on_free(self, address: int) -> None:
        if block := self._allocated.remove(address):
            self.checker.free(block, None)

    def on_run_kernel(self, stream: Stream, line: int, extents: Extents) -> None:
        self._line = line
        self.checker.run(self._lane(stream), self._accesses(extents))

    def on_run_copy(self, stream: Stream, line: int, extents: Extents) -> None:
        self._line = line
        self.checker.run(self._lane(stream), self._accesses(extents), is_copy=True)

    def on_run_on_host(self, line: int, extents: Extents) -> None:
        self._line = line
        self.checker.run_on_host(self._accesses(extents))

    def on_copy(self, line: int, nbytes: int, non_blocking: bool, is_pinned: bool, is_loading: bool) -> None:
        """The program's own call, which may take several steps."""
        self.checker.slowdowns.note_copy(self._lines[line], nbytes, non_blocking, is_pinned, is_loading)

    def on_record(self, event: int, stream: Stream) -> None:
        self._events[event] = self.checker.snapshot(self._lane(stream))

    def on_forget(self, event: int) -> None:
        self._events.pop(event, None)

    def on_wait(self, stream: Stream, event: int) -> None:
        self.checker.wait(self._lane(stream), self._events.get(event, {}))

    def on_wait_for_event(self, event: int, line: int) -> None:
        self._wait_on_host(line, [self._events.get(event, {})])

    def on_wait_for_stream(self, stream: Stream, line: int) -> None:
        self._wait_on_host(line, [self._lane(stream).clock])

    def on_wait_for_device(self, device: int, line: int) -> None:
        self._wait_on_host(line, [lane.clock for lane in self._lanes.values() if lane.device == device])

    def _wait_on_host(self, line: int, clocks: list[Clock]) -> None:
        self._line = line
        if line == _NO_LINE:
            self.checker.find_finished(*clocks)
        else:
            self.checker.wait_on_host(*clocks)

    def _lane(self, stream: Stream) -> Lane:
        """Side streams are numbered in the order of their first use."""
        address, device, is_default = stream
        if address not in self._lanes:
            if not is_default:
                self._side_streams[device] += 1
            self._lanes[address] = Lane(device, 0 if is_default else self._side_streams[device])
        return self._lanes[address]

    def _accesses(self, extents: Extents) -> list[Access]:
        return [
            Access(block, strided_region(address, itemsize, shape, strides), bool(is_write))
            for address, itemsize, shape, strides, is_write in extents
            if (block := self._allocated.find(address) or self._mapped.find(address))
        ]
