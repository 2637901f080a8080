"""The emitted code of each transfer program, under the virtual GPU's checks."""

import pytest
from transfer_programs import PROGRAMS, arguments, assert_matches_eager, forced

import fxpasses

pytestmark = pytest.mark.inductor


@pytest.mark.parametrize("is_forced", [False, True], ids=["in-order", "overlapped"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_matches_eager_with_no_hazard(gpu, name, is_forced):
    function = PROGRAMS[name]
    program = fxpasses.emit(function, *arguments(function), options=forced(name) if is_forced else None)
    assert_matches_eager(program, function)
    assert gpu.hazards == []


@pytest.mark.parametrize(
    "name", ["streamed_layers", "trained_host_weights", "upload_transposed", "upload_into_rows"]
)
def test_one_dynamic_program_serves_other_sizes(gpu, name):
    function = PROGRAMS[name]
    program = fxpasses.emit(function, *arguments(function), dynamic=True, options=forced(name))
    assert_matches_eager(program, function, size=12)
    assert gpu.hazards == []
