"""Makes Dynamo, Inductor and Triton compile for a declared card, for the length of a block."""

import dataclasses
import importlib.util
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._C import DispatchKey
from torch._dynamo import convert_frame, device_interface
from torch._dynamo.utils import common_constant_types
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch._subclasses.meta_utils import MetaTensorDescriber

from fxpasses.emulator.cards import CARDS, Card
from fxpasses.emulator.gpu import VirtualGpu, open_gpu, opened
from fxpasses.emulator.torch_driver import CONVERT_FRAME, Patches, patched
from fxpasses.passes.inductor.patches import tracing_pin_memory

from . import torch_autograd
from .torch_attention import attention_as_on
from .torch_settings import compiling_afresh

# The patches are for the whole process.
_one_at_a_time = threading.RLock()
# These remember what they learn of the device.
_CACHING_MODULES = (
    "torch.cuda",
    "torch.utils._triton",
    "torch._inductor.utils",
    "torch._inductor.codecache",
    "torch._inductor.codegen.cuda.cuda_env",
    "torch._inductor.runtime.hints",
)
# Dynamo folds a device's properties to a constant, which transformers' experts rely on.
common_constant_types.add(Card)


def has_real_gpu() -> bool:
    return open_gpu() is None and torch.cuda.is_available()


def _needs_a_cuda_build(doing: str) -> RuntimeError:
    return RuntimeError(
        f"{doing} CUDA code needs no GPU, but a CUDA build of torch, which {torch.__version__} is not. "
        "On Linux, `pip install --force-reinstall torch` from PyPI installs one, with Triton."
    )


def require_cuda_compiler() -> None:
    if torch.version.cuda is None:
        raise _needs_a_cuda_build("emitting")
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError("emitting CUDA code needs Triton: install it with `pip install triton`")


@contextmanager
def declared(card: Card) -> Iterator[None]:
    """Inside, tensors of the virtual GPU trace as CUDA tensors, and the virtual GPU sees no op."""
    with _one_at_a_time, ExitStack() as stack:
        if not has_real_gpu():
            gpu = open_gpu() or stack.enter_context(opened())
            stack.enter_context(gpu._unobserved())
            stack.enter_context(patched(_without_a_driver(gpu)))
            stack.enter_context(_constants_kept_on_the_host())
            stack.enter_context(_constants_pinned_in_a_second_step())
            stack.enter_context(attention_as_on(card))
        stack.enter_context(tracing_pin_memory())
        stack.enter_context(_forgetting_the_device())
        stack.enter_context(patched(_card(card)))
        yield


@contextmanager
def compiling_for_a_gpu(card: Card = CARDS["sm_90"]) -> Iterator[None]:
    """With no cache."""
    with declared(card), compiling_afresh():
        try:
            yield
        except RuntimeError as error:
            # Even a fake CUDA tensor needs torch's device guard for CUDA.
            if "not linked with support for cuda" in str(error):
                raise _needs_a_cuda_build("tracing") from error
            raise


def _card(card: Card) -> Patches:
    patches: Patches = {
        torch.cuda: {"_get_device_properties": lambda index: card},
        device_interface: {"caching_worker_device_properties": {}},
    }
    if has_real_gpu():
        torch.cuda.init()  # it would otherwise install the real properties over ours
    if importlib.util.find_spec("triton"):
        import triton
        from torch._inductor.runtime import triton_helpers
        from triton.backends.compiler import GPUTarget

        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", card.capability, card.warp_size)
        )
        patches[triton.runtime.driver] = {"_active": driver}
        patches[triton_helpers] = {"set_driver_to_gpu": lambda: None}
    return patches


def _without_a_driver(gpu: VirtualGpu) -> Patches:
    describe = MetaTensorDescriber.describe_tensor

    def describe_where_it_lives(describer: Any, tensor: torch.Tensor, **options: Any) -> Any:
        description = describe(describer, tensor, **options)
        index = gpu._machine.device_of(tensor)
        return (
            description
            if index is None
            else dataclasses.replace(description, device=torch.device("cuda", index))
        )

    return {
        MetaTensorDescriber: {"describe_tensor": describe_where_it_lives},
        convert_frame.CatchErrorsWrapper: {"__call__": CONVERT_FRAME},
        torch.autograd: {"_engine_run_backward": torch_autograd.run_backward},
        # torch 2.11 calls `record_stream` on its fake tensors, and parsing the stream starts the driver.
        fake_tensor.FakeTensor: {"record_stream": lambda tensor, stream: None},
        FunctionalTensor: {
            "record_stream": lambda tensor, stream: None,
            "register_hook": torch_autograd.register_tensor_hook,
        },
    }


@contextmanager
def _constants_kept_on_the_host() -> Iterator[None]:
    """Tracing really computes one-element constants, such as `torch.tensor(0.5, device="cuda")`."""
    move = torch.ops.prims.device_put.default
    kernels = {DispatchKey.BackendSelect: lambda constant, *where: constant.clone()}
    with patched({move: {"py_kernels": move.py_kernels | kernels, "_dispatch_cache": {}}}):
        yield


@contextmanager
def _constants_pinned_in_a_second_step() -> Iterator[None]:
    """Tracing `torch.tensor(data, pin_memory=True)` would really pin memory."""
    handlers = TorchInGraphFunctionVariable._get_handlers()
    torchs_own = handlers[torch.tensor]

    def trace(function: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        pins = kwargs.pop("pin_memory", None)
        if pins is not None and pins.as_python_constant():
            return function.call_function(tracer, args, kwargs).call_method(tracer, "pin_memory", [], {})
        return torchs_own(function, tracer, *args, **kwargs)

    with mock.patch.dict(handlers, {torch.tensor: trace}):
        yield


@contextmanager
def _forgetting_the_device() -> Iterator[None]:
    _clear_caches()
    try:
        yield
    finally:
        _clear_caches()


def _clear_caches() -> None:
    for module in filter(None, map(sys.modules.get, _CACHING_MODULES)):
        for value in list(vars(module).values()):
            for member in vars(value).values() if isinstance(value, type) else [value]:
                function: Any = member.__func__ if isinstance(member, (classmethod, staticmethod)) else member
                if type(function).__name__ == "_lru_cache_wrapper" and _asks_the_device(function):
                    function.cache_clear()


def _asks_the_device(function: Any) -> bool:
    # Not those that hash torch's own source or probe the C++ compiler, which take seconds to refill.
    is_codecache = function.__module__ == "torch._inductor.codecache"
    return function.__module__ in _CACHING_MODULES and (not is_codecache or function.__name__ == "get_system")
