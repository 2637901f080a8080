import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from wrappers import steps

import fxpasses
from fxpasses.passes import ElideLayoutCopies
from fxpasses.testing import assert_equivalent, capture, op_names

pytestmark = pytest.mark.inductor


def elided(function, *args, dynamic=None):
    """The copies before and after, and the remarks."""
    module = capture(function, *args, stage="post_grad", dynamic=dynamic)
    before = op_names(module).count("aten::clone")
    remarks = ElideLayoutCopies()(module)
    assert_equivalent(ElideLayoutCopies(), function, *args, dynamic=dynamic, rtol=1e-4, atol=1e-4)
    return before, op_names(module).count("aten::clone"), " ".join(remark.message for remark in remarks)


def compiled_steps(function, *args, dynamic=None):
    """Also checks the values and the strides."""
    torch.compiler.reset()
    result, (code,) = run_and_get_code(torch.compile(function, backend="fxpasses", dynamic=dynamic), *args)
    torch.testing.assert_close(result, function(*args), check_stride=True, atol=1e-4, rtol=1e-4)
    return steps(code), code


def heads(x, w):
    return (part.unflatten(-1, (4, 8)).transpose(1, 2).contiguous() for part in (x @ w).chunk(3, -1))


def attend(x, w):
    return F.scaled_dot_product_attention(*heads(x, w)).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transposed_weight_is_not_copied(dynamic):
    args = torch.randn(16, 48), torch.randn(32, 48)
    assert compiled_steps(lambda x, w: x @ w.t().contiguous(), *args, dynamic=dynamic)[0] == ["mm"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_reads_its_projection_in_place(dynamic):
    assert compiled_steps(attend, torch.randn(2, 64, 32), torch.randn(32, 96) / 6, dynamic=dynamic)[0] == [
        "mm"
    ]


def test_the_query_is_copied_if_the_result_must_keep_its_layout():
    function, args = (
        lambda x, w: F.scaled_dot_product_attention(*heads(x, w)),
        (torch.randn(2, 6, 32), torch.randn(32, 96) / 6),
    )
    assert elided(function, *args)[:2] == (3, 1)
    compiled_steps(function, *args)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(x[:, :4].contiguous(), w[:, 4:].contiguous(), w[0]),
        lambda x, w: x.view(2, 4, 8).mT.contiguous() @ w.view(2, 4, 8),
        lambda x, w: x.view(2, 4, 8)[..., :4].contiguous() @ w[:4],
        lambda x, w: (x @ w).t().contiguous()[2:] @ w,
        lambda x, w: x.cuda().t().contiguous().cpu() @ w,
    ],
    ids=["linear", "bmm", "folded", "result", "download"],
)
def test_copies_in_front_of_matmuls_go(gpu, function):
    args = torch.randn(8, 8), torch.randn(8, 8)
    before, after, _ = elided(function, *args)
    assert before > after == 0
    torch.testing.assert_close(fxpasses.emit(function, *args)(*args), function(*args))


def written_source(x, w):
    product = x @ w.t().contiguous()
    w.add_(1)
    return product


def written_copy(x, w):
    copy = w.t().contiguous()
    product = x @ copy
    copy[0] = 1
    return product @ copy


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: (x @ (copy := w.t().contiguous()), copy[1:]), "returns it"),
        (written_source, "written to"),
        (written_copy, "written to"),
        (lambda x, w: x[:4, :4] @ w[::2, ::2].contiguous(), "contiguous rows or contiguous columns"),
        (lambda x, w: x @ w[:1].expand(8, 8).contiguous(), "contiguous rows or contiguous columns"),
        (lambda x, w: x.view(2, 4, 8)[:, :3].reshape(6, 8) @ w, "cannot be a view"),
        (lambda x, w: x @ (copy := w.t().contiguous()) + copy.as_strided([8, 8], [1, 1]), "as_strided"),
        (lambda x, w: x.half() @ w.t().contiguous().view(torch.half)[:, :8], "another layout"),
        (lambda x, w: x.cuda()[:, 1:5].contiguous() @ w.cuda()[:4], "16 bytes"),
        (lambda x, w: x.cuda()[:, :4].contiguous().cpu() @ w[:4], "dense source"),
    ],
)
def test_a_copy_that_is_needed_stays_and_the_remark_says_why(function, reason):
    before, after, remarks = elided(function, torch.randn(8, 8), torch.randn(8, 8))
    assert before == after == 1 and reason in remarks


