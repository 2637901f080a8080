"""Replaces the calls through which torch's Python code reaches the CUDA driver.

The patches sit below the public functions, so names imported earlier work too, and Dynamo, which
knows those functions by identity, still recognises them.
"""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo  # it must never be imported while torch.Stream is replaced
from torch._subclasses import fake_tensor

from fxpasses.card.patching import Patches, patched

from . import streams, torch_functions
from .backward import on_forward_streams
from .cards import CARDS
from .generators import GENERATOR
from .machine import Machine, NotModelledError
from .streams import CUDA_DEVICE_TYPE, VirtualEvent, VirtualStream, lane_of
from .torch_storages import storage_patches

_MEMORY_STATISTICS = """
    _cuda_memoryStats _cuda_hostMemoryStats _cuda_memorySnapshot _cuda_resetPeakMemoryStats
    _cuda_resetAccumulatedMemoryStats _accelerator_isAllocatorInitialized _accelerator_resetPeakStats
"""
_BETWEEN_DEVICES = "_broadcast _broadcast_coalesced _broadcast_out _scatter _scatter_out _gather _gather_out"
_GENERIC_STREAM = streams.generic_class(torch.Stream, VirtualStream)
_GENERIC_EVENT = streams.generic_class(torch.Event, VirtualEvent)
# Dynamo's own, which the virtual GPU replaces.
CONVERT_FRAME = torch._dynamo.convert_frame.CatchErrorsWrapper.__call__


