"""Names for streams and events. A schema has no type for them, so an op holds the name as text."""

import functools
from typing import Literal, NamedTuple

import torch

# "user": an entry of Dynamo's table of objects. "current": the caller's stream on a device.
# "own": a stream of ours. "event": one that the graph makes. "device": all the streams of a device.
Kind = Literal["user", "current", "own", "event", "device"]


class Handle(NamedTuple):
    kind: Kind
    device: torch.device | None = None
    name: str = ""

    def __str__(self) -> str:
        return ":".join(str(part) for part in self if part)


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Handle:
    match text.split(":"):
        case [("user" | "event") as kind, name]:
            return Handle(kind, name=name)
        case [("current" | "device") as kind, *device] if device:
            return Handle(kind, torch.device(":".join(device)))
        case ["own", *device, name] if device:
            return Handle("own", torch.device(":".join(device)), name)
    raise ValueError(f"{text!r} names no stream, event or device")


def user(index: object) -> str:
    return str(Handle("user", name=str(index)))


def event(name: str) -> str:
    return str(Handle("event", name=name))


@functools.cache
def current(device: torch.device) -> str:
    return str(Handle("current", device))


def own(device: torch.device, purpose: str) -> str:
    return str(Handle("own", device, purpose))


def whole(device: torch.device) -> str:
    return str(Handle("device", device))
