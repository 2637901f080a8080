"""Every change that offloading makes to torch, with its reason. Those on the compile path are listed in
`fxpasses.passes.inductor.patches`, and those to other libraries in `adapters`.

Importing fxpasses makes none of them. The first `offload` makes all. Each acts only on what is offloaded.
"""

import functools
import importlib.util
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.output_code import CompiledFxGraph
from torch.nn.utils import parametrize
from torch.optim import Optimizer, optimizer
from torch.utils import _foreach_utils

from fxpasses.passes.inductor.patches import key_caches_on_our_source
from fxpasses.runtime import access, captures, moves, torch_structs
from fxpasses.runtime.block import block_in, block_of, is_inner
from fxpasses.runtime.cache import giving_way
from fxpasses.runtime.cache.device_cache import cache_of
from fxpasses.runtime.device import devices_in_use
from fxpasses.runtime.torch_storages import is_in_backward

from . import conversions, loads, membership, out_of_memory, torch_compiled_calls, torch_watching
from .tensor import copying, torch_dispatch, torch_higher_order
from .tensor.companions import has_a_class_of_its_own
from .tensor.torch_identity import gain_class, is_offloaded, is_ordinary, is_traced, plain_alias
from .tensor.torch_tensor import OffloadedTensor, hidden_from_dynamo
from .training import optimizers, torch_ddp, torch_saved_tensors

# Before torch's own taggers of a storage's location.
_FIRST = 1
_libraries: list[torch.library.Library] = []


@functools.cache
def install() -> None:
    """Makes all the changes, once."""
    # Modules have no hook for a conversion, for the whole of a load, or for being unpickled.
    _wrap(nn.Module, "__setstate__", _set_state)
    _wrap(nn.Module, "_apply", conversions.convert)
    _wrap(nn.Module, "load_state_dict", conversions.load)
    # cuDNN takes the addresses of an RNN's weights, and joins them in a storage of its own.
    _wrap(nn.RNNBase, "flatten_parameters", conversions.join_weights)
    _wrap(nn.RNNBase, "_update_flat_weights", conversions.prepare_for_cudnn)
    # Nothing else tells which memory a CUDA graph may use, or that it is about to.
    _wrap(torch.cuda.CUDAGraph, "capture_begin", _capture_begin)
    _wrap(torch.cuda.CUDAGraph, "capture_end", _capture_end)
    _wrap(torch.cuda.CUDAGraph, "replay", _replay)
    # The program asks for memory back. Before a capture torch does so too, when the weights should stay.
    for owner in (torch.cuda, torch.cuda.memory, torch.accelerator):
        _wrap(owner, "empty_cache", _empty_cache)
    _wrap(torch.cuda.graph, "__enter__", _enter_graph)
    # Backward has no hook at its start, nor for its errors.
    _wrap(torch.autograd, "_engine_run_backward", _run_backward)
    # Dynamo leaves our hooks out of a compiled graph, which also allocates past the dispatcher.
    _wrap(CompiledFxGraph, "__call__", torch_compiled_calls.call_graph)
    guards: Any = torch._C._dynamo.guards
    guards._empty_strided_cuda = torch_compiled_calls.allocator(guards._empty_strided_cuda)
    # It would run out of memory with no word of why.
    _wrap(nn.DataParallel, "replicate", _replicate)
    # It refuses a module with hooks.
    _wrap(torch.cuda.graphs, "make_graphed_callables", _make_graphed_callables)
    torch.cuda.make_graphed_callables = torch.cuda.graphs.make_graphed_callables
    # It refuses the data of any subclass with a dispatch of its own.
    _wrap(torch.Tensor, "_make_subclass", _make_subclass, staticmethod)
    # Given a subclass's data, it would return that in place of one of the class that is asked for.
    _wrap(nn.Parameter, "__new__", _new_parameter, staticmethod)
    # It would swap an offloaded parameter for another object's contents, which it refuses under a graph.
    _wrap(parametrize, "_maybe_set", _set_original)
    # A compiled graph saves a weight's inner tensor, which only that graph may read.
    _wrap(torch.autograd.graph.saved_tensors_hooks, "__enter__", _enter_saved_tensors_hooks)
    # `torch.func` refuses to run under our hooks on what is saved.
    _wrap(torch._C._autograd, "_saved_tensors_hooks_disable", torch_saved_tensors.before_a_transform)
    # These use a storage's address without the dispatcher, and ask for it in a way that calls no hook.
    for name in ("copy_", "fill_", "resize_", "__getitem__", "__setitem__"):
        _wrap(torch.UntypedStorage, name, _with_addresses)
    # Triton's launcher takes a tensor's address, which would then count as kept.
    if importlib.util.find_spec("triton"):
        _wrap(importlib.import_module("triton").JITFunction, "run", torch_dispatch.launch)
    # It fails on a subclass, and torch then takes the kernel to write to all its operands.
    _wrap(triton_kernel_wrap, "generate_ttir", torch_higher_order.with_samples)
    # There is no hook for a new optimizer, nor one for every optimizer's load.
    _wrap(Optimizer, "add_param_group", _add_param_group)
    _wrap(Optimizer, "load_state_dict", _load_optimizer)
    # DDP's reducer allocates its buckets in C++.
    if dist.is_available():
        _wrap(dist.Reducer, "__init__", torch_ddp.make_reducer)
        _wrap(dist.Reducer, "_rebuild_buckets", torch_ddp.rebuild_buckets)
    # Before torch 2.14, the allocator passes over a storage whose wire is armed.
    if not torch_structs.has_hook():
        _wrap(torch.Tensor, "record_stream", _record_stream)
    # Before torch 2.16, two of the higher-order ops miss or refuse a subclass.
    torch_higher_order.mend_older_torch(OffloadedTensor)
    # After `plain.data = weight`, the plain tensor is over the weight. Only this op tells of that.
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl(
        torch.ops.aten._has_compatible_shallow_copy_type.default, _is_compatible, "PythonTLSSnapshot"
    )
    _register()


