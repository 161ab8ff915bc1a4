"""Every report, on every sort of session."""

import functools
import io
import json
import re

import pandas as pd
import pytest
from click.testing import CliRunner

from analysis.building import Build
from optap.cli.commands.diff import diff
from optap.cli.commands.report import report
from optap.reports.about import ABOUT
from optap.reports.catalog import DECLARED, REPORTS
from optap.reports.comparison import DIFF
from optap.sinks.terminal.table import write_table

pytestmark = pytest.mark.filterwarnings("ignore::optap.OptapWarning")

LONG = "void space::" + "long_" * 30 + "kernel<float>(float*)"


def add_ops(build):
    build.step(0, 0, 5000, source="decoding", stage="prefill")
    build.range("\x1b[31m[bold]forward", 0, 4000)
    source = {"file": "train.py", "line": 7, "module": "head", "module_classes": "Net.Linear"}
    return build.op("aten::mm", 0, 3000, shapes=[[4096, 8192], [8192, 2048]], dtypes=["float32"] * 2, **source)


def add_kernels(build, op=None, call=None):
    build.kernel(LONG, 1000, 1_001_000, op, call=call)
    for rank in range(2):
        build.kernel("nccl", 2_000_000, 3_000_000 + rank, communication=True, rank_id=rank, device=rank)


def add_everything(build):
    build.device(simulated=True)
    op = add_ops(build)
    add_kernels(build, op, build.call("cudaLaunchKernel", 10, 20))
    build.sample(0, 900, ("train.py", 7, "\x1bmain"), state="blocked", blocked_in="sleep")
    build.transfer("host_to_device", 0, 900, bytes=1 << 30)
    build.op("Torch-Compiled Region: 0/0", 3100, 3200)
    build.op("cpp_fused_add_0", 3300, 3400)
    build.memory("alloc", 5, address=1, bytes=1 << 33, op=op)
    build.memory("sample", 6, bytes=0, allocator="pytorch")
    build.failure(7, bytes=1 << 34, allocated_bytes=1 << 33, op=op)
    build.holding("failure", 7, bytes=1 << 33, small_bytes=0, least_bytes=0, blocks=1, file="train.py", line=7)
    build.holding("failure", 7, bytes=0)


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    fillers = {"empty": lambda _: None, "cpu": add_ops, "kernels": add_kernels, "full": add_everything}
    builds = {name: Build(tmp_path_factory.mktemp(name) / "session") for name in fillers}
    for name, fill in fillers.items():
        fill(builds[name])
    return {name: build.load() for name, build in builds.items()}


@pytest.fixture(scope="module")
def full_report(sessions):
    return functools.cache(lambda by: REPORTS[by].run(sessions["full"].query))


