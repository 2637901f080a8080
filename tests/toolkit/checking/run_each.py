"""Runs each of the functions named, in one process, since starting one takes seconds.

After each, it writes the function's name and its error into the trace.
"""

import gc
import json
import pkgutil
import sys
import threading
import traceback
from pathlib import Path

import torch
from fxpasses_card.driver import library

sys.path[:0] = map(str, Path(__file__).parents[2:4])
for name in sys.argv[1:]:
    threads, error = set(threading.enumerate()), None
    try:
        pkgutil.resolve_name(name)()
    except Exception:
        error = traceback.format_exc()
    for thread in set(threading.enumerate()) - threads:
        if not thread.daemon:
            thread.join(10)
    torch.set_default_device(None)
    for device in range(torch.cuda.device_count()):
        torch.cuda.synchronize(device)
    gc.collect(1)
    library.card_trace(json.dumps(["finished", name, error]).encode())
