"""Finds the line of the checked program that is running, beneath its libraries' frames."""

import functools
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = {"torch", "triton", "numpy", "fxpasses", "fxpasses_card"}
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen ")
# The functions of torch that move or load all of a module's tensors.
_LOADERS = {"Module._apply", "Module._load_from_state_dict", "load", "save"}


def program_line() -> tuple[str, int]:
    """A thread that runs none of the program's code, such as autograd's, works for the main thread."""
    frame = _program_frame(sys._getframe(1))
    if frame is None:
        frame = _program_frame(sys._current_frames().get(threading.main_thread().ident or 0))
    return (frame.f_code.co_filename, frame.f_lineno or 0) if frame else ("<a library's thread>", 0)


def is_loading_a_module() -> bool:
    for frame in _outwards(sys._getframe(1)):
        if not _is_a_librarys(frame):
            break
        if frame.f_code.co_qualname in _LOADERS:
            return True
    return False


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _program_frame(innermost: FrameType | None) -> FrameType | None:
    return next((frame for frame in _outwards(innermost) if not _is_a_librarys(frame)), None)


def _is_a_librarys(frame: FrameType) -> bool:
    return _is_a_library(frame.f_code.co_filename, frame.f_globals.get("__name__") or "")


@functools.cache
def _is_a_library(filename: str, module: str) -> bool:
    package = module.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and filename.startswith(_STANDARD_LIBRARY)
    return is_standard or package in _LIBRARIES or filename.startswith("<eval_with_key>")
