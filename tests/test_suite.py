"""The tests give the same verdict however they are started, and none drops out of CI unnoticed."""

import shutil
import signal
import sys

import pytest

from support import ROOT, cli, execute

SIGNALS = [signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGPIPE]


def run_pytest(folder, source, **options):
    """With this suite's set-up, in a checkout that has no ../shared."""
    (tests := folder / "checkout/tests").mkdir(parents=True)
    for name in ("conftest.py", "fork_server.py", "support.py"):
        shutil.copy(ROOT / "tests" / name, tests)
    (tests / "test_it.py").write_text(f"import pytest\nfrom support import *\n{source}")
    command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", tests]
    return execute(command, cwd=tests, **options).stdout


def test_programs_inherit_no_ignored_or_blocked_signal(tmp_path):
    def ignore_and_block():
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    source = f"""
@pytest.mark.parametrize("number", {[*map(int, SIGNALS)]})
def test_dies(number):
    assert execute(["sh", "-c", f"ulimit -c 0; kill -{{number}} $$"], restore_signals=False).returncode == -number
"""
    assert "4 passed" in run_pytest(tmp_path, source, preexec_fn=ignore_and_block)


@pytest.mark.parametrize(("ci", "verdict"), [("true", "1 failed"), ("", "1 skipped")])
def test_absent_samples_fail_under_ci(tmp_path, ci, verdict):
    assert verdict in run_pytest(tmp_path, 'def test_sample(): sample("expected.json")', env={"CI": ci})


def test_a_program_cannot_tell_a_forked_command_from_a_fresh_one(tmp_path):
    probe = "pwd; ls /proc/self/fd; grep ^Sig[BI] /proc/self/status; env | grep -aE '^(CHOSEN|ARROW|LC_)'; exit 3"
    options = {"cwd": tmp_path, "env": {"CHOSEN": "\udcff"}}
    forked, fresh = (cli("run", "sh", "-c", probe, fresh=fresh, **options) for fresh in (False, True))
    assert (forked.returncode, forked.stdout, forked.stderr) == (3, fresh.stdout, fresh.stderr)
    assert "CHOSEN=\udcff" in forked.stdout


def test_every_requirement_has_a_lowest_version_to_test():
    done = execute([sys.executable, ROOT / ".ci/lowest.py"])
    assert done.returncode == 0, done.stderr
    assert {"pyarrow", "dask", "opentelemetry-sdk", "torch"} <= {pin.partition("==")[0] for pin in done.stdout.split()}