@functools.cache
def observe_the_allocator() -> None:
    """Starts CUDA, so the virtual GPU does not call this."""
    torch._C._cuda_attach_out_of_memory_observer(out_of_memory.observe)  # type: ignore[attr-defined]


def _register() -> None:
    """The rest only uses torch's own registries."""
    hooks = nn.modules.module
    hooks.register_module_parameter_registration_hook(conversions.note_replacement)
    hooks.register_module_buffer_registration_hook(conversions.note_replacement)
    hooks.register_module_module_registration_hook(conversions.note_replacement)
    optimizer.register_optimizer_step_pre_hook(optimizers.before_a_step)
    optimizer.register_optimizer_step_post_hook(optimizers.after_a_step)
    # As DTensor does. Or optimizers would choose other kernels than on the GPU, which round differently.
    optimizer._foreach_supported_types.append(OffloadedTensor)
    _foreach_utils._foreach_supported_types.append(OffloadedTensor)  # type: ignore[arg-type]
    torch.serialization.register_package(_FIRST, copying.location_of, lambda storage, location: None)
    ForkingPickler.register(OffloadedTensor, copying.for_another_process)
    torch_higher_order.add_rules(OffloadedTensor)
    key_caches_on_our_source()


def _wrap(
    owner: Any, name: str, wrapper: Callable[..., Any], kind: Callable[..., Any] = lambda same: same
) -> None:
    """The wrapper gets torch's own function first. Dynamo traces only that."""
    original = getattr(owner, name)

    @functools.wraps(original)
    @hidden_from_dynamo
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, kind(wrapped))


