"""The environment variables that put a process, and its children, on the card."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from .building import allocations_library, cache_folder, driver_library, timed_ops_library
from .torch_binaries import binary_version

MAX_DEVICES = 16


def environment_for(
    figures: Mapping[str, object], devices: int, is_timing: bool, usage_folder: Path, trace: Path | None
) -> dict[str, str]:
    """This process's environment with the card's added. `figures` are the fields of a `Card`.

    `trace` is the socket on which a checker listens, if one does.
    """
    driver, mode = driver_library(), "timing" if is_timing else "computing"
    settings = {
        **figures,
        "devices": devices,
        "mode": mode,
        "usage_folder": usage_folder,
        "trace": trace or "",
        "timed_ops": timed_ops_library(),
    }
    settings["binary_version"] = binary_version(int(str(figures["capability"])))
    if trace:
        settings["allocations"] = allocations_library()
    # Inductor's keys do not say which mode made an entry, and a real GPU must never load one of ours.
    digest = hashlib.sha256(repr([driver, figures]).encode()).hexdigest()[:16]
    caches = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or cache_folder(), f"{mode}-{digest}")
    variables: dict[str, object] = {
        f"FXPASSES_CARD_{name.upper()}": value for name, value in settings.items()
    }
    variables |= {
        # By name, since LD_PRELOAD cannot hold a path with a space in it.
        "LD_PRELOAD": _before("LD_PRELOAD", driver.name),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", driver.parent),
        "LIBRARY_PATH": _before("LIBRARY_PATH", driver.parent),
        "PYTHONPATH": _before("PYTHONPATH", Path(__file__).with_name("startup")),
        "TRITON_LIBCUDA_PATH": driver.parent,
        "TORCHINDUCTOR_CACHE_DIR": caches,
        "TRITON_CACHE_DIR": caches / "triton",
        # It times matmuls with and without padding, which the card cannot tell apart.
        "TORCHINDUCTOR_SHAPE_PADDING": 0,
        # transformers would download native kernels, which have no values here.
        "USE_HUB_KERNELS": 0,
    }
    if not is_timing:
        # Kernels are interpreted, so compile workers would have nothing to do.
        variables["TORCHINDUCTOR_COMPILE_THREADS"] = 1
    return os.environ | {name: str(value) for name, value in variables.items()}


def _before(variable: str, entry: str | Path) -> str:
    return os.pathsep.join(filter(None, [str(entry), os.environ.get(variable)]))


def current_mode() -> str | None:
    """In a process that runs on the card, "computing" or "timing". Else None."""
    return os.environ.get("FXPASSES_CARD_MODE")
