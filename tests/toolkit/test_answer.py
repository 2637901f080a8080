"""What a report opens with, and whether its advice holds."""

import pytest
import torch
from torch import nn

import fxpasses
from benchmarks.advice import CASES, built
from fxpasses.explain.answer import CHANGES


def explained(kind, is_followed):
    with built(kind, is_followed) as (function, args, options):
        return fxpasses.explain(function, *args, options=options)


def test_every_piece_of_advice_has_a_case():
    assert CASES.keys() == CHANGES.keys() - {"fix-hazard"}


@pytest.mark.parametrize("kind", CASES)
def test_following_the_advice_gains_about_what_it_promised(gpu, kind):
    first, second = explained(kind, False), explained(kind, True)
    advice, later = first.answer.advice, second.answer.advice
    assert advice.kind == kind and (later is None or later.kind != kind)
    assert first.after.seconds - second.after.seconds > 0.6 * (first.after.seconds - advice.seconds) > 0


@pytest.mark.parametrize(
    ("kind", "bottleneck"), [("pin", "link"), ("tf32", "compute"), ("compute-on-gpu", "host")]
)
def test_the_bottleneck_is_the_busiest_resource(gpu, kind, bottleneck):
    report = explained(kind, False)
    assert report.answer.bottleneck == bottleneck
    on_the_host = sum(bar.end - bar.start for bar in report.after.bars if bar.kind == "host")
    assert (on_the_host > report.after.seconds / 2) == (bottleneck == "host")


class Streamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(512, 512, bias=False) for _ in range(2))

    def forward(self, batch):
        x = batch["pixels"].cuda()
        for block in self.blocks:
            x = x @ block.weight.t().cuda()
        return x.to("cpu", non_blocking=True)


@pytest.mark.inductor
def test_it_opens_with_the_card_and_the_peaks_and_names_each_upload(gpu):
    batch, options = {"pixels": torch.empty(512, 512).pin_memory()}, {"fxpasses.profile": "RTX 4090"}
    with torch.no_grad():
        report = fxpasses.explain(Streamed(), batch, options=options)
    assert str(report).startswith("card ") and "4090" in report.answer.card
    assert report.answer.peak_pinned_bytes == 2 * 2**20
    assert report.answer.peak_device_bytes == max(held for _, held in report.after.memory) >= 3 * 2**20
    names = [bar.name for bar in report.before.bars if bar.kind == "upload"]
    assert names == ["batch['pixels']", "blocks.0.weight", "blocks.1.weight"]
    assert all(text in report.timeline.svg for text in ("GPU memory", ">0 ms<"))


@pytest.mark.inductor
def test_copies_made_by_hooks_are_listed_with_their_weights_names(gpu):
    model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False))

    @torch.compiler.disable
    def hook(layer, args):
        layer.weight = nn.Parameter(layer.weight.cuda())

    for layer in model:
        layer.register_forward_pre_hook(hook)
    report = fxpasses.explain(model, torch.ones(2, 256).cuda())
    assert [(each.name, each.nbytes) for each in report.outside_copies] == [
        ("0.weight", 2**18),
        ("1.weight", 2**18),
    ]
    assert report.summary["after"]["copies"] == 2
    assert (
        "fxpasses.offload" in report.remarks[0].advice
        and "layer.weight.cuda()" in report.remarks[0].line.code
    )
