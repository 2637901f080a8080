import pytest

from fxpasses.analysis import DeviceProfile
from fxpasses.cli.calibrating import measure_profile


def test_a_calibrated_profile_survives_its_file(gpu, tmp_path):
    profile = measure_profile(nbytes=2**16, width=8, calls=2)
    profile.save(tmp_path / "profile.json")
    assert DeviceProfile.load(tmp_path / "profile.json") == profile != DeviceProfile()


def test_a_file_of_format_1_opens(tmp_path):
    (tmp_path / "profile.json").write_text('{"format": 1, "link_bytes_per_second": 25e9}')
    assert DeviceProfile.load(tmp_path / "profile.json") == DeviceProfile(link_bytes_per_second=25e9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("not json", "Expecting value"),
        ('{"format": 2}', '"format": 1'),
        ('{"format": 1, "speed": 3}', "speed"),
        ('{"format": 1, "half_flops": 0}', "half_flops must be a positive number"),
    ],
)
def test_a_bad_file_is_an_error_that_names_it_and_the_cause(tmp_path, text, cause):
    (tmp_path / "profile.json").write_text(text)
    with pytest.raises(ValueError, match=rf"profile\.json.*{cause}"):
        DeviceProfile.load(tmp_path / "profile.json")
