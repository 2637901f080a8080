"""What a program has sent over the simulated card's link."""

import torch

from fxpasses.card.environment import current_mode


def link_bytes() -> tuple[int, int]:
    """The bytes that this process has uploaded and downloaded so far, by copies and by kernels.

    A kernel sends what it reads and writes of host memory. This works under `fxpasses simulate`, with
    `--time` too, and first waits for the current device.
    """
    if not current_mode():
        raise RuntimeError("only the simulated card counts the link's bytes: use `fxpasses simulate`")
    # Importing it loads the card's library.
    from fxpasses.card.driver import usage_so_far

    torch.cuda.synchronize()
    usage = usage_so_far()
    return int(usage.uploaded_bytes), int(usage.downloaded_bytes)
