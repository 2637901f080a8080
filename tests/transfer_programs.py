"""Programs with copies in them. Each runs against eager, on the virtual GPU and on a real one.

An argument's name says where it lives: h* pageable, p* pinned, d* on the GPU; *_g needs a gradient.
"""

import inspect

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def arguments(function, size=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    made = []
    for name in inspect.signature(function).parameters:
        value = torch.randn(size, size, generator=generator) / size**0.5
        value = {"h": value.clone, "p": value.pin_memory, "d": value.cuda}[name[0]]()
        made.append(value.requires_grad_(name.endswith("_g")))
    return made


def forced(name):
    """The options under which the passes act on a program, though at these sizes that does not pay."""
    return {"fxpasses.always_overlap": True, "fxpasses.always_coalesce": name.startswith("many_small")}


def outcome(run, args):
    """Results, gradients and final inputs, all finished."""
    results = [leaf for leaf in tree_leaves(run(*args)) if leaf is not None]
    if leaves := [arg for arg in args if arg.requires_grad]:
        torch.cuda.synchronize()
        sum(result.sin().sum().cpu() for result in results if result.requires_grad).backward()
    gradients = [leaf.grad.clone() for leaf in leaves]  # with no wait: backward has finished them
    torch.cuda.synchronize()
    return [*results, *gradients, *args]


def assert_matches_eager(compiled, function, size=8, calls=2, tolerance=1e-4):
    for seed in range(calls):
        actual = outcome(compiled, arguments(function, size, seed))
        expected = outcome(function, arguments(function, size, seed))
        assert [t.device for t in actual] == [t.device for t in expected]
        for got, wanted in zip(actual, expected, strict=True):
            loose = tolerance if got.element_size() > 2 else 2e-2
            torch.testing.assert_close(got.detach().cpu(), wanted.detach().cpu(), rtol=loose, atol=loose)


@program
def every_upload_spelling(h, p, d):
    moved = [
        h.to("cuda"),
        p.to("cuda", torch.float32, True),
        p.to(device=torch.device("cuda", 0), non_blocking=True),
        h.to(d),
        p.to(d, True),
        p.cuda(0, non_blocking=True),
        h.type_as(d),
        torch.as_tensor(h, device="cuda"),
    ]
    return sum(x @ d for x in moved)


@program
def every_download_spelling(d, h):
    return d.cpu(), (d + 1).to("cpu"), (d + 2).to(h), (d + 3).type_as(h), (d @ d).to("cpu", non_blocking=True)


@program
def pin_then_upload(h):
    return h.pin_memory().to("cuda", non_blocking=True) * 2


@program
def pin_and_return(h):
    return h.pin_memory()


@program
def upload_in_place(d, p):
    d.copy_(p, non_blocking=True)


@program
def upload_in_place_between_reads(d, p):
    before = d @ d
    d.copy_(p, non_blocking=True)
    return before @ d


@program
def upload_into_rows(d, p):
    d[2:4].copy_(p[:2], non_blocking=True)
    return d + 1


@program
def upload_broadcast_in_place(d, h):
    return d.copy_(h[0]) * 2


@program
def download_into_fresh_pinned(d):
    return torch.empty(d.shape, pin_memory=True).copy_(d, non_blocking=True)


@program
def download_into_slices_of_fresh_pinned(d):
    out = torch.empty(d.shape, pin_memory=True)
    out[:4].copy_(d[:4] @ d, non_blocking=True)
    out[4:].copy_(d[4:] + 1, non_blocking=True)
    return out


@program
def download_in_place(d, p):
    p.copy_(d @ d, non_blocking=True)
    return d + 1


@program
def blocking_download_in_place_then_host_read(d, p):
    p.copy_(d + 1)
    return p @ p


@program
def upload_transposed(p):
    return p.t().to("cuda", non_blocking=True)


@program
def download_transposed(d):
    return d.t().cpu()


@program
def upload_strided_and_expanded(h, d):
    return h[:, ::2].cuda().t() @ d, h[:1].expand(h.shape).cuda() @ d


@program
def upload_channels_last(p):
    image = p.view(1, 4, 2, -1)
    return image.to("cuda", memory_format=torch.channels_last, non_blocking=True)


@program
def copies_with_casts(p, d):
    return p.to("cuda", torch.float16, True), d.to("cpu", torch.float64), p.to("cuda", torch.bfloat16) * 2


@program
def empty_and_scalar_copies(p, d):
    return p[:0].cuda(), p[0, 1].to("cuda", non_blocking=True) * d, d[:0].cpu(), d.sum().cpu()


@program
def constants_and_factories(d):
    rows = d.shape[0]
    return d + torch.arange(rows).to("cuda") + torch.ones(rows).cuda() + torch.tensor([[2.0]]).cuda()


@program
def long_literal(d):
    return d[:2, :8].reshape(-1) * torch.tensor([float(i * i) for i in range(16)], device="cuda")


@program
def same_device_move(d):
    d.to("cuda").add_(1)
    return d.cuda() * 2


@program
def streamed_layers(d, p1, p2, p3):
    for weight in (p1, p2, p3):
        d = F.gelu(F.linear(d, weight.to("cuda", non_blocking=True)))
    return d


@program
def pageable_layers(d, h1, h2, h3):
    return (d @ h1.cuda() @ h2.cuda()).relu() @ h3.cuda()


@program
def round_trip_in_chunks(p, d):
    return [(chunk.to("cuda", non_blocking=True) @ d).to("cpu", non_blocking=True) for chunk in p.chunk(4)]


@program
def host_work_between_copies(p, d):
    return ((p.cuda() @ d).cpu() @ p).cuda() @ d


@program
def source_overwritten_after_upload(p, d):
    uploaded = p.cuda()
    product = d @ d
    torch.mm(product.cpu(), p.clone(), out=p)
    return uploaded @ product


@program
def source_overwritten_after_download(d1, d2):
    saved = d1.to("cpu", non_blocking=True)
    d1.copy_(d2 @ d2)
    return saved


@program
def upload_mutated(p, d):
    uploaded = p.to("cuda", non_blocking=True)
    uploaded.mul_(2)
    return uploaded, uploaded @ d


@program
def trained_host_weights(d_g, p1_g, h2_g):
    return (d_g @ p1_g.to("cuda", non_blocking=True)).tanh() @ h2_g.cuda()


@program
def trained_through_a_download(d1_g, d2_g):
    return (d1_g @ d2_g).cpu()


@program
def trained_through_copy_(p_g, d):
    return torch.zeros_like(d).copy_(p_g, non_blocking=True) @ d


@program
def checkpointed_host_weights(d_g, p_g):
    def layer(x):
        return (x @ p_g.to("cuda", non_blocking=True)).tanh()

    return checkpoint(layer, checkpoint(layer, d_g, use_reentrant=False), use_reentrant=False)


@program
def under_autocast(d, p1, p2):
    with torch.autocast("cuda", torch.bfloat16):
        return d @ p1.to("cuda", non_blocking=True) @ p2.to("cuda", non_blocking=True)


@program
def async_source_overwritten_after_a_blocking_copy(p1, p2, d):
    product = p1.to("cuda", non_blocking=True) @ d
    on_host = product.cpu()
    torch.mm(p2, p2, out=p1)
    return on_host


@program
def async_copies_then_an_unrelated_blocking_one(p1, p2, h, d):
    product = d @ p1.to("cuda", non_blocking=True) @ p2.to("cuda", non_blocking=True)
    return product, h.cuda()


@program
def in_place_download_then_host_read(d, p):
    p.copy_(d @ d, non_blocking=True)
    total = d.sum().cpu()
    return p @ p, total


@program
def old_values_read_by_a_fused_kernel(d1, d2, p):
    before = d2.cos()
    d2.copy_(p, non_blocking=True)
    return before + d1, d2 + 1


@program
def download_between_matmuls(p1, p2, d):
    product = (p1.to("cuda", non_blocking=True) @ d).cpu()
    return p2.to("cuda", non_blocking=True) @ d, product @ product


def _features(source):
    """Of several dtypes and layouts, with odd lengths, an empty one and a 0-d one."""
    return [*source[:8, :7], source[:3].t(), source[:0], source[1, 2], source.view(2, 2, -1).permute(2, 0, 1)]


@program
def many_small_uploads(h, p, d):
    uploaded = [feature.to("cuda", non_blocking=True) for feature in (*_features(h), *_features(p))]
    uploaded += [
        h.view(torch.int16)[0, :5].cuda(),
        h.view(torch.int64)[1, :3].cuda(),
        h.view(torch.uint8)[2].cuda(),
    ]
    return sum(feature.float().cos().sum() for feature in uploaded[:-3]) + d, [x // 2 for x in uploaded[-3:]]


@program
def many_small_uploads_returned_and_mutated(h):
    uploaded = [feature.cuda() for feature in _features(h)]
    uploaded[0][2:4] = 1.0
    return uploaded[:7], [feature * 2 for feature in uploaded[7:]]


@program
def many_small_downloads(d):
    return [feature.cpu() for feature in _features(d @ d)], d.argmax(0).cpu(), (d > 0).cpu()


@program
def many_small_trained_uploads(h_g, d):
    return sum((row.cuda() * d).tanh() for row in (*h_g, h_g[0, :1], h_g[1, :1]))
