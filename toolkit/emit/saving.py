"""Writes a program's files into a folder, in place of those of the last program that went there."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

_WRAPPER_NAME = re.compile(r"(forward|backward)(_\d+)?\.py")
KERNEL_SUFFIXES = (".py", ".ptx", ".cubin")


def replace_program(folder: Path, files: dict[str, bytes]) -> list[Path]:
    """All is written aside first, so that a full disk leaves the last program whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        for number, content in enumerate(files.values()):
            Path(drafts, str(number)).write_bytes(content)
        earlier = list(_generated_in(folder))
        for path in earlier:
            path.unlink(missing_ok=True)
        for kernels in {path.parent for path in earlier} - {folder}:
            if not any(kernels.iterdir()):
                kernels.rmdir()
        for number, name in enumerate(files):
            (folder / name).parent.mkdir(exist_ok=True)
            Path(drafts, str(number)).replace(folder / name)
    return [folder / name for name in files]


def _generated_in(folder: Path) -> Iterator[Path]:
    """Each of Inductor's wrappers, and the files of the kernels that it defines."""
    for wrapper in folder.iterdir():
        source = wrapper.read_bytes() if _WRAPPER_NAME.fullmatch(wrapper.name) and wrapper.is_file() else b""
        if b"# AOT ID: " in source:
            yield wrapper
            kernels = set(re.findall(rb"@triton\.jit\s+def (\w+)", source))
            for path in wrapper.with_suffix("").glob("*"):
                if path.suffix in KERNEL_SUFFIXES and path.stem.encode() in kernels:
                    yield path
