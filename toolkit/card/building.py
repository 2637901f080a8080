"""Builds the card's native libraries into the user's cache, on first use."""

import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from .errors import CardError

NATIVE = Path(__file__).with_name("native")
DRIVER = "libcuda.so.1"
# The other names under which torch and Triton look for what the driver holds.
_ALIASES = ("libcuda.so", "libnvidia-ml.so.1")

_CUDA_NOT_SUPPORTED, _CUBLAS_NOT_SUPPORTED, _CUPTI_NOT_SUPPORTED, _NCCL_INTERNAL_ERROR = 801, 15, 27, 3
# The call by which torch first reaches each library that the card lacks, with that library's error code.
_OTHER_LIBRARIES = {
    "cudnnCreate": 3000,
    "cufftCreate": 16,
    "cusolverDnCreate": 9,
    "cusparseCreate": 10,
    "cusparseLtInit": 10,
    "nvmlDeviceGetGpuFabricInfoV": 3,
    "nvmlDeviceGetNvLinkRemoteDeviceType": 3,
    "nvmlDeviceGetNvLinkRemotePciInfo_v2": 3,
    "nvmlSystemGetCudaDriverVersion_v2": 3,
}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fxpasses", "card")


def driver_library(flags: Sequence[str] = ()) -> Path:
    """The stand-in for the CUDA runtime, the driver and cuBLAS."""
    return _built(DRIVER, _build_driver, flags)


def timed_ops_library(flags: Sequence[str] = ()) -> Path:
    """What tells the card the size of each of torch's kernels."""
    return _built("libtimed_ops.so", functools.partial(_build_with_torch, "timed_ops.cpp"), flags)


def allocations_library(flags: Sequence[str] = ()) -> Path:
    """What tells the card of each tensor's block. Only checking needs it."""
    return _built("liballocations.so", functools.partial(_build_with_torch, "allocations.cpp"), flags)


def _built(name: str, build: Callable[[Path, Sequence[str]], None], flags: Sequence[str]) -> Path:
    if sys.platform != "linux":
        raise CardError(f"the simulated card needs Linux, and this is {sys.platform}")
    if torch.version.cuda is None:
        raise CardError(
            f"the simulated card needs a CUDA build of torch, which {torch.__version__} is not. "
            "`pip install --force-reinstall torch` from PyPI installs one, and needs no GPU."
        )
    sources = [path.read_text() for path in (Path(__file__), *sorted(NATIVE.rglob("*.[ch]*")))]
    key = hashlib.sha256(repr([sources, torch.__version__, torch.version.git_version, flags]).encode())
    folder = cache_folder() / f"{name.partition('.')[0]}-{key.hexdigest()[:16]}"
    if not folder.is_dir():
        print(f"fxpasses: building {name} for the simulated card, once", file=sys.stderr, flush=True)
        try:
            _build_into(folder, name, build, flags)
        except OSError as error:
            raise CardError(f"cannot build the simulated card in {folder.parent}: {error}") from error
    return folder / name


def _build_into(
    folder: Path, name: str, build: Callable[[Path, Sequence[str]], None], flags: Sequence[str]
) -> None:
    """The folder appears whole or not at all, so processes that build at once do not disturb each other."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        build(draft / name, flags)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise


def _build_driver(library: Path, flags: Sequence[str]) -> None:
    headers = _cuda_header_folders()
    includes = [f"-isystem{folder}" for folder in headers]
    # As one unit, since most of the compiler's time goes into the headers.
    unit, stubs = library.with_name("card.cpp"), library.with_name("stubs.cpp")
    unit.write_text("".join(f'#include "{path.name}"\n' for path in sorted(NATIVE.glob("*.cpp"))))
    stubs.write_text(_stubs(_compile("-E", "-xc++", NATIVE / "card.h", *includes), headers))
    linking = [f"-Wl,-soname,{DRIVER}", "-pthread", "-ldl"]
    _compile(unit, stubs, "-O2", "-shared", f"-I{NATIVE}", *includes, *flags, *linking, "-o", library)
    for alias in _ALIASES:
        library.with_name(alias).symlink_to(library.name)


def _stubs(cuda_declarations: str, header_folders: list[Path]) -> str:
    """A weak definition of every call, which refuses it by name. The card's own definitions replace them."""

    def declared(headers: str, prefix: str) -> list[str]:
        text = "".join(path.read_text() for folder in header_folders for path in folder.glob(headers))
        return re.findall(rf"{prefix}\s+(\w+)\s*\(", text)

    cuda_calls = re.findall(r"\b(?:cudaError_t|CUresult)\s+(cu\w+)\s*\(", cuda_declarations)
    codes = dict.fromkeys(cuda_calls, _CUDA_NOT_SUPPORTED) | _OTHER_LIBRARIES
    codes |= dict.fromkeys(declared("cublas*.h", r"cublasStatus_t\s+CUBLASWINAPI"), _CUBLAS_NOT_SUPPORTED)
    nccl_calls = set(declared("nccl.h", "ncclResult_t")) - {"ncclGetVersion"}
    codes |= dict.fromkeys(
        sorted(name for name in nccl_calls if name.startswith("nccl")), _NCCL_INTERNAL_ERROR
    )
    # The profiler's library crashes on any driver but NVIDIA's, so none of its calls may be reached.
    codes |= dict.fromkeys(declared("cupti*.h", r"CUptiResult\s+CUPTIAPI"), _CUPTI_NOT_SUPPORTED)
    shown = {name: "CUPTI, so the profiler sees no GPU work" for name in codes if name.startswith("cupti")}
    definitions = (
        f"__attribute__((weak)) int {name}() "
        f'{{ card_lacks("{shown.get(name, name)}", {name.startswith("cuda"):d}); return {code}; }}'
        for name, code in codes.items()
    )
    return "\n".join(['extern "C" {', "void card_lacks(const char*, int);", *definitions, "}\n"])


def _build_with_torch(source: str, library: Path, flags: Sequence[str]) -> None:
    root = Path(torch.__file__).parent
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
    includes = [f"-isystem{folder}" for folder in (root / "include", *_cuda_header_folders())]
    linking = [f"-L{root / 'lib'}", "-ltorch_cpu", "-lc10", "-lc10_cuda"]
    _compile(NATIVE / "torch" / source, "-O1", "-shared", abi, *includes, *flags, *linking, "-o", library)


def _cuda_header_folders() -> list[Path]:
    """Those of NVIDIA's wheels match torch. Triton's wheel adds the few that they include but lack."""
    folders = []
    for package, pattern in (("nvidia", "*/include"), ("triton", "backends/nvidia/include")):
        spec = importlib.util.find_spec(package)
        for root in (spec and spec.submodule_search_locations) or ():
            folders += sorted(Path(root).glob(pattern))
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        if not any((folder / header).is_file() for folder in folders):
            raise CardError(
                f"the simulated card needs the header {header}, from the nvidia and triton packages "
                "that come with torch from PyPI"
            )
    return folders


def _compile(*arguments: str | Path) -> str:
    # As Inductor chooses it.
    compiler = os.environ.get("CXX") or "g++"
    if not shutil.which(compiler):
        raise CardError(
            f"the simulated card needs a C++ compiler, and {compiler} was not found. CXX names another"
        )
    command = [compiler, "-std=c++20", "-fPIC", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CardError(f"building the simulated card failed: {shlex.join(command)}\n{done.stderr[-4000:]}")
    return done.stdout
