"""Shows the progress of long work, on a terminal and in a notebook."""

import sys
from typing import Any

from tqdm.auto import tqdm

# Shorter work shows nothing.
_SECONDS_UNSEEN = 1


def progress_bar(total_bytes: int | None) -> Any:
    """Returns a `tqdm`, which counts bytes. A log file gets nothing."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    options = {"unit": "B", "unit_scale": True, "leave": False, "delay": _SECONDS_UNSEEN}
    return tqdm(total=total_bytes, desc="Offloading", disable=not is_watched, **options)
