"""Fits the card to torch, Inductor and Triton as the program imports each, and to none that it does not."""

import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each module: where in this package the function is that takes it, and the function's name.
_HOOKS = {
    "torch": (".torch_setup", "fit_torch"),
    "torchvision": (".torch_setup", "fit_torchvision"),
    "torch._inductor.runtime.triton_heuristics": (".torch_triton_setup", "fit_inductor"),
    "torch._inductor.codegen.cpp_wrapper_gpu": (".torch_triton_setup", "refuse_cpp_wrapper"),
    "triton": (".torch_triton_setup", "fit_triton"),
}
# The card has no values for these, so they stay empty. Their libraries then use their kernels in plain torch.
_NATIVE_KERNELS = ("bitsandbytes.backends.cuda.ops",)


class _Loader:
    """Runs a module's own loader, and then its hook."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _NATIVE_KERNELS:
            return
        self._loader.exec_module(module)
        owner, function = _HOOKS[module.__name__]
        getattr(importlib.import_module(owner, __package__), function)(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        # Not by `current_mode`, whose module imports torch before we could hook it.
        is_left_empty = name in _NATIVE_KERNELS and os.environ["FXPASSES_CARD_MODE"] != "timing"
        if name not in _HOOKS and not is_left_empty:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
