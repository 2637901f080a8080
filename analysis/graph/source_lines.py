"""Places in the user's code, for remarks and hazards."""

import linecache
import re
import sys
import tokenize
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import fx

_TORCH_FOLDER = str(Path(torch.__file__).parent / "_")[:-1]
_FRAME = re.compile(r'File "(.+)", line (\d+)')


@dataclass(frozen=True)
class SourceLine:
    """One line of the user's code.

    Attributes:
        filename: The path of its file.
        lineno: Its number, from 1.
    """

    filename: str
    lineno: int

    @property
    def code(self) -> str:
        return linecache.getline(self.filename, self.lineno).strip()

    @property
    def comment(self) -> str:
        tokens = tokenize.generate_tokens(iter([self.code]).__next__)
        # The line may be part of a longer statement.
        with suppress(tokenize.TokenError):
            return next((token.string for token in tokens if token.type == tokenize.COMMENT), "")
        return ""

    @property
    def place(self) -> str:
        """The file and the number, as text. A notebook's cell goes by its own number."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        cell = shell.compile.format_code_name(self.filename) if shell else None
        return f"{cell[1] if cell else self.filename}:{self.lineno}"

    def __str__(self) -> str:
        return f"{self.place}: {self.code}".rstrip(": ")


def is_torch_file(filename: str) -> bool:
    return filename.startswith(_TORCH_FOLDER)


def source_line(node: fx.Node) -> SourceLine:
    """The innermost traced frame outside torch; the node's name where tracing kept none."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not is_torch_file(frame[0])] or frames
    if not frames:
        return SourceLine(f"<node {node.name}>", 0)
    return SourceLine(frames[-1][0], int(frames[-1][1]))
