"""Keeps a model under its budget while `to`, `half`, `cpu` or `load_state_dict` replace its weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fxpasses.devices import with_index
from fxpasses.runtime import access, moves
from fxpasses.runtime.block import SMALL_BYTES, Block, block_of, lent
from fxpasses.runtime.budget import LEAST_BYTES, Role
from fxpasses.runtime.cache.device_cache import cache_of
from fxpasses.runtime.device import device_of
from fxpasses.runtime.planning.items import Home
from fxpasses.runtime.torch_storages import storage_of

from . import loads
from .inventory import have_guards_look_again, own_tensors, tensors_in
from .membership import offloader_of
from .offloader import Offloader
from .placing import carrying
from .tensor import copies
from .tensor.companions import has_a_class_of_its_own, with_companions
from .tensor.torch_identity import (
    gain_class,
    is_offloaded,
    is_ordinary,
    making_data_for,
    only_comparing_addresses,
    plain_alias,
)
from .tensor.torch_packed import PackedWeight, converted
from .tensor.torch_subclasses import with_parts_mapped
from .tensor.torch_traced import is_transforming
from .torch_intake import Intake

Function = Callable[[torch.Tensor], torch.Tensor]


def _block(tensor: torch.Tensor) -> Block | None:
    return block_of(tensor) if not nn.parameter.is_lazy(tensor) and is_ordinary(tensor) else None


def _has_weights_on_the_host(offloader: Offloader) -> bool:
    return bool(offloader.budget.shares.window or offloader.budget.shares.scratch)


class _Conversion:
    """Stands in for the function that `Module._apply` calls on each tensor.

    A model that is being loaded has no offloader yet.
    """

    def __init__(
        self, function: Function, offloader: Offloader | None, arrive: Function | None, is_whole: bool
    ) -> None:
        self._function, self._offloader, self._arrive, self._is_whole = function, offloader, arrive, is_whole
        # The ids of the parameters and gradients, which keep their identity and get the result as their data.
        self._keep_identity: set[int] = set()

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        source = _block(tensor)
        is_arriving = self._arrive is not None and not nn.parameter.is_lazy(tensor)
        arrived = self._arrive(tensor) if is_arriving else tensor  # type: ignore[misc]
        if isinstance(arrived, PackedWeight):
            like = self._function(torch.empty(0, dtype=arrived.dtype, device=arrived.device))
            return converted(arrived, like.device, like.dtype)
        moves_itself = is_arriving and _moves_itself(arrived)
        result = self._function(arrived)
        if moves_itself and result is not tensor:
            # torch keeps the old object and takes only the data, which would leave the scales behind.
            vars(tensor).update({name: each for name, each in vars(result).items() if torch.is_tensor(each)})
        if source and result is not tensor and is_ordinary(result):
            if self._may_have_to_leave(result):
                copies.adopt_result(result, source)
            copies.hand_over(source, result)
        # Given a subclass, torch would put a new parameter in the old one's place, without its hooks.
        return plain_alias(result) if is_offloaded(result) and id(tensor) in self._keep_identity else result

    def _may_have_to_leave(self, result: torch.Tensor) -> bool:
        """For the cast of a plain weight. A bias stays in any case, and should push out no matrix's cast."""
        if self._offloader and _has_weights_on_the_host(self._offloader):
            return result.nbytes > SMALL_BYTES
        return self._is_whole

    def apply_to(
        self, module: nn.Module, apply: Callable[..., nn.Module], *args: Any, **kwargs: Any
    ) -> nn.Module:
        self._keep_identity.update(
            id(each) for each in _parameters_and_gradients(module) if is_ordinary(each)
        )
        try:
            return apply(module, self, *args, **kwargs)
        finally:
            for tensor in _parameters_and_gradients(module):
                if (block := _block(tensor)) and block.streams is not None:
                    gain_class(tensor)
            if self._offloader:
                arm_weights_of(module, self._offloader)


def arm_weights_of(module: nn.Module, offloader: Offloader) -> None:
    """For a module whose own weights may have just been replaced."""
    for tensor in own_tensors(module).values():
        copies.arm(tensor, offloader.device, offloader.budget)
    have_guards_look_again(module)