def _capture_begin(begin: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    captures.before_capture()
    begin(graph, *args, **kwargs)
    captures.note_capture(graph)


def _capture_end(end: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    try:
        end(graph, *args, **kwargs)
    finally:
        captures.after_capture(graph)


_entering_a_graph: ContextVar[bool] = ContextVar("fxpasses_entering_a_graph", default=False)


def _enter_graph(enter: Callable[..., None], context: Any) -> None:
    token = _entering_a_graph.set(True)
    try:
        enter(context)
    finally:
        _entering_a_graph.reset(token)


def _empty_cache(empty_cache: Callable[[], None]) -> None:
    for device in () if _entering_a_graph.get() else devices_in_use():
        giving_way.drop_all_copies(device)
    empty_cache()


def _run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as watches:
        for device in () if is_in_backward() else devices_in_use():
            if (budget := cache_of(device).running_budget()) and torch_watching.is_needed(budget, device):
                watches.enter_context(torch_watching.watched(budget, device))
        try:
            return run(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            for device in devices_in_use():
                out_of_memory.explain(error, device)
                giving_way.end_call(device, has_failed=True)
            raise


def _replicate(replicate: Callable[..., Any], parallel: Any, module: nn.Module, devices: Any) -> Any:
    out_of_memory.refuse_replicas_that_cannot_fit(module, devices)
    return replicate(parallel, module, devices)


def _replay(replay: Callable[..., None], graph: Any) -> None:
    captures.before_replay(graph)
    replay(graph)


def _make_graphed_callables(make: Callable[..., Any], callables: Any, *args: Any, **kwargs: Any) -> Any:
    modules = [
        each
        for each in (callables if isinstance(callables, tuple) else [callables])
        if isinstance(each, nn.Module)
    ]
    for offloader in filter(None, map(membership.offloader_of, modules)):
        offloader.place_if_outdated()
    with membership.without_hooks(modules):
        return make(callables, *args, **kwargs)


def _make_subclass(make: Callable[..., Any], cls: type, data: Any, *args: Any, **kwargs: Any) -> Any:
    cls = getattr(cls, "plain_class", cls)
    if not is_offloaded(data) or is_traced(data):
        return make(cls, data, *args, **kwargs)
    made = make(cls, plain_alias(data), *args, **kwargs)
    if is_ordinary(made):
        return gain_class(made)
    if not is_offloaded(made) and (block := block_of(data)):
        access.share_plainly(block)
    return made


def _new_parameter(new: Callable[..., Any], cls: type, data: Any = None, requires_grad: bool = True) -> Any:
    if cls is not nn.Parameter and type(data) is OffloadedTensor and not is_traced(data):
        return torch.Tensor._make_subclass(cls, data, requires_grad)
    return new(cls, data, requires_grad)


def _set_state(set_state: Callable[..., None], module: nn.Module, state: Any) -> None:
    set_state(module, state)
    loads.note(module)


def _set_original(maybe_set: Callable[..., None], original: torch.Tensor, values: torch.Tensor) -> None:
    (torch.Tensor.set_ if is_offloaded(original) else maybe_set)(original, values)  # type: ignore[call-overload]


def _enter_saved_tensors_hooks(enter: Callable[..., None], hooks: Any) -> None:
    pack, unpack = hooks.pack_hook, hooks.unpack_hook
    if isinstance(pack, torch.fx.GraphModule):
        return enter(hooks)  # AOTAutograd traces such a hook into the graph

    @functools.wraps(pack)
    @hidden_from_dynamo
    def packed(tensor: torch.Tensor) -> tuple[bool, Any]:
        was_inner = is_inner(tensor)
        return was_inner, pack(OffloadedTensor.wrapping(tensor, (True, True)) if was_inner else tensor)

    @hidden_from_dynamo
    def unpacked(saved: tuple[bool, Any]) -> Any:
        was_inner, tensor = saved[0], unpack(saved[1])
        return tensor.plain if was_inner and is_offloaded(tensor) else tensor

    enter(torch.autograd.graph.saved_tensors_hooks(packed, unpacked))


def _with_addresses(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for each in args:
        if isinstance(each, torch.UntypedStorage) and (block := block_in(each)):
            moves.make_addressable(block, is_brief=True)
    return method(*args, **kwargs)


def _add_param_group(add: Callable[..., None], owner: Optimizer, param_group: dict[str, Any]) -> None:
    add(owner, param_group)
    if not torch.compiler.is_compiling():
        optimizers.note_parameters(owner.param_groups[-1]["params"])


def _load_optimizer(load: Callable[..., None], owner: Optimizer, state_dict: dict[str, Any]) -> None:
    with owner.register_load_state_dict_pre_hook(optimizers.with_state_in_the_budget):
        load(owner, state_dict)


def _record_stream(record: Callable[..., None], tensor: torch.Tensor, stream: Any) -> None:
    is_armed = (
        type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and block_of(tensor)
    )
    (torch_dispatch.record_stream if is_armed else record)(tensor, stream)


@hidden_from_dynamo
def _is_compatible(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Only calls with a subclass among their operands get here."""
    if (
        is_offloaded(source)
        and not (is_traced(source) or is_offloaded(target))
        and (block := block_of(source))
    ):
        # A quantized parameter sets its own data, and then has no plain alias that would need an address.
        gain_class(target) if has_a_class_of_its_own(target) else access.share_plainly(block)
    op = torch.ops.aten._has_compatible_shallow_copy_type.default
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, source)
