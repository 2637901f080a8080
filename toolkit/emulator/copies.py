"""Copies between the host and the devices."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from fxpasses.analysis.cuda_rules import needs_a_device_temporary, needs_a_host_temporary
from fxpasses.analysis.hazards.blocks import Block
from fxpasses.analysis.hazards.clocks import Lane, Step, has_seen
from fxpasses.analysis.hazards.hazard import host_wait_fix
from fxpasses.analysis.shapes.regions import Region, region_of
from fxpasses.card.program_lines import is_loading_a_module

from .machine import Machine, calling_line
from .streams import VirtualStream
from .torch_hooks import unobserved


@dataclass(frozen=True)
class Copy:
    direction: Literal["upload", "download"]
    nbytes: int
    stream: torch.Stream
    blocking: bool


class _ExposedUpload(NamedTuple):
    step: Step
    source: torch.Tensor
    original: torch.Tensor


class CopyEngine:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.copies: list[Copy] = []
        # Each stream's latest upload of each view, oldest first.
        self._exposed_uploads: dict[Lane, OrderedDict[tuple[Block, Region], _ExposedUpload]]
        self._exposed_uploads = defaultdict(OrderedDict)
        machine.after_host_wait = self._check_finished_uploads

    def copy(self, target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
        """Accounts for a copy whose two sides live in different places."""
        machine = self.machine
        to, origin = machine.device_of(target), machine.device_of(source)
        if to is not None and origin is not None:
            self._copy_between_devices(target, source, machine.thread.lanes[to], machine.thread.lanes[origin])
        elif to is not None:
            self._copy("upload", machine.thread.lanes[to], target, source, non_blocking)
        elif origin is not None:
            self._copy("download", machine.thread.lanes[origin], target, source, non_blocking)

    def read_back(self, tensor: torch.Tensor, device: int) -> None:
        """Accounts for a blocking download into memory that the program never sees."""
        lane = self.machine.thread.lanes[device]
        self.machine.run(lane, self.machine.accesses([tensor]), is_copy=True)
        self.copies.append(Copy("download", tensor.nbytes, VirtualStream.of(lane), True))
        self.machine.wait_on_host(lane.clock)

    def expose(self, tensor: torch.Tensor, block: Block) -> None:
        """From now on numpy can write to it, also where an upload is reading already."""
        if block.exposed:
            return
        block.exposed = True
        for (lane, is_write), history in block.histories.items():
            for region, step in history.steps.items():
                if not is_write and not has_seen(self.machine.host_clock, lane, step):
                    shape, strides = zip(*region.dims or [(region.stop - region.start, 1)], strict=True)
                    with unobserved():
                        source = torch.empty(0, dtype=torch.uint8)
                        source.set_(tensor.untyped_storage(), region.start, shape, strides)
                    self._watch_if_exposed(block, lane, step, source)

    def check_numpy_writes(self) -> None:
        """numpy writes pass no hook, so they show only as a source that changed while in flight."""
        for lane, uploads in self._exposed_uploads.items():
            for upload in uploads.values():
                self._check_unchanged(lane, upload)

    def _check_finished_uploads(self) -> None:
        for lane, uploads in self._exposed_uploads.items():
            while uploads and has_seen(self.machine.host_clock, lane, next(iter(uploads.values())).step):
                self._check_unchanged(lane, uploads.popitem(last=False)[1])

    def _check_unchanged(self, lane: Lane, upload: _ExposedUpload) -> None:
        with unobserved():
            if not torch.allclose(upload.source, upload.original, rtol=0, atol=0, equal_nan=True):
                fix = f"numpy wrote to the source after the first line; {host_wait_fix(lane)}"
                self.machine.report("host-race", upload.step.line, calling_line(), fix)

    def _copy(
        self,
        direction: Literal["upload", "download"],
        lane: Lane,
        target: torch.Tensor,
        source: torch.Tensor,
        non_blocking: bool,
    ) -> None:
        if not target.numel():
            return
        machine = self.machine
        accesses = machine.accesses([source], [target])
        host_block = machine.block_of(source if direction == "upload" else target)
        machine.slowdowns.note_copy(
            calling_line(), target.nbytes, non_blocking, bool(host_block), is_loading_a_module()
        )
        if host_block and needs_a_host_temporary(target, source, direction == "upload", non_blocking):
            machine.run_on_host([access for access in accesses if access.block is host_block])
            accesses = [access for access in accesses if access.block is not host_block]
            non_blocking, host_block = non_blocking and direction == "upload", None
        step = machine.run(lane, accesses, is_copy=True)
        on_the_wire = source if direction == "upload" and non_blocking else target
        nbytes = target.numel() * on_the_wire.element_size()
        self.copies.append(Copy(direction, nbytes, VirtualStream.of(lane), not non_blocking))
        if not non_blocking:
            machine.wait_on_host(lane.clock)
            if direction == "upload" and needs_a_device_temporary(target, source):
                machine.run(lane, machine.accesses([], [target]))
        elif direction == "upload" and host_block:
            self._watch_if_exposed(host_block, lane, step, source)

    def _watch_if_exposed(self, block: Block, lane: Lane, step: Step, source: torch.Tensor) -> None:
        if block.exposed:
            uploads, key = self._exposed_uploads[lane], (block, region_of(source))
            if superseded := uploads.pop(key, None):
                self._check_unchanged(lane, superseded)
            uploads[key] = _ExposedUpload(step, source.detach(), source.clone())

    def _copy_between_devices(
        self, target: torch.Tensor, source: torch.Tensor, to: Lane, origin: Lane
    ) -> None:
        # torch copies on the source's stream, with a barrier each way against the target's.
        machine = self.machine
        machine.wait(origin, to.clock)
        machine.run(origin, machine.accesses([source], [target]))
        machine.wait(to, origin.clock)
