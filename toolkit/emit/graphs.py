"""What `emit` gives: the code of each graph, which can be read, saved and run."""

import functools
import itertools
import os
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fxpasses.analysis.cost.profile import DeviceProfile
from fxpasses.analysis.cost.timeline import Timeline
from fxpasses.passes.infra.remarks import Remark

from .kernels import Kernel
from .saving import KERNEL_SUFFIXES, replace_program
from .torch_wrapper import Wrapper


class Graph:
    """The code of one graph. A function with no graph break has only one."""

    def __init__(
        self,
        run: Callable[..., Any],
        wrappers: list[Wrapper],
        remarks: list[Remark],
        graph_break: Remark | None,
    ) -> None:
        self._run, self._wrappers, self._remarks = run, wrappers, remarks
        # Why the graph ends before its function does.
        self.graph_break = graph_break

    @property
    def wrapper(self) -> str:
        """The source of the forward host code, with its Triton kernels."""
        return self._wrappers[0].source

    @property
    def backward(self) -> str | None:
        """The same for backward; None for inference."""
        return self._wrappers[1].source if len(self._wrappers) > 1 else None

    @property
    def kernels(self) -> list[Kernel]:
        """Forward's, then backward's."""
        return [kernel for kernels in self._kernels for kernel in kernels]

    def _files(self, suffix: str) -> Iterator[tuple[str, bytes]]:
        for part, wrapper, kernels in zip(
            ("forward", "backward"), self._wrappers, self._kernels, strict=False
        ):
            yield f"{part}{suffix}.py", wrapper.source.encode()
            for kernel in kernels:
                contents = kernel.triton.encode(), kernel.ptx.encode(), kernel.cubin
                for ending, content in zip(KERNEL_SUFFIXES, contents, strict=True):
                    yield f"{part}{suffix}/{kernel.name}{ending}", content

    @functools.cached_property
    def _kernels(self) -> list[list[Kernel]]:
        return [
            [Kernel(name, autotuner, wrapper.card) for name, autotuner in wrapper.autotuners.items()]
            for wrapper in self._wrappers
        ]


class Program:
    """The result of `emit`. Calling it runs the emitted code, on the virtual GPU if one is open."""

    def __init__(self, run: Callable[..., Any], graphs: list[Graph]) -> None:
        self._run = run
        # Each has `wrapper`, `backward`, `kernels` and `graph_break`.
        self.graphs = [graph for graph in graphs if graph._wrappers]
        self.remarks = [
            remark for graph in graphs for remark in (*graph._remarks, graph.graph_break) if remark
        ]
        if not self.graphs:
            raise ValueError(
                "Inductor wrote no code: the function computes nothing, or torch's compiler is disabled"
            )

    @property
    def wrapper(self) -> str:
        """The source of the forward host code, with its Triton kernels. Several graphs follow each other."""
        return self._joined([graph.wrapper for graph in self.graphs])

    @property
    def backward(self) -> str | None:
        """The same for backward; None for inference."""
        return self._joined([graph.backward for graph in self.graphs]) or None

    @property
    def kernels(self) -> list[Kernel]:
        """For each graph, forward's and then backward's."""
        return [kernel for graph in self.graphs for kernel in graph.kernels]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes each wrapper, and beside it a folder with its kernels' Triton, PTX and cubin files.

        Those of a program that was saved there before are removed.
        """
        suffixes = ("", *(f"_{number}" for number in range(2, len(self.graphs) + 1)))
        files = (graph._files(suffix) for graph, suffix in zip(self.graphs, suffixes, strict=True))
        return replace_program(Path(folder), dict(itertools.chain(*files)))

    def _joined(self, sources: list[str | None]) -> str:
        if len(self.graphs) == 1:
            return sources[0] or ""
        return "\n".join(
            f"# Graph {number}\n{source}" + textwrap.indent(f"{graph.graph_break or ''}\n", "# ")
            for number, (graph, source) in enumerate(zip(self.graphs, sources, strict=True), 1)
            if source
        )

    def _timeline(self, profile: DeviceProfile) -> Timeline:
        """Of each forward, and then each backward, queued back to back."""
        wrappers = [graph._wrappers[0] for graph in self.graphs]
        wrappers += [wrapper for graph in reversed(self.graphs) for wrapper in graph._wrappers[1:]]
        return Timeline.of([node for wrapper in wrappers for node in wrapper.graph.nodes], profile)
