"""Sees Python's calls into torch, and answers them as if CPU tensors lived where the machine says."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .copies import CopyEngine
from .machine import Machine, NotModelledError
from .op_watcher import tensors_in
from .streams import lane_of
from .torch_autocast import cuda_autocast
from .torch_hooks import (
    default_device_for,
    is_faking,
    overrides_dispatch,
    parse_to_arguments,
    pushed,
    unobserved,
    without_function_modes,
)

_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
aten = torch.ops.aten
_CPU = torch.device("cpu")


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


def _is_opaque(tensor: Tensor) -> bool:
    """An offloaded tensor has real memory, as other subclasses with `__torch_dispatch__` need not."""
    return overrides_dispatch(type(tensor)) and not getattr(tensor, "is_offloaded", False)


class _Move(torch.autograd.Function):
    """A copy to another place, whose gradient is copied back."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, watcher: "CallWatcher", *how: Any) -> Tensor:
        ctx.watcher, ctx.origin, ctx.dtype = watcher, watcher.machine.device_of(source), source.dtype
        return watcher.copy_to(source, *how)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        with without_function_modes():
            moved = _Move.apply(gradient, ctx.watcher, ctx.origin, ctx.dtype, False, torch.preserve_format)
        return moved, *[None] * 5


class _Crossing(torch.autograd.Function):
    """The source of a `copy_` to another place. torch would leave its gradient in the target's."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, watcher: "CallWatcher") -> Tensor:
        ctx.watcher, ctx.origin, ctx.dtype = watcher, watcher.machine.device_of(source), source.dtype
        return source.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        return _Move.backward(ctx, gradient)[:2]


class CallWatcher(TorchFunctionMode):
    def watch(self, machine: Machine, engine: CopyEngine) -> None:
        self.machine, self.engine = machine, engine
        self._handlers: dict[Any, Callable[..., Any]] = {
            _getter("device"): self.device_of,
            _getter("is_cuda"): lambda tensor: self.device_of(tensor).type == "cuda",
            _getter("is_cpu"): lambda tensor: self.device_of(tensor).type == "cpu",
            Tensor.get_device: lambda tensor: -1 if (i := machine.device_of(tensor)) is None else i,
            Tensor.is_pinned: lambda tensor, device=None: self._is_pinned(tensor),
            Tensor.pin_memory: self._pin_memory,
            Tensor.to: self._to,
            Tensor.cuda: self._cuda,
            Tensor.cpu: lambda tensor, **options: self._to(tensor, "cpu", **options),
            Tensor.type_as: lambda tensor, other: self._to(tensor, other),
            Tensor.type: self._type,
            Tensor.copy_: self._copy_,
            Tensor.record_stream: self._record_stream,
            Tensor.numpy: self._numpy,
            Tensor.__array__: self._array,
            Tensor.__deepcopy__: self._deepcopy,
            Tensor.__repr__: self._repr,
        }
        # The same calls, as ATen graphs make them.
        self._handlers |= {
            aten.to.device: self._to,
            aten.to.other: self._to,
            aten.to.dtype_layout: lambda tensor, layout=None, **options: self._to(tensor, **options),
            aten.pin_memory.default: self._pin_memory,
            aten._pin_memory.default: self._pin_memory,
            aten.copy.default: self._copy,
            torch.ops.prims.device_put.default: self._cuda,
        }
        self._handlers |= {
            torch.ops.higher_order.cond: self._cond,
            torch.ops.higher_order.while_loop: self._loop,
        }
        for reader in (Tensor.tolist, Tensor.__reduce_ex__):
            self._handlers[reader] = functools.partial(self._read, reader)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.machine.is_open or is_faking(map(type, args[:1])):
            return func(*args, **kwargs)
        if handler := self._handlers.get(func):
            return handler(*args, **kwargs)
        if kwargs.get("device") is None and (default := default_device_for(func)):
            kwargs = kwargs | {"device": default}
        if func in _FROM_DATA:
            return self._from_data(func, args, kwargs)
        if kwargs.get("device") is not None or kwargs.get("pin_memory"):
            return self._factory(func, args, kwargs)
        places = (self.machine.device_of(tensor) for tensor in tensors_in(args))
        device = next((place for place in places if place is not None), None)
        if func is Tensor.__setitem__:
            target, index, value = args
            args = (target, self._with_masks_uploaded(index, target), self._crossing(value, target))
        thread = self.machine.thread
        outer, thread.ambient = thread.ambient, device
        try:
            if device is not None and torch.is_autocast_enabled("cuda"):
                with cuda_autocast():
                    return func(*args, **kwargs)
            return func(*args, **kwargs)
        finally:
            thread.ambient = outer

    def device_of(self, tensor: Tensor) -> torch.device:
        index = self.machine.device_of(tensor)
        return tensor.device if index is None else torch.device("cuda", index)

    def copy_to(
        self, source: Tensor, place: int | None, dtype: torch.dtype, non_blocking: bool, layout: Any
    ) -> Tensor:
        if source.layout != torch.strided or source.is_nested or _is_opaque(source):
            raise NotModelledError("sparse or nested tensors, or subclasses with __torch_dispatch__")
        with unobserved():
            target = torch.empty_like(getattr(source, "plain", source), dtype=dtype, memory_format=layout)
        if place is not None or non_blocking:
            self.machine.allocate(target, place)
        return target.copy_(source, non_blocking)

    def _with_masks_uploaded(self, index: Any, target: Tensor) -> Any:
        """Seeing two CPU tensors, torch would assign through `masked_fill_`, which takes no host mask."""
        if isinstance(index, tuple):
            return tuple(self._with_masks_uploaded(part, target) for part in index)
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
        if not is_mask or self.machine.device_of(index) is not None:
            return index
        place = self.machine.device_of(target)
        return index if place is None else self._cuda(index.clone(), place, non_blocking=True)

    def _place(self, device: Any) -> int | None:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return self.machine.index_of(device) if device.type == "cuda" else None

    @contextmanager
    def _placing_on(self, place: int | None) -> Iterator[None]:
        thread = self.machine.thread
        outer = thread.ambient, thread.ambient_is_explicit
        thread.ambient, thread.ambient_is_explicit = place, True
        try:
            yield
        finally:
            thread.ambient, thread.ambient_is_explicit = outer

    def _factory(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        pin = kwargs.pop("pin_memory", False)
        place = None if kwargs.get("device") is None else self._place(kwargs["device"])
        if place is not None:
            if pin:
                raise RuntimeError("Only dense CPU tensors can be pinned")
            kwargs["device"] = _CPU
        if func is aten._to_copy.default:
            kwargs |= {"device": _device(place), "copy": True, "layout": None}
            return self._to(*args, **kwargs)
        with self._placing_on(place):
            result = func(*args, **kwargs)
        if pin:
            self.machine.allocate(result, None)
        return result

    def _from_data(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        kwargs = dict(kwargs)
        device, pin = kwargs.pop("device", None), kwargs.pop("pin_memory", False)
        if device is None and func is Tensor.new_tensor:
            device = self.device_of(args[0])
        with self._placing_on(None), without_function_modes() if default_device_for(func) else nullcontext():
            result = func(*args, **kwargs)
        if device is not None:
            was_leaf = result.is_leaf and not any(result is arg for arg in args)
            result = self._to(result, device)
            if was_leaf and result.requires_grad:
                result = result.detach().requires_grad_()
        return self._pin_memory(result) if pin else result

    def _to(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        if args and isinstance(args[0], Tensor):
            args = (self.device_of(args[0]), args[0].dtype, *args[1:])
        elif (other := kwargs.pop("other", kwargs.pop("tensor", None))) is not None:
            args = (self.device_of(other), other.dtype)
        # A CPU-only torch does not know what a bare index means.
        if args and type(args[0]) is int:
            args = (_device(args[0]), *args[1:])
        elif type(kwargs.get("device")) is int:
            kwargs["device"] = _device(kwargs["device"])
        if sum(isinstance(arg, bool) for arg in args) == 2:
            args, copy = args[:-1], args[-1]
        device, dtype, non_blocking, layout = parse_to_arguments(*args, **kwargs)
        dtype, layout = dtype or tensor.dtype, layout or torch.preserve_format
        origin = self.machine.device_of(tensor)
        place = origin if device is None else self._place(device)
        if _is_opaque(tensor) and device is not None and place != origin:
            raise NotModelledError("moving a subclass with __torch_dispatch__")
        if place is None and device is not None and (origin is None or device.type != "cpu"):
            with self._placing_on(None):
                return tensor.to(device, dtype, non_blocking, copy, memory_format=layout)
        if place == origin:
            return tensor.to(dtype, copy=copy, memory_format=layout)
        return _Move.apply(tensor, self, place, dtype, non_blocking, layout)

    def _cuda(self, tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        return self._to(tensor, "cuda" if device is None else device, non_blocking=non_blocking, **options)

    def _type(self, tensor: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
        on_device = self.machine.device_of(tensor) is not None
        if dtype is None:
            return tensor.type().replace("torch.", "torch.cuda.") if on_device else tensor.type()
        if isinstance(dtype, torch.dtype):
            return tensor.type(dtype)
        name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
        device = "cpu" if ".cuda." not in name else self.device_of(tensor) if on_device else "cuda"
        return self._to(tensor, device, getattr(torch, name.rpartition(".")[2]).dtype, non_blocking)

    def _copy_(self, target: Tensor, other: Any, non_blocking: bool = False) -> Tensor:
        return target.copy_(self._crossing(other, target), non_blocking)

    def _crossing(self, source: Any, target: Tensor) -> Any:
        needs_gradient = isinstance(source, Tensor) and source.requires_grad and torch.is_grad_enabled()
        if needs_gradient and self.machine.device_of(target) != self.machine.device_of(source):
            return _Crossing.apply(source, self)
        return source

    def _copy(self, target: Tensor, other: Any, non_blocking: bool = False) -> Tensor:
        if isinstance(other, Tensor) and self.machine.device_of(target) != self.machine.device_of(other):
            return self._copy_(torch.empty_like(target), other, non_blocking)
        return aten.copy.default(target, other, non_blocking)

    def _cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
        with pushed(self):
            return (if_true if predicate else if_false)(*operands)

    def _loop(self, goes_on: Any, body: Any, carried: Sequence[Any], fixed: Sequence[Any], **_: Any) -> Any:
        with pushed(self):
            while goes_on(*carried, *fixed):
                carried = body(*carried, *fixed)
        return carried

    def _is_pinned(self, tensor: Tensor) -> bool:
        block = self.machine.block_of(tensor)
        return block is not None and block.owner is None

    def _pin_memory(self, tensor: Tensor, device: Any = None) -> Tensor:
        if self.machine.device_of(tensor) is not None:
            raise RuntimeError(f"cannot pin '{self._type(tensor)}' only dense CPU tensors can be pinned")
        if self._is_pinned(tensor):
            return tensor
        pinned = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
        self.machine.allocate(pinned, None)
        return pinned

    def _record_stream(self, tensor: Tensor, stream: torch.Stream) -> None:
        block = self.machine.block_of(tensor)
        if block is None or block.owner is None:
            raise NotImplementedError(
                "Could not run 'aten::record_stream' with arguments from the 'CPU' backend."
            )
        block.recorded_on.add(lane_of(self.machine, stream))

    def _read(self, reader: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Runs a method that brings all of a tensor's values to the host."""
        if (device := self.machine.device_of(tensor)) is None:
            self.machine.run_on_host(self.machine.accesses([tensor]))
        else:
            self.engine.read_back(tensor, device)
        with unobserved():
            return reader(tensor, *args, **kwargs)

    def _numpy(self, tensor: Tensor, *, force: bool = False) -> Any:
        if self.machine.device_of(tensor) is not None:
            if not force:
                raise TypeError(
                    f"can't convert {self.device_of(tensor)} device type tensor to numpy. "
                    "Use Tensor.cpu() to copy the tensor to host memory first."
                )
            tensor = self._to(tensor.detach(), "cpu")
        if block := self.machine.block_of(tensor):
            self.engine.expose(tensor, block)
        return self._read(Tensor.numpy, tensor, force=force)

    def _array(self, tensor: Tensor, dtype: Any = None) -> Any:
        array = self._numpy(tensor)
        return array if dtype is None else array.astype(dtype, copy=False)

    def _repr(self, tensor: Tensor, **options: Any) -> str:
        text = self._read(Tensor.__repr__, tensor, **options)
        device = self.machine.device_of(tensor)
        return text if device is None else f"{text[:-1]}, device='cuda:{device}')"

    def _deepcopy(self, tensor: Tensor, memo: dict[int, Any]) -> Tensor:
        machine, device = self.machine, self.machine.device_of(tensor)
        if device is None:
            return self._read(Tensor.__deepcopy__, tensor, memo)
        with unobserved():
            result = tensor.__deepcopy__(memo)
        for copied in (result, result.grad):
            if copied is not None and machine.block_of(copied) is None:
                machine.allocate(copied, device)
        machine.run(machine.thread.lanes[device], machine.accesses([tensor], [result]))
        return result


def _device(place: int | None) -> torch.device:
    return _CPU if place is None else torch.device("cuda", place)
