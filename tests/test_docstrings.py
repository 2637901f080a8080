import doctest
import importlib
import pkgutil

import pytest

import fxpasses


def modules_with_examples():
    packages = (fxpasses, fxpasses.analysis, fxpasses.passes)
    found = {m.name: m for p in packages for m in pkgutil.walk_packages(p.__path__, f"{p.__name__}.")}
    for module in found.values():
        with open(importlib.util.find_spec(module.name).origin) as source:
            if ">>> " in source.read():
                yield module.name


@pytest.mark.inductor
@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_examples_run(name):
    results = doctest.testmod(importlib.import_module(name))
    assert results.attempted and not results.failed
