"""Keeps a model under its budget, whatever is done to it, through hooks on its modules."""

import copy
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from fxpasses.devices import with_index
from fxpasses.passes.inductor.patches import key_caches_on_our_source
from fxpasses.runtime import following
from fxpasses.runtime.compression_choice import Compression
from fxpasses.runtime.pool import pool_of
from fxpasses.runtime.residency import Part
from fxpasses.runtime.streams import is_capturing
from fxpasses.runtime.torch_storages import is_in_backward, tensor_count
from fxpasses.runtime.weights import Budget, Weight, weight_of

from . import moving, optimizer_state, placing
from .arranging import list_parts
from .carrying import arrivals
from .compressing import tokens_in
from .inventory import SMALL_BYTES, is_ordinary, refuse_sharded, slots_of, tensors_in
from .operands import values_in
from .pipelines import entry_points, parts_in, together
from .torch_ddp import keep_buckets_in_the_budget
from .torch_higher_order import mend_older_torch
from .torch_identity import change_class, is_offloaded, making_data_for
from .torch_subclasses import parts_of
from .torch_tensor import OffloadedTensor, hidden_from_dynamo, watch_data_assignments
from .torch_traced import is_transforming

Conversion = Callable[[torch.Tensor], torch.Tensor]
# The rest of the free memory is left for activations and caches.
_DEFAULT_SHARE_OF_FREE_MEMORY = 0.7


def default_limit(device: torch.device, held_bytes: int = 0) -> int:
    """`held_bytes` are those that the model has on the GPU already."""
    free = pool_of(device).runtime.driver.free_bytes(device)
    return int((free + held_bytes) * _DEFAULT_SHARE_OF_FREE_MEMORY)


def keeper_of(module: nn.Module) -> "Keeper | None":
    """That of the offloaded model which the module is, or holds weights of."""
    return getattr(vars(module).get("_apply"), "keeper", None)


