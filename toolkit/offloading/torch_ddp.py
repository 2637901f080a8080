"""Puts DDP's buckets, which are as large as all the gradients, in host memory if the budget lacks the room.

DDP's reducer allocates them in C++, with no hook, when it is made and once more after the first step.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from fxpasses.runtime.weights import Budget

from . import moving
from .torch_tensor import OffloadedTensor, hidden_from_dynamo
from .updates import budget_of, plan_for_training


class _BucketsInTheBudget(TorchDispatchMode):
    def __init__(self, budget: Budget, device: torch.device, dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self._budget, self._device, self._dtypes = budget, device, dtypes

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_a_bucket = kwargs.get("device") == self._device and kwargs.get("dtype") in self._dtypes
        if op is not torch.ops.aten.empty.memory_format or not is_a_bucket:
            return op(*args, **kwargs)
        layout = torch.empty(args[0], dtype=kwargs["dtype"], device="meta")
        return moving.empty_in_the_budget(layout, self._device, self._budget, OffloadedTensor)


def _mode_for(parameters: list[torch.Tensor]) -> _BucketsInTheBudget | None:
    budgets = {budget: each.device for each in parameters if (budget := budget_of(each))}
    for budget in budgets:
        # Now, since a weight that the reducer holds can no longer change its class.
        plan_for_training(budget)
    dtypes = {each.dtype for each in parameters}
    return next((_BucketsInTheBudget(budget, device, dtypes) for budget, device in budgets.items()), None)


@functools.cache
def keep_buckets_in_the_budget() -> None:
    if not dist.is_available():
        return
    reducer: Any = dist.Reducer
    make, rebuild = reducer.__init__, reducer._rebuild_buckets
    to_be_rebuilt: weakref.WeakKeyDictionary[Any, _BucketsInTheBudget] = weakref.WeakKeyDictionary()

    @hidden_from_dynamo
    def make_in_the_budget(self: Any, params: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
        if (mode := _mode_for(params)) is None:
            return make(self, params, *args, **kwargs)
        with mode:
            make(self, params, *args, **kwargs)
        to_be_rebuilt[self] = mode

    @hidden_from_dynamo
    def rebuild_in_the_budget(self: Any) -> bool:
        if self not in to_be_rebuilt:
            return rebuild(self)
        with to_be_rebuilt[self]:
            if has_rebuilt := rebuild(self):
                del to_be_rebuilt[self]
        return has_rebuilt

    reducer.__init__, reducer._rebuild_buckets = make_in_the_budget, rebuild_in_the_budget
