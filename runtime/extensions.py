"""Tells whether the process has native code that can reach a tensor's memory with no call that we see.

An op goes through torch's dispatcher, and Triton or ctypes get an address from `data_ptr`. Only a pybind
extension takes it straight from the Python object, and that is a module that links to libtorch_python.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch


class _Library(ctypes.Structure):
    """The start of `dl_phdr_info`, in dl_iterate_phdr(3)."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("path", ctypes.c_char_p),
        ("headers", ctypes.c_void_p),
        ("header_count", ctypes.c_uint16),
        ("loads_so_far", ctypes.c_ulonglong),
    )


_Visitor = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Library), ctypes.c_size_t, ctypes.c_void_p)


def has_torch_extension() -> bool:
    counts: list[int] = []
    _visit(lambda library: counts.append(library.loads_so_far), only_the_first=True)
    return _has_one_after(counts[0])


@functools.lru_cache(maxsize=1)
def _has_one_after(load_count: int) -> bool:
    paths: list[bytes] = []
    _visit(lambda library: paths.append(library.path))
    return any(_is_torch_extension(os.fsdecode(path)) for path in paths if path)


def _visit(function: Callable[[_Library], None], *, only_the_first: bool = False) -> None:
    def visit(library: "ctypes._Pointer[_Library]", size: int, data: int) -> bool:
        function(library.contents)
        return only_the_first

    ctypes.PyDLL(None).dl_iterate_phdr(_Visitor(visit), None)


@functools.cache
def _is_torch_extension(path: str) -> bool:
    if not Path(path).resolve().is_relative_to(Path(torch.__file__).resolve().parent):
        with suppress(OSError):
            # A handle finds the symbols of its library, and of those that it links to.
            library, module = ctypes.CDLL(path, os.RTLD_NOLOAD), Path(path).name.split(".")[0]
            return hasattr(library, f"PyInit_{module}") and hasattr(library, "THPVariableClass")
    return False
