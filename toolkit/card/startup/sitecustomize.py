"""Python imports this at the start of each process on the card, since its folder leads PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)
# Not `fxpasses.card`: importing fxpasses would change what a program that does not use it runs on.
_PACKAGE = "fxpasses_card"


def _run(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _run(
        importlib.util.spec_from_file_location(_PACKAGE, os.path.join(os.path.dirname(_HERE), "__init__.py"))
    )
    importlib.import_module(f"{_PACKAGE}.import_hooks").install()
    if os.environ.get("FXPASSES_CARD_TRACE"):
        importlib.import_module(f"{_PACKAGE}.uncaught").trace_uncaught_exceptions()
    # The machine's own file of this name, which this one hides.
    _others = [folder for folder in sys.path if not folder.endswith(os.path.join("card", "startup"))]
    _run(importlib.machinery.PathFinder.find_spec(__name__, _others))
