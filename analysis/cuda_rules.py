"""CUDA's and torch's rules: which calls hold the host, and when a copy goes through a temporary.

The passes, the static analysis and the virtual GPU all ask here. The tests hold each rule against the
calls that torch makes on the simulated card. Tensors may be real or fake.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .shapes.layout import Layout, traced_layout
from .shapes.overlap import view_key
from .shapes.prover import Verdict, all_of, any_of, statically_known
from .torch_internals import device_of, storage_key, tree_leaves

# A larger upload from pageable memory holds the host until it is done, by the CUDA programming guide.
ASYNC_PAGEABLE_BYTES = 64 << 10

IsOnGpu = Callable[[torch.Tensor], bool]


class Hold(enum.IntEnum):
    """Whether a call makes the host wait for all earlier work on its stream."""

    NEVER = 0
    # Eager waits, for a scalar or a check that compiled code has no need of.
    IN_EAGER = 1
    ALWAYS = 2


class _Call:
    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_on_gpu: IsOnGpu) -> None:
        self.args, self.kwargs, self._is_on_gpu = args, kwargs, is_on_gpu

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def is_on_gpu(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and self._is_on_gpu(value)

    def count(self) -> int:
        return len(self.args) + len(self.kwargs)


def _always(call: _Call) -> bool:
    return True


def _indexes_with_a_wait(call: _Call) -> bool:
    """Host integers are uploaded with a wait, and a host mask without one. A GPU mask needs `nonzero`."""
    target, index, *values = call.args[:3]
    tensors = [each for each in tree_leaves(index) if isinstance(each, torch.Tensor)]
    masks = [each for each in tensors if each.dtype in (torch.bool, torch.uint8)]
    # Assigning one number through a mask is a plain fill.
    is_fill = bool(values) and not (isinstance(values[0], torch.Tensor) and values[0].dim())
    if not is_fill and any(map(call.is_on_gpu, masks)):
        return True
    integers = [each for each in tensors if each.dtype not in (torch.bool, torch.uint8) and each.dim()]
    return call.is_on_gpu(target) and (_has_a_list(index) or not all(map(call.is_on_gpu, integers)))


def _has_a_list(index: Any) -> bool:
    """Of numbers, which torch makes into a host tensor."""
    parts = index if isinstance(index, (tuple, list)) else ()
    is_of_numbers = isinstance(index, list) and any(type(part) is int for part in parts)
    return is_of_numbers or any(map(_has_a_list, parts))


def _has_elements(call: _Call) -> bool:
    return not any(isinstance(size, int) and not size for size in getattr(call.get(0, "input"), "shape", ()))


def _assigns_with_a_wait(call: _Call) -> bool:
    """`d[0] = h` makes a blocking copy. A 0-d host tensor passes as a scalar."""
    target, _, value = call.args
    crosses = isinstance(value, torch.Tensor) and call.is_on_gpu(value) != call.is_on_gpu(target)
    return (crosses and bool(value.dim() or call.is_on_gpu(value))) or _indexes_with_a_wait(call)


def _repeats_by_a_tensor(call: _Call) -> bool:
    repeats = call.get(1, "repeats", call.args[0] if call.args else None)
    is_empty = any(isinstance(size, int) and not size for size in getattr(repeats, "shape", ()))
    return call.is_on_gpu(repeats) and not is_empty and call.kwargs.get("output_size") is None


def _compares_elements(call: _Call) -> bool:
    """Not those of a tensor with itself."""
    first, second = call.get(0, "input"), call.get(1, "other")
    may_be_one = storage_key(first) == storage_key(second) and view_key(first) == view_key(second)
    return (
        first.dim() == second.dim()
        and not may_be_one
        and not any(
            isinstance(a, int) and isinstance(b, int) and (a != b or not a)
            for a, b in zip(first.shape, second.shape, strict=True)
        )
    )


def _has_matrices_past_1x1(call: _Call) -> bool:
    size = call.get(0, "input").shape[-1]
    return _has_elements(call) and not (isinstance(size, int) and size == 1)


def _may_be_empty(call: _Call) -> bool:
    """Dynamo compiles again for a size of 0 or 1, unless that size depends on data."""
    sizes = getattr(call.get(0, "input"), "shape", ())
    return any(isinstance(size, torch.SymInt) and not statically_known(size > 1) for size in sizes)


_READ_BACK = """
    item local_scalar_dense is_nonzero allclose nonzero argwhere masked_select to_sparse ctc_loss
    linalg_check_errors
"""
_READ_BACK_UNLESS_EMPTY = (
    "tolist bincount unique unique2 unique_dim unique_consecutive unique_dim_consecutive"
)
_EXPONENTIALS = "matrix_exp linalg_matrix_exp"
_CHECK_OR_UPLOAD = """
    linspace logspace cov corrcoef unravel_index gaussian_nll_loss
    inverse cholesky linalg_inv linalg_cholesky linalg_solve linalg_lu_factor linalg_svd linalg_eigh
