"""A tensor that says it is on the GPU, lives on the host, and is uploaded for each op that reads it.

It acts below autograd, so what autograd saves for backward is this tensor, and not its upload.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass_type

from fxpasses.analysis.dialect import Fetch, FetchRows, Store
from fxpasses.card.torch_memory import map_values, values_in
from fxpasses.card.torch_op_accesses import written_arguments
from fxpasses.runtime import weights

from . import torch_downloads as downloads
from .torch_subclasses import like

aten = torch.ops.aten
_OVER_LISTS = ("_foreach_", "_fused_", "_amp_foreach_")
# Random numbers must come from the GPU's generator.
_NOT_FOR_THE_HOST = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}


class OffloadedTensor(torch.Tensor):
    host: torch.Tensor
    is_offloaded = True

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, host: torch.Tensor, device: torch.device, cast: torch.dtype | None = None) -> Self:
        return new_wrapper(cls, host, device, cast or host.dtype)

    def __init__(self, host: torch.Tensor, device: torch.device, cast: torch.dtype | None = None) -> None:
        """With `cast`, it is autocast's copy of the weight, which is made anew after each upload."""
        self.host, self.gpu, self.cast = host, device, cast

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.device, torch.dtype | None]]:
        return ["host"], (self.gpu, self.cast)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], context: Any, *layout: Any) -> Any:
        return OffloadedTensor(inner["host"], *context)

    def _stable_hash_for_caching(self) -> str:
        host = self.host
        return f"{host.shape} {host.stride()} {host.dtype} {self.gpu} {self.cast} {self.requires_grad}"

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedTensor(size={tuple(self.shape)}, dtype={self.dtype}, device='{self.gpu}')"

    def tolist(self) -> Any:
        return self.host.to(self.dtype).tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return like(self, copy.deepcopy(self.host, memo).to(self.dtype))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return like(self, self.host.to(self.dtype)).__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if any(kind is not cls and is_traceable_wrapper_subclass_type(kind) for kind in types):
            return NotImplemented  # a quantized weight, say, first takes itself apart
        if op.is_view and torch._C._dispatch_has_kernel_for_dispatch_key(
            op.name(), "CompositeImplicitAutograd"
        ):
            return op.decompose(*args, **kwargs)  # such as `to` and `reshape`, under inference mode
        if isinstance(first, cls):
            if first.cast and op is aten.view.dtype:
                return _run_on_uploads(op, args, kwargs)
            if op.is_view or op is aten._unsafe_view.default:
                return _view(op, first, args[1:], kwargs)
            if (
                op in _SHORTCUTS
                and not first.cast
                and (result := _SHORTCUTS[op](*args, **kwargs)) is not None
            ):
                return result
        if op.__name__.startswith(_OVER_LISTS) and isinstance(first, (list, tuple)) and not kwargs.get("out"):
            return _run_on_each(op, args, kwargs)
        return _run(op, args, kwargs)


def new_wrapper(kind: Any, host: torch.Tensor, device: torch.device, dtype: torch.dtype) -> Any:
    return torch.Tensor._make_wrapper_subclass(
        kind, host.shape, host.stride(), host.storage_offset(), dtype=dtype, device=device
    )


