"""What each of two gloo ranks runs for test_distributed.py. It prints its findings as JSON."""

import copy
import json
import re
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fxpasses

FREE_STRIDES = {"keep_output_stride": False, "force_layout_optimization": True}


class Convolutions(nn.Module):
    """Each layer fills a bucket, so DDP splits between them."""

    def __init__(self, views):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3), nn.Linear(8, 64)
        self.views = views

    def forward(self, x):
        features = self.second(self.first(x).relu())
        bias = self.head.weight.sum(1) + self.head.bias
        if self.views:
            return features.view(len(x), -1).mean(1, keepdim=True) + bias
        return features.mean((1, 2, 3))[:, None] + bias


def train_with_ddp(backend, views, memory_format):
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    model = Convolutions(views).to(memory_format=memory_format)
    eager, split = (DistributedDataParallel(m, bucket_cap_mb=0.001) for m in (model, copy.deepcopy(model)))
    compiled = torch.compile(split, backend=backend, dynamic=True, options=FREE_STRIDES)
    for size in (9, 11):
        torch.manual_seed(size + dist.get_rank())
        x = torch.randn(size - 6, 4, size, size + 1).contiguous(memory_format=memory_format)
        outputs = [run(x) for run in (compiled, eager)]
        for output in outputs:
            output.square().mean().backward()
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (split, eager)))
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(Convolutions.forward.__code__)
    guards = [str(entry.guard_manager) for entry in entries]
    on_sizes = sum(len(re.findall(r"LAMBDA_GUARD|SYMBOLIC_SHAPE", text)) for text in guards)
    return {"compiles": len(entries), "parts": counters["aot_autograd"]["total"], "guards": on_sizes}


def ddp():
    # A hit brings other guards than a compile does, and one rank may hit what the other has just stored.
    torch._inductor.config.fx_graph_cache = False
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1000
    found = {b: train_with_ddp(b, False, torch.channels_last) for b in ("inductor", "fxpasses")}
    found["views"] = train_with_ddp("fxpasses", True, torch.contiguous_format)
    return found


class Block(nn.Linear):
    def forward(self, x):
        return nn.functional.gelu(x @ self.weight.t().contiguous() + self.bias)


def fsdp():
    def sharded():
        torch.manual_seed(0)
        model = nn.Sequential(*(Block(8, 8) for _ in range(3)))
        mesh = dist.init_device_mesh("cpu", (2,))
        for layer in (*model, model):
            fully_shard(layer, mesh=mesh)
        return model

    def step(run, model):
        with torch.profiler.profile() as profile:
            output = run(torch.full((4, 8), dist.get_rank() + 0.5))
            output.square().sum().backward()
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        collectives = [event.name for event in events if event.name.startswith("c10d::")]
        return collectives, [output, *(p.grad.full_tensor() for p in model.parameters())]

    eager, model = sharded(), sharded()
    for layer in model:
        layer.compile(backend="fxpasses")
    (order, results), code = run_and_get_code(step, model, model)
    eagers_order, expected = step(eager, eager)
    torch.testing.assert_close(results, expected)
    return {"order": order, "eager": eagers_order, "compiled": len(code)}


if __name__ == "__main__":
    name, rank, store = sys.argv[1:]
    fxpasses.config.strict = True
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
    print(json.dumps(globals()[name]()))
    dist.destroy_process_group()
