"""Two ranks over NCCL: each collective's values, then DDP, FSDP2 and `offload` against one process.

Last come two races, whose lines are marked.
"""

import copy
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

sys.path.insert(0, str(Path(__file__).parents[2]))
from mutating import without
from offloaded_models import layers, resident_and_offloaded, weight_bytes

import fxpasses


def collectives(rank):
    def mine():
        return torch.tensor([1.0, 2.0], device="cuda") + 2 * rank

    for op, expected in {"SUM": [4, 6], "AVG": [2, 3], "MAX": [3, 4], "PRODUCT": [3, 8]}.items():
        dist.all_reduce(x := mine().bfloat16(), getattr(dist.ReduceOp, op))
        assert x.tolist() == expected
    dist.broadcast(x := mine(), 1)
    assert x.tolist() == [3, 4]
    dist.reduce(x := mine(), 0)
    assert x.tolist() == [[4, 6], [3, 4]][rank]
    dist.all_gather(parts := [mine(), mine()], mine())
    assert torch.cat(parts).tolist() == [1, 2, 3, 4]
    dist.all_to_all_single(x := mine(), mine())
    assert x.tolist() == [[1, 3], [2, 4]][rank]
    swap = [dist.P2POp(dist.irecv, x := mine(), 1 - rank), dist.P2POp(dist.isend, mine(), 1 - rank)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    assert x.tolist() == [[3, 4], [1, 2]][rank]
    alone = [dist.new_group([each]) for each in range(2)][rank]
    dist.all_reduce(x := mine(), group=alone)
    assert x.equal(mine())


def train(model, batches, kind=torch.optim.SGD):
    optimizer = kind(model.parameters(), 0.1)
    for batch in batches:
        model(batch.cuda()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(torch.ones(1, 4, device="cuda"))


def train_adapters(batches, rank):
    """DDP over the resident last layer, on top of frozen layers that are offloaded."""
    model = nn.Sequential(nn.Linear(4, 64), *layers(), nn.Linear(64, 2))
    model[:-1].requires_grad_(False)
    resident, offloaded = resident_and_offloaded(model, 0.6)
    with warnings.catch_warnings(action="error", category=fxpasses.WeightBudgetWarning):
        replica = nn.parallel.DistributedDataParallel(offloaded)
        torch.testing.assert_close(train(replica, batches[:, rank]), train(resident, batches))


def train_every_weight(batches, rank, **options):
    """With AdamW and DDP's buckets, that takes ten times the budget."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, 128, bias=False), *(nn.Linear(128, 128, bias=False) for _ in range(12))
    )
    resident = nn.parallel.DistributedDataParallel(copy.deepcopy(model).cuda(), **options)
    expected, budget = train(resident, batches[:, rank], torch.optim.AdamW), weight_bytes(model) * 3 // 4
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["allocated_bytes.small_pool.current"]
    replica = nn.parallel.DistributedDataParallel(fxpasses.offload(model, budget), **options)
    assert train(replica, batches[:, rank], torch.optim.AdamW).equal(expected)
    # The large pool holds only cuBLAS's workspace.
    peak = torch.cuda.memory_stats()["allocated_bytes.small_pool.peak"] - before
    assert peak <= 1.1 * budget, (peak, budget)


def refuse_fsdp(sharded):
    offloaded = fxpasses.offload(layers(), 40_000)
    for call in (lambda: fxpasses.offload(sharded), lambda: fully_shard(offloaded)(torch.ones(64).cuda())):
        with pytest.raises(ValueError, match="sharded by FSDP"):
            call()


def main(rank, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2, device_id=rank)
    collectives(rank)
    torch.manual_seed(0)
    model, batches = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).cuda(), torch.randn(3, 2, 5, 4)
    replica, sharded = nn.parallel.DistributedDataParallel(copy.deepcopy(model)), copy.deepcopy(model)
    for module in (*sharded, sharded):
        fully_shard(module, offload_policy=CPUOffloadPolicy())
    expected = train(model, batches)
    for parallel in (replica, sharded):
        torch.testing.assert_close(train(parallel, batches[:, rank]), expected)
    train_adapters(batches, rank)
    for is_a_view in (False, True):
        train_every_weight(batches, rank, gradient_as_bucket_view=is_a_view)
    refuse_fsdp(sharded)
    total = torch.ones(2, device="cuda")
    work = dist.all_reduce(total, async_op=True)
    total.sum()  # before the wait
    work.wait()
    # Where it waits depends on the version.
    gathers = getattr(_fsdp_collectives, "_wait_all_gather", _fsdp_collectives.foreach_all_gather_copy_out)
    with without(gathers, "wait_event"):
        sharded(torch.ones(1, 4, device="cuda"))  # before the weights are gathered
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), 2, start_method="fork")