def run(command, *arguments):
    result = CliRunner().invoke(command, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0
    return result


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("by", REPORTS)
def test_a_report_has_the_same_columns_on_any_session_and_fits_a_terminal(sessions, full_report, by, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "dumb")
    results = {name: REPORTS[by].run(session.query) for name, session in sessions.items() if name != "full"}
    full = results["full"] = full_report(by)
    assert len(full) and results["empty"].empty
    assert not set(full.columns) & set(dir(pd.DataFrame))
    assert all(full[name].dtype in ("int64", "Int64") for name in full.columns if name.endswith("_ns"))
    for name, result in results.items():
        assert list(result.dtypes.astype(str).items()) == list(full.dtypes.astype(str).items())
        assert result.attrs["simulated"] == (name == "full")
        write_table(REPORTS[by].table(result), screen := Terminal())
        assert max(map(len, screen.getvalue().splitlines())) <= 80
        assert not {"…", "\x1b"} & set(screen.getvalue())


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("by", REPORTS)
def test_the_command_prints_every_row_and_marks_simulated_time(sessions, full_report, by):
    printed = run(report, sessions["full"].path, "--by", by, "--format", "json")
    assert len(json.loads(printed.stdout)) == len(full_report(by))
    assert "simulated" in run(report, sessions["full"].path, "--by", by).stderr


@pytest.mark.parametrize("declared", DECLARED, ids=lambda declared: declared.name)
def test_a_declaration_lists_exactly_the_columns_of_its_analysis(sessions, declared):
    rows = declared.part(declared.analysis(sessions["full"].query))
    assert list(rows) == [column.name for column in declared.columns]
    for column in (*declared.columns, *declared.derived):
        assert column.meaning.endswith(".") and (column.unit == "ns") == column.name.endswith("_ns")
    shown = [declared.column(word.rstrip("?*")) for word in declared.shown.split()]
    assert all(column.heading for column in shown) and set(declared.derived) <= set(shown)


@pytest.mark.parametrize("by", REPORTS)
def test_a_session_has_the_declared_method_which_explains_its_columns(sessions, full_report, by):
    declared, session = REPORTS[by], sessions["full"]
    rows, method = eval(f"session.{declared.method}"), getattr(session, declared.method.split("(")[0])
    pd.testing.assert_frame_equal(rows, full_report(by))
    assert list(rows.attrs["columns"]) == list(rows)
    assert all(f"{name}: {meaning}" in method.__doc__ for name, meaning in rows.attrs["columns"].items())


def test_a_diff_has_its_declared_columns(sessions):
    changes = sessions["cpu"].diff(sessions["cpu"])
    assert list(changes) == list(changes.attrs["columns"]) == [column.name for column in DIFF.columns]


def test_the_help_lists_every_report():
    listed = run(report, "--help").stdout.split("Reports:")[1]
    assert re.findall(r"(?m)^  (\S+)", listed) == list(REPORTS)


def test_people_see_short_names_and_programs_exact_ones(sessions):
    path = sessions["kernels"].path
    table = run(report, path).stdout
    assert "long_kernel" in table and "void" not in table
    assert LONG in run(report, path, "--format", "csv").stdout
    assert len(json.loads(run(report, path, "--format", "json", "--top", 1).stdout)) == 1


def test_runtime_calls_that_returned_are_summed(build):
    for name, start, end in (("clFinish", 0, 30), ("clBuildProgram", 30, 130), ("clFinish", 130, 140)):
        build.call(name, start, end)
    build.call("clFinish", 140, 9000, finished=False)
    summary = build.load().call_summary()[["name", "calls", "total_ns"]]
    assert summary.values.tolist() == [["clBuildProgram", 1, 100], ["clFinish", 2, 40]]


def test_on_the_cpu_collectives_do_not_pass_for_all_the_work(build):
    build.device("cpu", runtime="host")
    add_ops(build)
    for start in (3000, 4000):
        op = build.op("c10d::allreduce_", start, start + 500, file="train.py", line=8)
        build.kernel("gloo:all_reduce", start, start + 100, op, communication=True)
    path = build.save()
    for by in ("line", "module"):
        assert "75.0%" in run(report, path, "--by", by).stdout.splitlines()[2]
    assert "idle" not in run(report, path, "--by", "rank").stdout
    assert "its time in ops counts as idle" in run(report, path, "--by", "device").stderr


def test_an_empty_table_says_why(sessions):
    assert run(report, sessions["cpu"].path, "--by", "transfer").stderr == "optap: there are no transfers\n"


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("name", ["empty", "cpu", "kernels", "full"])
def test_any_session_can_be_compared(sessions, name):
    assert "optap: " in run(diff, sessions[name].path, sessions[name].path).stderr
    assert "slower" not in run(diff, sessions[name].path, sessions["kernels"].path).stdout


def test_the_help_lists_exactly_the_declared_reports():
    assert list(ABOUT) == list(REPORTS)


def test_a_piped_table_is_as_wide_as_columns_says(monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    write_table(pd.DataFrame({"name": ["x" * 200], "calls": [1]}), file := io.StringIO())
    assert max(map(len, file.getvalue().splitlines())) == 50
