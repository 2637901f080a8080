"""What Dynamo knows of the modules whose code it has traced. All is empty outside a compile."""

import dis
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn


class Attribute(NamedTuple):
    """One tensor or int of a module."""

    name: str
    value: Any
    is_saved: bool
    # The name of its placeholder, if the graph reads it.
    placeholder: str | None
    # What the traced code assigns to it: an int, or the name of a node.
    assigned: int | str | None


def _traced_output() -> Any:
    convert = sys.modules.get("torch._dynamo.symbolic_convert")
    tracer = getattr(convert.tls, "current_tx", None) if convert else None
    return tracer.output if tracer else None


def module_attributes() -> Iterator[Attribute]:
    if (output := _traced_output()) is None:
        return
    tracked, stores = output.side_effects.id_to_variable, output.side_effects.store_attr_mutations
    inputs = (node for node in output.graph.find_nodes(op="placeholder") if "grapharg" in node.meta)
    placeholders = {id(node.meta["grapharg"].example): node.name for node in inputs}
    seen: set[nn.Module] = set()
    # Dynamo meets a module before its children.
    for root in (
        m for variable in tracked.values() if isinstance(m := vars(variable).get("value"), nn.Module)
    ):
        for prefix, module in root.named_modules(seen):
            buffers = getattr(tracked.get(id(module._buffers)), "items", {})
            assigned = {key.vt.as_python_constant(): new for key, new in buffers.items()}
            assigned |= stores.get(tracked.get(id(module)), {})
            saved = {*module._parameters, *module._buffers} - module._non_persistent_buffers_set
            for name, value in (vars(module) | module._buffers | module._parameters).items():
                if isinstance(value, torch.Tensor) or (type(value) is int and name in assigned):
                    qualified = f"{prefix}.{name}".lstrip(".")
                    placeholder = placeholders.get(id(value))
                    yield Attribute(qualified, value, name in saved, placeholder, _plain(assigned.get(name)))


def _plain(variable: Any) -> int | str | None:
    # Through `vars`, since any other look at a lazy variable would add its guards.
    fields = vars(variable.unwrap()) if variable is not None else {}
    value = fields.get("value")
    return fields["proxy"].node.name if "proxy" in fields else value if type(value) is int else None


def is_read_besides_its_update(name: str) -> bool:
    """An int is folded into the graph's constants, so only the bytecode shows whether it is used."""
    codes = set(_traced_output().tracing_context.traced_code)
    uses = Counter(
        i.opname
        for code in codes
        if name in code.co_names
        for i in dis.get_instructions(code)
        if i.argval == name
    )
    return uses["LOAD_ATTR"] > uses["STORE_ATTR"]
