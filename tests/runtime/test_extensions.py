import subprocess
import sys

PROGRAM = """
import ctypes, shutil, sys
import numpy, torch
from fxpasses.runtime.extensions import has_torch_extension

print(has_torch_extension())
# Outside torch's folder, its own module is just such an extension.
ctypes.CDLL(shutil.copy(torch._C.__file__, sys.argv[1]))
print(has_torch_extension())
"""


def test_only_a_module_that_links_to_torchs_python_library_counts(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path], text=True)
    assert printed.split() == ["False", "True"]
