"""Schemas, fake results and gradients of the ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxpasses.analysis.torch_internals import without_guards

from . import checks, packing, runtime, stream_runtime

_library = torch.library.Library("fxpasses", "DEF")


def _define(
    schema: str, fake: Callable[..., Any], *, after_autograd: bool = True, is_capturable: bool = False
) -> Any:
    name = schema.partition("(")[0]
    _library.define(
        schema, tags=[torch.Tag.pt2_compliant_tag] + [torch.Tag.cudagraph_unsafe] * (not is_capturable)
    )
    kernel = next(vars(m)[name] for m in (runtime, packing, stream_runtime, checks) if name in vars(m))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxpasses::{name}", fake, lib=_library)
    if after_autograd:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.fxpasses, name).default


def _moved(source: torch.Tensor, device: torch.device, *flags: Any, **marks: bool) -> torch.Tensor:
    # The lowering packs the source into whatever strides are chosen here, so the choice needs no guard.
    with without_guards(source):
        return torch.empty_like(source, device=device)


def _same(target: torch.Tensor, *rest: Any) -> torch.Tensor:
    return torch.ops.aten.alias.default(target)


def _cloned(value: torch.Tensor, *rest: Any) -> torch.Tensor:
    return _moved(value, value.device)


def _packed(sources: list[torch.Tensor], *rest: Any) -> torch.Tensor:
    nbytes = torch.sym_sum([source.numel() * source.itemsize + packing.ALIGNMENT for source in sources])
    return sources[0].new_empty(nbytes, dtype=torch.uint8)


def _unpacked(
    buffer: torch.Tensor, sizes: list[Any], counts: list[int], dtypes: list[str], copied: Any
) -> Any:
    # Not as views: their offsets would be sums over all the sizes before, which only the run works out.
    kinds = [getattr(torch, name) for name, count in zip(dtypes, counts, strict=True) for _ in range(count)]
    steps = [packing.ALIGNMENT // dtype.itemsize for dtype in kinds]
    return [
        buffer.new_empty((size + step - 1) // step * step, dtype=dtype)
        for size, step, dtype in zip(sizes, steps, kinds, strict=True)
    ]


def _nothing(*args: Any, **marks: bool) -> None:
    return None


# `pin`: the host side is pinned. `awaited`: the copy has landed by the time the graph returns.
# `is_private`: the program made the source itself, so no caller could overwrite it.
transfer = _define(
    "transfer(Tensor source, Device device, bool non_blocking, bool pin, bool awaited,"
    " *, bool is_private=False) -> Tensor",
    _moved,
    after_autograd=False,
)
transfer_ = _define(
    "transfer_(Tensor(a!) target, Tensor source, bool non_blocking, bool awaited,"
    " *, bool is_private=False) -> ()",
    _nothing,
    after_autograd=False,
)
# `budget`: the most bytes that this thread may have uploaded ahead of their waits.
# `chunk`: if not 0, a larger pageable upload goes through pinned chunks of this many bytes.
# `lead`: "always" or "if-pageable" for an upload that need not wait for the caller's earlier work.
# `paces`: the first such upload. A call that runs ahead waits until the call before the last is over.
start_transfer = _define(
    "start_transfer(Tensor source, Device device, bool non_blocking, bool pin, bool copy_stream, int budget,"
    " int chunk=0, str lead='', bool paces=False) -> Tensor",
    _moved,
)
wait_transfer = _define("wait_transfer(Tensor(a) target, Tensor source, bool on_host) -> Tensor(a)", _same)
# For a copy whose event is gone: the host waits for the device's current stream, which has it.
wait_on_host = _define("wait_on_host(Tensor(a) target, Device device) -> Tensor(a)", _same)
finish_uploads = _define("finish_uploads(Tensor[] sources, Device device) -> ()", _nothing)

# `counts`, `dtypes`, `copied`: one for each section. `are_ready`: no download into a source is queued.
pack = _define("pack(Tensor[] sources, int[] counts, Device gpu, bool are_ready) -> Tensor", _packed)
unpack = _define(
    "unpack(Tensor(a) buffer, SymInt[] sizes, int[] counts, str[] dtypes, bool[] copied) -> Tensor(a)[]",
    _unpacked,
)

# `epoch` only tells calls apart: in a training graph, torch 2.11 merges equal ones.
sync = _define("sync(str method, str target, str? other, int epoch=0) -> ()", _nothing)
enter_stream = _define("enter_stream(str stream) -> ()", _nothing)
leave_stream = _define("leave_stream() -> ()", _nothing)
record_stream = _define("record_stream(Tensor tensor, str stream) -> ()", _nothing)
keep_alive = _define("keep_alive(Tensor tensor) -> ()", _nothing)
stream_boundary = _define("stream_boundary(Tensor[] tensors) -> ()", _nothing)
# `repair`: the program has no race, so any found after autograd is the compiler's and gets a wait.
stream_plan = _define("stream_plan(str digest, bool repair) -> ()", _nothing)

# Its value, unless an element of `fails` is set. On a GPU that is a device-side assertion.
checked = _define("checked(Tensor value, Tensor fails, str message) -> Tensor", _cloned, is_capturable=True)
raise_if = _define("raise_if(Tensor fails, str message) -> Tensor", _cloned)

_STREAM_OPS = (sync, enter_stream, leave_stream, record_stream, keep_alive, stream_boundary, stream_plan)
for _op in (wait_transfer, wait_on_host, finish_uploads, raise_if, *_STREAM_OPS):
    fx.node.has_side_effect(_op)


def _remember_origin(
    ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: torch.Tensor
) -> None:
    ctx.origin, ctx.non_blocking = inputs[0].device, inputs[2]


def _transfer_back(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if gradient.device != ctx.origin:
        # Autograd accumulates the result on the host as soon as backward returns.
        gradient = transfer(gradient, ctx.origin, ctx.non_blocking, False, True)
    return gradient, None, None, None, None


torch.library.register_autograd(transfer, _transfer_back, setup_context=_remember_origin, lib=_library)
