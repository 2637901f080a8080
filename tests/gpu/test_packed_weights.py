"""Weights that look expanded and hold only their packed parts."""

import pytest
import torch
from offload_actions import from_integers, secretly_shrinking

from fxpasses.offloading.tensor.recipes import Recipe
from fxpasses.offloading.tensor.torch_packed import packed

pytestmark = pytest.mark.gpu


def test_a_write_that_an_ops_schema_hides_is_kept():
    parts = [torch.randint(-9, 9, (4, 8), dtype=torch.int8).cuda(), torch.full((4, 1), 0.25).cuda()]
    expected, weight = from_integers(*parts), packed(Recipe(from_integers, is_by_rows=True), parts)
    for each in (expected, weight):
        secretly_shrinking(torch.ones(2, 8).cuda(), each.detach())
    assert torch.equal(weight, expected)
