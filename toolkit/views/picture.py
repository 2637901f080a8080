"""An SVG drawing, for a notebook, a page or a file."""

import html
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

# Each has enough contrast with white, with a dark page, and with white text on it.
COLOURS = {
    "kernel": "#3b7dd8",
    "upload": "#c96a00",
    "download": "#1f9168",
    "host": "#8a5cc2",
    "wait": "#858585",
    "hazard": "#e5373c",
}


def escaped(text: object) -> str:
    """XML has no way to write a control character."""
    return html.escape(re.sub(r"[\x00-\x08\x0b-\x1f]", "\ufffd", str(text)))


@dataclass(frozen=True)
class Picture:
    width: int
    height: int
    body: str = field(repr=False)

    @property
    def svg(self) -> str:
        """With a background of its own, since an image cannot see the page's theme."""
        return self._wrapped('color="#222"', '<rect width="100%" height="100%" fill="#fff"/>')

    @property
    def inline(self) -> str:
        """In the colours of the page around it."""
        return self._wrapped('style="max-width:100%;height:auto"', "")

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg

    def _wrapped(self, look: str, background: str) -> str:
        size = f'width="{self.width}" height="{self.height}" viewBox="0 0 {self.width} {self.height}"'
        text = 'font-family="sans-serif" font-size="12" fill="currentColor"'
        return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {text} {look}>{background}{self.body}</svg>'
