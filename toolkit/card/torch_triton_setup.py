"""Sees each launch of a Triton kernel, Inductor's or the user's, to compute it or to tell its size."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from .environment import current_mode
from .errors import UnsupportedError


def fit_inductor(heuristics: ModuleType) -> None:
    from .torch_frames import hidden_from_dynamo

    autotuner = heuristics.CachingAutotuner
    autotuner.__init__ = _with_one_config(autotuner.__init__)
    if current_mode() == "timing":
        autotuner.run = hidden_from_dynamo(_sizing_inductors(autotuner.run))
    else:
        autotuner.precompile = lambda *args, **kwargs: None
        autotuner.run = hidden_from_dynamo(_compute_inductors)


def fit_triton(triton: ModuleType) -> None:
    kernel = triton.JITFunction
    kernel.run = (_sizing_users if current_mode() == "timing" else _computing_users)(kernel.run)


def refuse_cpp_wrapper(codegen: ModuleType) -> None:
    """C++ launches its kernels with no word to Python, which alone can compute them or tell their sizes."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise UnsupportedError("Inductor's cpp_wrapper, and so AOTInductor")

    codegen.CppWrapperGpu.__init__ = refuse


def _with_one_config(init: Callable[..., None]) -> Callable[..., None]:
    """On the card every configuration takes the same time, so there is nothing to tune."""

    @functools.wraps(init)
    def init_with_one_config(autotuner: Any, *args: Any, **kwargs: Any) -> None:
        init(autotuner, *args, **kwargs)
        autotuner.configs = autotuner.configs[:1]

    return init_with_one_config


def _sizing_inductors(run: Callable[..., Any]) -> Callable[..., Any]:
    from .triton_sizes import MOST_SIZES_KEPT, announce, size_of

    def sized_run(autotuner: Any, *args: Any, **kwargs: Any) -> Any:
        # This is on the host's measured time. The integer arguments follow the tensors, and settle all sizes.
        try:
            size = autotuner.sizes_on_the_card[args[autotuner.tensor_count :]]
        except (AttributeError, KeyError):
            size = note_size(autotuner, args)
        announce(size, args)
        return run(autotuner, *args, **kwargs)

    def note_size(autotuner: Any, args: tuple[Any, ...]) -> Any:
        signature = autotuner.triton_meta["signature"]
        names = [name for name, kind in signature.items() if kind != "constexpr" or name.endswith("numel")]
        flops = autotuner.inductor_meta.get("kernel_flop") or 0
        size = size_of(autotuner.fn.src, dict(zip(names, args, strict=False)), flops)
        is_tensor = operator.methodcaller("startswith", "*")
        autotuner.tensor_count = len(list(itertools.takewhile(is_tensor, signature.values())))
        sizes = vars(autotuner).setdefault("sizes_on_the_card", {})
        rest = args[autotuner.tensor_count :]
        if len(sizes) < MOST_SIZES_KEPT and all(isinstance(value, (int, float)) for value in rest):
            sizes[rest] = size
        return size

    return sized_run


def _sizing_users(run: Callable[..., Any]) -> Callable[..., Any]:
    def sized_run(function: Any, *args: Any, **kwargs: Any) -> Any:
        from .driver import quick
        from .triton_sizes import announce_users

        announce_users(function, args, kwargs)
        try:
            return run(function, *args, **kwargs)
        finally:
            # A warm-up or an empty grid launches nothing.
            quick.card_size_next_kernel(-1, 0, 0, 0, 0)

    return sized_run


def _compute_inductors(autotuner: Any, *args: Any, stream: int, **options: Any) -> None:
    from .torch_triton_launch import inductor_launch

    _submit(stream, inductor_launch(autotuner, args), args)


def _computing_users(run: Callable[..., Any]) -> Callable[..., Any]:
    def compute(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        import torch

        from .torch_triton_launch import user_launch

        if warmup:
            return run(function, *args, grid=grid, warmup=warmup, **kwargs)
        for hook in function.pre_run_hooks:
            hook(*args, **kwargs)
        launch = user_launch(function, grid, args, kwargs)
        return _submit(torch.cuda.current_stream().cuda_stream, launch, (*args, *kwargs.values()))

    return compute


def _submit(stream: int, launch: Any, args: Iterable[Any]) -> None:
    import torch

    from . import kernel_thread, torch_trace
    from .footprints import Footprints
    from .triton_interpreter import interpret

    name, line = launch.function.__name__, torch_trace.current_line()
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.numel()]
    if any(not tensor.is_cuda and not tensor.is_pinned() for tensor in tensors):
        raise ValueError(f"Pointer argument cannot be accessed from Triton (cpu tensor?), in {name}")
    storages = (tensor.untyped_storage() for tensor in tensors)
    spans = [(storage.data_ptr(), storage.nbytes()) for storage in storages] if torch_trace.IS_ON else []

    def compute() -> None:
        footprints = Footprints(spans)
        for span in spans:
            torch_trace.open_to_kernel(*span)

        def touch(addresses: Any, itemsize: int, is_write: bool) -> None:
            _count_link_traffic(addresses, itemsize, is_write)
            if not footprints.touch(addresses, itemsize, is_write):
                _check_addresses(addresses)

        interpret(launch, touch)
        torch_trace.note_kernel(line, (extent for _, extent in footprints.extents()))

    kernel_thread.submit(stream, name, compute)


def _count_link_traffic(addresses: Any, itemsize: int, is_write: bool) -> None:
    import numpy

    from .driver import quick

    if addresses.size and quick.card_is_host_memory(int(addresses.flat[0])):
        are_distinct = (addresses[1:] > addresses[:-1]).all()
        nbytes = (addresses.size if are_distinct else len(numpy.unique(addresses))) * itemsize
        quick.card_count_traffic(*((0, nbytes) if is_write else (nbytes, 0)))


def _check_addresses(addresses: Any) -> None:
    from .driver import quick

    if not all(quick.card_is_mapped(int(end)) for end in (addresses.min(), addresses.max())):
        raise IndexError("an illegal memory access was encountered")
