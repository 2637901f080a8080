"""`GatherExperts` on captured graphs."""

import pytest
import torch
from torch import nn
from torch.nn.functional import embedding, grouped_mm

import fxpasses
from fxpasses.analysis.dialect import Fetch, FetchChosen, FetchRows, MultiplyExperts
from fxpasses.passes import GatherExperts
from fxpasses.testing import assert_equivalent, capture


@pytest.fixture
def stack(gpu):
    stacks = nn.ParameterList(torch.randn(4, 16, 16, dtype=torch.bfloat16) for _ in range(4))
    yield fxpasses.offload(stacks.requires_grad_(False), 4096)[0]


def ids():
    return torch.tensor([1, 3, 3, 4], dtype=torch.int32, device="cuda")


def rows():
    return torch.ones(4, 16, dtype=torch.bfloat16, device="cuda")


def ops_after_the_pass(function, *args):
    graph = capture(function, *args, stage="post_grad").graph
    remarks = GatherExperts()(graph)
    assert not any(remark.applied for remark in GatherExperts()(graph))
    kinds = (Fetch, FetchChosen, FetchRows, MultiplyExperts)
    return [kind for kind in kinds for _ in kind.all_in(graph)], [remark.applied for remark in remarks]


@pytest.mark.parametrize(
    "read",
    [
        lambda stack, ids: stack[ids - 2],
        lambda stack, ids: stack.transpose(1, 2).index_select(0, ids - 1),
        lambda stack, ids: embedding(ids.view(2, 2) - 1, stack.flatten(1)),
    ],
)
def test_a_gather_needs_only_its_rows(stack, read):
    assert ops_after_the_pass(read, stack, ids()) == ([FetchRows], [True])
    assert_equivalent(GatherExperts(), lambda ids: read(stack, ids) * 2, ids(), fires=True)


@pytest.mark.parametrize(
    ("prepare", "kind"),
    [
        (lambda stack: stack, MultiplyExperts),
        (lambda stack: (stack.float() * 2).view(4, 32, 8).bfloat16().view(4, 16, 16), FetchChosen),
        (lambda stack: stack.flip(0), Fetch),
        (lambda stack: (stack * 2).view(16, 4, 16).transpose(0, 1).contiguous(), Fetch),
    ],
)
def test_a_grouped_matmul_needs_only_its_experts_unless_they_are_mixed_first(stack, prepare, kind):
    def multiply(x, offsets):
        return grouped_mm(x, prepare(stack).transpose(1, 2), offs=offsets)

    assert ops_after_the_pass(multiply, rows(), ids()) == ([kind], [True] * (kind is not Fetch))


def test_experts_that_something_else_reads_too_are_all_fetched(stack):
    def multiply(x, offsets):
        scaled = stack * 2
        return grouped_mm(x, scaled.transpose(1, 2), offs=offsets), scaled.sum()

    assert ops_after_the_pass(multiply, rows(), ids()) == ([Fetch], [])


def test_another_form_is_declined_and_other_indexing_is_left_alone(stack):
    batched = ops_after_the_pass(
        lambda x: grouped_mm(x, stack.transpose(1, 2)), rows().expand(4, 4, 16).clone()
    )
    assert batched == ([Fetch], [False])
    assert ops_after_the_pass(lambda ids: stack[:, ids], ids()) == ([Fetch], [])
