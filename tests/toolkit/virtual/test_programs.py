"""Ordinary CUDA code gives the CPU's values, and behaves as on a GPU."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import fxpasses
from fxpasses.virtual import NotModelledError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(10, 8), nn.BatchNorm1d(5)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.conv, self.rnn = nn.Conv1d(5, 5, 3, padding=1), nn.GRU(8, 8, batch_first=True)

    def forward(self, ids):
        x = self.layer(self.embed(ids) + torch.arange(8, device=ids.device))
        return self.rnn(self.norm(self.conv(x)))[0][:, -1, :3]


def train(device, make_optimizer):
    torch.manual_seed(0)
    model, ids, losses = Net().to(device), torch.randint(10, (4, 5)), []
    optimizer = make_optimizer(model.parameters())
    for _ in range(3):
        labels = torch.tensor([0, 1, 2, 1], device=device)
        loss = nn.functional.cross_entropy(model(ids.to(device)), labels)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert {p.grad.device.type for p in model.parameters()} == {device}
    return losses


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
        torch.optim.AdamW,
        lambda p: torch.optim.Adam(p, fused=True),
    ],
)
def test_training_matches_the_cpu(make_optimizer):
    expected = train("cpu", make_optimizer)
    with fxpasses.virtual_gpu() as gpu:
        assert train("cuda", make_optimizer) == pytest.approx(expected, rel=1e-4)
    assert not gpu.hazards
    assert sum(c.direction == "download" for c in gpu.copies) == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(gpu, mode):
    model, ids = Net().eval(), torch.randint(10, (4, 5))
    with mode():
        expected = model(ids)
        result = copy.deepcopy(model).cuda()(ids.cuda())
    assert result.device == torch.device("cuda:0")
    torch.testing.assert_close(result.cpu(), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda d: torch.zeros(2, device=1),
        lambda d: torch.tensor([1.0], device="cuda:1", requires_grad=True),
        lambda d: torch.as_tensor([1], device=d.device),
        lambda d: torch.ones_like(torch.ones(2), device="cuda:1"),
        lambda d: torch.ones(2).type_as(d),
        lambda d: torch.ones(2).to(d, True, True),
        lambda d: torch.ones(2).cuda(1),
        lambda d: torch.ops.prims.iota.default(
            2, start=0, step=1, dtype=torch.int64, device=d.device, requires_grad=False
        ),
        lambda d: d.new_tensor([1, 2]),
        lambda d: d.new_zeros(2),
        lambda d: d[[0, 1]],
        lambda d: d[torch.tensor([0])] * torch.tensor(2.0),
        lambda d: d.to(torch.half),
        lambda d: nn.Linear(2, 2, device="cuda:1").weight,
        copy.deepcopy,
    ],
)
def test_results_land_on_the_device_asked_for(gpu, make):
    result = make(torch.ones(2, device="cuda:1"))
    assert (result.device, result.is_cuda, result.get_device()) == (torch.device("cuda:1"), True, 1)
    assert result.is_leaf


def test_default_device_contexts(gpu):
    with torch.cuda.device(1), torch.device("cuda"):
        assert torch.ones(2).device == torch.device("cuda:1")
    assert torch.ones(2).is_cpu
    assert torch.zeros_like(torch.ones(2).cuda(), device="cpu").is_cpu


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_mixing_devices_raises(gpu, other):
    with pytest.raises(RuntimeError, match=f"same device.*cuda:0 and {other}"):
        torch.ones(2, device="cuda") + torch.ones(2, device=other)


def test_errors_of_a_real_gpu(gpu):
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        torch.ones(2).cuda().numpy()
    with pytest.raises(RuntimeError, match="only dense CPU tensors"):
        torch.ones(2).cuda().pin_memory()
    with pytest.raises(NotImplementedError, match="record_stream"):
        torch.ones(2).record_stream(torch.cuda.Stream())
    with pytest.raises(RuntimeError, match=r"virtual_gpu\(devices=2\)"):
        torch.ones(2, device="cuda:2")


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.cuda.CUDAGraph(),
        lambda: torch.eye(2).to_sparse().cuda(),
        lambda: torch.eye(2).cuda().to_sparse(),
        lambda: torch.cuda.Event(enable_timing=True).elapsed_time(torch.cuda.Event()),
        lambda: torch.cuda.max_memory_allocated(),
        lambda: TwoTensor(torch.ones(2), torch.ones(2)).cuda(),
    ],
)
def test_what_is_not_modelled_is_an_error(gpu, program):
    with pytest.raises(NotModelledError, match="does not model"):
        program()


def test_copies_are_listed(gpu):
    with torch.cuda.Stream() as side:
        x = torch.ones(8).pin_memory().to("cuda", non_blocking=True)
        assert x.to("cuda") is x
        assert x.to("cpu", non_blocking=True).is_pinned()
    assert not torch.ones(2, device="cuda").cpu().is_pinned()
    assert [(c.direction, c.nbytes, c.stream, c.blocking) for c in gpu.copies] == [
        ("upload", 32, side, False),
        ("download", 32, side, False),
        ("download", 8, torch.cuda.default_stream(), True),
    ]


def test_gradients_come_back_to_the_host(gpu):
    weight = torch.ones(4, requires_grad=True)
    (weight.cuda()[1:] * 3).sum().backward()
    assert weight.grad.is_cpu
    assert weight.grad.tolist() == [0, 3, 3, 3]


def test_the_gradient_of_an_async_copy_comes_back_too(gpu):
    weight = torch.ones(4).pin_memory().requires_grad_()
    (torch.empty(4, device="cuda").copy_(weight, non_blocking=True) * 3).sum().backward()
    assert weight.grad.is_cpu and weight.grad.tolist() == [3] * 4
    assert [c.blocking for c in gpu.copies] == [False, True]


def test_a_custom_function_gets_its_zero_gradients_on_the_device(gpu):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (x * 2, x * 3))
        backward = staticmethod(lambda ctx, used, unused: used * 2 + unused * 3)

    x = torch.ones(2, device="cuda", requires_grad=True)
    Twice.apply(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2]


@pytest.mark.parametrize("mode", [0, 1, 2], ids=["sum", "mean", "max"])
def test_embedding_bag_gives_cudas_shapes(gpu, mode):
    def shapes():
        table, indices = torch.ones(5, 3, device="cuda"), torch.zeros(6, dtype=torch.long, device="cuda")
        offsets = torch.arange(0, 7, 2, device="cuda")
        results = torch.ops.aten._embedding_bag(table, indices, offsets, False, mode, False, None, True)
        return [result.shape for result in results]

    virtual = shapes()
    with gpu._unobserved(), torch._subclasses.FakeTensorMode():
        assert virtual == shapes()


def test_pinning_keeps_the_strides(gpu):
    assert torch.ones(4, 6)[:, ::2].pin_memory().stride() == (6, 2)
    with pytest.raises(RuntimeError, match="more than one element"):
        torch.ones(1).expand(3).pin_memory()


def test_the_device_neutral_stream_api(gpu):
    stream, event = torch.Stream(device="cuda"), torch.Event()
    assert isinstance(stream, torch.Stream)
    assert isinstance(torch.cuda.Stream(), torch.cuda.Stream)
    with stream:
        assert torch.accelerator.current_stream() == stream
        x = torch.ones(4, device=torch.accelerator.current_accelerator())
        event.record()
    event.wait()
    assert x.sum().item() == 4
    torch.accelerator.synchronize()
    assert not gpu.hazards


def test_autocast_and_checkpointing(gpu):
    layer = nn.Linear(4, 4).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        y = torch.utils.checkpoint.checkpoint(layer, torch.ones(2, 4).cuda(), use_reentrant=False)
    assert y.dtype == torch.bfloat16
    y.sum().backward()
    assert layer.bias.grad.tolist() == [2] * 4


def test_a_loader_with_pinned_memory(gpu):
    loader = torch.utils.data.DataLoader(torch.arange(6.0), batch_size=2, pin_memory=True)
    assert [(batch.is_pinned(), batch.cuda(non_blocking=True).sum().item()) for batch in loader] == [
        (True, 1),
        (True, 5),
        (True, 9),
    ]


def test_a_checkpoint_round_trip(gpu):
    saved, loaded, file = nn.Linear(2, 2).cuda(), nn.Linear(2, 2).cuda(), io.BytesIO()
    torch.save(saved.state_dict(), file)
    file.seek(0)
    loaded.load_state_dict(torch.load(file))
    assert torch.equal(loaded.weight, saved.weight)


def test_torch_is_left_as_it_was():
    def state():
        return (
            torch.cuda.is_available(),
            torch.cuda.device_count(),
            torch.Stream,
            dict(vars(torch.cuda.Stream)),
        )

    before = state()
    with pytest.raises(ZeroDivisionError), fxpasses.virtual_gpu(devices=3):
        assert torch.cuda.is_available()
        assert torch.cuda.device_count() == 3
        raise ZeroDivisionError
    assert state() == before
    assert state()[2] is before[2]


def test_bad_use_is_refused(gpu):
    with pytest.raises(ValueError, match="from 1 to 16"), fxpasses.virtual_gpu(devices=0):
        pass
    with pytest.raises(RuntimeError, match="one at a time"), fxpasses.virtual_gpu():
        pass
