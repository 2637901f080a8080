"""Writes reference.md from the docstrings of the exported names. `make docs` runs it."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PACKAGES = ("fxpasses", "fxpasses.passes", "fxpasses.analysis", "fxpasses.testing")
PAGE = Path(__file__).with_name("reference.md")


def exported() -> Iterator[tuple[str, str, Any]]:
    for package in PACKAGES:
        module = importlib.import_module(package)
        values = {name: getattr(module, name) for name in module.__all__}
        yield from ((package, name, value) for name, value in values.items() if not inspect.ismodule(value))


def _parameters(function: Any) -> str:
    """Without the types, whose text differs between versions of torch."""
    parameters = [
        each.replace(
            annotation=each.empty, default=... if dataclasses.is_dataclass(each.default) else each.default
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _description(value: Any) -> str:
    """Its arguments become a list, and its examples are left to the other pages."""
    text = (inspect.getdoc(value) or "").partition(">>>")[0].strip()
    prose, *listed = re.split(r"^(?:Args|Attributes):\n", text, flags=re.MULTILINE)
    entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", "".join(listed), re.MULTILINE)
    return prose + "\n".join(f"- `{name}`: {' '.join(meaning.split())}" for name, meaning in entries)


def _members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        if not name.startswith("_") and member.__doc__ and hasattr(member, "__get__"):
            call = _parameters(member) if inspect.isfunction(member) else ""
            yield f"- `{name}{call}`: {' '.join(_description(member).split())}"


def _entry(name: str, value: Any) -> str:
    has_signature = inspect.isfunction(value) or dataclasses.is_dataclass(value) or name == "Pipeline"
    is_plain_class = inspect.isclass(value) and not hasattr(value, "rewrite") and not issubclass(value, tuple)
    members = "\n".join(_members(value)) if is_plain_class or name == "Pass" else ""
    is_a_record = "\nAttributes:" in (inspect.getdoc(value) or "")
    title = f"### `{name}{_parameters(value) if has_signature and not is_a_record else ''}`"
    return "\n\n".join(filter(None, [title, _description(value), members]))


def page() -> str:
    parts = ["# API reference", "Generated from the docstrings by `make docs`."]
    for package in PACKAGES:
        parts += [
            f"## {package}",
            *(_entry(name, value) for owner, name, value in exported() if owner == package),
        ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