class Keeper:
    """The modules hold it, and it holds none of them, so that a model is freed as soon as it is dropped.

    The keepers of several models may share a budget. Each watches its own model, and places them all.
    """

    def __init__(
        self,
        model: nn.Module | None,
        budget: Budget,
        device: torch.device,
        is_a_copy: bool = False,
        name: str = "",
    ) -> None:
        self._model = (lambda: None) if model is None else weakref.ref(model)
        self.budget, self.device, self.name = budget, device, name
        budget.keeper_references[:] = map(weakref.ref, [*budget.keepers, self])
        # Its budget must still be held against the room that the original has left.
        self._is_a_copy = is_a_copy
        # Its weights are CPU tensors only because a file holds them so.
        self.awaits_arrival = False
        self._is_converting = False
        # While its model comes from the CPU: takes each weight that has no room to host memory.
        self._arrive_one: Conversion | None = None
        self._sharers = 1
        # The part that each module with our hook belongs to, if the budget has several.
        self._parts: weakref.WeakKeyDictionary[nn.Module, Part] = weakref.WeakKeyDictionary()
        self._has_just_checked = False
        self._modules: list[weakref.ref[nn.Module]] = []
        self._marks: list[int] | None = None
        self._trainable_count = 0
        # Where the weights that have a cache of experts are.
        self._stacks: list[tuple[weakref.ref[nn.Module], str]] = []
        # The storages that could not leave the GPU, each with the number of its views.
        self._stuck: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []
        _install_global_hooks()

    @property
    def model(self) -> nn.Module | None:
        return self._model()

    def __reduce__(self) -> Any:
        return Keeper, (self.model, self.budget, self.device, True, self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Keeper":
        """The copy of a submodule has no model, until an offloaded one takes it in."""
        return Keeper(
            memo.get(id(self.model)), copy.deepcopy(self.budget, memo), self.device, True, self.name
        )

    def attach(self, model: nn.Module) -> None:
        self.detach(model)
        vars(model)["_apply"] = Apply(model, self)
        model.register_load_state_dict_post_hook(self.after_loading)
        for module in dict.fromkeys(
            [model, *(each for part in parts_in(model) for each in entry_points(part))]
        ):
            module.register_forward_pre_hook(self.before_forward, with_kwargs=True)

    @staticmethod
    def detach(model: nn.Module) -> None:
        """Takes every keeper's hooks off the model and its submodules."""
        for module in model.modules():
            if keeper := keeper_of(module):
                del vars(module)["_apply"]
                if keeper.model is module:
                    keeper._model = lambda: None
            for hooks in (module._forward_pre_hooks, module._load_state_dict_post_hooks):
                for key, hook in list(hooks.items()):
                    if isinstance(getattr(hook, "__self__", None), Keeper):
                        del hooks[key]
                        module._forward_pre_hooks_with_kwargs.pop(key, None)

    @hidden_from_dynamo
    def before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        may_arrive = not torch.compiler.is_dynamo_compiling() and self.awaits_arrival
        if may_arrive and any(tensor.is_cuda for tensor in values_in(torch.Tensor, (args, kwargs))):
            self._arrive()
        if torch.compiler.is_dynamo_compiling():
            return self.place_if_changed(torch.is_grad_enabled())
        if self.budget.compression:
            self._note_size_of_call(self.budget.compression, module, tokens_in(args, kwargs))
        # A part that the whole model has called need not look again, which would hold up the first upload.
        if module is self.model or not self._has_just_checked:
            self.place_if_changed(torch.is_grad_enabled())
        self._has_just_checked = module is self.model
        residency = self.budget.residency
        if residency.activations and residency.room and (part := self._parts.get(module)):
            input_bytes = sum(
                each.numel() * each.itemsize for each in values_in(torch.Tensor, (args, kwargs))
            )
            with (pool := pool_of(self.device)).lock:
                following.start_call(part, self.budget, pool, input_bytes)
        for owner, name in self._stacks:
            _look_for_a_write(getattr(owner(), name, None))

    def _note_size_of_call(self, compression: Compression, module: nn.Module, tokens: int) -> None:
        parts = self.budget.residency.parts
        is_the_work = module in parts and parts[module].is_hot if parts else module is self.model
        if is_the_work and compression.wants_a_change(tokens):
            start, self.budget.is_outdated = time.monotonic(), True
            self.place_if_changed()
            compression.change_seconds = time.monotonic() - start

    def after_loading(self, model: nn.Module, incompatible_keys: Any) -> None:
        """With `assign=True`, the CPU tensors that an offloaded model has saved become its weights."""
        parts = tensors_in(model)
        was_offloaded = self._marks is not None and (self.budget.window or self.budget.scratch)
        if was_offloaded and any(part.is_cpu for part in parts):
            self.awaits_arrival = True
            if any(part.is_cuda for part in parts):
                self._arrive()

    def _arrive(self) -> None:
        if (model := self.model) is not None:
            nn.Module.cuda(model, self.device)

    @torch.compiler.assume_constant_result
    @hidden_from_dynamo
    def place_if_changed(self, may_train: bool | None = None) -> None:
        """Dynamo calls this as it traces, and leaves it out of the graph. A call tells if it `may_train`."""
        budget, keepers = self.budget, self.budget.keepers
        if self.model is None or any(keeper._is_converting for keeper in keepers):
            return
        if may_train is not None:
            self._note_call(may_train)
        if budget.residency.room and is_capturing(self.device):
            with pool_of(self.device).lock, torch.no_grad():
                placing.keep_what_is_retained(self._all_models(), self.device, budget)
        if (
            self._current_marks() == self._marks
            and len(keepers) == self._sharers
            and budget.least_window <= budget.window
            and not budget.is_outdated
            and not self._is_any_unstuck()
        ):
            return
        refuse_sharded(models := self._all_models())
        # `functional_call` puts the caller's own tensors in the model for the length of a call.
        are_own = all(
            each is None or isinstance(each, nn.Parameter)
            for m in models.modules()
            for each in m._parameters.values()
        )
        if are_own and not (is_transforming() or is_in_backward() or is_capturing(self.device)):
            self.place()

    def _all_models(self) -> nn.Module:
        return together((keeper.name, keeper.model) for keeper in self.budget.keepers)

    def _note_call(self, may_train: bool) -> None:
        budget = self.budget
        if budget.may_train != (may_train or budget.is_training):
            budget.may_train = not budget.may_train
            # It matters only if the budget holds all the weights, but not their training.
            budget.is_outdated |= budget.is_tight and not budget.window
        # Not for fewer, since a GAN freezes and unfreezes its halves in every step.
        if may_train and self._count_trainable() > self._trainable_count:
            budget.is_outdated = True

    def _count_trainable(self) -> int:
        modules = (module for reference in self._modules if (module := reference()) is not None)
        return sum(
            each is not None and each.requires_grad for m in modules for each in m._parameters.values()
        )

    def _current_marks(self) -> list[int]:
        """Numbers that change whenever a new placement might differ, and are quick to gather."""
        marks: list[int] = []
        for reference in self._modules:
            if (module := reference()) is not None:
                marks += map(id, module._modules.values())
                for tensors in (module._parameters, module._buffers):
                    if tensors:
                        marks += map(_mark, tensors.values())
        return marks

    def _is_any_unstuck(self) -> bool:
        return any(
            (storage := each()) is not None and tensor_count(storage) < count for each, count in self._stuck
        )

    def place(self, *, takes_over: bool = False, arriving: Sequence[nn.Module] = ()) -> placing.Placed:
        """Places all the models of the budget. The arguments are those of `placing.place`."""
        budget, keepers = self.budget, self.budget.keepers
        with pool_of(self.device).lock, torch.no_grad():
            self._fit_a_copy()
            named = (parts_in(keeper.model, keeper.name).items() for keeper in keepers)
            list_parts(budget, dict(itertools.chain.from_iterable(named)))
            placed = placing.place(
                self._all_models(), self.device, budget, takes_over=takes_over, arriving=arriving
            )
            storages = [moving.storage_of(entry.tensors[0]) for entry in placed.stuck]
            stuck = [(weakref.ref(storage), tensor_count(storage)) for storage in storages]
            budget.least_window = 0 if budget.residency.room else min(budget.least_window, budget.window)
            for keeper in keepers:
                keeper._stuck, keeper._sharers = stuck, len(keepers)
                keeper._note_placement(keeper.model)
        return placed

    def _note_placement(self, model: nn.Module) -> None:
        self._stacks = []
        for slot in slots_of(model):
            if is_offloaded(slot.tensor) and (weight := weight_of(slot.tensor)) and weight.cache:
                self._stacks.append((weakref.ref(slot.module), slot.name))
            if any(map(is_offloaded, parts_of(slot.tensor))):
                other = keeper_of(slot.module)
                if other is None or other.model is None:
                    vars(slot.module)["_apply"] = Apply(slot.module, self)
        parts = self.budget.residency.parts
        self._parts.update(
            {each: parts[top] for top in parts_in(model) if top in parts for each in entry_points(top)}
        )
        self._modules = list(map(weakref.ref, model.modules()))
        self._marks, self._trainable_count = self._current_marks(), self._count_trainable()

    @contextmanager
    def arrival_of(self, keepers: Sequence["Keeper"], *, takes_over: bool = False) -> Iterator[None]:
        """For a block that moves these keepers' models to the GPU, for all of which one plan is made."""
        models = [model for keeper in keepers if (model := keeper.model) is not None]
        awaited = self.place(takes_over=takes_over, arriving=models).awaited
        with arrivals(awaited, self.device, self.budget) as arrive, ExitStack() as stack:
            for keeper in keepers:
                keeper._arrive_one = arrive
                stack.callback(setattr, keeper, "_arrive_one", None)
            yield
        self.place()

    def _fit_a_copy(self) -> None:
        if self._is_a_copy:
            parts = tensors_in(self._all_models())
            held = sum(
                part.nbytes for part in parts if part.is_cuda and is_ordinary(part) and not is_offloaded(part)
            )
            self.budget.limit = min(
                self.budget.limit, max(default_limit(self.device, held), self.budget.window)
            )
            for keeper in self.budget.keepers:
                keeper._is_a_copy = False

    def tensors_over(self, weight: Weight) -> list[torch.Tensor]:
        parts = [] if (model := self.model) is None else tensors_in(model)
        return [part for part in parts if is_ordinary(part) and weight_of(part) is weight]

    def convert(self, module: nn.Module, function: Conversion, *args: Any, **kwargs: Any) -> nn.Module:
        """`Module._apply`, through which `to`, `cpu`, `half` and their like all go."""
        apply = functools.partial(type(module)._apply, module)
        if self._is_converting:
            return apply(function, *args, **kwargs)
        pool_of(self.device).finish_updates()
        is_whole, target = module is self.model, function(torch.empty(0, device="cpu")).device
        is_to_the_gpu = is_whole and target.type == "cuda"
        if is_to_the_gpu and with_index(target) != self.device:
            with self._converting():
                apply(functools.partial(self._converted, torch.Tensor.cpu, None))
            self._go_to(with_index(target))
        is_planned = self._arrive_one is not None
        with (
            self.arrival_of([self]) if is_to_the_gpu and not is_planned else nullcontext(),
            self._converting(),
        ):
            result = apply(functools.partial(self._converted, function, self._arrive_one), *args, **kwargs)
        if is_whole:
            self.awaits_arrival = False
            if target.type == "cpu" and not any(part.is_cuda for part in tensors_in(module)):
                # The models that share the budget may be about to follow, so they wait for their next call.
                pool_of(self.device).reset_uploads()
                self.budget.spare.clear()
                self.budget.is_outdated = True
            elif not is_to_the_gpu:
                self.place()
        return result

    @contextmanager
    def _converting(self) -> Iterator[None]:
        self._is_converting = True
        try:
            yield
        finally:
            self._is_converting = False

    def _go_to(self, device: torch.device) -> None:
        """On another GPU, the model has the budget to itself."""
        old, self.device, self.budget = self.budget, device, copy.copy(self.budget)
        old.keeper_references[:] = (weakref.ref(each) for each in old.keepers if each is not self)
        self.budget.keeper_references.append(weakref.ref(self))

    def _converted(
        self, function: Conversion, arrive: Conversion | None, tensor: torch.Tensor
    ) -> torch.Tensor:
        """Given a subclass, torch would put a new parameter in the old one's place, without its hooks."""
        result = function(tensor if arrive is None or nn.parameter.is_lazy(tensor) else arrive(tensor))
        if result is not tensor and is_ordinary(result) and result.device == self.device and tensor.is_cuda:
            # A bias stays in any case. Counted, it would push out its matrix's cast, or be pushed out by it.
            is_a_bias = self.budget.window and not is_offloaded(tensor) and result.nbytes <= SMALL_BYTES
            if not is_a_bias:
                moving.adopt(result, self.budget, OffloadedTensor)
        if not is_offloaded(result) or not is_ordinary(tensor):
            return result
        if isinstance(tensor, nn.Parameter):
            if not is_offloaded(tensor):
                if (gradient := tensor.grad) is not None and is_ordinary(gradient) and gradient.is_cpu:
                    tensor.grad = None
                    change_class(gradient, OffloadedTensor, gradient.detach())
                    tensor.grad = gradient
                change_class(tensor, OffloadedTensor, tensor.detach())
            return result.plain  # type: ignore[attr-defined]
        return result


def _look_for_a_write(stack: Any) -> None:
    """Native code announces one by raising the tensor's version."""
    if is_offloaded(stack) and not stack.is_inference() and (weight := weight_of(stack)) and weight.cache:
        if weight.version != stack._version:
            weight.cache.forget()
        weight.version = stack._version


def _mark(tensor: torch.Tensor | None) -> int:
    if isinstance(tensor, OffloadedTensor):
        return moving.storage_of(tensor)._cdata
    if type(tensor) is nn.Parameter or type(tensor) is torch.Tensor:
        return tensor.numel() * tensor.itemsize * tensor.is_cuda
    return id(tensor)


class Apply:
    """Stands in for a module's `_apply`. Unpickled, it takes the module's weights back to host memory."""

    def __init__(self, module: nn.Module, keeper: Keeper) -> None:
        self._module, self.keeper = weakref.ref(module), keeper

    def __call__(self, function: Conversion, *args: Any, **kwargs: Any) -> nn.Module:
        module = self._module()
        assert module is not None
        return self.keeper.convert(module, function, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Apply":
        return Apply(copy.deepcopy(self._module(), memo), copy.deepcopy(self.keeper, memo))  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        module = self._module()
        assert module is not None
        own = (each for each in (*module._parameters.values(), *module._buffers.values()) if each is not None)
        offloaded = [part for tensor in own for part in parts_of(tensor) if is_offloaded(part)]
        # It goes where `map_location` would have sent the weights, had they been saved as a GPU's.
        marker = torch.tensor(_MARKER, device=self.keeper.device) if offloaded else None
        return _unpickled, (module, self.keeper, offloaded, marker)


_MARKER = [0x66787061_73736573, 0x6F66666C_6F616421]


def _unpickled(
    module: nn.Module, keeper: Keeper, weights: list[torch.Tensor], marker: torch.Tensor | None
) -> Apply:
    if marker is not None and marker.is_cuda:
        keeper.device = marker.device
        # torch's older format fills its tensors only when all is unpickled.
        if marker.tolist() != _MARKER:
            keeper.awaits_arrival, weights = True, []
        for weight in weights:
            if weight.is_cpu:
                with making_data_for(weight):
                    data = moving.copied_to_the_host(weight, keeper.device, keeper.budget)
                change_class(weight, OffloadedTensor, data)
    return Apply(module, keeper)


@functools.cache
def _install_global_hooks() -> None:
    key_caches_on_our_source()
    watch_data_assignments()
    keep_buckets_in_the_budget()
    mend_older_torch(OffloadedTensor)
    optimizer_state.watch_steps(OffloadedTensor)
    nn.modules.module.register_module_parameter_registration_hook(_count_a_replacement)


def _count_a_replacement(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """A quantizer replaces one weight after another, which together may not fit on the GPU."""
    if torch.compiler.is_compiling() or parameter is None or not (keeper := keeper_of(module)):
        return
    for part in () if is_transforming() else parts_of(parameter):
        if is_ordinary(part) and part.device == keeper.device:
            moving.adopt(part, keeper.budget, OffloadedTensor)
