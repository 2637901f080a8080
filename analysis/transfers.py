"""Finds the copies between the host and a GPU in an ATen graph."""

import math
import operator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import fx

from .nodes import argument, op_name, tensors_of, value_of
from .torch_internals import device_of, size_hint

Direction = Literal["upload", "download"]

START = "fxpasses::start_transfer"
WAIT = "fxpasses::wait_transfer"
WAIT_ON_HOST = "fxpasses::wait_on_host"
WAITS = (WAIT, WAIT_ON_HOST)
FINISH_UPLOADS = "fxpasses::finish_uploads"
PACK = "fxpasses::pack"
_COPIES = {START, "fxpasses::transfer", "prims::device_put"}


@dataclass(frozen=True)
class Transfer:
    node: fx.Node
    source: fx.Node
    direction: Direction
    # The GPU side.
    device: torch.device
    non_blocking: bool
    on_copy_stream: bool
    # Whether it starts without waiting for the caller's earlier work, whatever its source.
    runs_ahead: bool
    # At the example sizes.
    nbytes: int

    @property
    def wait(self) -> fx.Node | None:
        return next((user for user in self.node.users if op_name(user) == WAIT), None)

    @property
    def is_host_awaited(self) -> bool:
        return self.wait is not None and is_host_wait(self.wait)


def direction_between(source: torch.Tensor, target: torch.Tensor) -> Direction | None:
    directions: dict[tuple[str, str], Direction] = {("cpu", "cuda"): "upload", ("cuda", "cpu"): "download"}
    return directions.get((device_of(source).type, device_of(target).type))


def hinted_bytes(tensor: torch.Tensor) -> int:
    return math.prod(map(size_hint, tensor.shape)) * tensor.element_size()


def transfer_at(node: fx.Node) -> Transfer | None:
    name = op_name(node)
    if name not in _COPIES:
        return None
    source, target = argument(node, 0, "source"), value_of(node)
    direction = direction_between(value_of(source), target)
    if direction is None:
        return None
    return Transfer(
        node=node,
        source=source,
        direction=direction,
        device=device_of(target if direction == "upload" else value_of(source)),
        non_blocking=argument(node, 2, "non_blocking", False),
        on_copy_stream=name == START and argument(node, 4, "copy_stream", False),
        runs_ahead=name == START and argument(node, 7, "lead", "") == "always",
        nbytes=hinted_bytes(target),
    )


def transfers_in(graph: fx.Graph) -> list[Transfer]:
    return [transfer for node in graph.nodes if (transfer := transfer_at(node))]


def is_host_wait(node: fx.Node) -> bool:
    name = op_name(node)
    return name == WAIT_ON_HOST or (name == WAIT and argument(node, 2, "on_host"))


class InPlaceTransfer(NamedTuple):
    source: fx.Node
    non_blocking: bool
    # The GPU side.
    device: torch.device


def in_place_transfer_at(node: fx.Node) -> InPlaceTransfer | None:
    """Matches `transfer_`, bare or in the functional wrapper that AOTAutograd puts around it."""
    name = op_name(node)
    if name.startswith("auto_functionalized") and str(node.args[0]) == "fxpasses.transfer_.default":
        source, non_blocking = node.kwargs["source"], node.kwargs["non_blocking"]
    elif name == "fxpasses::transfer_":
        source, non_blocking = argument(node, 1, "source"), argument(node, 2, "non_blocking")
    else:
        return None
    assert isinstance(source, fx.Node)
    tensors = (tensor for operand in node.all_input_nodes for tensor in tensors_of(operand))
    return InPlaceTransfer(source, bool(non_blocking), next(t.device for t in tensors if t.is_cuda))


def overwritten_by_transfers(value: fx.Node) -> fx.Node | None:
    """For the result of one or more functional `transfer_`s in a row: the tensor that they fill."""
    target = None
    while value.target is operator.getitem and (copy := in_place_transfer_at(value.all_input_nodes[0])):
        operands = value.all_input_nodes[0].all_input_nodes
        target = next(operand for operand in operands if tensors_of(operand) and operand is not copy.source)
        value = target = target.all_input_nodes[0] if op_name(target) == WAIT_ON_HOST else target
    return target


def writes_back_a_transfer(node: fx.Node) -> bool:
    """Inductor has the transfer fill the input itself, and drops this copy."""
    if node.target is not torch.ops.aten.copy_.default or len(node.all_input_nodes) != 2:
        return False
    target, source = node.all_input_nodes
    return overwritten_by_transfers(source) is target
