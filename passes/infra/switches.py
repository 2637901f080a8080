"""The process-wide settings, which users reach as `fxpasses.config`."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .torch_support import missing_hook

_YES, _NO = {"1", "true", "yes", "on"}, {"0", "false", "no", "off", ""}

pass_names: set[str] = set()


def kebab_case(name: str) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", name.strip())
    return re.sub(r"[\s_-]+", "-", words).strip("-").lower()


class Config:
    """`fxpasses.config`. `disable` is True, False or a set of pass names.

    With `strict`, a pass that fails raises. `with config.patch(...)` sets either for a block.
    """

    __slots__ = ("_disable", "_strict", "disable_as_key")

    def __init__(self) -> None:
        self._disable: bool | frozenset[str] = False
        self._strict = False
        # Compiled frames guard on this: one lookup costs a call far less than a chain of attributes.
        self.disable_as_key: dict[bool | frozenset[str], None] = {False: None}

    @property
    def strict(self) -> bool:
        return self._strict

    @strict.setter
    def strict(self, value: bool | int | str | None) -> None:
        word = value.strip().lower() if isinstance(value, str) else "yes" if value else "no"
        if word not in _YES | _NO:
            raise ValueError(f"fxpasses.config.strict takes 1/true/yes/on or 0/false/no/off, not {value!r}")
        self._strict = word in _YES

    @property
    def disable(self) -> bool | frozenset[str]:
        return self._disable

    @disable.setter
    def disable(self, value: bool | int | str | Iterable[str] | None) -> None:
        before, self._disable = self._disable, _parse_disable(value, "fxpasses.config.disable")
        if self._disable != before:
            self.disable_as_key[self._disable] = None
            self.disable_as_key.pop(before, None)

    def is_off(self, name: str) -> bool:
        is_disabled = self._disable if isinstance(self._disable, bool) else name in self._disable
        return is_disabled or missing_hook() is not None

    def read_environment(self) -> None:
        self.disable = _parse_disable(os.environ.get("FXPASSES_DISABLE"), "FXPASSES_DISABLE")

    @contextmanager
    def patch(self, **settings: Any) -> Iterator[None]:
        if unknown := settings.keys() - {"disable", "strict"}:
            raise ValueError(f"unknown setting {min(unknown)!r}; the valid ones are disable, strict")
        before = self._disable, self.strict
        try:
            for name, value in settings.items():
                setattr(self, name, value)
            yield
        finally:
            self.disable, self.strict = before


def _parse_disable(value: bool | int | str | Iterable[str] | None, setting: str) -> bool | frozenset[str]:
    if value is None or isinstance(value, int):
        return bool(value)
    if isinstance(value, str):
        if (word := value.strip().lower()) in _YES | _NO:
            return word in _YES
        value = value.split(",")
    by_letters = {name.replace("-", ""): name for name in pass_names}
    names = set()
    for given in filter(None, (str(name).strip() for name in value)):
        letters = re.sub(r"[\s_-]", "", given).lower()
        if letters not in by_letters:
            raise ValueError(
                f"{setting}: unknown pass {given!r}. Give 1/true/yes/on, 0/false/no/off, "
                f"or any of: {', '.join(sorted(pass_names))}"
            )
        names.add(by_letters[letters])
    return frozenset(names) or False


config = Config()
