"""Gives torch's CUDA ops their values, in computing mode.

Each op is first rehearsed: torch's own CUDA code checks the arguments, allocates the results and makes any
host waits, while the card drops its launches. One kernel that computes on the CPU is then queued instead.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch._ops import OpOverload

from . import kernel_thread, torch_trace
from .driver import quick
from .torch_cpu_kernels import compute
from .torch_frames import hidden_from_dynamo
from .torch_memory import DeviceTensor, map_values, values_in

_CUT_SHORT = -1
# The least step of a CUDA generator's offset.
_OFFSET_STEP = 4


def kernel_for(op: OpOverload) -> Callable[..., Any]:
    """It takes the dispatch keys first."""
    if op.name() in ("aten::pow.Scalar", "aten::pow.Scalar_out"):
        return _power_of_a_number
    original = torch.library.get_kernel(op, "CUDA")
    run = _COPIES.get(op.name(), _run_op)
    names = [argument.name for argument in op._schema.arguments]
    tensor_names = {a.name for a in op._schema.arguments if isinstance(a.type, torch.TensorType)}
    # With the number itself, the CPU's kernel keeps its full precision.
    keeps_numbers = run is _run_op and torch._C._should_allow_numbers_as_tensors(op._opname)

    @hidden_from_dynamo
    def kernel(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            given = dict(zip(names, args, strict=False)) | kwargs
            wrapped = given | _numbers_as_tensors(given, tensor_names)
            positional = [wrapped[name] for name in names[: len(args)]]
            keywords = {name: wrapped[name] for name in kwargs}
            on_cuda = functools.partial(original.call_boxed, keys, *positional, **keywords)
            if quick.card_is_rehearsing():
                return on_cuda()
            return run(op, on_cuda, given if keeps_numbers else wrapped)

    return kernel


def _numbers_as_tensors(arguments: dict[str, Any], tensor_names: set[str]) -> dict[str, torch.Tensor]:
    """torch wraps the 2 of `x * 2` in a tensor, unwraps it for a Python kernel, and will not take it back."""
    numbers = {
        n: v for n, v in arguments.items() if n in tensor_names and isinstance(v, (int, float, complex))
    }
    if not numbers:
        return {}
    operands = [arguments.get(name) for name in ("self", "other", *sorted(tensor_names))]
    tensor = next(operand for operand in operands if isinstance(operand, torch.Tensor))
    return {
        name: torch.from_numpy(numpy.array(number)).to(torch.result_type(tensor, number))
        for name, number in numbers.items()
    }


@hidden_from_dynamo
def _power_of_a_number(keys: torch.DispatchKeySet, base: float, exponent: torch.Tensor, **out: Any) -> Any:
    """torch's own kernel wraps the base in a CUDA tensor, which it cannot pass to a Python kernel."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.pow(
            exponent.new_full((), base, dtype=torch.result_type(base, exponent)), exponent, **out
        )