def _view(op: Any, base: OffloadedTensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # A view made below autograd would get a version of its own, and writes to it would go unnoticed.
    is_the_same = op is aten.detach.default and type(base.host) is torch.Tensor
    views = base.host if is_the_same else op(base.host, *args, **kwargs)
    # A view is an inference tensor only if its base is one.
    leaves_inference = torch.is_inference_mode_enabled() and not base.is_inference()
    with torch.inference_mode(False) if leaves_inference else nullcontext():
        if isinstance(views, torch.Tensor):
            return OffloadedTensor(views, base.gpu, base.cast)
        return [OffloadedTensor(view, base.gpu, base.cast) for view in views]


def _is_eager(tensor: OffloadedTensor) -> bool:
    return type(tensor.host) is torch.Tensor and not torch.compiler.is_compiling()


def _uploaded(tensor: OffloadedTensor, may_share: bool = True) -> torch.Tensor:
    if _is_eager(tensor):
        upload = weights.fetch(tensor.host, tensor.gpu, may_share=may_share)
    else:
        upload = Fetch.op(tensor.host, tensor.gpu, downloads.is_in_backward())
    return aten._to_copy.default(upload, dtype=tensor.cast) if tensor.cast else upload


def _run_on_each(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
    """An optimizer's op over all the weights must not upload them all at once."""
    results: list[torch.Tensor] = []
    for index in range(len(args[0])):
        parts = [arg[index : index + 1] if isinstance(arg, (list, tuple)) else arg for arg in args]
        results += _run(op, parts, kwargs) or []
    return results if op._schema.returns else None


def _run(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An optimizer's ops run on the host, where their operands are. All others run on the GPU."""
    tensors = values_in(torch.Tensor, (args, kwargs))
    offloaded = [tensor for tensor in tensors if isinstance(tensor, OffloadedTensor)]
    if offloaded and all(_is_eager(tensor) and not tensor.cast for tensor in offloaded):
        has_state = not all(weights.is_enrolled(tensor.host) for tensor in offloaded)
        if has_state and op is aten.add_.Tensor and args[0] is offloaded[0] and downloads.is_in_backward():
            return _accumulate(*args, **kwargs)
        if has_state:
            downloads.finish()
        is_an_update = has_state or (op._schema.is_mutable and _written(op, args, kwargs))
        are_there = all(isinstance(tensor, OffloadedTensor) or tensor.numel() == 1 for tensor in tensors)
        if is_an_update and are_there and not _NOT_FOR_THE_HOST.intersection(op.tags):
            return _run_on_the_host(op, args, kwargs, offloaded[0].gpu)
        if op is aten.cat.default and {(t.dim(), t.dtype) for t in tensors} == {(1, tensors[0].dtype)}:
            return _joined_one_by_one(args[0], offloaded[0].gpu)
    return _run_on_uploads(op, args, kwargs)


def _joined_one_by_one(tensors: Sequence[torch.Tensor], gpu: torch.device) -> torch.Tensor:
    """DDP flattens many weights into one bucket, to broadcast them."""
    lengths = [len(tensor) for tensor in tensors]
    bucket = torch.empty(sum(lengths), dtype=tensors[0].dtype, device=gpu)
    for part, tensor in zip(bucket.split(lengths), tensors, strict=True):
        part.copy_(_uploaded(tensor) if isinstance(tensor, OffloadedTensor) else tensor)
    return bucket


def _accumulate(total: OffloadedTensor, gradient: Any, alpha: float = 1) -> OffloadedTensor:
    """Autograd adds to a gradient that is on the host already. The host need not wait for that."""
    if isinstance(gradient, torch.Tensor) and not isinstance(gradient, OffloadedTensor):
        downloads.finish_with(total.host)
        downloads.start(total.host.to(total.gpu, non_blocking=True).add_(gradient, alpha=alpha), total.host)
    else:
        downloads.finish()
        total.host.add_(getattr(gradient, "host", gradient), alpha=alpha)
    return total


def _run_on_the_host(op: Any, args: Sequence[Any], kwargs: dict[str, Any], gpu: torch.device) -> Any:
    """Scalars on the GPU, such as a step count or a norm, are brought along and put back."""
    tensors = {id(tensor): tensor for tensor in values_in(torch.Tensor, (args, kwargs))}
    hosts = {key: t.host if isinstance(t, OffloadedTensor) else t.cpu() for key, t in tensors.items()}
    originals = {id(hosts[key]): tensor for key, tensor in tensors.items()}
    written = _written(op, args, kwargs, torch.Tensor)
    for tensor in written:
        weights.prepare_to_write(hosts[id(tensor)])
    args, kwargs = map_values(torch.Tensor, lambda tensor: hosts[id(tensor)], (args, kwargs))
    result = op(*args, **kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))
    for tensor in written:
        if not isinstance(tensor, OffloadedTensor):
            tensor.copy_(hosts[id(tensor)])

    def placed(value: torch.Tensor) -> torch.Tensor:
        if id(value) in originals:
            return originals[id(value)]
        return OffloadedTensor(value, gpu) if value.dim() else value.to(gpu)

    return map_values(torch.Tensor, placed, result)


def _run_on_uploads(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in op.tags:
        raise NotImplementedError(f"{op} cannot reshape an offloaded weight: call fxpasses.restore first")
    is_mutable, uploads = op._schema.is_mutable, dict[int, torch.Tensor]()

    def upload(tensor: OffloadedTensor) -> torch.Tensor:
        if id(tensor) not in uploads:
            uploads[id(tensor)] = _uploaded(tensor, may_share=not is_mutable)
        return uploads[id(tensor)]

    result = op(*map_values(OffloadedTensor, upload, args), **map_values(OffloadedTensor, upload, kwargs))
    for written in _written(op, args, kwargs):
        if written.cast:
            raise NotImplementedError(
                "a cast of an offloaded weight under autocast is read-only: clone it first"
            )
        Store.op(written.host, uploads[id(written)])
        result = written if result is uploads[id(written)] else result
    return result


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any], kind: type = OffloadedTensor) -> list[Any]:
    places = written_arguments(op)
    return values_in(kind, [args[index] if index < len(args) else kwargs.get(name) for index, name in places])


def _rows(table: OffloadedTensor, indices: torch.Tensor, *gradient_options: Any) -> torch.Tensor | None:
    return None if isinstance(indices, OffloadedTensor) else FetchRows.op(table.host, indices)


def _overwrite(target: OffloadedTensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    # AOTAutograd writes a mutated input back this way, once the graph is no longer being functionalized.
    write = aten.copy_.default if isinstance(target.host, FakeTensor) else Store.op
    if write is Store.op:
        downloads.finish()
    write(target.host, source.host if isinstance(source, OffloadedTensor) else source)
    return target


def _converted(tensor: OffloadedTensor, **options: Any) -> torch.Tensor | None:
    device = torch.device(options.get("device") or tensor.gpu)
    if device.type != "cuda":
        # A compiled graph would drop a copy from the host to the host, and with it the download's wait.
        if not _is_eager(tensor) or options.get("non_blocking"):
            return None
        downloads.finish_with(tensor.host)
        torch.accelerator.current_stream(tensor.gpu.index).synchronize()
        return aten._to_copy.default(tensor.host, **options)
    # Autograd would save autocast's copy, and with it the whole model, on the GPU.
    is_autocasts = options.keys() == {"dtype"} and options["dtype"] == torch.get_autocast_dtype("cuda")
    if is_autocasts and torch.is_grad_enabled() and _is_in_an_autocast_block():
        return OffloadedTensor(tensor.host, tensor.gpu, options["dtype"])
    return None


def _is_in_an_autocast_block() -> bool:
    """While autocast makes its casts, it counts as switched off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def _zeros(tensor: OffloadedTensor, **options: Any) -> torch.Tensor | None:
    """An optimizer's state is as large as its weights, so it stays on the host with them."""
    if not tensor.requires_grad or torch.is_grad_enabled() or options.get("device") or options.get("dtype"):
        return None
    return OffloadedTensor(torch.zeros_like(tensor.host), tensor.gpu)


# The ops that need no upload of the whole weight. None means that this call does after all.
_SHORTCUTS: dict[Any, Callable[..., torch.Tensor | None]] = {
    aten.embedding.default: _rows,
    aten.copy_.default: _overwrite,
    aten._to_copy.default: _converted,
    aten.zeros_like.default: _zeros,
}