@contextmanager
def virtual_driver(machine: Machine, observed: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    # Dynamo builds these tables once, keyed by torch's functions: they must not pick up ours.
    torch._dynamo.variables.TorchInGraphFunctionVariable._get_handlers()
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    streams.bind(machine)
    try:
        with (
            patched(_runtime(machine)),
            patched(_library(machine, observed) | torch_functions.PATCHES),
            patched(_native_code()),
            patched(storage_patches(machine)),
        ):
            yield
    finally:
        streams.bind(None)


def _refuse(what: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise NotModelledError(what)

    return refuse


def _runtime(machine: Machine) -> Patches:
    thread = machine.thread

    def exchange_device(index: int) -> int:
        if index < 0:
            return -1
        previous, thread.device = thread.device, machine.index_of(index)
        return previous

    def identity(stream_id: int, index: int) -> tuple[int, int, int]:
        return stream_id, machine.index_of(index), CUDA_DEVICE_TYPE

    def set_stream(stream: torch.Stream) -> None:
        machine.make_current(lane_of(machine, stream))

    def synchronize(index: int) -> None:
        index = machine.index_of(index)
        machine.wait_on_host(*(lane.clock for lane in machine.lanes.values() if lane.device == index))

    def free_and_total_bytes(index: int) -> tuple[int, int]:
        total = CARDS["sm_90"].total_memory
        return total - machine.allocated_bytes(machine.index_of(index)), total

    return {
        torch._C: {
            "_cuda_getDeviceCount": lambda: machine.devices,
            "_cuda_getDevice": lambda: thread.device,
            "_cuda_setDevice": exchange_device,
            "_cuda_getCurrentStream": lambda i: identity(thread.lanes[machine.index_of(i)].stream_id, i),
            "_cuda_getDefaultStream": lambda i: identity(0, i),
            "_cuda_setStream": lambda **identity: set_stream(VirtualStream(**identity)),
            "_cuda_synchronize": lambda: synchronize(thread.device),
            "_cuda_emptyCache": lambda: None,
            "_cuda_sleep": lambda cycles: None,
            "_cuda_hasPrimaryContext": lambda index: index == thread.device,
            **dict.fromkeys(_MEMORY_STATISTICS.split(), _refuse("memory statistics")),
            **dict.fromkeys(_BETWEEN_DEVICES.split(), _refuse("DataParallel's copies between devices")),
            "_accelerator_getAccelerator": lambda: torch.device("cuda"),
            "_accelerator_getDeviceIndex": lambda: thread.device,
            "_accelerator_setDeviceIndex": exchange_device,
            "_accelerator_exchangeDevice": exchange_device,
            "_accelerator_maybeExchangeDevice": exchange_device,
            "_accelerator_getStream": lambda i: streams.generic(
                VirtualStream.of(thread.lanes[machine.index_of(i)])
            ),
            "_accelerator_setStream": set_stream,
            "_accelerator_synchronizeDevice": synchronize,
        },
        torch.cuda: {
            "_initialized": True,
            "_is_compiled": lambda: True,
            "_cached_device_count": machine.devices,
            "_exchange_device": exchange_device,
            "_maybe_exchange_device": exchange_device,
            "_get_device_properties": lambda index: CARDS["sm_90"],
            "cudart": lambda: SimpleNamespace(cudaMemGetInfo=free_and_total_bytes),
            "default_generators": machine.generators,
        },
        fake_tensor: {"_avoid_device_init": lambda: True, "init_gpu_context": lambda device: None},
        fake_tensor.FakeTensorMode: {"avoid_device_init": True},
        torch.cuda.graphs: {"_cuda_isCurrentStreamCapturing": lambda: False},
        torch.cuda.CUDAGraph: {"__new__": staticmethod(_refuse("CUDA graphs"))},
        torch.cuda.Stream: {"__new__": staticmethod(lambda cls, *args, **kw: VirtualStream(*args, **kw))},
        torch.cuda.Event: {"__new__": staticmethod(lambda cls, *args, **kw: VirtualEvent(*args, **kw))},
        # Dynamo's code remakes a function's streams and events, from classes that it noted on import.
        # Its guards keep the function in a table, which an earlier compile may have filled.
        torch._dynamo.guards: {"get_current_stream": torch.accelerator.current_stream, "_CLOSURE_VARS": None},
        torch._dynamo.utils: {
            "get_current_stream": torch.accelerator.current_stream,
            "build_stream": lambda args, kwargs, kind=None: VirtualStream(*args, **kwargs),
            "build_event": lambda args, kwargs, kind=None: _GENERIC_EVENT(*args, **kwargs),
        },
        torch: {"Generator": GENERATOR, "Stream": _GENERIC_STREAM, "Event": _GENERIC_EVENT},
    }


def _native_code() -> Patches:
    """Native code that would take the virtual GPU's tensors for CPU ones, and not be seen."""
    patches: Patches = {}
    if torch.distributed.is_available():
        patches[torch.distributed.distributed_c10d] = {"_new_process_group_helper": _refuse("process groups")}
    if importlib.util.find_spec("triton"):
        import triton

        patches[triton.JITFunction] = {
            "run": _refuse("a Triton kernel that is launched outside torch.compile")
        }
    return patches


def _library(machine: Machine, observed: Callable[[], AbstractContextManager[None]]) -> Patches:
    """The parts of torch that act on storages or devices without passing a mode."""
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    group = torch._C._group_tensors_by_device_and_dtype
    resize = torch.UntypedStorage.resize_
    push_saving_hooks = torch._C._autograd._push_saved_tensors_default_hooks

    def run_backward_on_streams(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        with on_forward_streams(machine, outputs), observed():
            return run_backward(outputs, *args, **kwargs)

    def group_by_virtual_device(lists: Any, with_indices: bool = False) -> Any:
        groups: dict[Any, Any] = {}
        for (device, dtype), (members, indices) in group(lists, True).items():
            for position, index in enumerate(indices):
                place = machine.device_of(lists[0][index])
                key = (device if place is None else torch.device("cuda", place), dtype)
                columns, kept = groups.setdefault(key, ([[] for _ in members], []))
                kept += [index] if with_indices else []
                for column, member in zip(columns, members, strict=True):
                    column += member[position : position + 1]
        return groups

    def resize_and_reallocate(storage: torch.UntypedStorage, size: int) -> Any:
        machine.reallocate(storage)
        return resize(storage, size)

    def push_observed_hooks(*hooks: Callable[[Any], Any]) -> None:
        # They run in the middle of a call, when the mode that handles that call is off.
        push_saving_hooks(*(functools.partial(call_observed, hook) for hook in hooks))

    def call_observed(hook: Callable[[Any], Any], value: Any) -> Any:
        with observed():
            return hook(value)

    return {
        torch._C._autograd: {"_push_saved_tensors_default_hooks": push_observed_hooks},
        torch.backends.cudnn.m: {"is_acceptable": lambda tensor: False},  # type: ignore[attr-defined]
        torch.autograd: {"_engine_run_backward": run_backward_on_streams},
        torch._C: {"_group_tensors_by_device_and_dtype": group_by_virtual_device},
        torch._dynamo.convert_frame.CatchErrorsWrapper: {
            "__call__": _refuse(
                "a function that was given to torch.compile before the virtual GPU was opened"
            )
        },
        torch.UntypedStorage: {"resize_": resize_and_reallocate},
    }
