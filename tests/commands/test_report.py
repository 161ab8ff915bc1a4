import csv
import io
import json
import re
import sys

import pytest
from click.testing import CliRunner

from optap.cli.main import optap as commands
from optap.records import KERNELS
from optap.sinks.terminal.table import write_table
from optap.util.text import format_duration
from store.sessions import store
from support import cli, profile

LONG = "长" * 8000
AS_STORED = {
    "bad \udcff\udcfe bytes": "bad \\xff\\xfe bytes",
    **{name: name for name in ['a "quoted", name', "two\nlines\r", "\x1b[31mred\x07\x7f\x9b", "=1+1", " @cmd", LONG]},
    **{name: name for name in ["[bold]:smile:[/]", "\u202egnp.exe", "nan", "null"]},
}
ACTS_ON_A_TERMINAL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


def invoke(*arguments):
    done = CliRunner().invoke(commands, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


@pytest.fixture(scope="module")
def run(tmp_path_factory, emit):
    return profile(tmp_path_factory.mktemp("names"), [emit, *(f"name={name}" for name in AS_STORED)])


def test_awkward_names_are_stored_whole(run):
    assert list(run.session.ops["name"]) == list(AS_STORED.values())


def test_json_has_the_exact_names_and_figures(run):
    output = invoke("report", run.session.path, "--format", "json").stdout
    assert not ACTS_ON_A_TERMINAL.search(output)
    assert json.loads(output) == run.session.op_summary().to_dict("records")


def test_csv_cannot_run_a_formula_or_act_on_a_terminal(run, tmp_path):
    invoke("report", run.session.path, "--format", "csv", "-o", tmp_path / "ops.csv")
    output = (tmp_path / "ops.csv").read_bytes().decode()
    names = {row["name"] for row in csv.DictReader(io.StringIO(output))}
    assert not ACTS_ON_A_TERMINAL.search(output)
    assert len(names) == len(AS_STORED)
    assert {"'=1+1", "' @cmd", 'a "quoted", name', "two\nlines\\r", LONG, "nan"} <= names


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_tables_show_one_harmless_line_per_name(run, encoding):
    report = cli("report", run.session.path, env={"PYTHONIOENCODING": encoding}).stdout
    assert len(report.splitlines()) == 2 + len(AS_STORED)
    for output in (report, run.stderr):
        assert not ACTS_ON_A_TERMINAL.search(output)
        assert "[bold]:smile:[/]" in output and "\\x1b[31mred" in output and "two\\nlines" in output


def test_a_narrow_terminal_keeps_the_figures_whole(run, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "dumb")
    write_table(run.session.op_summary(), screen := Terminal())
    lines = screen.getvalue().splitlines()
    assert len(lines) == 2 + len(AS_STORED)
    assert max(map(len, lines)) <= 80 and "…" not in screen.getvalue()


@pytest.mark.parametrize(
    ("nanoseconds", "shown"),
    [(999, "999 ns"), (1000, "1.00 us"), (9996, "10.0 us"), (999_600, "1.00 ms"), (125 * 10**9, "125 s")],
)
def test_durations_have_three_figures(nanoseconds, shown):
    assert format_duration(nanoseconds) == shown


def test_a_run_on_the_simulated_runtime_says_so(tmp_path):
    source = "import ctypes; ctypes.CDLL('libruntime.so').rtSetDevice(0)"
    done = profile(tmp_path, [sys.executable, "-c", source], flags=["--simulate", "Ascend910B3"])
    assert "device times are simulated, not measured" in done.stderr


@pytest.mark.slow
@pytest.mark.lowest
def test_times_that_are_only_the_launch_calls_are_called_so(tmp_path):
    fields = {"name": "k", "start_ns": 1, "duration_ns": 50, "device": 0, "stream": 0, "rank_id": 0, "pid": 1}
    store(tmp_path, KERNELS.batch(1, engine="gpu", timing="enqueue", communication=False, **fields))
    for arguments in (["report", tmp_path], ["diff", tmp_path, tmp_path]):
        assert "only those of the host's call" in invoke(*arguments).stderr
