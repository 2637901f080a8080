"""Runs the scripts of the files given, each from a copy named after it, so that a hazard names its script.

One process serves for all, since starting one takes seconds.
"""

import gc
import json
import runpy
import shutil
import sys
import threading
import traceback
from pathlib import Path

import torch

folder, errors = Path(sys.argv[1]), {}
for name, source in json.loads(sys.argv[2]).items():
    threads = set(threading.enumerate())
    try:
        runpy.run_path(shutil.copy(source, folder / f"{name}.py"))[name]()
    except Exception:
        errors[name] = traceback.format_exc()
    for thread in set(threading.enumerate()) - threads:
        if not thread.daemon:
            thread.join()
    gc.collect(1)
    torch.set_default_device(None)
    for device in range(torch.cuda.device_count()):
        torch.cuda.synchronize(device)
(folder / "errors.json").write_text(json.dumps(errors))
