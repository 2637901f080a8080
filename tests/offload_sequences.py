"""Draws sequences of what people do to a model, and after each compares it offloaded and resident.

fxpasses simulate tests/offload_sequences.py [first seed] [number of sequences]
"""

import copy
import io
import random
import sys
import warnings

import late_streams
import torch
from torch import nn

import fxpasses

WIDTH, WORDS, LENGTH = 64, 96, 14
ACTIONS = []


def action(function):
    ACTIONS.append(function)
    return function


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = (nn.Parameter(torch.randn(WIDTH, 2).to(base.weight) / 8) for _ in range(2))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up.t()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.head.weight = self.words.weight
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.norm, self.mixing = nn.BatchNorm1d(WIDTH), nn.Buffer(torch.randn(WIDTH, WIDTH) / 8)

    def forward(self, ids):
        x = self.words(ids)
        for block in self.blocks:
            x = x + block(x).tanh()
        return self.head(self.norm(x @ self.mixing))


class Side:
    """One of the two models, with what the program keeps beside it."""

    def __init__(self, place, dtype, is_trained, has_another_part):
        torch.manual_seed(0)
        self.model, self.kept, self.pending, self.dtype = Model().to(dtype), [], None, dtype
        self.others = [Model().to(dtype).eval()] * has_another_part
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01) if is_trained else None
        self.saved = copy.deepcopy(self.model.state_dict())
        self.place = lambda model, share: place([model, *self.others], share)
        self.place(self.model, 0.5 + 0.3 * has_another_part)

    def call(self):
        return self.model(torch.randint(WORDS, (6,)).cuda())

    def matrix(self, draw):
        return draw.choice([weight for weight in self.model.parameters() if weight.dim() == 2])

    def layer(self, draw):
        block = draw.choice(self.model.blocks)
        return getattr(block, "base", block)

    def renew(self):
        """For a change after which the old optimizer or checkpoint would not suit the model."""
        self.model.zero_grad()
        self.optimizer = self.optimizer and torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        self.saved = through_a_file(self.model.state_dict())


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@action
def infer(side, draw):
    with (
        draw.choice([torch.no_grad, torch.inference_mode])(),
        torch.autocast("cuda", enabled=draw.random() < 0.3 and side.dtype == torch.float32),
    ):
        return side.call()


@action
@torch.no_grad()
def run_the_other_part(side, draw):
    ids = torch.randint(WORDS, (6,)).cuda()
    return [other(ids) for other in side.others * draw.choice([1, 5])]


@action
def accumulate(side, draw):
    if not side.optimizer:
        return infer(side, draw)
    with torch.autocast("cuda", torch.bfloat16, enabled=draw.random() < 0.3):
        side.pending = side.call().square().mean()
    side.pending.backward()


@action
def step(side, draw):
    if not side.optimizer:
        return run_the_other_part(side, draw)
    accumulate(side, draw)
    norm = nn.utils.clip_grad_norm_(side.model.parameters(), 1.0)
    side.optimizer.step()
    side.optimizer.zero_grad(set_to_none=draw.random() < 0.7)
    return norm


@action
@torch.no_grad()
def write(side, draw):
    weight = side.matrix(draw)
    draw.choice(
        [
            lambda: weight.mul_(0.9),
            lambda: weight.data[1:3].zero_(),
            lambda: weight.copy_(torch.randn(weight.shape) / 8),
            lambda: torch.tanh(weight, out=weight),
            lambda: setattr(weight, "data", weight.data.flip(0)),
            lambda: nn.init.normal_(weight, std=0.1),
            lambda: side.model.mixing.t().add_(0.01),
        ]
    )()


@action
def keep_an_alias_or_a_copy(side, draw):
    weight = side.matrix(draw).detach()
    side.kept.append(draw.choice([lambda: weight, weight.t, weight.clone, weight.cpu, weight.half])())
    del side.kept[:-3]


@action
def write_through_what_was_kept(side, draw):
    for tensor in side.kept:
        tensor.mul_(0.95)


@action
def cast(side, draw):
    side.model.to(draw.choice([torch.float64, side.dtype]))
    side.renew()


