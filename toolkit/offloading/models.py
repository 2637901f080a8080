"""Puts offloaded tensors in the place of a model's weights, and takes them out again."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fxpasses.devices import device_named, with_index
from fxpasses.passes.inductor.weights import expect_fetches
from fxpasses.passes.infra.options import byte_count
from fxpasses.runtime import weights
from fxpasses.runtime.weight_queue import Weight, WeightQueue

from . import pinning
from .planning import Plan, Slot, plan, slots_of
from .torch_gradients import keep_loaded_state_on_the_host, send_gradient_to_the_host
from .torch_subclasses import like, parts_of, with_parts_mapped
from .torch_tensor import OffloadedTensor

Model = TypeVar("Model", bound=nn.Module)
# The rest of the free memory is left for activations and caches.
_DEFAULT_SHARE_OF_FREE_MEMORY = 0.7
_ATTRIBUTE = "_fxpasses_offload"


def offload(
    model: Model,
    max_weight_bytes: int | str | None = None,
    max_pinned_bytes: int | str | None = None,
    device: torch.device | str | int = "cuda",
) -> Model:
    """Makes the model run on `device`, with at most `max_weight_bytes` of its weights there. Gives it back.

    The others stay on the host, pinned up to `max_pinned_bytes`, and each is uploaded beside the work before
    its use. Left out, the budget is 70% of the free memory. The model may then be compiled, or not.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"offload takes an nn.Module, such as a pipeline's unet, not a {type(model).__name__}"
        )
    _refuse_what_cannot_move(model)
    pin_limit = (
        pinning.default_limit()
        if max_pinned_bytes is None
        else byte_count(max_pinned_bytes, "max_pinned_bytes")
    )
    budget = None if max_weight_bytes is None else byte_count(max_weight_bytes, "max_weight_bytes")
    gpu = _gpu_named(device)
    if budget is not None:
        plan(slots_of(model), budget)  # so that a refusal leaves the model as it is
    restore(model)
    with torch.inference_mode(False), torch.no_grad():
        try:
            _move(
                model, plan(slots_of(model), _free_share(gpu) if budget is None else budget), gpu, pin_limit
            )
        except BaseException:
            restore(model)
            raise
    return model


