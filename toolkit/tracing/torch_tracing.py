"""Has Dynamo compile a function whole, without running it."""

import builtins
import itertools
import types
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch.compiler import is_dynamo_compiling

from fxpasses.emulator.gpu import open_gpu

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_serial_numbers = itertools.count()


class Stop(BaseException):
    """Ends a compile early. Not an Exception, which Dynamo would wrap and report."""


class OtherInputsError(ValueError):
    """The inputs are not of the kind that the program was compiled for."""


class _NotCompiled(Exception):
    """Dynamo has fallen back to running the function as it is."""


class Traced:
    def __init__(self, function: Callable[..., Any], backend: Backend, dynamic: bool | None) -> None:
        if not callable(function):
            raise TypeError(f"expected a module or a function, not a {type(function).__name__}")
        self._backend = backend
        self._is_compiling = False
        self._function, self._entry = function, _fresh_entry(function)
        self._compiling = torch._dynamo.optimize(self._compile_graph, nopython=True, dynamic=dynamic)(
            self._entry
        )
        self._run_only = torch._dynamo.run(self._entry)

    def compile(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._is_compiling = True
        try:
            self._compiling(*args, **kwargs)
        except Stop:
            return
        except _NotCompiled:
            raise RuntimeError(
                "torch's compiler is switched off, by a stance or a TORCH*_DISABLE variable"
            ) from None
        else:
            raise ValueError("the function has no tensor operation to compile")
        finally:
            self._is_compiling = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        gpu = open_gpu()
        # Dynamo's guards were made with the virtual GPU looking away.
        with gpu._unobserved() if gpu else nullcontext():
            try:
                return self._run_only(*args, **kwargs)
            except _NotCompiled:
                raise OtherInputsError(self._why_not(args, kwargs)) from None

    def _why_not(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(self._entry.__code__)
        if not entries:
            return "the program was dropped by torch.compiler.reset(): emit it again"
        scope = {"args": args, "kwargs": kwargs, "function": self._function}
        reasons = entries[0].guard_manager.check_verbose(scope).verbose_code_parts
        return f"the program was emitted for other inputs or settings: {'; '.join(reasons)}"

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
        if not is_dynamo_compiling():
            raise _NotCompiled
        return function(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"emitted_{next(_serial_numbers)}")
    names = {
        "__builtins__": builtins,
        "is_dynamo_compiling": is_dynamo_compiling,
        "_NotCompiled": _NotCompiled,
    }
    return types.FunctionType(code, names | {"__name__": "fxpasses_emitted"}, closure=entry.__closure__)
