"""Small CUDA scripts, each with the hazard that `fxpasses check` must find in it, or None.

    fxpasses check check_scripts.py NAME

The verdicts are model-labelled, from CUDA's rules and from torch's calls into the CUDA runtime.
"""

import copy
import io
import os
import pickle
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist
from torch import nn

VERDICTS = {}


def verdict(kind):
    def note(script):
        VERDICTS[script.__name__] = kind
        return script

    return note


# Ordinary scripts.


@verdict(None)
def checkpoint_round_trip():
    file = io.BytesIO()
    torch.save(torch.ones(2, device="cuda"), file)
    for where in (None, "cuda"):
        file.seek(0)
        assert torch.load(file, map_location=where).is_cuda


@verdict(None)
def data_parallel():
    net, x = nn.Linear(4, 2), torch.randn(6, 4)
    torch.testing.assert_close(nn.DataParallel(copy.deepcopy(net).cuda())(x).cpu(), net(x))


@verdict(None)
def ddp_with_one_rank():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    net = nn.parallel.DistributedDataParallel(nn.Linear(4, 2).cuda())
    net(torch.ones(3, 4, device="cuda")).sum().backward()
    assert net.module.bias.grad.tolist() == [3, 3]


@verdict(None)
def default_device_and_generator():
    torch.set_default_device("cuda")
    assert torch.randn(2, generator=torch.Generator("cuda").manual_seed(1)).is_cuda


@verdict(None)
def memory_statistics():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.empty(2**20, device="cuda")
    assert torch.cuda.max_memory_allocated() - before == 2**22 < torch.cuda.mem_get_info()[0]


@verdict(None)
def autocast_sums_in_float32():
    with torch.autocast("cuda", torch.float16):
        a = torch.full((16, 16), 10.0, device="cuda")
        assert (a @ a).sum().item() == 409600


