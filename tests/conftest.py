import pytest

import fxpasses


@pytest.fixture
def gpu():
    with fxpasses.virtual_gpu(devices=2) as opened:
        yield opened
