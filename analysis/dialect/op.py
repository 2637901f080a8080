"""Turns a class with typed fields into a torch operator, and reads that operator's nodes back."""

import dataclasses
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import fx

from fxpasses.analysis.torch_internals import without_guards

library = torch.library.Library("fxpasses", "DEF")

Tensor = fx.Node
# A tensor whose memory the result shares.
Viewed = Annotated[fx.Node, "Tensor(a)"]
Written = Annotated[fx.Node, "Tensor(a!)"]
Sizes = Annotated[list[Any], "SymInt[]"]

_SCHEMA_TYPES: dict[Any, str] = {
    fx.Node: "Tensor",
    fx.Node | None: "Tensor?",
    torch.device: "Device",
    str | None: "str?",
}
_views: dict[Any, type["Op"]] = {}


@typing.dataclass_transform()
class Op:
    """A subclass's fields are the operator's arguments. An instance is one call of it."""

    op: ClassVar[Any]
    name: ClassVar[str]
    _fields: ClassVar[tuple[dataclasses.Field[Any], ...]]
    # Set on a view that was read from a graph.
    node: fx.Node

    def __init_subclass__(
        cls,
        name: str,
        returns: str = "()",
        fake: Callable[..., Any] | None = lambda *args, **kwargs: None,
        has_side_effect: bool = False,
        is_traced_by_autograd: bool = False,
        is_capturable: bool = False,
    ) -> None:
        cls.name, cls._fields = name, dataclasses.fields(dataclasses.dataclass(cls))  # type: ignore[arg-type]
        tags = [torch.Tag.pt2_compliant_tag, *([] if is_capturable else [torch.Tag.cudagraph_unsafe])]
        library.define(f"{name}({', '.join(_formals(cls._fields))}) -> {returns}", tags=tags)
        if fake:
            torch.library.register_fake(f"fxpasses::{name}", fake, lib=library)
        if not is_traced_by_autograd:
            library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        cls.op = getattr(torch.ops.fxpasses, name).default
        _views[cls.op] = cls
        if has_side_effect:
            fx.node.has_side_effect(cls.op)

    @classmethod
    def match(cls, node: fx.Node) -> Self | None:
        """None for a node that calls anything else."""
        return cls(*node.args, **node.kwargs)._read_from(node) if node.target is cls.op else None

    @classmethod
    def of(cls, node: fx.Node) -> Self:
        if (view := cls.match(node)) is None:
            raise TypeError(f"{node.name} is no call of fxpasses::{cls.name}")
        return view

    @classmethod
    def all_in(cls, graph: fx.Graph) -> list[Self]:
        return [cls.of(node) for node in graph.find_nodes(op="call_function", target=cls.op)]

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        pairs = [(field, getattr(self, field.name)) for field in self._fields]
        keywords = {field.name: value for field, value in pairs if field.kw_only and value != field.default}
        return tuple(value for field, value in pairs if not field.kw_only), keywords

    def update(self, **changes: Any) -> None:
        """Changes the node, and this view with it."""
        current = dataclasses.replace(self.of(self.node), **changes)  # type: ignore[type-var]
        vars(self).update(vars(current))
        self.node.args, self.node.kwargs = self.arguments()

    def faults(self) -> Iterator[str]:
        """What is wrong with the node. A subclass adds the rules that the types cannot state."""
        for field in self._fields:
            kind, value = _bare_type(field.type), getattr(self, field.name)
            if not isinstance(value, kind):
                yield f"{field.name} cannot be {value!r}"

    def _read_from(self, node: fx.Node) -> Self:
        self.node = node
        return self


def view_of(node: fx.Node) -> Op | None:
    """For a node that calls any of our ops."""
    return _views[node.target].of(node) if node.op == "call_function" and node.target in _views else None


def _formals(fields: tuple[dataclasses.Field[Any], ...]) -> Iterator[str]:
    for index, field in enumerate(fields):
        if field.kw_only and not fields[index - 1].kw_only:
            yield "*"
        default = "" if field.default is dataclasses.MISSING else f"={field.default!r}"
        yield f"{_schema_type(field.type)} {field.name}{default}"


def _schema_type(kind: Any) -> str:
    if typing.get_origin(kind) is Annotated:
        return typing.get_args(kind)[1]
    if typing.get_origin(kind) is list:
        return f"{_schema_type(typing.get_args(kind)[0])}[]"
    return _SCHEMA_TYPES.get(kind) or kind.__name__


def _bare_type(kind: Any) -> Any:
    kind = typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind
    return (list, tuple) if typing.get_origin(kind) is list else kind


def fake_moved(source: torch.Tensor, device: torch.device, *flags: Any, **marks: bool) -> torch.Tensor:
    # The lowering packs the source into whatever strides are chosen here, so the choice needs no guard.
    with without_guards(source):
        return torch.empty_like(source, device=device)


def fake_alias(target: torch.Tensor, *rest: Any) -> torch.Tensor:
    return torch.ops.aten.alias.default(target)
