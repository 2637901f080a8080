"""Has Dynamo compile a function whole, without running it."""

import builtins
import itertools
import types
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import fx

from fxpasses.virtual.gpu import open_gpu

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_serial_numbers = itertools.count()


class Stop(BaseException):
    """Ends a compile early. Not an Exception, which Dynamo would wrap and report."""


class OtherInputsError(ValueError):
    """The inputs are not of the kind that the program was compiled for."""


class Traced:
    def __init__(self, function: Callable[..., Any], backend: Backend, dynamic: bool | None) -> None:
        if not callable(function):
            raise TypeError(f"expected a module or a function, not a {type(function).__name__}")
        self._backend = backend
        self._is_compiling = False
        compile_whole = torch._dynamo.optimize(self._compile_graph, nopython=True, dynamic=dynamic)
        self._entry = compile_whole(_fresh_entry(function))

    def compile(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._is_compiling = True
        try:
            with suppress(Stop):
                self._entry(*args, **kwargs)
                raise ValueError("the function has no tensor operation to compile")
        finally:
            self._is_compiling = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        gpu = open_gpu()
        # Dynamo's guards were made with the virtual GPU looking away.
        with gpu._unobserved() if gpu else nullcontext():
            try:
                with torch.compiler.set_stance("fail_on_recompile"):
                    return self._entry(*args, **kwargs)
            except RuntimeError as error:
                if "fail_on_recompile" not in str(error):
                    raise
                reason = str(error).partition("\n")[2].strip()
                raise OtherInputsError(
                    f"the program was emitted for other inputs or settings: {reason}"
                ) from None

    def _compile_graph(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        places = _virtual_places(inputs)
        compiled = self._backend(graph, inputs)

        def run(*values: Any) -> Any:
            if self._is_compiling:
                raise Stop
            if _virtual_places(values) != places:
                raise OtherInputsError("the program was emitted for inputs on other devices")
            gpu = open_gpu()
            with gpu._observed() if gpu else nullcontext():
                return compiled(*values)

        return run


def _virtual_places(values: Sequence[Any]) -> list[int | None]:
    gpu = open_gpu()
    return [gpu._machine.device_of(v) if gpu and isinstance(v, torch.Tensor) else None for v in values]


def _fresh_entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its caches and its size history on the code object, so the user's stays untouched."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"emitted_{next(_serial_numbers)}")
    return types.FunctionType(
        code, {"__name__": "fxpasses_emitted", "__builtins__": builtins}, closure=entry.__closure__
    )
