"""Which weights stay on the GPU."""

import random

import pytest

from fxpasses.runtime.placement import Item, Kind, plan, sent_bytes

LAYER = [Item(size, Kind.MATRIX) for size in (32, 8, 8, 32, 112, 112, 112)] + [Item(1, Kind.SMALL)]
LLAMA = [Item(1002, Kind.TABLE), *LAYER * 32, Item(1002, Kind.MATRIX)]


@pytest.mark.parametrize("budget", [3000, 8000, 12000])
def test_little_more_is_sent_than_what_does_not_fit(budget):
    chosen = plan(LLAMA, budget)
    least = sum(item.nbytes for item in LLAMA[1:]) - budget
    assert sent_bytes(LLAMA, chosen.resident) <= least + 4 * 112
    assert 0 not in chosen.resident and len(LLAMA) - 1 in chosen.resident


@pytest.mark.parametrize("seed", range(100))
def test_any_plan_keeps_the_budget_and_has_room_for_each_upload(seed):
    draw = random.Random(seed)
    items = [
        Item(draw.choice([1, 3, 10, 40, 100]), draw.choice(list(Kind))) for _ in range(draw.randint(1, 30))
    ]
    fixed = {index for index, item in enumerate(items) if item.kind is Kind.FIXED}
    budget = sum(items[index].nbytes for index in fixed) + draw.randint(100, 600)
    chosen = plan(items, budget)
    sent = [
        item
        for index, item in enumerate(items)
        if index not in chosen.resident and item.kind is not Kind.TABLE
    ]
    assert sum(items[index].nbytes for index in chosen.resident) + chosen.window <= budget
    assert fixed <= chosen.resident and all(item.nbytes <= chosen.window for item in sent)
