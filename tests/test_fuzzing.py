"""The whole pipeline against eager, on random programs and on each failure that they have found."""

import functools
import re

import pytest
import torch
from fuzzing import ACCEPTED, ON_THE_SIDE, Case, emitted, op_by_op, random_case, seeds, shrunk, verdict

import fxpasses
from fxpasses.analysis.dialect import Start
from fxpasses.passes import LowerTransfers

pytestmark = pytest.mark.inductor
SEEDS = seeds(default=25)


def case(program, results="", **settings):
    statements = program.replace("ASYNC", "non_blocking=True").split("; ")
    return Case(statements, [*results.split(), "d0 + 1"], **settings)


FOUND = {
    "an input that a download fills, that is uploaded and then written to": case(
        "h0.copy_(d0, ASYNC); t = d1.double(); t.copy_(h1, ASYNC); d1.copy_((d1 + h0.cuda()) % 5); "
        "h0.add_(1); u = t.long().abs().flatten().bincount().sum() % 5"
    ),
    "an input that a custom op and a download write to, and that is then uploaded": case(
        "fuzzed.negate_(p1); p1[1:3].copy_(d0[:2], ASYNC); t = d0.cpu(); d1.copy_(p1, ASYNC)"
    ),
    "an upload of a clone of a pinned input that was written to in part": case(
        "p1[0] = 2; t = p1.clone(); d1[1:3].copy_(t[:2], ASYNC)"
    ),
    "an upload of an input that was filled from such an input": case(
        "p1[0] = 2; p0.copy_(p1); t = p0.cuda(ASYNC)", "t"
    ),
    "a returned part of a transposed copy that was made beside a side stream": case(
        ON_THE_SIDE.format("a = d1 + 1", "u = d0.t().contiguous()") + "; t = u[:2, 1:4]", "t a"
    ),
    "an input that is written to while it is downloaded into another": case(
        "p0.copy_((p0.cuda(ASYNC) + d0) % 5, ASYNC); p1.copy_(d0, ASYNC); d0[0] = 2"
    ),
    "a product that is written to while it is downloaded into an input": case(
        "t = d1 @ p0.cuda(ASYNC); p1.copy_(t, ASYNC); t[d0[0, :2].long()] = d1[0]; "
        "u = t @ d0; fuzzed.negate_(t)",
        "t u",
    ),
    "a copy of a pinned download that another download fills": case(
        "a = d0.to('cpu', ASYNC); u = h0.cuda(); t = torch.empty_like(a).copy_(a); t.copy_(d1, ASYNC)", "t u"
    ),
    "a pinned input that is uploaded, and then filled with a gradient": case(
        "a = p1.cuda() * 2; p1.copy_(d1); t = h0 * (a @ p1.cuda()).sum().remainder(3).cpu()",
        "t",
        trained=("d1",),
        caller_copies=True,
    ),
    "the same with no blocking copy": case(
        "t = p1.cuda(ASYNC) * d1; p1.copy_(d1, ASYNC)", "t", trained=("d1",), caller_copies=True
    ),
    "a view of a clone taken between two uploads into an input, and read after a synchronize": case(
        "d1.copy_(h0); kept = d1.clone()[1:]; b = fuzzed.doubled(kept); "
        "torch.cuda.current_stream().synchronize(); d1.copy_(h1); t = kept + b",
        "t",
    ),
    "a clone taken between two downloads into an input, and read after a synchronize": case(
        "a = h0.to('cuda', ASYNC); h0.copy_((h0.cuda(ASYNC) + d0) % 5, ASYNC); kept = h0.clone(); "
        "b = fuzzed.doubled(h0) % 5; torch.cuda.current_stream().synchronize(); u = b + 6; h0.copy_(a); "
        "t = kept[kept > 2].sum() % 5",
        "t u",
    ),
    "an empty copy of a download that is filled again": case(
        "a = d0.to('cpu', ASYNC); v = a[:0]; u = p0.cuda(); a.add_(1); t = v.clone(); a.copy_(d1, ASYNC)",
        "a t",
    ),
    "a stack of a pinned tensor's rows": case(
        "p = torch.empty(p0.shape, pin_memory=True).copy_(p0 + 1); u = h0.cuda(); "
        "t = torch.stack([p[i] for i in range(3)])",
        "t u",
    ),
    "a copy of a pinned download that is then overwritten": case(
        "a = d1.to('cpu', ASYNC); u = h0.cuda(); t = torch.empty_like(h1).copy_(a); a.copy_(h1 + 1)", "a t u"
    ),
    "a transposed download, filled again from a sum that Inductor lays out its own way": case(
        "t = (d1.t() * 1).to('cpu', ASYNC); t.copy_((t.cuda(ASYNC) + d0) % 5, ASYNC)", "t"
    ),
    "a view's download that is waited for behind a side stream": case(
        "v = d1[1:]; " + ON_THE_SIDE.format("t = v.to('cpu', ASYNC)", "pass") + "; u = d0.cpu(); w = t + 1",
        "w",
    ),
    "a custom op's write to a reshaped tensor that is held for a side stream": case(
        ON_THE_SIDE.format("d1.reshape(-1).add_(1)", "pass")
        + "; t = d0 * d1.sum().remainder(3).cpu(); "
        + ON_THE_SIDE.format("u = t + 1", "fuzzed.negate_(d1)"),
        "u",
        dynamic=True,
    ),
    "a blocking download, overwritten unused": case(
        "t = d1.to('cpu', torch.float16); t.copy_(h1)", "t", always_overlap=False, caller_copies=True
    ),
    "an input that a download fills and the host overwrites, beside a side stream": case(
        "p1[1:3].copy_(d0[:2], ASYNC); "
        + ON_THE_SIDE.format("d1.copy_(1 - d1)", "u = d0.cpu()")
        + "; "
        + ON_THE_SIDE.format("t = torch.empty(p1.shape, pin_memory=True).copy_(p1)", "p1.copy_(u)"),
        caller_copies=True,
    ),
    "a clone taken between two writes to an input, and read beside a side stream": case(
        "fuzzed.negate_(d0); t = d0.clone(); d0[1:3].copy_(d1[:2]); "
        + ON_THE_SIDE.format("a = d1 + 1", "u = t + d1"),
        "u",
    ),
    "an offloaded weight's download, written to": case(
        "t = net[0].weight[1:3].cpu(); fuzzed.negate_(t)", "t", max_weight_bytes=800
    ),
    "an offloaded weight's unused download, behind the caller's own": case(
        "t = net[0].weight[1:3].cpu()", caller_copies=True, max_weight_bytes=800
    ),
    "an input written on a side stream with a gradient, and never joined": case(
        ON_THE_SIDE.format("d1.copy_(d1 + h0.cuda())", "pass").rpartition("\n")[0], trained=("h0",)
    ),
    "a host scalar that a custom op wrote to": case(
        "t = h0.sum() % 5; fuzzed.negate_(t); p0.copy_(1 - p0.cuda()); d1.add_(t); u = 1 - p0", "u"
    ),
    "two uploads whose waits change places": case(
        "t = torch.empty_like(d1).copy_(p1, ASYNC); n = d1.long().flatten().bincount(); "
        "u = d1.to('cpu', ASYNC); v = p0.t().to('cuda', torch.float16, ASYNC); w = u.reshape(-1)",
        "t v w",
        always_overlap=False,
    ),
    "a tensor from a side stream that only lends its type": case(
        ON_THE_SIDE.format("t = d1 * 2", "pass")
        + "; u = t + 1; v = h0.type_as(t); "
        + ON_THE_SIDE.format("pass", "pass"),
        "u v",
    ),
    "a source that races with two uploads, if it is pinned": case(
        "d0[1:3].copy_(h1[:2], ASYNC); t = h1.to('cuda', ASYNC); h1.neg_(); u = t.sum(0).to('cpu', ASYNC)",
        "u",
    ),
    "a pageable result overwritten from a pinned tensor": case(
        "t = torch.empty(h0.shape, pin_memory=True).copy_(h0); u = d1.cpu(); u.copy_(t)", "u"
    ),
    "an unused download on a side stream": case(
        "t = d1.long().flatten().bincount().sum(); "
        + ON_THE_SIDE.format("u = d1.t().to('cpu', torch.float64, ASYNC)", "d1.add_(d0)")
        + "; v = u.t().to('cuda', torch.float16, ASYNC); w = t.sum(0)",
        "w",
        always_overlap=False,
    ),
    "a copy of a filled input": case("d1.copy_(p0, ASYNC); t = d1.clone()", "t"),
    "a copy of a filled input, overwritten": case("d1.copy_(p0); t = d1.clone(); t.copy_(p1, ASYNC)", "t"),
    "a filled input copied to another": case("d1.copy_(p0); d0.copy_(d1); d1.copy_(p1)"),
    "a view of a filled input": case("p0.copy_(d1, ASYNC); t = p0[1:]", "t"),
    "a source overwritten after pinning": case("t = h0.pin_memory().to('cuda', ASYNC); h0.neg_()", "t"),
    "a write through a view of a copy": case("t = h0.cuda(); u = t[1:]; u.neg_()", "t"),
    "a fresh pageable target, uploaded and overwritten": case(
        "t = torch.empty_like(h0).copy_(d1, ASYNC); u = t.to('cuda', ASYNC); t[0] = 2", "t u"
    ),
    "a fresh pageable target, filled twice": case(
        "t = torch.empty_like(h0).copy_(d1, ASYNC); t.copy_(d0, ASYNC); p1.copy_(t)"
    ),
    "a blocking download, uploaded and overwritten": case(
        "t = d1.cpu(); u = t.to('cuda', ASYNC); t[0] = 2", "t u"
    ),
    "an upload written back to its source": case("t = p0.to('cuda', ASYNC); p0[1:3].copy_(t[:2], ASYNC)"),
    "a merged download that needs a merged upload": case(
        "d0[:, 0] = p1[:, 1]; a = p1.to('cuda', torch.float64, ASYNC).cpu(); b = d1.type_as(a); "
        "t = a.pin_memory().to('cuda', ASYNC); u = torch.empty_like(a).copy_(b)",
        "t u",
        always_coalesce=True,
    ),
    "merged uploads, downloaded together": case(
        "t = h0.cuda().cpu(); u = h1.cuda().cpu()", "t u", always_coalesce=True
    ),
    "an upload before a dead blocking copy": case("t = p0.to('cuda', ASYNC); u = t.cpu().cuda()", "t"),
    "an upload before an assignment": case("t = p0.to('cuda', ASYNC); d1[:, 0] = h0[:, 1]", "t"),
    "an upload of a clone": case("t = p0.clone().to('cuda', ASYNC)", "t"),
    "an in-place upload of a clone": case("d1.copy_(p0.clone(), ASYNC); p0.add_(1)"),
    "an upload that outgrows its budget": case(
        "d1.neg_(); t = p1.cuda()", "t", dynamic=True, max_prefetch_bytes=300
    ),
    "a cast and blocking download of a side stream's result": case(
        ON_THE_SIDE.format("t = d1 + 1", "pass") + "; u = t.to('cpu', torch.float16)", "u"
    ),
    "equal casts on a side stream and beside it": case(
        "a = d1.long().sum(); " + ON_THE_SIDE.format("t = d1.long().max()", "pass"), "a t"
    ),
    "a host kernel beside a side stream": case(
        "a = (d1 + 1).cpu(); " + ON_THE_SIDE.format("t = a + d1.long().sum().item()", "u = d1.cpu()"), "t"
    ),
    "a copy of a written input, and a side stream": case(
        "h1[0] = 2; " + ON_THE_SIDE.format("a = d1.cpu()", "t = torch.empty_like(h0)") + "; t.copy_(h1)", "t"
    ),
    "a gradient made on a side stream": case(
        ON_THE_SIDE.format("t = d1.to('cpu', ASYNC)", "u = d1[:3]"), "t u", trained=("d1",)
    ),
    "an assignment that casts a download": case("t = d0.double(); p1[:, 0] = t[:, 1]"),
    "an assignment that casts an upload": case("t = h0.long(); d1[:, 0] = t[:, 1]"),
    "a copy of a filled input, and a view of it": case(
        "d1.copy_(p0, ASYNC); t = d1.clone(); u = t[1:].t()", "t u"
    ),
    "merged downloads of inputs that lie apart": case(
        "t = d1.cpu().double(); u = h0[0].to('cuda', ASYNC); v = d0.to('cpu', ASYNC).t()",
        "t v",
        always_coalesce=True,
    ),
    "a host input, read and then written by fused kernels": case(
        "p1.copy_(p0); a = (p1 + 1).pin_memory(); t = p1.sum(0) % 7; u = h0.cuda(); "
        "p0[1:][1:3].copy_(h1[:2]); v = a[1:]",
        "t u v",
    ),
    "an in-place download on a side stream, and other work": case(
        "a = d0 @ d1; b = p0.cuda(); c = p0.half(); "
        + ON_THE_SIDE.format("c.copy_(b, ASYNC)", "a[0] = 2")
        + "; "
        + ON_THE_SIDE.format("pass", "b.copy_(a)"),
        "a",
    ),
    "an assignment that is a side stream's only wait": case(
        ON_THE_SIDE.format("d0[0] = p1[1]", "d0.copy_(p0, ASYNC)")
    ),
    "a side stream joined twice, in training": case(
        "u = h0 * 2; " + "; ".join(ON_THE_SIDE.format(s, "pass") for s in ("a = d0 + 1", "t = d1 % 7")),
        "t u",
        trained=("h0",),
    ),
    "an upload's source, filled from a trained tensor": case(
        "t = p0.to('cuda', ASYNC); p0.copy_(d1, ASYNC)", "t", trained=("d1",)
    ),
    "a backward whose download from a side stream moves up": case(
        ON_THE_SIDE.format("a = p1.to('cuda', ASYNC)", "pass") + "; d1[:, 0] = h0[:, 1]; t = a[0].cpu()",
        "t",
        trained=("p1", "h0"),
    ),
    "an assignment from a trained host tensor": case("t = d1 + 1; t[:, 0] = h0[:, 1]", "t", trained=("h0",)),
    "a download filled again, and copied to an input": case(
        "t = d1.cpu(); h1.copy_(t); h1[1:3].copy_(d1[:2], ASYNC)"
    ),
    "an upload, partly filled and then read": case(
        "t = (p0 @ p0).to('cuda', ASYNC); t[1:3].copy_(h0[:2], ASYNC); u = 1 - t", "t u"
    ),
    "an input filled from a pinned one, and uploaded": case("h0.copy_(p0); t = h0.to('cuda', ASYNC)", "t"),
    "an upload that transposes": case("t = torch.empty_like(d0).copy_(p1.t(), ASYNC) @ d0 @ d0", "t"),
    "an upload that transposes, and its source overwritten": case(
        "t = torch.empty_like(d0).copy_(p1.t(), ASYNC); p1.neg_()", "t"
    ),
    "a side stream's tensor, filled by a blocking upload": case(
        ON_THE_SIDE.format("a = d1 + 1", "pass") + "; a[1:3].copy_(h0[:2]); t = -a; u = t.cpu()", "t"
    ),
    "a side stream's trained tensor, filled by a blocking upload": case(
        ON_THE_SIDE.format("a = d1 + 1", "pass") + "; a.copy_(h0)", trained=("d1",)
    ),
    "a blocking upload that casts on a side stream, read with no wait": case(
        ON_THE_SIDE.format("a = h0.to('cuda', torch.float64)", "t = a + 1"), "a t"
    ),
    "a side stream's tensor, held only by a dead blocking upload": case(
        ON_THE_SIDE.format("a = d1.long()", "pass") + "; t = a + 1; u = p0.cuda()[:0].add_(1)", "t"
    ),
    "an early upload, downloaded": case("t = h0.cuda().reshape(-1).to('cpu', ASYNC)", "t"),
    "an async download through a host temporary": case("t = d1.t().to('cpu', torch.float64, ASYNC)", "t"),
    "a download of a filled input that is written to again": case(
        "d1[1:3].copy_(h0[:2], ASYNC); t = d1.to('cpu', ASYNC); d1[0] = 2",
        "t",
    ),
    "a pinned input pinned again, behind the caller's download": case(
        "t = p1.pin_memory().to('cuda', ASYNC); u = t.cpu(); p1.neg_()", "u", caller_copies=True
    ),
    "an upload that only an empty download waits for": case(
        "t = p1.to('cuda', ASYNC); p0.neg_(); a = t.cpu(); u = t[:0].cpu()", "u"
    ),
    "a copy of a pinned download": case("a = d1.to('cpu', ASYNC); u = a.cuda(); t = a.clone()", "t"),
    "an unused index from the host": case("t = d1[p0.flatten()[:3].long() % 2] * 1", caller_copies=True),
    "a filled input, uploaded": case(
        "p1.copy_(d1); t = p1.to('cuda', ASYNC) + 1", "p1 t", always_overlap=False
    ),
    "a download into an input, beside two that the host reads": case(
        "p0.copy_(1 - p0.cuda()); t = d1[:, ::2].cpu(); "
        "u = torch.cat([t.to('cuda', ASYNC), h0.to('cuda', ASYNC)], 1).cpu()",
        "u",
        max_prefetch_bytes=0,
    ),
    "a write to a tensor that was packed with two bytes of another dtype": case(
        "a = d0.sum().to('cpu', torch.float16); t = d1 + 1; b = t.cpu(); b.copy_(a); t[1:3].copy_(b[:2])",
        "t",
        always_coalesce=True,
    ),
    "a download into a part of an input that starts inside its storage": case(
        "p0[1:3].copy_(d0[:2], ASYNC)", skipped_rows=2
    ),
    "a download after the last use of a pinned copy of its size": case(
        "a = (h1 + 1).pin_memory().long(); b = a[a > 2].sum() % 5; t = (d1 + b.cuda()).cpu()", "t"
    ),
    "a download into an input, whose wait is that of a later upload": case(
        "p0.copy_(d0, ASYNC); t = h0.view(torch.int16).to('cuda', ASYNC) + 1; u = t + d0.sum().item()", "t"
    ),
}
if torch.__version__ < "2.12":
    # Stock moves the pinned tensor's constructor to the GPU, and fails.
    del (
        FOUND["a pageable result overwritten from a pinned tensor"],
        FOUND["a stack of a pinned tensor's rows"],
    )