def _parameters_and_gradients(module: nn.Module) -> list[torch.Tensor]:
    parameters = [
        each for each in module._parameters.values() if each is not None and not nn.parameter.is_lazy(each)
    ]
    return [*parameters, *(each.grad for each in parameters if each.is_leaf and each.grad is not None)]


def convert(
    apply: Callable[..., nn.Module], module: nn.Module, function: Function, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for `Module._apply`, through which `to`, `cpu`, `half` and their like all go."""
    if isinstance(function, _Conversion):
        return function.apply_to(module, apply, *args, **kwargs)
    if (offloader := offloader_of(module)) is None:
        if loads.note(module):
            return _Conversion(function, None, None, False).apply_to(module, apply, *args, **kwargs)
        return apply(module, function, *args, **kwargs)
    with offloader.changing() as is_outermost:
        is_whole = is_outermost and offloader.is_a_whole_model(module)
        target = function(torch.empty(0, device="cpu")).device if is_whole else None
    is_to_a_gpu = target is not None and target.type == "cuda"
    if is_to_a_gpu and with_index(target) != offloader.device.torch_device:  # type: ignore[arg-type]
        offloader = _on_another_gpu(module, offloader, with_index(target))  # type: ignore[arg-type]
    with ExitStack() as stack:
        arrive = stack.enter_context(_arrivals(offloader, [module])) if is_to_a_gpu else None
        stack.enter_context(offloader.changing())
        result = _Conversion(function, offloader, arrive, is_whole).apply_to(module, apply, *args, **kwargs)
    offloader.budget.outdate("some weights have been converted")
    if is_whole:
        _finish(module, offloader)
    return result


def move_in(offloader: Offloader, models: Sequence[nn.Module]) -> None:
    """Does what `cuda` does to each model, with one plan for them all."""
    gpu = offloader.device.torch_device
    with _arrivals(offloader, models) as arrive, offloader.changing():
        for model in models:
            model._apply(_Conversion(lambda tensor: tensor.cuda(gpu), offloader, arrive, is_whole=True))
    offloader.place(is_asked=True)


def _finish(model: nn.Module, offloader: Offloader) -> None:
    offloader.awaits_arrival = False
    if any(part.is_cuda for part in tensors_in(model)):
        offloader.place(is_asked=True)
        return
    # The models that share the budget may be about to follow, so they wait for their next call.
    if (device := offloader.device).cache:
        with device.lock:
            cache_of(device).drop_uploads(offloader.budget)
    device.runtime.host.slabs.release_empty(even_spare=True)


def _on_another_gpu(model: nn.Module, old: Offloader, gpu: torch.device) -> Offloader:
    """There the model has the same limits to itself."""
    nn.Module.cpu(model)
    offloader = Offloader(device_of(gpu), *old.limits)
    offloader.add(model, old.name_of(model) or "")
    return offloader


@contextmanager
def _arrivals(offloader: Offloader, models: Sequence[nn.Module]) -> Iterator[Function]:
    """Plans for models that come from the CPU. Yields a function that takes each weight with no room to its
    home in host memory, and leaves the others as they are.
    """
    device, budget = offloader.device, offloader.budget
    if any(_moves_itself(each) for model in models for each in model.parameters()):
        with Intake(lambda gpu: budget if gpu == device.torch_device else None):
            yield lambda tensor: tensor
        return
    homes = {
        entry: home
        for entry, home in offloader.place(is_asked=True, arriving=models).items()
        if home != Home("gpu")
    }
    by_key = {_key(entry.tensors[0]): (home, Role.WEIGHT) for entry, home in homes.items()}
    by_key |= {
        _key(gradient): (Home(home.place), Role.GRADIENT)
        for entry, home in homes.items()
        if (gradient := entry.tensors[0].grad) is not None and home.place != "gpu"
    }
    with carrying(homes, device) as advance:
        # So that each original is freed once it is copied.
        homes.clear()

        def arrive(part: torch.Tensor) -> torch.Tensor:
            if not part.is_cpu or _key(part) not in by_key:
                return part
            home, role = by_key[_key(part)]
            with device.lock, making_data_for(part):
                arrived = gain_class(moves.from_the_cpu(plain_alias(part), device, budget, role, home))
            advance(part.nbytes)
            return arrived

        def arrive_whole(tensor: torch.Tensor) -> torch.Tensor:
            gpu = device.torch_device
            # A quantized weight from our checkpoint says that it is on the GPU, while its parts are not.
            if tensor.is_cuda:
                return with_parts_mapped(tensor, lambda part: arrive(part).to(gpu), lambda part: part)
            return with_parts_mapped(tensor, arrive, lambda part: part.to(gpu))

        yield arrive_whole


def _moves_itself(weight: torch.Tensor) -> bool:
    """Whether its class has more to do on the way to the GPU, such as bringing its scales or quantizing."""
    return weight.is_cpu and type(weight).to is not torch.Tensor.to and has_a_class_of_its_own(weight)


def _key(tensor: torch.Tensor) -> tuple[int, int]:
    """With the address, since the id of a tensor that has been freed may be another's by now."""
    return id(tensor), storage_of(tensor).data_ptr() if tensor.layout == torch.strided else 0


def load(load_state_dict: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Module.load_state_dict`, whose writes to plain weights keep no address."""
    modules = list(model.modules())
    loads.note(model)
    if not (offloaders := set(filter(None, map(offloader_of, modules)))):
        return load_state_dict(model, *args, **kwargs)
    # A hook of the program's might keep one.
    has_hooks = any(each._load_state_dict_pre_hooks or each._load_state_dict_post_hooks for each in modules)
    plain = [] if has_hooks else [each for each in tensors_in(model) if not is_offloaded(each)]
    with lent([*filter(None, map(_block, plain))]):
        result = load_state_dict(model, *args, **kwargs)
    # With `assign=True`, the CPU tensors that an offloaded model has saved become its weights.
    for offloader in filter(_has_weights_on_the_host, offloaders):
        places = {part.device.type for part in tensors_in(model)}
        if "cpu" in places and offloader.budget.why_outdated:
            offloader.awaits_arrival = True
            if "cuda" in places:
                offloader.arrive()
    return result


def note_replacement(module: nn.Module, name: str, value: torch.Tensor | nn.Module | None) -> None:
    """Hears of each parameter, buffer and submodule that is set on any module.

    A quantizer replaces one weight after another, which together may not fit on the GPU.
    """
    if value is not None:
        loads.note(module)
    if torch.compiler.is_compiling() or (offloader := offloader_of(module)) is None or is_transforming():
        return
    if isinstance(value, nn.Module):
        for each in value.modules():
            arm_weights_of(each, offloader)
    elif value is not None and not nn.parameter.is_lazy(value):
        if not isinstance(value, nn.Parameter) and _changes_nothing(module._buffers.get(name), value):
            return
        for part in with_companions(value) if _has_weights_on_the_host(offloader) else ():
            copies.adopt(part, offloader.device, offloader.budget)
        copies.arm(value, offloader.device, offloader.budget)
    offloader.budget.outdate(f"{name} has been set")


def join_weights(flatten_parameters: Callable[[nn.RNNBase], None], module: nn.RNNBase) -> None:
    """Stands in for `flatten_parameters`, in which cuDNN copies an RNN's weights into one new storage."""
    if (offloader := offloader_of(module)) is None:
        return flatten_parameters(module)
    blocks = {_block(each) for each in module._flat_weights if isinstance(each, torch.Tensor)}
    # Programs call it in each step, and it would copy them again.
    if len(blocks) != 1 or None in blocks:
        with only_comparing_addresses():
            flatten_parameters(module)
        arm_weights_of(module, offloader)
        offloader.budget.outdate("cuDNN has joined some weights")


def prepare_for_cudnn(update_flat_weights: Callable[[nn.RNNBase], None], module: nn.RNNBase) -> None:
    """Begins an RNN's forward. cuDNN looks for the joined weights by their addresses."""
    update_flat_weights(module)
    for weight in filter(is_offloaded, module._flat_weights) if torch.backends.cudnn.enabled else ():
        if (block := block_of(weight)) and not block.store.is_addressable:  # type: ignore[arg-type]
            access.give_out(block)


def _changes_nothing(old: torch.Tensor | None, new: torch.Tensor) -> bool:
    """Some modules replace a small buffer in each call."""
    if type(new) is not torch.Tensor or new.layout != torch.strided:
        return False
    is_alike = type(old) is torch.Tensor and (old.shape, old.dtype, old.device) == (
        new.shape,
        new.dtype,
        new.device,
    )
    return new.nbytes < (SMALL_BYTES if is_alike else LEAST_BYTES)
