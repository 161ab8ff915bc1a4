"""How `optap doctor` reads a runtime's trial program."""

import pytest

from optap.collectors.hijack.diagnosis import diagnose_by_trial
from optap.collectors.hijack.trial import run_trial


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (r"print('a banner\nabsent install it\na farewell')", (False, None, "install it")),
        ("print('failed it gave error 7')", (True, None, "it gave error 7")),
        ("print('ran a chip')", (True, False, "a trial of Demo was not recorded; look at the loader")),
        ("print('idle no chip')", (True, False, "a trial of Demo was not recorded; look at the loader")),
        ("print('ran a chip'); exit(5)", (True, None, "a trial of Demo ended with status 5; look at the driver")),
    ],
)
def test_the_verdict_is_found_among_what_a_driver_prints(tmp_path, source, expected):
    (tmp_path / "trial_program.py").write_text(source)
    remedies = {"if_broken": "look at the driver", "if_unseen": "look at the loader"}
    assert diagnose_by_trial("Demo", tmp_path, **remedies) == expected


def test_a_trial_that_records_nothing_says_why():
    (warning,) = run_trial(["true"]).warnings
    assert warning.startswith("nothing was recorded: the program did not import torch")
