"""Runs or traces a call that reads only those rows of an offloaded weight which other data choose."""

from collections.abc import Sequence
from typing import Any

from fxpasses.analysis.dialect import FetchChosen, Op
from fxpasses.analysis.dialect.experts import chosen_read, grouped_operands
from fxpasses.runtime.weights import weight_of

from .torch_identity import unwrapped


def run(kind: Any, op: Any, args: Sequence[Any], kwargs: dict[str, Any], *, is_traced: bool = False) -> Any:
    """Gives None for any other call. `kind` is the class of offloaded tensors."""

    def call(ours: type[Op], position: int, operands: Sequence[Any]) -> Any:
        if [at for at, operand in enumerate(operands) if isinstance(operand, kind)] != [position]:
            return None
        function = ours.op if is_traced else ours.op.kernel
        return function(*map(unwrapped, operands), operands[position].can_be_captured)

    if read := chosen_read(op, args, kwargs):
        return call(*read)
    if operands := grouped_operands(op, args, kwargs):
        rows, stack, offsets = operands
        has_cache = is_traced or ((weight := weight_of(stack)) is not None and weight.cache)
        if has_cache and (chosen := call(FetchChosen, 0, (stack, rows, offsets))) is not None:
            return op(rows, chosen, *args[2:], **kwargs)
    return None
