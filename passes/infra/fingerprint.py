"""Hashes of source code, for Inductor's cache keys."""

import functools
import hashlib
import inspect
import sys
from pathlib import Path


@functools.cache
def package_fingerprint() -> str:
    digest = hashlib.sha256()
    for package in ("fxpasses", "fxpasses.analysis", "fxpasses.runtime", "fxpasses.passes"):
        folder = Path(sys.modules[package].__path__[0])
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.relative_to(folder).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


def class_fingerprint(cls: type) -> str | None:
    """Covers each module that defines part of the class; None if one has no source to read."""
    digest = hashlib.sha256(package_fingerprint().encode())
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] not in ("fxpasses", "torch", "abc", "builtins"):
            try:
                digest.update(inspect.getsource(sys.modules[base.__module__]).encode())
            except (KeyError, OSError, TypeError):
                return None
    return digest.hexdigest()
