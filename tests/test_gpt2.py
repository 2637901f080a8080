import re

import pytest
import torch
from wrappers import launches, statements

import fxpasses
from benchmarks.host_weights import FromTheHost

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.inductor, pytest.mark.download, pytest.mark.slow]


@pytest.fixture
def model(gpu):
    with gpu._unobserved():
        pretrained = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    pretrained.eval().requires_grad_(False)
    return FromTheHost(pretrained, lambda model, ids: model(ids, use_cache=False).logits, host_weights=True)


def calls_beside_each_weight(source):
    """For each matmul with an uploaded weight: how many library calls run since that upload's start."""
    started, counts, calls = {}, [], 0
    for line in source.splitlines():
        if made := re.match(r"\s*(buf\d+) = torch\.ops\.fxpasses\.start_transfer", line):
            started[made[1]] = calls
        elif alias := re.match(
            r"\s*(buf\d+) = (?:torch\.ops\.fxpasses\.wait_transfer\.default\.kernel\()?(buf\d+)(?:$|,)", line
        ):
            started |= {alias[1]: started[alias[2]]} if alias[2] in started else {}
        elif re.search(r"extern_kernels\.(add)?mm\(", line):
            weight = re.findall(r"buf\d+", line.partition("out=")[0])[-1]
            counts.append(calls - started[weight])
        calls += bool(re.search(r"extern_kernels\.\w*mm\(|= torch\.ops\.aten\._scaled_dot", line))
    return counts


def test_distilgpt2_streams_its_weights_beside_its_matmuls(model):
    ids = torch.zeros(16, 512, dtype=torch.long)
    program, stock = (fxpasses.emit(model, ids, pipeline=p) for p in (None, fxpasses.Pipeline([])))
    counts = calls_beside_each_weight(program.wrapper)
    assert len(counts) == 25 and min(counts[1:]) >= 1
    assert not any(".copy_(" in line for line in statements(program.wrapper))
    assert launches(program.wrapper) <= launches(stock.wrapper)
    assert program.kernels and all(kernel.cubin.startswith(b"\x7fELF") for kernel in program.kernels)


def test_distilgpt2s_emitted_logits_match_eager(gpu, model):
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])
    program = fxpasses.emit(model, prompt, options={"fxpasses.always_overlap": True})
    torch.testing.assert_close(program(prompt).cpu(), model(prompt).cpu(), rtol=1e-4, atol=1e-3)
    assert gpu.hazards == []
