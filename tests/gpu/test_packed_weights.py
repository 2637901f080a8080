"""Weights that look expanded and hold only their packed parts."""

import native
import pytest
import torch
from offload_actions import from_integers, secretly_shrinking

from fxpasses.offloading.tensor.recipes import Recipe
from fxpasses.offloading.tensor.torch_packed import packed

pytestmark = pytest.mark.gpu
secretly_shrinking.register_fake(lambda x, weight: x.new_empty(len(x), len(weight)))


def multiply(weight):
    return secretly_shrinking(torch.ones(2, 8, device="cuda"), weight.detach())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_write_that_an_ops_schema_hides_is_kept(is_compiled):
    parts = [torch.randint(-9, 9, (4, 8), dtype=torch.int8).cuda(), torch.full((4, 1), 0.25).cuda()]
    expected, weight = from_integers(*parts), packed(Recipe(from_integers, is_by_rows=True), parts)
    multiply(expected), (torch.compile(multiply, backend="fxpasses") if is_compiled else multiply)(weight)
    assert torch.equal(weight, expected)


def test_an_extension_gets_an_error_until_the_address_has_been_asked_for():
    parts = [torch.ones(4, 8, dtype=torch.int8).cuda(), torch.full((4, 1), 0.5).cuda()]
    weight = packed(Recipe(from_integers, is_by_rows=True), parts)
    with pytest.raises(RuntimeError, match="kept packed"):
        native.halve(weight)
    weight.data_ptr(), native.halve(weight)
    assert weight.eq(0.25).all()