def restore(model: Model) -> Model:
    """Undoes `offload`: the model is a plain one on the host again."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"restore takes an nn.Module, not a {type(model).__name__}")
    roots = [module for module in model.modules() if isinstance(vars(module).get(_ATTRIBUTE), _Offload)]
    for root in roots:
        vars(root).pop(_ATTRIBUTE).end()
    is_a_part = not roots and any(_is_offloaded(slot.tensor) for slot in slots_of(model))
    for module in [model] if is_a_part else roots:
        with torch.inference_mode(False), torch.no_grad():
            _replace_weights(module, _on_the_host)
        _remove_hooks(module)
    return model


class _Offload:
    """Lives as long as the model. It is the first of its attributes, so `copy.deepcopy` comes to it first."""

    def __init__(self, model: nn.Module, queue: WeightQueue, pins: pinning.Pins) -> None:
        self._model = weakref.ref(model)
        self.end = weakref.finalize(self, _end, queue, pins)
        self.end.atexit = False

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """Tells the copy in progress what to use for each weight and hook, so that it comes out plain."""
        if (model := self._model()) is None:
            return
        for slot in slots_of(model):
            if id(slot.tensor) not in memo:
                data = with_parts_mapped(
                    slot.tensor, lambda part: _host_side(part).detach().to("cpu", copy=True)
                )
                memo[id(slot.tensor)] = like(slot.tensor, data)
        for hooks in (module._state_dict_hooks for module in model.modules()):
            if any(isinstance(hook, _GiveHostTensors) for hook in hooks.values()):
                others = [pair for pair in hooks.items() if not isinstance(pair[1], _GiveHostTensors)]
                memo[id(hooks)] = OrderedDict(others)

    def __reduce__(self) -> Any:
        return type(None), ()


def _end(queue: WeightQueue, pins: pinning.Pins) -> None:
    weights.dismiss(queue)
    pins.release()


def _move(model: nn.Module, planned: Plan, gpu: torch.device, pin_limit: int) -> None:
    pins, streamed = pinning.Pins(pin_limit, gpu), list[Weight]()
    queue = WeightQueue(gpu, planned.window)
    state, attributes = _Offload(model, queue, pins), vars(model)
    attributes.pop(_ATTRIBUTE, None)
    model.__dict__ = {_ATTRIBUTE: state, **attributes}

    def placed(part: torch.Tensor) -> torch.Tensor:
        if id(part) in planned.resident:
            return part.detach().to(gpu)
        is_cached, host = id(part) in planned.cached, part.detach().cpu()
        host = host if len(weights.span_of(host)) == host.numel() else host.contiguous()
        host = host if is_cached else pins.pinned_if_possible(host)
        weights.enrol(queue, weight := Weight(weights.span_of(host), is_cached))
        if is_cached:
            weight.cached_on(gpu)
        elif id(part) not in planned.tables:
            streamed.append(weight)
        return OffloadedTensor(host, gpu)

    expect_fetches()
    _replace_weights(model, placed)
    queue.expect(streamed)
    for weight in model.parameters():
        if isinstance(weight, OffloadedTensor) and weight.requires_grad:
            keep_loaded_state_on_the_host()
            weight.register_post_accumulate_grad_hook(send_gradient_to_the_host)
    for module in {slot.module for slot in slots_of(model) if _is_offloaded(slot.tensor)}:
        module.register_state_dict_post_hook(_GiveHostTensors(state))


def _replace_weights(model: nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """One at a time, so that each old tensor is freed before the next is copied. Tied weights stay tied."""
    holders: dict[int, list[Slot]] = {}
    for slot in slots_of(model):
        holders.setdefault(id(slot.tensor), []).append(slot)
    for key in list(holders):
        slots = holders.pop(key)
        old = slots[0].tensor
        data = with_parts_mapped(old, function)
        gradient, old.grad = old.grad, None
        new: torch.Tensor
        if type(old) is nn.Parameter and type(data) is torch.Tensor:
            # As `Module.to` does, so that an optimizer keeps its hold on it.
            new, old.data = old, data
        else:
            new = like(old, data)
        new.grad = None if gradient is None else _host_side(gradient).to(new.device)
        for slot in slots:
            setattr(slot.module, slot.name, new)


def _host_side(part: torch.Tensor) -> torch.Tensor:
    return part.host if isinstance(part, OffloadedTensor) else part


def _on_the_host(part: torch.Tensor) -> torch.Tensor:
    return _host_side(part).detach().cpu()


def _is_offloaded(tensor: torch.Tensor) -> bool:
    return any(isinstance(part, OffloadedTensor) for part in parts_of(tensor))


class _GiveHostTensors:
    """A hook for `state_dict`. It also keeps the queue going for a submodule that outlives its model."""

    def __init__(self, offload: _Offload | None = None) -> None:
        self._offload = offload

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        for name, weight in (*module._parameters.items(), *module._buffers.items()):
            # With `keep_vars`, the caller has asked for the weight itself.
            if (
                state.get(prefix + name, weight) is not weight
                and weight is not None
                and _is_offloaded(weight)
            ):
                state[prefix + name] = with_parts_mapped(weight, _on_the_host)

    def __reduce__(self) -> Any:
        return type(self), ()


def _remove_hooks(model: nn.Module) -> None:
    for hooks in (module._state_dict_hooks for module in model.modules()):
        for key in [key for key, hook in hooks.items() if isinstance(hook, _GiveHostTensors)]:
            del hooks[key]


def _refuse_what_cannot_move(model: nn.Module) -> None:
    for path, module in model.named_modules():
        where = f"the module {path}" if path else "the model"
        if hasattr(module, "_hf_hook"):
            raise ValueError(f"{where} has accelerate's hooks. Load it with no device_map, or remove them")
        if "group_offloading" in getattr(getattr(module, "_diffusers_hook", None), "hooks", ()):
            raise ValueError(f"{where} has diffusers' group offloading. Use that or fxpasses.offload")
    for slot in slots_of(model):
        for part in parts_of(slot.tensor):
            is_plain = type(part) in (torch.Tensor, nn.Parameter, OffloadedTensor) and not part.is_quantized
            if part.is_meta or not is_plain or part.layout != torch.strided:
                kind = (
                    "is on the meta device" if part.is_meta else f"is a {part.layout} {type(part).__name__}"
                )
                raise ValueError(
                    f"{f'{slot.path}.{slot.name}'.lstrip('.')} {kind}, so it cannot be offloaded"
                )


def _gpu_named(device: torch.device | str | int) -> torch.device:
    if (named := device_named(device)).type != "cuda":
        raise ValueError(f"device must be the GPU that the model is to run on, not {device!r}")
    if not torch.cuda.is_available():
        raise RuntimeError(
            "offload needs a CUDA device. With none, run the program under `fxpasses simulate`"
        )
    return with_index(named)


def _free_share(gpu: torch.device) -> int:
    unused = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return int((torch.cuda.mem_get_info(gpu)[0] + unused) * _DEFAULT_SHARE_OF_FREE_MEMORY)
