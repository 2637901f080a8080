"""Runs a program on the simulated card, and checks the trace of each of its processes as it comes."""

import codecs
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, TextIO

import psutil

from fxpasses.simulating import Simulation

from .findings import INTERRUPTED, Ending, Findings, stopped_after
from .trace_reader import TraceReader

_TICK_SECONDS = 0.05
# For a program that has been asked to stop, before it is killed.
_GRACE_SECONDS = 3
_CHUNK_BYTES = 1 << 16


def check_on_the_card(
    arguments: Sequence[str], card: str, devices: int, max_seconds: float | None, output: TextIO
) -> Findings:
    """`arguments` are Python's. What the program prints goes to `output`."""
    with tempfile.TemporaryDirectory(prefix="fxpasses-") as folder, ExitStack() as stack:
        address = Path(folder, "trace")
        environment = Simulation(card, devices, False, Path(folder), address).environment
        listener = _Listener(
            stack, address, {os.path.join(os.getcwd(), word): word for word in arguments[:2]}
        )
        targets = {"stdout": output, "stderr": sys.stderr}
        files = {name: _inherited(target) for name, target in targets.items()}
        command = [sys.executable, *arguments]
        program = stack.enter_context(
            subprocess.Popen(command, env=environment, stdout=files["stdout"], stderr=files["stderr"])
        )
        stack.callback(program.kill)
        for name, target in targets.items():
            if files[name] == subprocess.PIPE:
                listener.relay(getattr(program, name), target)
        ending = _follow(program, listener, max_seconds, stack)
        listener.drain()
        if ending.error and listener.exception:
            ending = Ending(f"the script raised {listener.exception}")
        return Findings([reader.checker for reader in listener.readers], ending)


def _inherited(target: TextIO) -> int:
    """A notebook or a test may have put an object of its own in a standard stream's place."""
    target.flush()
    return target.fileno() if target in (sys.__stdout__, sys.__stderr__) else subprocess.PIPE


class _Listener:
    """Reads whichever of the program's traces and outputs has something to say."""

    def __init__(self, stack: ExitStack, address: Path, shown_names: dict[str, str]) -> None:
        self.readers: list[TraceReader] = []
        self._stack, self._shown_names = stack, shown_names
        self._selector = stack.enter_context(selectors.DefaultSelector())
        self._server = stack.enter_context(socket.create_server(str(address), family=socket.AF_UNIX))
        self._selector.register(self._server, selectors.EVENT_READ)
        self._connections: list[socket.socket] = []

    @property
    def exception(self) -> str | None:
        return next((reader.exception for reader in self.readers if reader.exception), None)

    def relay(self, pipe: IO[bytes], target: TextIO) -> None:
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._selector.register(pipe, selectors.EVENT_READ, lambda data: target.write(decode(data)))

    def listen(self, seconds: float) -> bool:
        """Whether anything came."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            if key.fileobj is self._server:
                self._accept()
            elif data := os.read(key.fd, _CHUNK_BYTES):
                key.data(data)
            else:
                self._selector.unregister(key.fileobj)
        return bool(ready)

    def drain(self) -> None:
        """Reads what has been sent. A process that the program leaves behind can send no more."""
        while self.listen(0):
            for connection in self._connections:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RD)

    def _accept(self) -> None:
        self._connections.append(self._stack.enter_context(self._server.accept()[0]))
        self.readers.append(TraceReader(self._shown_names))
        self._selector.register(self._connections[-1], selectors.EVENT_READ, self.readers[-1].read)


def _follow(
    program: subprocess.Popen[bytes], listener: _Listener, max_seconds: float | None, stack: ExitStack
) -> Ending:
    stops: list[Ending] = []
    for number, stop in {signal.SIGINT: INTERRUPTED, signal.SIGTERM: Ending(stopped="terminated")}.items():
        stack.callback(signal.signal, number, signal.signal(number, lambda *_, stop=stop: stops.append(stop)))  # type: ignore[misc]
    _listen_until(lambda: bool(stops) or program.poll() is not None, listener, max_seconds)
    if (status := program.poll()) is None:
        _stop(program, listener)
        return stops[0] if stops else stopped_after(max_seconds or 0)
    if stops or not status:
        return stops[0] if stops else Ending()
    how = f"exited with {status}" if status > 0 else f"was ended by {signal.Signals(-status).name}"
    return Ending(f"the script {how}")


def _listen_until(is_over: Callable[[], bool], listener: _Listener, seconds: float | None) -> None:
    start = time.monotonic()
    while not is_over() and (seconds is None or time.monotonic() - start < seconds):
        listener.listen(_TICK_SECONDS)


def _stop(program: subprocess.Popen[bytes], listener: _Listener) -> None:
    """With all its descendants, some of which a launcher puts in sessions of their own."""
    root = psutil.Process(program.pid)
    family = [root, *root.children(recursive=True)]
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        _listen_until(lambda: program.poll() is not None, listener, _GRACE_SECONDS)
