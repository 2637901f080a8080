"""Finds what AOTAutograd and Inductor would compute differently from eager, in a graph of Dynamo's."""

from collections import Counter

from torch import fx

from .graph.aliases import owner_of, storage_owners
from .graph.effects import written_by
from .graph.nodes import op_name, tensor_of, value_of
from .graph.spellings import spelling_at
from .shapes.overlap import view_key
from .shapes.prover import statically_known


def is_part_of_an_offset_tensor(target: fx.Node) -> bool:
    """AOTAutograd has a custom op write to the wrong part of a base that does not start its storage."""
    whole = value_of(owner_of(target))
    return view_key(value_of(target)) != view_key(whole) and not statically_known(whole.storage_offset() == 0)


def misplaced_writes(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """For each call of a custom op, the operands that it would write in the wrong place."""
    calls = (node for node in graph.nodes if op_name(node).rpartition("::")[0] not in ("", "aten", "prims"))
    found = {
        call: [
            each
            for each in dict.fromkeys(written_by(call))
            if tensor_of(each) is not None and is_part_of_an_offset_tensor(each)
        ]
        for call in calls
    }
    return {call: targets for call, targets in found.items() if targets}


def write_that_no_copy_mends(graph: fx.Graph) -> fx.Node | None:
    """A misplaced write to memory that the op also gets through another operand."""
    for call, targets in misplaced_writes(graph).items():
        owners = Counter(owner_of(each) for each in call.all_input_nodes)
        if any(owners[owner_of(target)] > 1 for target in targets):
            return call
    return None


def pins_that_may_alias(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The `pin_memory` calls where it shows that eager returns a pinned tensor itself, and we a copy.

    With each comes the node that made its source.
    """
    spellings = (spelling_at(node) for node in graph.nodes if op_name(node).endswith("pin_memory"))
    if not (pins := {each.node: each.source for each in spellings if each and each.kind == "pin"}):
        return {}
    owners = storage_owners(graph)
    last_writes = {owners[target]: node for node in graph.nodes for target in written_by(node)}
    last_uses = {owners[operand]: node for node in graph.nodes for operand in node.all_input_nodes}
    found = {}
    for pin, source in ((pin, owners[source]) for pin, source in pins.items()):
        is_input = source.op == "placeholder"
        if not (is_input or source in pins or _makes_pinned_memory(source)):
            continue
        is_returned = pin in last_uses and last_uses[pin].op == "output"
        is_source_seen = is_input or last_uses[source] > pin
        is_source_changed = source in last_writes and pin < last_writes[source] <= last_uses.get(pin, pin)
        if is_source_changed or (is_source_seen and (pin in last_writes or is_returned)):
            found[pin] = source
    return found


def _makes_pinned_memory(node: fx.Node) -> bool:
    download = spelling_at(node)
    return bool(node.kwargs.get("pin_memory") or (download and download.non_blocking))