@action
def move(side, draw):
    side.model.cpu().cuda() if draw.random() < 0.5 else side.model.to("cuda")


@action
def offload_again(side, draw):
    side.place(side.model, draw.choice([0.3, 0.6, 0.9, 2]))


@action
def save(side, draw):
    side.saved = draw.choice([through_a_file, copy.deepcopy])(side.model.state_dict())


@action
def load(side, draw):
    if draw.random() < 0.5:
        side.model.load_state_dict(side.saved)
        if side.optimizer:
            side.optimizer.load_state_dict(through_a_file(side.optimizer.state_dict()))
    else:
        side.model.load_state_dict(
            {name: each.to("cuda", copy=True) for name, each in side.saved.items()}, assign=True
        )
        side.renew()


@action
def go_on_with_a_copy(side, draw):
    side.model.zero_grad()
    side.model, side.optimizer = draw.choice([through_a_file, copy.deepcopy])((side.model, side.optimizer))


@action
def add_or_merge_an_adapter(side, draw):
    block = side.model.blocks[index := draw.randrange(len(side.model.blocks))]
    if isinstance(block, Adapted):
        block.base.weight.data += (block.up @ block.down.t()).detach()
    side.model.blocks[index] = block.base if isinstance(block, Adapted) else Adapted(block)
    side.renew()


@action
def replace_a_weight(side, draw):
    layer = side.layer(draw)
    layer.weight = nn.Parameter(layer.weight.detach() * 0.9 if draw.random() < 0.5 else layer.weight.detach())
    side.renew()


@action
def freeze_or_unfreeze(side, draw):
    side.layer(draw).requires_grad_(draw.random() < 0.5)
    side.model.train(draw.random() < 0.5)


@action
def on_another_stream(side, draw):
    stream, caller = torch.cuda.Stream(), torch.cuda.current_stream()
    stream.wait_stream(caller)
    late_streams.delay(stream)
    with torch.cuda.stream(stream):
        result = draw.choice([infer, write, step])(side, draw)
    caller.wait_stream(stream)
    return result


@action
def fall_behind(side, draw):
    late_streams.delay(draw.choice([torch.cuda.current_stream(), *late_streams.copy_streams()]))
    return [each(side, draw) for each in (infer, write, infer)]


def observed(side, chosen, seed):
    torch.manual_seed(seed)
    result = chosen(side, random.Random(seed))
    with torch.no_grad():
        output = side.call()
    gradients = [weight.grad for weight in side.model.parameters()]
    return result, output, side.model.state_dict(), gradients, side.kept


def first_fault(seed):
    draw, done = random.Random(seed), []
    pin_limit = draw.choice([None, None, None, 0])

    compress, is_trained, has_another_part = seed % 3 == 2, seed % 2 == 0, seed % 4 in (1, 2)

    def offload(models, share):
        budget = int(share * sum(weight.nbytes for weight in models[0].parameters()))
        fxpasses.offload(models if has_another_part else models[0], budget, pin_limit, compress=compress)

    style = torch.bfloat16 if compress else torch.float32, is_trained, has_another_part
    resident, offloaded = (
        Side(lambda models, share: nn.ModuleList(models).cuda(), *style),
        Side(offload, *style),
    )
    for chosen in draw.choices(ACTIONS, k=LENGTH):
        done.append(chosen.__name__)
        expected = observed(resident, chosen, step_seed := draw.getrandbits(32))
        try:
            torch.testing.assert_close(observed(offloaded, chosen, step_seed), expected, rtol=0, atol=0)
        except Exception as error:
            error.add_note(f"seed {seed}, after {', '.join(done)}")
            return error
    return None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[1:])
    faults = [fault for seed in range(first, first + count) if (fault := first_fault(seed))]
    for fault in faults:
        print(
            fault.__notes__[-1], f"{type(fault).__name__}: {' '.join(str(fault).split())[:300]}", sep="\n  "
        )
    print(f"{count} sequences of {LENGTH} actions, {len(faults)} with a fault")
    sys.exit(bool(faults))