def test_a_copy_that_is_saved_for_backward_stays():
    x, w = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8)
    compiled = torch.compile(lambda x, w: x @ w.t().contiguous(), backend="fxpasses")
    (gradient,) = torch.autograd.grad(compiled(x, w).sum(), x)
    torch.testing.assert_close(gradient, torch.ones(8, 8) @ w)


def test_a_copy_that_inductor_fuses_is_left_alone():
    assert elided(lambda x: x.sin().t().contiguous() @ x, torch.randn(8, 8)) == (1, 1, "")


@pytest.mark.parametrize("non_blocking", [False, True])
def test_an_upload_takes_the_dense_bytes_and_the_caller_may_still_overwrite_them(gpu, non_blocking):
    def upload(p, d):
        moved = p.t().contiguous().to("cuda", non_blocking=non_blocking)
        return d @ p.t().contiguous().to("cuda", non_blocking=non_blocking)[:, :8], moved

    p, d = torch.randn(512, 512).pin_memory(), torch.randn(4, 512, device="cuda")
    program = fxpasses.emit(upload, p, d)
    assert "host_kernel" not in steps(program.wrapper) and steps(program.wrapper).count("kernel") == 1
    expected, actual = upload(p, d), program(p, d)
    p.zero_()
    torch.testing.assert_close(actual, expected, check_stride=True, atol=1e-3, rtol=1e-3)
    assert gpu.hazards == []


def size_from(n, low=0):
    size = n.item()
    torch._check(size >= low)
    return size


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_reshape_of_unbacked_sizes_becomes_a_view():
    def rows(x, m, n):
        batch, length = size_from(m), size_from(n)
        product = (x.new_ones(batch * length, 8).cumsum(0) @ x).view(batch, length, 8)
        return product[..., :4].reshape(batch * length, 4) @ x[:4]

    x = torch.randn(8, 8)
    assert elided(rows, x, torch.tensor(3), torch.tensor(5))[:2] == (1, 0)
    for sizes in ((3, 5), (1, 1), (2, 0)):
        found, _ = compiled_steps(rows, x, *map(torch.tensor, sizes))
    assert found[-2:] == ["mm", "mm"]


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_batched_matmul_takes_a_transpose_of_unbacked_size():
    def gram(x, n):
        rows = x.new_ones(2 * (length := size_from(n, 1)), 8).cumsum(0) @ x
        return x.view(2, 4, 8) @ rows.view(2, length, 8).mT.contiguous()

    assert compiled_steps(gram, torch.randn(8, 8), torch.tensor(3))[0][-2:] == ["mm", "bmm"]


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_only_the_assertions_that_follow_from_others_are_dropped():
    def padded(x, n):
        size = size_from(n)
        torch._check(size % 8 == 0)
        torch._check(size % 4 == 0)
        torch._check(size // 3 <= size)
        torch._check(size % 3 != 1)
        return x.new_ones(size)

    _, code = compiled_steps(padded, torch.ones(1), torch.tensor(8))
    checks = " ".join(line for line in code.splitlines() if "if not" in line)
    assert "% 8" in checks and "% 3" in checks and "% 4" not in checks and "// 3" not in checks
    for wrong in (-8, 4, 16):
        with pytest.raises(RuntimeError):
            torch.compile(padded, backend="fxpasses")(torch.ones(1), torch.tensor(wrong))
