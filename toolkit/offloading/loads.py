"""`Load`: the state of one `offload_on_load` block, which finds the models that are loaded in it.

A load is **open** while modules are being built or filled, and then takes in each new tensor. It **settles**
when the block ends or a module is called: it plans for the models, and stands aside until another comes.
"""

import gc
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fxpasses.devices import with_index
from fxpasses.runtime.budget import Budget
from fxpasses.runtime.device import device_of
from fxpasses.runtime.torch_storages import is_in_backward

from .adapters import loaders, savers, transformers_formats
from .inventory import tensors_in
from .membership import offloader_of
from .offloader import Offloader
from .progress import progress_bar
from .tensor.torch_traced import is_transforming
from .torch_intake import Intake


class _Thread(threading.local):
    load: "Load | None" = None


_thread = _Thread()


class Load:
    def __init__(
        self,
        gpu: torch.device,
        new_offloader: Callable[[torch.device], Offloader],
        place: Callable[[Offloader, list[nn.Module]], None],
    ) -> None:
        """With no index in `gpu`, it is for any GPU. `place` offloads the models that a settling finds."""
        self.gpu, self._new_offloader, self._place = gpu, new_offloader, place
        self._offloaders: dict[torch.device, Offloader] = {}
        self._modules: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._intake, self._is_entered = Intake(self._budget_on), False
        # Undoes what opening has done. None while it is settled.
        self._opened: ExitStack | None = None
        self._bar: Any = None
        self._modules_imported = 0

    def offloader_on(self, gpu: torch.device) -> Offloader | None:
        if self.gpu.index in (None, gpu.index) and gpu not in self._offloaders:
            self._offloaders[gpu] = self._new_offloader(gpu)
        return self._offloaders.get(gpu)

    def _budget_on(self, gpu: torch.device) -> Budget | None:
        offloader = self.offloader_on(gpu) if self._opened and _thread.load is self else None
        if offloader:
            self._bar.update(max(offloader.budget.nbytes - self._bar.n, 0))
        return offloader.budget if offloader else None

    def note(self, module: nn.Module) -> None:
        """Notes a module that is being built, filled or moved."""
        self._modules[module] = None
        self.open()

    def open(self) -> None:
        # A library may have been imported since.
        if self._modules_imported != (count := len(sys.modules)):
            self._modules_imported = count
            loaders.watch(gpu_of_the_load)
            transformers_formats.watch(gpu_of_the_load)
            savers.watch()
        if not self._is_entered and self._intake.could_be_outermost():
            self._intake.__enter__()
            self._is_entered = True
        if self._opened is None:
            self._opened = ExitStack()
            self._opened.enter_context(nn.modules.module.register_module_forward_pre_hook(self._before_call))
            self._opened.enter_context(device_of(with_index(self.gpu)).runtime.host.slabs.pinning_ahead())
            self._bar = self._opened.enter_context(progress_bar(None))

    @torch.compiler.disable
    def _before_call(self, module: nn.Module, args: Any) -> None:
        if _thread.load is self and not is_transforming():
            had_ours = offloader_of(module) is not None
            self.settle()
            # torch has listed this call's hooks already.
            if not had_ours and (offloader := offloader_of(module)) and offloader.is_a_whole_model(module):
                offloader.before_call(module, args, {})

    def settle(self) -> None:
        if self._is_entered and self._intake.is_innermost:
            self._intake.__exit__(None, None, None)
            self._is_entered = False
        if self._opened is None:
            return
        opened, self._opened = self._opened, None
        opened.close()
        with _as_the_threads(None):
            found: dict[Offloader, list[nn.Module]] = {}
            for model in self._models():
                gpus = (tensor.device for tensor in tensors_in(model) if tensor.is_cuda)
                if offloader := next(filter(None, map(self.offloader_on, gpus)), None):
                    found.setdefault(offloader, []).append(model)
            for offloader, models in found.items():
                self._place(offloader, models)
            self._intake.release_the_rest()

    def _models(self) -> list[nn.Module]:
        """Returns the outermost modules that have no part in any offloaded model."""
        noted = [each for each in self._modules if "_modules" in vars(each)]
        inner = {child for each in noted for child in each.children()}
        inner |= {each for child in inner - set(noted) for each in child.modules()}

        def free_pieces(module: nn.Module) -> Iterator[nn.Module]:
            if not any(map(offloader_of, module.modules())):
                yield module
            elif offloader_of(module) is None:
                yield from (piece for child in module.children() for piece in free_pieces(child))

        offloaders = set(filter(None, map(offloader_of, noted))) | set(self._offloaders.values())
        # An adapter's new layers are inside such a model, whose next plan will find them.
        inner |= {module for each in offloaders for model in each.models() for module in model.modules()}
        return list(
            dict.fromkeys(piece for each in noted if each not in inner for piece in free_pieces(each))
        )

    def drop_what_has_failed(self, error: BaseException | None) -> None:
        """The traceback holds the model that was being loaded, and a notebook keeps the traceback."""
        seen = set()
        while self._opened and error and id(error) not in seen:
            seen.add(id(error))
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__ or error.__context__
        gc.collect()


@contextmanager
def _as_the_threads(load: Load | None) -> Iterator[None]:
    outer, _thread.load = _thread.load, load
    try:
        yield
    finally:
        _thread.load = outer


@contextmanager
def running(load: Load | None) -> Iterator[None]:
    """Runs the block under this load, or under none. One that is under way settles first."""
    if _thread.load:
        _thread.load.settle()
    with _as_the_threads(load):
        if load is None:
            yield
            return
        try:
            with loaders.in_one_thread():
                load.open()
                yield
        except BaseException as error:
            load.drop_what_has_failed(error)
            raise
        finally:
            load.settle()


def note(module: nn.Module) -> Load | None:
    """Tells this thread's load of a module that is getting weights, and returns that load."""
    if (
        (load := _thread.load) is None
        or torch.compiler.is_compiling()
        or is_transforming()
        or is_in_backward()
    ):
        return None
    if offloader_of(module) is not None:
        return None
    load.note(module)
    return load


def gpu_of_the_load() -> torch.device | None:
    return _thread.load.gpu if _thread.load else None
