"""What is examined, how time is shared out, and how the result is shown."""

import csv
import io
import json

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from advice.loops import MS, US, Loop, only, rules, run
from analysis.building import Build
from optap.advice.advisor import advise
from optap.advice.examination import Effort
from optap.cli.commands.advise import advise as command
from optap.query.intervals import Intervals
from optap.sinks.terminal import outcome_tables
from optap.sinks.terminal.advice import write_advice, write_top_advice
from optap.store import snapshot
from support import assert_one_clear_line, cli

COLUMNS = "rule message saving_ns saving_share evidence remedy file line module rank_id overlaps simulated".split()  # noqa: SIM905
COLUMNS += ["cause", "cause_ns", "function"]
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
HOSTILE = "=evil\x1b[2J[bold]\nkernel" + "x" * 500

spans = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 8)), max_size=6)


def as_intervals(pairs):
    return Intervals.between([start for start, _ in pairs], [start + length for start, length in pairs])


def moments(intervals):
    return {moment for start, end in zip(intervals.starts, intervals.ends, strict=True) for moment in range(start, end)}


@pytest.mark.slow
@pytest.mark.lowest
@given(spans, spans, st.integers(0, 50), st.integers(0, 20))
def test_intervals_behave_as_sets_of_moments(some, others, start, amount):
    one, other = as_intervals(some), as_intervals(others)
    assert moments(one & other) == moments(one) & moments(other)
    assert moments(one | other) == moments(one) | moments(other)
    assert moments(one - other) == moments(one) - moments(other)
    assert set(np.flatnonzero(one.contains(range(60)))) == moments(one)
    [end] = one.advance(np.array([start]), np.array([amount]))
    later = sorted(moment for moment in moments(one) if moment >= start)
    assert [moment for moment in later if moment < end] == later[:amount]


def many_faults(loop):
    loop.range(LOADER, 8 * MS)
    for _ in range(50):
        loop.launch(5 * US, HOSTILE, host_ns=60 * US, at={"file": "a\x1b.py", "line": 7, "module": "net.fc"})
    loop.launch(2 * MS, kernel="sgemm", grid_x=8)
    loop.launch(2 * MS, kernel="nccl", communication=True)
    loop.sync(None)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return run(tmp_path_factory.mktemp("faulty"), many_faults)


def test_findings_are_ranked_and_share_the_time_out(faulty):
    advice = faulty.advice
    assert list(advice.columns) == COLUMNS
    assert rules(advice) == ["data_wait", "launch_bound", "exposed_communication", "idle_cores", "float32_matmul"]
    cores_ns, dtype_ns = advice["saving_ns"].iloc[-2:]
    assert dtype_ns == pytest.approx((5 * 2 * MS - cores_ns) / 2, rel=0.01)  # half of what is left of the kernel
    assert advice["saving_share"].sum() < 1 and advice["overlaps"].isna().all()


def test_an_empty_session_keeps_the_columns_and_their_types(faulty, build):
    empty, full = build.load().advice(), faulty.advice
    assert empty.empty and empty.dtypes.astype(str).equals(full.dtypes.astype(str))


def test_the_first_step_of_a_live_run_is_warm_up(build):
    loop = Loop(build)
    for loading_ns in (900 * MS, 0, 0):
        loop.range(LOADER, loading_ns)
        loop.launch(10 * MS)
        loop.sync()
        loop.step("optimizer")
    advice = build.load().advice()
    assert (
        advice.empty and advice.attrs["scope"] == "Examined 2 steps (20.0 ms), leaving out the first step as warm-up."
    )


def test_work_after_the_last_step_is_examined_if_it_is_most_of_the_run(build):
    loop = Loop(build)
    loop.launch(1 * MS)
    loop.step()
    for _ in range(300):
        loop.launch(5 * US, host_ns=50 * US)
    assert "launch_bound" in rules(build.load().advice())


@pytest.mark.slow
@pytest.mark.lowest
def test_what_a_narrowing_leaves_out_is_not_idle_time(tmp_path):
    def step(loop):
        began = loop.host_ns
        loop.launch(10 * MS)
        loop.sync()
        loop.build.range("forward", began, loop.host_ns)
        loop.launch(10 * MS)
        loop.sync()

    build = run(tmp_path, step, 10).build
    for row_filter in ({"steps": [1, 3, 5, 9]}, {"ranges": "forward"}, {"time": (0.045, 0.1)}, {"ranks": 7}):
        assert rules(build.load(**row_filter).advice()) == [], row_filter


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("only_last_stored", [False, True])
def test_a_long_run_is_judged_by_its_last_whole_steps(tmp_path, only_last_stored):
    def step(loop):
        loop.range(LOADER, 10 * MS)
        loop.launch(10 * MS)
        loop.sync()

    advice = advise(run(tmp_path, step, 60).build.load().query, Effort(62, 1, only_last_stored))
    assert advice.attrs["scope"] == "Examined the last 10 steps (200 ms)."
    assert only(advice, "data_wait")["saving_share"] == pytest.approx(0.45, abs=0.01)