def _run_op(op: OpOverload, on_cuda: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    quick.card_begin_rehearsal()
    try:
        results, steps = on_cuda(), quick.card_end_rehearsal()
    except BaseException:
        if (steps := quick.card_end_rehearsal()) != _CUT_SHORT:
            raise
    if steps == _CUT_SHORT:
        return _run_at_once(op, arguments)
    if steps:
        device = _device_of(arguments, results)
        inputs, seed = _as_queued(arguments), _seed(op, arguments, device)
        targets = map_values(torch.Tensor, lambda t: DeviceTensor.of(t) if t.is_cuda else None, results)
        line = torch_trace.current_line()
        _submit(device, op.name(), functools.partial(_compute_queued, op, inputs, seed, line, targets))
    return results


def _compute_queued(
    op: OpOverload, queued: dict[str, Any], seed: Callable[[], int] | None, line: int, targets: Any
) -> Any:
    arguments, targets = map_values(DeviceTensor, _reached, (queued, targets))
    results = compute(op, arguments, seed, targets)
    torch_trace.note_op(line, op, arguments, targets)
    return results


def _reached(tensor: DeviceTensor) -> torch.Tensor:
    """Memory that CUDA knows nothing of is out of a kernel's reach, though it is in the CPU's."""
    if 0 not in tensor.shape and not quick.card_is_mapped(tensor.address):
        raise IndexError("an illegal memory access was encountered")
    torch_trace.open_to_kernel(tensor.address, tensor.nbytes)
    return tensor.on_host()


def _run_at_once(op: OpOverload, arguments: dict[str, Any]) -> Any:
    """For an op that reads values back, such as `nonzero`, or that needs a library which the card lacks."""
    device, outcome = _device_of(arguments, None), []
    inputs, seed = _as_queued(arguments), _seed(op, arguments, device)
    line = torch_trace.current_line()

    def compute_and_keep() -> None:
        try:
            outcome.append(_compute_queued(op, inputs, seed, line, None))
        except Exception as error:
            outcome.append(error)

    _submit(device, op.name(), compute_and_keep)
    torch.cuda.current_stream(device).synchronize()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    values = outcome[0] if len(op._schema.returns) > 1 else (outcome[0],)
    with torch_trace.own_copies():
        placed = [
            _placed(op, arguments, *pair, device) for pair in zip(op._schema.returns, values, strict=False)
        ]
    return tuple(placed) if len(placed) > 1 else next(iter(placed), None)


def _placed(op: OpOverload, arguments: dict[str, Any], result: Any, value: Any, device: torch.device) -> Any:
    def copied(target: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        # On a GPU these bytes would not cross the link.
        quick.card_count_traffic(-tensor.nbytes if tensor.layout == torch.strided else 0, 0)
        return target.copy_(tensor, non_blocking=True)

    def uploaded(tensor: torch.Tensor) -> torch.Tensor:
        return copied(torch.empty_like(tensor, device=device), tensor)

    if result.alias_info is None:
        return map_values(torch.Tensor, uploaded, value)
    same = (
        a
        for a in op._schema.arguments
        if a.alias_info and a.alias_info.before_set == result.alias_info.before_set
    )
    argument = next(same)
    given = arguments[argument.name]
    if argument.is_out:
        copied(given if given.shape == value.shape else given.resize_(value.shape), value)
    return given


def _as_queued(arguments: dict[str, Any]) -> dict[str, Any]:
    """A launch takes the value of a host tensor with it."""
    return map_values(
        torch.Tensor, lambda t: DeviceTensor.of(t) if t.is_cuda else t.detach().clone(), arguments
    )


def _device_of(arguments: dict[str, Any], results: Any) -> torch.device:
    devices = (tensor.device for tensor in values_in(torch.Tensor, (arguments, results)) if tensor.is_cuda)
    return next(devices, None) or torch.empty(0, device=arguments.get("device") or "cuda").device


def _submit(device: torch.device, name: str, kernel: Callable[[], object]) -> None:
    # The handle of every default stream is 0, which CUDA reads as that of the current device.
    with torch.cuda._DeviceGuard(device.index):
        kernel_thread.submit(torch._C._cuda_getCurrentRawStream(device.index), name, kernel)


def _seed(op: OpOverload, arguments: dict[str, Any], device: torch.device) -> Callable[[], int] | None:
    """From the CUDA generator's state, so that seeding, saving and restoring it work as on a GPU."""
    # Attention draws nothing without dropout.
    has_no_dropout = "attention" in op.name() and not arguments.get("dropout_p")
    if torch.Tag.nondeterministic_seeded not in op.tags or has_no_dropout:
        return None
    generator = arguments.get("generator") or torch.cuda.default_generators[device.index]
    if torch.cuda.is_current_stream_capturing():
        # The offset cannot be read now. Each replay draws the next seed.
        return functools.partial(random.Random(_captured_seeds.getrandbits(32)).getrandbits, 32)
    state = f"{generator.initial_seed()} {generator.get_offset()}"
    generator.set_offset(generator.get_offset() + _OFFSET_STEP)
    return functools.partial(random.Random(state).getrandbits, 32)


_captured_seeds = random.Random(0)


def _copy(op: OpOverload, on_cuda: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """Between devices torch makes plain copies of bytes, and calls this again for any kernel it needs."""
    target, source = arguments["self"], arguments["src"]
    if target.device == source.device:
        return _run_op(op, on_cuda, arguments)
    is_plain = (
        (source.dtype, source.size(), source.is_conj(), source.is_neg())
        == (target.dtype, target.size(), target.is_conj(), target.is_neg())
        and source.is_contiguous()
        and target.is_contiguous()
    )
    if is_plain or not (source.is_cuda and target.is_cuda):
        with torch_trace.programs_copy(target, source, arguments.get("non_blocking", False)):
            return on_cuda()
    # Between two GPUs it would launch a kernel itself.
    packed = torch.empty(target.shape, dtype=target.dtype, device=source.device).copy_(source)
    return target.copy_(packed.to(target.device))


def _copy_each(op: OpOverload, on_cuda: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    is_on_one_device = len({tensor.device for tensor in values_in(torch.Tensor, arguments)}) == 1
    return _run_op(op, on_cuda, arguments) if is_on_one_device else on_cuda()


_COPIES = {"aten::copy_": _copy, "aten::_foreach_copy_": _copy_each}