@verdict(None)
def cuda_graph_reads_its_source_at_each_replay():
    source, graph = torch.zeros(3).pin_memory(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.to("cuda", non_blocking=True) * 2
    source.fill_(9)
    graph.replay()
    assert result.tolist() == [18] * 3


@verdict(None)
def compiled_step_with_graph_breaks():
    net, x = nn.Linear(4, 1).cuda(), torch.ones(2, 4, device="cuda")
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    @torch.compile(backend="fxpasses")
    def step():
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    assert step() > step()


@verdict(None)
def reduce_overhead_with_a_host_bias():
    def layer(x, bias):
        return (x @ x + bias.to(x.device)).relu()

    compiled, x, bias = (
        torch.compile(layer, backend="fxpasses", mode="reduce-overhead"),
        torch.eye(4).cuda(),
        torch.ones(4),
    )
    for _ in range(4):
        torch.testing.assert_close(compiled(x, bias.add_(1)), layer(x, bias))


# Correct code that looks wrong, beside its wrong twin.


def _feed(waits_before_allocating):
    main, feeder, host = torch.cuda.current_stream(), torch.cuda.Stream(), torch.ones(8).pin_memory()
    total = torch.zeros(8, device="cuda")
    for _ in range(3):
        if waits_before_allocating:
            feeder.wait_stream(main)
        with torch.cuda.stream(feeder):
            piece = host.to("cuda", non_blocking=True)
        main.wait_stream(feeder)
        total += piece
        del piece


@verdict(None)
def freed_early_but_its_stream_waits_before_the_next_allocation():
    _feed(True)


@verdict("use-after-free")
def freed_early_and_its_stream_allocates_again():
    _feed(False)


@verdict(None)
def index_fill_beside_a_load_into_another_row():
    cache, saved = torch.ones(4, 8, device="cuda"), torch.ones(8).pin_memory()
    rows = torch.tensor([0], device="cuda")
    torch.cuda.synchronize()
    cache.index_fill_(0, rows, 0)
    with torch.cuda.stream(torch.cuda.Stream()):
        cache[2].copy_(saved, non_blocking=True)
    torch.cuda.synchronize()


@verdict(None)
def cast_of_channels_last_goes_through_a_host_temporary():
    source = torch.ones(2, 3, 4, 4).contiguous(memory_format=torch.channels_last).pin_memory()
    uploaded = source.to("cuda", torch.float16, non_blocking=True)
    source.zero_()
    assert uploaded.sum().item() == 96


# Races that are easy to miss.


@verdict("host-race")
def pickle_an_unfinished_download():
    pickle.dumps(torch.ones(8, device="cuda").to("cpu", non_blocking=True))


@verdict("host-race")
def row_into_a_slice_of_one_row():
    row, table = torch.ones(8).pin_memory(), torch.zeros(4, 8, device="cuda")
    table[:1].copy_(row, non_blocking=True)
    row.zero_()


@verdict("host-race")
def query_whose_answer_is_ignored():
    result = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    torch.cuda.current_stream().record_event().query()
    result.sum()


@verdict("race")
def generic_stream_given_a_cuda_event():
    """torch 2.11 to 2.16 issue no wait for this pair of types."""
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(4, device="cuda")
    torch.accelerator.current_stream().wait_event(side.record_event())
    x * 2


@verdict("race")
def thread_that_outlives_the_main_one():
    def work():
        time.sleep(0.5)
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.ones(4, device="cuda")
        x * 2

    threading.Thread(target=work).start()


@verdict("race")
def own_triton_kernel_with_no_wait():
    global tl
    import triton
    import triton.language as tl

    @triton.jit
    def triple(source, target, N: tl.constexpr):
        at = tl.arange(0, N)
        tl.store(target + at, 3 * tl.load(source + at))

    x, y = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        triple[(1,)](x, y, N=8)
    torch.cuda.synchronize()


def both(name, kind, script):
    """Registers `script(True)` as correct, and `script(False)` as holding the hazard."""
    for label, is_safe in (("safe", True), ("racy", False)):
        VERDICTS[f"{name}_{label}"] = None if is_safe else kind
        globals()[f"{name}_{label}"] = lambda is_safe=is_safe: script(is_safe)


def _reading_a_download(read):
    def script(waits):
        buffer = torch.zeros(3000).pin_memory()
        array = buffer.numpy()
        buffer.copy_(torch.ones(3000, device="cuda"), non_blocking=True)
        if waits:
            torch.cuda.synchronize()
        with tempfile.TemporaryFile(buffering=0) as file:
            read(buffer, array, file)

    return script


for _name, _read in {
    "numpy_view": lambda buffer, array, file: array.sum(),
    "tolist": lambda buffer, array, file: buffer.tolist(),
    "save": lambda buffer, array, file: torch.save(buffer, file),
    "file_write": lambda buffer, array, file: file.write(array),
    "deepcopy": lambda buffer, array, file: copy.deepcopy(buffer),
}.items():
    both(f"download_read_by_{_name}", "host-race", _reading_a_download(_read))


def _refilling(fill):
    def script(is_other_slot):
        slots = torch.zeros(2, 8).pin_memory()
        slots[1].to("cuda", non_blocking=True)
        fill(slots[0] if is_other_slot else slots)
        assert slots[0].tolist() == [1] * 8

    return script


def _read_from_a_file(target):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(torch.ones(16).numpy())
        file.seek(0)
        file.readinto(target.numpy())


both("slot_refilled_by_torch", "host-race", _refilling(lambda target: target.fill_(1)))
both("slot_refilled_by_numpy", "host-race", _refilling(lambda target: target.numpy().fill(1)))
both("slot_refilled_from_a_file", "host-race", _refilling(_read_from_a_file))


def _indexing(touch):
    def script(is_other_row):
        cache, saved = torch.ones(4, 8, device="cuda"), torch.ones(8).pin_memory()
        rows = torch.tensor([0, 3 if is_other_row else 2], device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            cache[2].copy_(saved, non_blocking=True)
        touch(cache, rows)
        torch.cuda.synchronize()

    return script


for _name, _touch in {
    "index_copy": lambda cache, rows: cache.index_copy_(0, rows, cache.new_zeros(2, 8)),
    "index_add": lambda cache, rows: cache.t().index_add_(1, rows, cache.new_zeros(8, 2)),
    "assignment": lambda cache, rows: cache.__setitem__((rows - 4, rows), cache.new_zeros(2)),
    "scatter": lambda cache, rows: cache.scatter_(0, rows.view(2, 1).expand(2, 3), 0),
    "put": lambda cache, rows: cache.put_(rows * 8, cache.new_zeros(2)),
    "masked_fill": lambda cache, rows: cache.masked_fill_(rows.new_zeros(4, 1).index_fill(0, rows, 1) > 0, 0),
    "lookup": lambda cache, rows: cache[rows],
    "embedding": lambda cache, rows: nn.functional.embedding(rows, cache),
}.items():
    both(f"{_name}_beside_a_load", "race", _indexing(_touch))


def _polled(polls):
    result, done = torch.ones(4, device="cuda").to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()
    while not done.query() and polls:
        pass
    result.sum()


def _replayed(waits):
    x, graph, side = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            doubled = x * 2
        torch.cuda.current_stream().wait_stream(side)
        y = doubled + 1
    graph.replay()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert y.sum().item() == 12
    torch.cuda.synchronize()


def _compiled(waits):
    @torch.compile(backend="inductor")
    def twice(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    with torch.cuda.stream(side):
        x = torch.ones(4, device="cuda")
    if waits:
        main.wait_stream(side)
    twice(x)
    torch.cuda.synchronize()


def _loaded(waits):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    for batch in torch.utils.data.DataLoader(range(12), 2, num_workers=1, pin_memory=True):
        with torch.cuda.stream(side):
            batch = batch.cuda(non_blocking=True)
        if waits:
            main.wait_stream(side)
        batch.record_stream(main)
        batch * 2


both("query_polled", "host-race", _polled)
both("graph_result_read_on_a_side_stream", "race", _replayed)
both("compiled_code_given_a_side_streams_tensor", "race", _compiled)
both("batches_from_the_pinning_thread", "race", _loaded)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