@pytest.mark.parametrize("compile_with", [op_by_op, emitted])
@pytest.mark.parametrize("name", FOUND)
def test_a_failure_once_found_stays_mended(name, compile_with):
    assert verdict(FOUND[name], compile_with) == ("matches", "")


@pytest.mark.parametrize("name", [name for name in FOUND if not re.search("side stream|unused", name)])
def test_it_stays_mended_with_the_lowering_alone_before_autograd(name):
    def lowered_early(function, args, pipeline, dynamic):
        with torch._inductor.config.patch(pre_grad_custom_pass=LowerTransfers()):
            return emitted(function, args, fxpasses.Pipeline([]), dynamic)

    assert verdict(FOUND[name], lowered_early) == ("matches", "")


@pytest.mark.parametrize(
    ("compile_with", "seed"),
    [*((op_by_op, seed) for seed in SEEDS), *((emitted, seed) for seed in SEEDS[: len(SEEDS) // 8])],
)
def test_a_random_program_matches_eager(compile_with, seed):
    program = random_case(seed)
    check, how = verdict(program, compile_with)
    assert check in ACCEPTED, (
        f"{how}\n{shrunk(program, functools.partial(verdict, compile_with=compile_with))}"
    )


def test_a_missing_wait_is_found_and_shrunk(monkeypatch):
    def never_block(graph):
        for start in Start.all_in(graph):
            start.update(non_blocking=True)

    monkeypatch.setattr(Case, "pipeline", lambda case: fxpasses.Pipeline([LowerTransfers(), never_block]))
    program = case("a = h0 + 1; t = p0.cuda(); u = d1 * 2", "a t u")
    assert verdict(program, op_by_op)[0] == "hazards"
    assert shrunk(program, lambda case: verdict(case, op_by_op)).statements == ["t = p0.cuda()"]


@pytest.mark.parametrize(("stocks_error", "expected"), [(1, "as stock"), (2, "values")])
def test_only_stocks_very_own_wrong_value_is_excused(stocks_error, expected):
    def wrongly(function, args, pipeline, dynamic):
        error = 1 if pipeline.passes else stocks_error
        return lambda *args: [result + error for result in function(*args)]

    assert verdict(case("t = d1 * 2", "t"), wrongly)[0] == expected


def test_stocks_wrong_value_is_excused_beside_a_copy_that_only_stock_makes_blocking():
    program = case("h1.copy_(p1); fuzzed.negate_(p1); t = torch.empty_like(d1).copy_(p0, ASYNC)", "t")
    assert verdict(program, emitted)[0] in ("as stock", "matches")
