"""What is made of a session in which only some steps were recorded."""

import pytest

from analysis.building import Build
from optap.monitor.hangs import diagnose
from optap.transport.status import BudgetAccount, Status
from support import cli

MS = 10**6
STEPS, RECORDED, SLOW = 200, range(10, 200, 20), 77


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """A step takes 10 ms, or 12 if it is recorded, and 8 of those in one op. One sleeps for 300 more."""
    build, start = Build(tmp_path_factory.mktemp("budget") / "session"), 0
    build.budget(elapsed_ns=1000, own_cpu_ns=7, added_ns=10, slowdown=0.2, measured=0.2, error=0.01)
    build.device("cpu", runtime="host")
    build.op("aten::normal_", MS, 9 * MS)  # caught by a window of time as the program began
    build.add("windows", MS, 2 * MS)
    for step in range(STEPS):
        end = start + (12 if step in RECORDED else 10) * MS
        build.sample(start, end, ("train.py", 5, "train"), holds_gil=False)
        if step in RECORDED:
            build.add("windows", start, end)
            build.op("aten::mm", start + MS, start + 9 * MS)
        if step == SLOW:
            where = ("train.py", 9, "save")
            build.sample(end, end := end + 300 * MS, where, state="blocked", blocked_in="sleep", sample_count=30)
        build.step(step, start, start := end, recorded=step in RECORDED)
    return build.load()


def test_totals_are_scaled_to_all_steps_and_durations_are_not(session):
    ops = session.op_summary()
    assert ops[["name", "calls", "self_ns"]].to_numpy().tolist() == [["aten::mm", STEPS, STEPS * 8 * MS]]
    assert ops["p50_ns"][0] == pytest.approx(8 * MS, rel=0.02)
    assert (ops.attrs["sampled"], ops.attrs["scale"]) == (True, 20)
    assert session.narrow(steps=range(10, 40)).op_summary()["calls"].tolist() == [30]
    assert len(session.ops) == len(RECORDED) + 1


def test_every_step_has_its_time_and_only_recorded_ones_a_count_of_ops(session):
    steps = session.step_summary().set_index("step")
    assert len(steps) == len(session.steps) == session.sql("select count(*) as n from steps")["n"][0] == STEPS
    assert steps["duration_ns"][SLOW] == 310 * MS
    assert steps["ops"].dropna().to_dict() == dict.fromkeys(RECORDED, 1)


def test_the_verdict_is_of_the_recorded_steps_and_finds_a_slow_one_among_the_others(session):
    rows = session.explain()
    assert (rows.attrs["steps"], rows.attrs["examined_ns"]) == (len(RECORDED), len(RECORDED) * 12 * MS)
    verdict = rows.attrs["verdict"]
    assert f"Step {SLOW} took 300 ms longer than the rest, with 300 ms more of blocked, mostly train.py:9" in verdict
    assert "10 of 200 steps; the others took 10.0 ms" in verdict
    assert "optap cost 1.70%" in verdict
    assert "+20.0% ± 1.0%" in verdict


def test_in_an_unrecorded_step_ops_are_not_taken_for_python(session):
    rows = session.narrow(steps=SLOW).explain()
    assert dict(zip(rows["cause"], rows["time_ns"], strict=True)) == {"blocked": 300 * MS, "host": 10 * MS}


def test_reports_say_that_they_are_sampled(session):
    assert "estimates: 20.0 times those of 10 of 200 steps" in cli("report", session.path, check=True).stderr
    assert "sampled under a budget" in cli("report", session.path, "--by", "function", check=True).stderr


def test_a_part_of_the_run_in_which_more_was_recorded_does_not_count_for_more(tmp_path):
    build = Build(tmp_path / "session")
    build.budget()
    for step in range(1600):
        name, is_recorded = ("aten::mm", step % 8 == 0) if step < 800 else ("aten::relu", step % 8 > 0)
        build.step(step, step * MS, (step + 1) * MS, recorded=is_recorded)
        if is_recorded:
            build.op(name, step * MS, step * MS + 1000)
    assert build.load().op_summary()["calls"].tolist() == pytest.approx([800, 800], rel=0.1)


def test_windows_of_time_are_scaled_by_the_time_between_them(tmp_path):
    build = Build(tmp_path / "session")
    build.budget(slowdown=0.5)
    for second in range(12):
        build.add("windows", start := second * 1000 * MS, start + 100 * MS)
        if 0 < second < 11:
            build.op("aten::mm", start, start + MS)
    assert build.load().op_summary()["calls"].tolist() == [10 + 90 * 1.5]


def test_a_summed_wait_for_a_core_is_shared_with_the_steps_that_are_not_examined(tmp_path):
    build = Build(tmp_path / "session")
    build.budget()
    for step in range(50):
        build.step(step, step * 10 * MS, (step + 1) * 10 * MS, recorded=step == 20)
    build.add("windows", 200 * MS, 210 * MS)
    build.op("aten::mm", 200 * MS, 210 * MS)
    build.add("off_cpu", 0, 500 * MS, state="preempted", off_cpu_ns=50 * MS, source="totals")
    rows = build.load().explain()
    assert dict(zip(rows["cause"], rows["time_ns"], strict=True)) == {"compute": 9 * MS, "preempted": MS}


def test_rare_statuses_are_not_silence():
    status = Status(budget=BudgetAccount(budget=0.02))
    assert [diagnose([(status, seconds * 10**9)]).state for seconds in (10, 20)] == ["starting", "silent"]