def test_advice_at_exit_reads_a_bounded_number_of_rows(tmp_path, monkeypatch):
    query = run(tmp_path, lambda loop: loop.launch(1 * MS), 300).build.load().query
    counts, read = [], snapshot.read_part
    monkeypatch.setattr(snapshot, "read_part", lambda *given: counts.append(len(given[-1])) or read(*given))
    advise(query, Effort(50, 1, only_last_stored=True))
    assert max(counts) == 100


@pytest.mark.slow
@pytest.mark.lowest
def test_text_fits_80_columns_and_names_stay_text(faulty):
    done = CliRunner().invoke(command, [str(faulty.build.save())])
    assert done.exit_code == 0 and "\x1b" not in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert "\n1. The device waits for the DataLoader [data_wait]\n   Saving    Up to 40.0 ms (53%" in done.stdout
    assert r"=evil\x1b[2J[bold]\nkernel" in done.stdout and r"Where     a\x1b.py:7, in net.fc" in done.stdout


def test_a_long_path_stays_on_one_line(faulty):
    path = "/long" * 30 + "/model.py"
    advice = faulty.advice.assign(file=path, line=7)
    write_advice(advice, whole := io.StringIO())
    write_top_advice(advice, top := io.StringIO(), 1, "optap advise run1")
    assert f"{path}:7" in whole.getvalue() and f"{path}:7" in top.getvalue()


def test_json_csv_and_top(faulty):
    folder = str(faulty.build.save())
    rows = json.loads(CliRunner().invoke(command, [folder, "--format", "json", "--top", "2"]).stdout)
    assert [list(row) for row in rows] == [COLUMNS] * 2 and rows[0]["saving_ns"] == 40 * MS and rows[1]["line"] == 7
    rows = list(csv.DictReader(io.StringIO(CliRunner().invoke(command, [folder, "--format", "csv"]).stdout)))
    assert len(rows) == 5 and rows[0]["rule"] == "data_wait"
    assert CliRunner().invoke(command, [folder, "--top", "1"]).stdout.endswith("and 4 more findings\n")


@pytest.mark.slow
@pytest.mark.lowest
def test_simulated_times_are_called_so(tmp_path, capsys):
    loop = run(tmp_path, many_faults, simulated=True)
    assert loop.advice["simulated"].all() and loop.advice.attrs["simulated"]
    assert "from simulated times" in " ".join(CliRunner().invoke(command, [str(loop.build.save())]).stdout.split())
    outcome_tables.show_verdict_and_advice(loop.build.save(), least_ns=0)
    shown = " ".join(capsys.readouterr().err.split())
    assert shown.count(", simulated)") == 1 and " 2. " not in shown and "4 more findings: optap advise" in shown


def test_a_failure_at_exit_is_not_the_runs(tmp_path, capsys):
    folder = run(tmp_path, many_faults).build.save()
    next(folder.glob("ops/*")).write_bytes(b"damaged")
    outcome_tables.show_verdict_and_advice(folder, least_ns=0)
    assert capsys.readouterr().err == ""
    assert_one_clear_line(cli("advise", folder), "is damaged")


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize(
    ("source", "outside_ms", "said"), [("optimizer", 100, True), ("optimizer", 1, False), ("decoding", 100, False)]
)
def test_much_time_outside_the_steps_is_said_to_be_left_out(tmp_path, source, outside_ms, said):
    build, now = Build(tmp_path / "session"), 0
    for step in range(24):
        build.op("aten::mm", now, now + 10 * MS)
        build.step(step, now, now := now + 10 * MS, source=source)
        if step % 8 == 7:
            build.op("evaluate", now, now := now + outside_ms * MS)
    scope = build.load().advice().attrs["scope"]
    assert scope.startswith("Examined 23 steps (230 ms)")
    assert ("not examined" in scope) == ("Another 300 ms between or after the steps" in scope) == said