"""
# By the name of the function, method or op, without its namespace and its outer underscores.
_RULES: dict[str, tuple[Hold, Callable[[_Call], bool]]] = {
    **dict.fromkeys(_READ_BACK.split(), (Hold.ALWAYS, _always)),
    **dict.fromkeys(_READ_BACK_UNLESS_EMPTY.split(), (Hold.ALWAYS, _has_elements)),
    **dict.fromkeys(_EXPONENTIALS.split(), (Hold.ALWAYS, _has_matrices_past_1x1)),
    **dict.fromkeys(_CHECK_OR_UPLOAD.split(), (Hold.IN_EAGER, _has_elements)),
    **dict.fromkeys(("getitem", "index", "unsafe_index"), (Hold.IN_EAGER, _indexes_with_a_wait)),
    **dict.fromkeys(("index_put", "index_put_impl"), (Hold.IN_EAGER, _indexes_with_a_wait)),
    "setitem": (Hold.IN_EAGER, _assigns_with_a_wait),
    "equal": (Hold.ALWAYS, _compares_elements),
    "where": (Hold.ALWAYS, lambda call: call.count() == 1),
    "repeat_interleave": (Hold.ALWAYS, _repeats_by_a_tensor),
    "histc": (Hold.IN_EAGER, lambda call: call.get(2, "min", 0) == call.get(3, "max", 0)),
    "one_hot": (Hold.IN_EAGER, lambda call: call.get(1, "num_classes", -1) == -1),
    "masked_fill": (Hold.IN_EAGER, lambda call: call.is_on_gpu(call.get(2, "value"))),
    "index_fill": (Hold.IN_EAGER, lambda call: call.is_on_gpu(call.get(3, "value"))),
}


def may_hold_the_host(name: str) -> bool:
    """A quick test, to spare gathering the arguments of most calls."""
    return _key(name) in _RULES


def reads_values(name: str) -> bool:
    """Whether a call that gives no tensor, such as `item`, reads elements, where `size` does not."""
    return _key(name) in f"{_READ_BACK} {_READ_BACK_UNLESS_EMPTY} {_EXPONENTIALS} equal".split()


def hold_of(
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_on_gpu: IsOnGpu = lambda tensor: device_of(tensor).type == "cuda",
) -> Hold:
    """For any call but an explicit copy, which holds the host unless it is `non_blocking`."""
    call, (hold, applies) = _Call(args, kwargs, is_on_gpu), _RULES.get(_key(name), (Hold.NEVER, _always))
    is_of_a_tensor = _key(name) not in ("getitem", "setitem") or isinstance(args[0], torch.Tensor)
    if not (hold and is_of_a_tensor and any(map(call.is_on_gpu, tree_leaves((args, kwargs))))):
        return Hold.NEVER
    if not applies(call):
        return Hold.NEVER
    # The wait must then be kept, and cannot be counted on.
    return Hold.IN_EAGER if applies is not _always and _may_be_empty(call) else hold


def _key(name: str) -> str:
    return name.rpartition("::")[2].strip("_")


# The rest follows `copy_kernel_cuda`, in torch's aten/src/ATen/native/cuda/Copy.cu.


def needs_a_host_temporary(
    target: torch.Tensor, source: torch.Tensor, is_upload: bool, non_blocking: bool
) -> Verdict:
    """Then the host's own tensor is read or written during the call, even if the copy is `non_blocking`."""
    if source.dtype != target.dtype and not non_blocking:
        return True
    host = source if is_upload else target
    return _negated(any_of([_is_one_range(target, source), _is_contiguous_as(host, target)]))


def needs_a_device_temporary(target: torch.Tensor, source: torch.Tensor) -> Verdict:
    """Then an upload ends with a kernel, which the host does not wait for even if the copy is blocking."""
    return _negated(any_of([_is_one_range(target, source), _is_contiguous_as(target, target)]))


def _is_one_range(target: torch.Tensor, source: torch.Tensor) -> Verdict:
    """Whether a plain copy of bytes does it."""
    ours, theirs = traced_layout(target), traced_layout(source)
    if ours is None or theirs is None:
        return None
    if target.dtype != source.dtype or _long_dims(ours) != _long_dims(theirs):
        return False
    return ours.dense


def _is_contiguous_as(tensor: torch.Tensor, target: torch.Tensor) -> Verdict:
    """Once it is broadcast to the target's shape."""
    layout, full = traced_layout(tensor), traced_layout(target)
    return all_of([layout.numel == full.numel, layout.contiguous]) if layout and full else None


def _long_dims(layout: Layout) -> list[tuple[Any, Any]]:
    return [(size, stride) for size, stride in zip(layout.sizes, layout.strides, strict=True) if size != 1]


def _negated(verdict: Verdict) -> Verdict:
    return None if verdict is None else not verdict
