"""Draws sequences of what people do to a model, and after each action compares it offloaded and resident.

fxpasses simulate tests/offload_sequences.py [first seed] [number of sequences]
"""

import gc
import random
import sys
import warnings
from typing import NamedTuple

import native
import safetensors.torch
import torch
from offload_actions import ACTIONS, Side
from torch import nn
from torch.utils._pytree import tree_flatten

import fxpasses

LENGTH = 10


class Style(NamedTuple):
    """The features that one sequence crosses."""

    is_trained: bool
    has_an_optimizer_first: bool
    has_another_part: bool
    has_experts: bool
    compress: bool
    pin_limit: int | None
    # Of the model's size. Over 1 its weights fit, and at 12 all its training does.
    share: float

    @classmethod
    def drawn(cls, draw):
        chances = [draw.random() < chance for chance in (0.6, 0.4, 0.35, 0.15, 0.3)]
        return cls(*chances, draw.choice([None, None, None, 0]), draw.choice([0.5, 0.5, 0.8, 1.5, 1.5, 12]))

    @property
    def dtype(self):
        return torch.bfloat16 if self.compress else torch.float32

    @property
    def may_take_addresses(self):
        """Before torch 2.16, native code outside a call gets an error for a weight that has no address."""
        return torch.__version__ >= "2.16" or not (self.compress or self.pin_limit == 0)


def resident(models, share, checkpoint=None, is_on_load=False):
    if checkpoint:
        if next(models[0].parameters()).is_meta:
            models[0].to_empty(device="cpu")
            getattr(models[0].head, "_checkpoint_wrapped_module", models[0].head).weight = models[
                0
            ].words.weight
        models[0].load_state_dict(safetensors.torch.load_file(checkpoint))
    nn.ModuleList(models).cuda()


def offloaded(style):
    def place(models, share, checkpoint=None, is_on_load=False):
        nbytes = sum(tensor.nbytes for tensor in (*models[0].parameters(), *models[0].buffers()))
        if is_on_load:
            with fxpasses.offload_on_load(int(share * nbytes), style.pin_limit, compress=style.compress):
                return models[0].cuda()
        checkpoints = checkpoint and [checkpoint, *[None] * style.has_another_part]
        given = (models, checkpoints) if style.has_another_part else (models[0], checkpoint)
        fxpasses.offload(
            given[0], int(share * nbytes), style.pin_limit, checkpoint=given[1], compress=style.compress
        )

    return place


def observed(side, chosen, seed):
    """First what a reader that nobody sees would find, before any use could put that right."""
    torch.manual_seed(seed)
    result = chosen(side, random.Random(seed))
    weights = list(side.model.parameters())
    tensors = [*weights, *side.model.buffers(), *(weight.grad for weight in weights)]
    raw = [None if tensor is None else native.at_its_address(tensor) for tensor in tensors]
    arrays, replayed = [array.cpu() for array, _ in side.arrays], [replay() for replay in side.replays]
    with torch.no_grad():
        output = side.call()
    seen, side.seen_by_hooks[:] = list(side.seen_by_hooks), []
    parts = {"result": result, "memory": raw, "arrays": arrays, "replays": replayed, "output": output}
    return {
        name: tree_flatten(part)[0] for name, part in (parts | {"kept": side.kept, "hooks": seen}).items()
    }


def on_the_cpu(observation):
    return {
        name: [leaf.detach().cpu() if torch.is_tensor(leaf) else leaf for leaf in leaves]
        for name, leaves in observation.items()
    }


def assert_same(actual, expected):
    for name, leaves in expected.items():
        assert len(actual[name]) == len(leaves), f"the {name} differ in number"
        for at, pair in enumerate(zip(actual[name], leaves, strict=True)):
            if torch.is_tensor(pair[1]):
                torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True, msg=f"{name} {at} differs")
            else:
                assert pair[0] == pair[1], f"{name} {at} is {pair[0]}, and not {pair[1]}"


def first_fault(seed):
    draw, done, thresholds = random.Random(seed), [], gc.get_threshold()
    style = Style.drawn(draw)
    plain, ours = Side(resident, style, is_ours=False), Side(offloaded(style), style, is_ours=True)
    try:
        for chosen in draw.choices(ACTIONS, k=LENGTH):
            done.append(chosen.__name__)
            try:
                expected = on_the_cpu(observed(plain, chosen, step_seed := draw.getrandbits(32)))
                assert_same(on_the_cpu(observed(ours, chosen, step_seed)), expected)
            except Exception as error:
                error.add_note(f"seed {seed}, {style}, after {', '.join(done)}")
                return error
            gc.set_threshold(*thresholds)
    finally:
        gc.set_threshold(*thresholds)
        # Or its limit on pinned memory would hold for the next sequence, until the collector finds it.
        plain.remove_hooks(), ours.remove_hooks()
        del plain, ours
        gc.collect()
    return None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[1:])
    fault_count = 0
    for seed in range(first, first + count):
        if fault := first_fault(seed):
            text = f"{type(fault).__name__}: {' '.join(str(fault).split())[:300]}"
            print(fault.__notes__[-1], text, sep="\n  ", flush=True)
            fault_count, fault = fault_count + 1, None
        # The collector then has only the sequence's own objects to look at.
        gc.collect(), gc.freeze() if seed < first + 3 else None
    gc.unfreeze()
    print(f"{count} sequences of {LENGTH} actions, {fault_count} with a fault")
    sys.exit(bool(fault_count))
