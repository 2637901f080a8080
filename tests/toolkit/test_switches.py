import pytest

import fxpasses


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, True) for text in ("1", "true", "YES", " On ")),
        *((text, False) for text in ("0", "False", "no", "OFF", "", " ")),
        ("overlap-transfers", {"overlap-transfers"}),
        (" Overlap_Transfers , RecordStreams,", {"overlap-transfers", "record-streams"}),
    ],
)
def test_the_variable_takes_the_usual_spellings(monkeypatch, text, expected):
    monkeypatch.setenv("FXPASSES_DISABLE", text)
    fxpasses.config.read_environment()
    assert fxpasses.config.disable == expected


def test_an_unknown_name_lists_the_valid_ones_and_changes_nothing():
    fxpasses.config.disable = {"record-streams"}
    with pytest.raises(ValueError, match=r"'overlap'.*lower-transfers.*overlap-transfers"):
        fxpasses.config.disable = "overlap"
    assert fxpasses.config.disable == {"record-streams"}


def test_a_misspelt_setting_is_an_error():
    with pytest.raises(AttributeError):
        fxpasses.config.disabled = True
