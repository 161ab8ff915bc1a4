import sys

import pytest

from support import assert_one_clear_line, cli, profile


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "-o", "out"], "Missing argument 'COMMAND"),
        (["run", "-o", "out", "--", "no-such-program"], "'no-such-program' was not found"),
        (["run", "-o", "out", "--", "./notes.txt"], "is not executable"),
        (["run", "-o", ".", "--", "touch", "ran"], "is not empty"),
        (["run", "-o", "notes.txt", "--", "touch", "ran"], "is a file"),
        (["run", "-o", "/proc/optap/out", "--", "touch", "ran"], "cannot write to /proc/optap/out"),
        (["run", "--broker", "http://localhost", "true"], "is not a broker"),
        (["run", "--broker", "mqtt://localhost:port", "true"], "malformed host or port"),
        (["run", "--broker", "mqtt://me:secret@localhost", "true"], "OPTAP_BROKER_PASSWORD"),
        (["simulate", "-o", "."], "is not empty"),
        (["simulate", "--device", "H10O"], "did you mean H100?"),
        (["simulate", "resnet"], "choose from transformer"),
        (["simulate", "--ranks", "0"], "--ranks"),
        (["report", "nowhere"], "nowhere does not exist"),
        (["report", "notes.txt"], "is not an optap session"),
        (["report", "\x1b[2Jgone\n"], "\\x1b[2Jgone\\n does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(tmp_path, arguments, cause):
    (tmp_path / "notes.txt").write_text("keep me")
    done = cli(*arguments, cwd=tmp_path)
    assert_one_clear_line(done, cause)
    assert "secret" not in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "keep me"}


def test_without_a_compiler_the_program_still_runs(tmp_path):
    nothing = {"PATH": tmp_path, "OPTAP_CACHE": tmp_path / "cache", "CC": ""}
    done = profile(tmp_path, [sys.executable, "-c", "print('ran')"], env=nothing)
    assert done.stdout == "ran\n"
    assert done.stderr == "optap: nothing can be recorded: no C compiler was found: install gcc, or set CC\n"


def test_a_run_that_recorded_nothing_says_why(tmp_path):
    done = profile(tmp_path, ["true"])
    assert "nothing was recorded: the program did not import torch" in done.stderr
    assert "did not import torch" in cli("report", done.session.path).stderr
    assert len(done.session.devices) == 1
