"""Seeded random stream programs, as Python source that eager runs and Dynamo traces."""

import random
import re
from dataclasses import dataclass

import torch

STREAMS = ("main", "s1", "s2")
EVENTS = ("e1", "e2")
PARTS = ("[:4]", "[4:]", "[2:6]", "[:, :4]", "[:, 4:]", "[::2]", "[1::2]")


@dataclass
class Statement:
    text: str
    stream: str = "main"
    reads: tuple = ()
    writes: tuple = ()


class Generator:
    """With `plain`, only what torch's sanitizer sees: whole device tensors, streams and events."""

    def __init__(self, seed, plain=False):
        self.random, self.plain = random.Random(seed), plain
        self.device, self.host, self.statements = ["a", "b"], [], []
        stream = "main"
        for number in range(self.random.randint(6, 16)):
            if self.random.random() < 0.4:
                earlier, stream = stream, self.random.choice(STREAMS)
                if earlier != stream and self.random.random() < 0.6:
                    self.statements.append(Statement(f"{stream}.wait_stream({earlier})"))
            self.add_sync() if self.random.random() < 0.25 else self.add_work(f"t{number}", stream)
        made = [name for name in (*self.device[2:], *self.host) if self.random.random() < 0.5]
        self.results = ["last", *made]
        self.statements.append(
            Statement(f"last = {self.device[-1]} + 1", stream, (self.device[-1],), ("last",))
        )

    def add_sync(self):
        (one, other), event = self.random.sample(STREAMS, 2), self.random.choice(EVENTS)
        choices = [f"{one}.wait_stream({other})", f"{event}.wait({one})"] * 2
        # Dynamo refuses a record after a write to an input.
        if not any(name in "ab" for statement in self.statements for name in statement.writes):
            choices += [f"{event}.record({one})"] * 2
        choices += [f"{one}.synchronize()", f"{event}.synchronize()"]
        choices += [] if self.plain else [f"{self.random.choice(self.device)}.record_stream({one})"]
        self.statements.append(Statement(self.random.choice(choices)))

    def add_work(self, new, stream):
        x, y = (self.random.choice(self.device[-3:]) for _ in range(2))
        part = self.random.choice(PARTS)
        choices = [f"{new} = {x} @ {y}", f"{new} = {x}.sin() + {y}", f"{x}.add_({y}.cos())"]
        if not self.plain:
            choices += [
                f"{new} = torch.addmm({x}, {x}, {y}).softmax(0)",
                f"{new} = torch.cat([{x}[:4], {y}[4:] * 2])",
                f"{new} = {x}.clone()",
                f"{x}{part}.mul_(0.5)",
                f"{x}{part} = 1.0",
                f"{new} = p.to('cuda', non_blocking=True)",
                f"{x}.copy_(p, non_blocking=True)",
                f"{new} = {x}.to('cpu', non_blocking=True)",
                f"{new} = {x}.cpu()",
                *(f"{new} = {h} @ {h}" for h in self.host[-1:] * 2),
            ]
        text = self.random.choice(choices)
        creates = text.startswith(f"{new} =")
        self.statements.append(Statement(text, stream, (x, y), (new if creates else x,)))
        if creates:
            on_host = "cpu" in text or any(re.search(rf"\b{name}\b", text) for name in self.host)
            (self.host if on_host else self.device).append(new)

    def source(self):
        """Each tensor goes after its last use, as it does in a compiled graph."""
        last_uses = {name: s for s in self.statements for name in re.findall(r"\bt\d+\b", s.text)}
        lines = [
            "import torch",
            "def program(a, b, p, s1, s2, e1, e2):",
            "    main = torch.cuda.current_stream()",
        ]
        for statement in self.statements:
            context = "" if statement.stream == "main" else f"with torch.cuda.stream({statement.stream}): "
            lines.append(f"    {context}{statement.text}")
            lines += [
                f"    {n} = None; reuse_freed_blocks(main, s1, s2)"
                for n, last in last_uses.items()
                if last is statement and n not in self.results
            ]
        return "\n".join([*lines, f"    return [{', '.join(self.results)}]", ""])

    def load(self, folder):
        path = folder / "program.py"
        path.write_text(self.source())
        names = {"reuse_freed_blocks": reuse_freed_blocks}
        exec(compile(self.source(), str(path), "exec"), names)
        return names["program"]


def reuse_freed_blocks(*streams):
    """A run finds an early free only once the block is filled again, which a compiled graph may always do."""
    for stream in () if torch.compiler.is_compiling() else streams:
        with torch.cuda.stream(stream):
            torch.ones(1, device="cuda")


def arguments(seed=0):
    """Inputs that every stream may use at once."""
    generator = torch.Generator().manual_seed(seed)
    a, b, p = (torch.randn(8, 8, generator=generator) / 4 for _ in range(3))
    made = a.cuda(), b.cuda(), p.pin_memory()
    torch.cuda.synchronize()
    return *made, torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Event(), torch.cuda.Event()


def finished(function, args):
    results = function(*args)
    torch.cuda.synchronize()
    return [tensor.cpu() for tensor in (*results, *args[:2])]
