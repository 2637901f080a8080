"""Checks the options of a frozen pass, and brings them to one form."""

import numbers
import os
import re
from fractions import Fraction
from typing import Any

import numpy

from fxpasses.analysis.cost.profile import DeviceProfile

_NUMBER = r"((?:\d[\d_]{0,25}(?:\.\d{0,20})?|\.\d{1,20})(?:e[+-]?\d{1,2})?)"
_BYTES = re.compile(_NUMBER + r"\s*(?:([kmgt])(i)?)?b?")
_SHARE = re.compile(_NUMBER + r"\s*(%)?")


def check_flag(owner: Any, name: str) -> None:
    if not isinstance(value := getattr(owner, name), (bool, numpy.bool_)):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    object.__setattr__(owner, name, bool(value))


def byte_count(value: Any, name: str) -> int:
    """From a number, or from text with a unit, in any case.

    >>> byte_count("12GiB", "budget"), byte_count(" 1.5 kb", "budget")
    (12884901888, 1500)
    """
    number = value
    if isinstance(value, str) and (match := _BYTES.fullmatch(value.strip().lower())):
        amount, prefix, is_binary = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        number = Fraction(amount.replace("_", "")) * (1024 if is_binary else 1000) ** power
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not 0 <= number < 2**63:  # type: ignore[operator]
        raise ValueError(
            f'{name} must be a number of bytes from 0 to 2**63, or text such as "12GiB", not {value!r}'
        )
    if 0 < number < 1:  # type: ignore[operator]
        raise ValueError(f'{name} is {value!r}, which is less than a byte. Give a size, such as "12GiB"')
    return int(number)  # type: ignore[call-overload]


def share_in(value: Any, name: str) -> float | None:
    """Reads a percentage, or a number between 0 and 1. None for anything else.

    >>> share_in("50 %", "budget"), share_in(0.25, "budget"), share_in("4GiB", "budget")
    (0.5, 0.25, None)
    """
    if isinstance(value, str) and (match := _SHARE.fullmatch(value.strip().lower())):
        value = float(match[1].replace("_", ""))
        if match[2]:
            if value > 100:
                raise ValueError(f"{name} must be at most 100%, not {match[0]}")
            return value / 100
    return float(value) if isinstance(value, numbers.Real) and 0 < float(value) < 1 else None


def check_bytes(owner: Any, name: str) -> None:
    object.__setattr__(owner, name, byte_count(getattr(owner, name), name))


def check_profile(owner: Any) -> None:
    """A file is read now, so that cache keys cover its figures and not its name."""
    if isinstance(owner.profile, (str, os.PathLike)):
        object.__setattr__(owner, "profile", DeviceProfile.load(owner.profile))
    elif not isinstance(owner.profile, DeviceProfile | None):
        raise ValueError(
            f"profile must be a DeviceProfile, the path of one or a card's name, not {owner.profile!r}"
        )
