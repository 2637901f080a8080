"""The `virtual_gpu` fixture, which pytest finds by entry point. Its code loads on first use."""

from collections.abc import Generator, Iterator
from typing import Any

import pytest

import fxpasses


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "virtual_gpu(devices): how many devices the virtual_gpu fixture has")


@pytest.fixture
def virtual_gpu(request: pytest.FixtureRequest) -> Iterator[Any]:
    """Runs the test's CUDA code on the CPU, and fails the test if it holds a hazard."""
    marker = request.node.get_closest_marker("virtual_gpu")
    with fxpasses.virtual_gpu(*marker.args, **marker.kwargs) if marker else fxpasses.virtual_gpu() as gpu:
        yield gpu


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Checked here and not in the fixture's teardown, where it would count as an error beside a pass."""
    yield
    gpu = getattr(item, "funcargs", {}).get("virtual_gpu")
    if hazards := getattr(gpu, "hazards", None):
        pytest.fail("\n".join(map(str, hazards)), pytrace=False)
