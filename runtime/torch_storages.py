"""The private parts of torch through which the runtime makes storages, and sees who holds one."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._sympy.printers import PythonPrinter

# The same number throughout one call of backward.
backward_id = torch._C._current_graph_task_id
# Unlike the method of an offloaded tensor, this does not count as the program's own request.
storage_of = torch._C.TensorBase.untyped_storage


def has_storage(tensor: torch.Tensor) -> bool:
    """A sparse tensor has none, and nor has the wrapper of a function transform."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@contextmanager
def without_modes() -> Iterator[None]:
    """Runs the block on plain tensors, whatever the caller traces, overrides or infers."""
    with torch.inference_mode(False), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def untraced() -> Iterator[None]:
    """Hides the block from a compiler's fake mode, and from `torch.jit.trace`."""
    state = torch._C._get_tracing_state()
    try:
        if state:
            torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        with unset_fake_temporarily():
            yield
    finally:
        if state:
            torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


def compiled_expression(expression: sympy.Expr, terms: list[sympy.Basic]) -> Callable[..., Any]:
    """Returns a Python function that evaluates it from the values of these terms."""
    names = [str(term) if term.is_Symbol else f"unused{at}" for at, term in enumerate(terms)]
    if not expression.free_symbols <= set(terms):
        return lambda *sizes: expression.xreplace(dict(zip(terms, sizes, strict=True)))
    return eval(f"lambda {', '.join(names)}: {PythonPrinter().doprint(expression)}", {"math": math})


def is_in_backward() -> bool:
    return backward_id() != -1


def at_the_end_of_backward(function: Callable[[], None]) -> None:
    """It runs on the stream that backward was called on."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def empty_allocators_cache() -> None:
    """Unlike `torch.cuda.empty_cache`, it leaves our uploads alone."""
    torch._C._cuda_emptyCache()


def storage_at(address: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[return-value]


def tensor_count(storage: torch.UntypedStorage) -> int:
    """How many tensors are views of the storage, in Python or in C++."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def view_of(
    storage: torch.UntypedStorage,
    like: torch.Tensor,
    offset: int | None = None,
    device: torch.device | None = None,
) -> torch.Tensor:
    """A plain tensor over the storage that is laid out as `like`, and at its offset unless one is given."""
    offset = int(like.storage_offset()) if offset is None else offset
    view = torch.empty(0, dtype=like.dtype, device=like.device if device is None else device).set_(
        storage, offset, like.shape, like.stride()
    )
    return with_flags_of(like, view)


def with_flags_of(like: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Makes the tensor a lazy conjugate or negation if `like` is one."""
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(tensor, like.is_conj())
        torch._C._set_neg(tensor, like.is_neg())
    return tensor


def bytes_of(storage: torch.UntypedStorage, device: torch.device) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns where the bytes from the tensor's first element to its last start and stop in its storage."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    if tensor.is_contiguous():
        return start, start + tensor.numel() * tensor.itemsize
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def laid_out_as(tensor: torch.Tensor, span: torch.Tensor) -> torch.Tensor:
    """Views the bytes of a tensor's span as the tensor does."""
    return with_flags_of(tensor, span.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()))


def dense_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the bytes of a dense tensor, in the order in which they lie."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements lie side by side in some order, and are stored as they are."""
    is_packed = tensor.is_contiguous() or is_non_overlapping_and_dense_or_false(tensor)
    return is_packed and not (tensor.is_conj() or tensor.is_neg())
