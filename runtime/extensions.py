"""Tells whether the process has native code that can reach a tensor's memory with no call that we see.

An op goes through torch's dispatcher, and Triton or ctypes get an address from `data_ptr`. Only a pybind
extension takes it straight from the Python object, and that is a module that links to libtorch_python.
"""

import ctypes
import functools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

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


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Library), ctypes.c_size_t, ctypes.py_object)
def _note_load_count(library: "ctypes._Pointer[_Library]", size: int, counts: list[int]) -> bool:
    counts.append(library.contents.loads_so_far)
    return True  # which ends the iteration


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Library), ctypes.c_size_t, ctypes.py_object)
def _note_path(library: "ctypes._Pointer[_Library]", size: int, paths: list[bytes]) -> bool:
    paths.append(library.contents.path)
    return False


def has_torch_extension() -> bool:
    return _has_one_after(_from_each_library(_note_load_count)[0])


@functools.lru_cache(maxsize=1)
def _has_one_after(load_count: int) -> bool:
    return any(_is_torch_extension(os.fsdecode(path)) for path in _from_each_library(_note_path) if path)


def _from_each_library(note: Any) -> list[Any]:
    notes: list[Any] = []
    _libc().dl_iterate_phdr(note, ctypes.py_object(notes))
    return notes


@functools.cache
def _libc() -> Any:
    return ctypes.PyDLL(None)


@functools.cache
def _is_torch_extension(path: str) -> bool:
    if not Path(path).resolve().is_relative_to(Path(torch.__file__).resolve().parent):
        with suppress(OSError):
            # A handle finds the symbols of its library, and of those that it links to.
            library, module = ctypes.CDLL(path, os.RTLD_NOLOAD), Path(path).name.split(".")[0]
            return hasattr(library, f"PyInit_{module}") and hasattr(library, "THPVariableClass")
    return False
