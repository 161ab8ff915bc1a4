import csv
import io
import json
import sys

import numpy as np
import pytest

import optap
from analysis.building import Build, measured_diff, rows
from optap.analysis.gate import regressions
from optap.analysis.noise import compare
from support import cli, sample

pytestmark = [pytest.mark.slow, pytest.mark.lowest]

US, MS = 1000, 1_000_000


def loop(directory, python_ms, ops_ms=None, ranks=(1,), first=0, source="optimizer"):
    """A step for each of `python_ms`: that time outside ops, times the rank's factor, then a range with the ops."""
    build = Build(directory)
    for rank, factor in enumerate(ranks):
        now, place = 0, {"rank_id": rank, "pid": 1 + rank}
        for step, millis in enumerate(python_ms, first):
            began, now = now, now + int(millis * factor * MS)
            opened = now
            for name, op_ms in (ops_ms or {"mm": 1}).items():
                build.op(name, now, now := now + int(op_ms * MS), **place)
            build.range("forward", opened, now, **place)
            build.step(step, began, now, source=source, **place)
    return build


def queued(directory, kernels_ms, host_ms=1):
    """The host never waits for the device."""
    build, free = Build(directory), 0
    for step in range(10):
        began = step * host_ms * MS
        op = build.op("mm", began, began + 10 * US)
        build.range("forward", began, began + 20 * US)
        for name, millis in kernels_ms.items():
            build.kernel(name, free := max(free, began), free := free + int(millis * MS), op)
        build.step(step, began, began + host_ms * MS)
    return build


def step_of(a, b):
    [row] = rows(measured_diff(a.load(), b.load())[:1], "name", "change", "a_ns", "b_ns")
    assert row[0] == "(step)"
    return row[1], row[2] / MS, row[3] / MS


def failing(a, b, above=5):
    return list(regressions(measured_diff(a.load(), b.load()), above)["name"])


def verdict(a_ms, b_ms):
    return compare(*((np.asarray(times) * MS).astype(np.int64) for times in (a_ms, b_ms))).verdict()


def noisy(random, steps, millis, spell=0.0):
    """Each step varies by 3%, of which `spell` carries over to the next, and the whole run by 1%."""
    noise = np.convolve(random.normal(0, 0.03, steps), spell ** np.arange(steps))[:steps]
    return millis * random.normal(1, 0.01) * (1 + noise)


def test_the_step_leads_and_its_parts_add_up(tmp_path):
    a, b = loop(tmp_path / "a", [72] * 9, {"mm": 300}), loop(tmp_path / "b", [272] * 9, {"mm": 357})
    assert rows(measured_diff(a.load(), b.load()), "name", "kind", "change", "a_ns", "b_ns") == [
        ("(step)", "step", "slower", 372 * MS, 629 * MS),
        ("forward", "range", "slower", 300 * MS, 357 * MS),
        ("(outside ops)", "outside", "slower", 72 * MS, 272 * MS),
        ("(total)", "total", "slower", 300 * MS, 357 * MS),
        ("mm", "op", "slower", 300 * MS, 357 * MS),
    ]
    assert step_of(b, a) == ("faster", 629, 372) and failing(a, b)[0] == "(step)" and not failing(b, a)


def test_every_format_tells_the_same(tmp_path):
    a, b = loop(tmp_path / "a", [0] * 9), loop(tmp_path / "b", [258] * 9)
    shown = {
        format: cli("diff", a.save(), b.save(), "--fail-above", 5, "--format", format, "-o", tmp_path / format)
        for format in ("table", "csv", "json", "html")
    }
    assert {done.returncode for done in shown.values()} == {1}
    assert "the step went from 1.00 ms to 259 ms" in shown["csv"].stderr
    text = {format: (tmp_path / format).read_text() for format in shown}
    assert text["table"].splitlines()[2].split()[:7] == ["(step)", "step", "slower", "1.00", "ms", "259", "ms"]
    assert "1.00 ms → 259 ms, slower" in text["html"]
    expected = rows(a.load().diff(b.load()), "name", "change", "b_ns")
    for read in (json.loads(text["json"]), csv.DictReader(io.StringIO(text["csv"]))):
        assert [(row["name"], row["change"], int(row["b_ns"])) for row in read] == expected


@pytest.mark.parametrize(("steps", "spell"), [(10, 0), (30, 0), (100, 0.8), (1000, 0.95)])
def test_ten_percent_is_caught_and_identical_runs_pass(steps, spell):
    random = np.random.default_rng(steps)
    same, slower = (
        [verdict(noisy(random, steps, 100, spell), noisy(random, steps, millis, spell)) for _ in range(200)]
        for millis in (100, 110)
    )
    assert same.count("same") >= 198
    assert slower.count("same") <= (2 if steps == 30 else 60) and "faster" not in slower


@pytest.mark.parametrize(
    ("a_ms", "b_ms", "expected"),
    [
        ([100], [103], "same"),
        ([100], [125], "unclear"),
        ([1], [259], "slower"),
        ([100, 101, 99], [110, 111, 109], "slower"),
        ([100] * 8, [80, 90, 104, 106, 110, 114, 130, 146], "unclear"),  # 8.5% in the middle half, and 10% in all
        ([100, 160, 70], [150, 95, 190], "unclear"),
        ([100] * 40, [100] * 20 + [900] + [100] * 19, "same"),  # one stall
        ([1] * 10, [1] * 5 + [259] + [1] * 4, "unclear"),  # one that outweighs the run
        ([100] * 100, [100] * 40 + [160] * 15 + [100] * 45, "same"),  # a busy spell
        ([100] * 100, [100, 100, 100, 100, 160] * 20, "slower"),  # every fifth step waits for data
        ([10, 30] * 20, [30, 10] * 20 + [30], "same"),  # gradient accumulation
        ([100] * 100, np.linspace(100, 160, 100), "slower"),  # a leak
    ],
)
def test_verdicts(a_ms, b_ms, expected):
    assert verdict(a_ms, b_ms) == expected


def test_an_unclear_step_does_not_pass_the_gate(tmp_path):
    a, b = loop(tmp_path / "a", [900, 100, 160, 70]).save(), loop(tmp_path / "b", [900, 150, 95, 190]).save()
    done = cli("diff", a, b, "--fail-above", 5)
    assert done.returncode == 1 and "noise leaves it unclear" in done.stderr


def test_warm_up_is_left_out(tmp_path):
    a, b = loop(tmp_path / "a", [900, 9, 9, 9, 9, 9, 9, 9]), loop(tmp_path / "b", [5000, 4000, 300, 9, 9, 9, 9, 9])
    assert step_of(a, b) == ("same", 10, 10)
    assert step_of(loop(tmp_path / "c", [900, 9]), loop(tmp_path / "d", [2000, 9])) == ("same", 10, 10)


def test_a_lone_first_step_is_set_against_the_other_first_step(tmp_path):
    with pytest.warns(optap.OptapWarning, match="first steps are compared"):
        assert step_of(loop(tmp_path / "a", [899, 9, 9, 9]), loop(tmp_path / "b", [899])) == ("same", 900, 900)


def test_steps_from_another_profiler_or_a_window_are_already_warm(tmp_path):
    long = loop(tmp_path / "a", [899, 9, 9, 9])
    assert step_of(long, loop(tmp_path / "b", [9], first=500)) == ("same", 10, 10)
    with pytest.warns(optap.OptapWarning, match="optimizer against profiler"):
        assert step_of(long, loop(tmp_path / "c", [9], source="profiler")) == ("same", 10, 10)


def test_the_slowest_rank_sets_the_step(tmp_path):
    a, b = loop(tmp_path / "a", [10] * 9, ranks=[1] * 8), loop(tmp_path / "b", [10] * 9, ranks=[1] * 7 + [1.2])
    assert step_of(a, b) == ("slower", 11, 13)
    assert step_of(a, loop(tmp_path / "c", [10] * 9)) == ("same", 11, 11)


def test_a_host_that_runs_ahead_does_not_hide_a_slower_device(tmp_path):
    a, b = queued(tmp_path / "a", {"gemm": 10}), queued(tmp_path / "b", {"gemm": 12})
    assert step_of(a, b) == ("slower", 10, 12)
    ranges = measured_diff(a.load(), b.load()).query("kind == 'range'")
    assert rows(ranges, "clock", "change", "b_ns") == [("device", "slower", 12 * MS), ("host", "same", 20 * US)]


def test_the_gate_ignores_rows_too_small_to_matter(tmp_path):
    a, b = (loop(tmp_path / f"{ms}", [50] * 30, {"mm": 5, "copy_": ms}) for ms in (0.1, 0.5))
    assert not failing(a, b)
    a, b, c = (queued(tmp_path / f"k{ms}", {"gemm": 50, "cast": ms}, host_ms=100) for ms in (0.1, 0.5, 9))
    assert not failing(a, b) and failing(a, c) == ["(total)", "mm", "cast"]


def test_work_that_only_moved_passes(tmp_path):
    a, b = loop(tmp_path / "a", [50] * 30, {"mm": 10}), loop(tmp_path / "b", [20] * 30, {"mm": 40})
    assert step_of(a, b)[0] == "same" and not failing(a, b)


def test_a_slower_machine_excuses_a_little_and_a_faster_one_hides_nothing(tmp_path):
    def on_machine(factor, python_ms=1):
        ops_ms = {f"op{number}": 2 * factor for number in range(12)}
        return loop(tmp_path / f"{factor}-{python_ms}", [python_ms * factor] * 30, ops_ms)

    with pytest.warns(optap.OptapWarning, match="change counts as machine noise"):
        assert not failing(on_machine(1), on_machine(1.08))
    with pytest.warns(optap.OptapWarning, match="that counts as machine noise"):
        assert step_of(on_machine(1), on_machine(1.3))[0] == "unclear"
        assert failing(on_machine(1), on_machine(1.1))[0] == "(step)"  # a slower build of PyTorch looks the same
    assert failing(on_machine(1), on_machine(0.92, python_ms=3.5)) == ["(outside ops)"]


@pytest.mark.filterwarnings("ignore:most ops' host times changed")
def test_a_machines_speed_neither_fails_nor_excuses_a_host_that_waits_for_something_slower(tmp_path):
    def on_machine(factor, python_ms=0):
        ops_ms = {f"op{number}": factor for number in range(12)}
        wait_ms = 40 - 12 * factor
        build = loop(tmp_path / f"{factor}-{python_ms}", [wait_ms + python_ms] * 30, ops_ms)
        for step in range(30):
            began, wait_ns = int(step * (40 + python_ms) * MS), int(wait_ms * MS)
            build.add("off_cpu", began, began + wait_ns, state="blocked", off_cpu_ns=wait_ns, source="switch")
        return build

    assert not failing(on_machine(1), on_machine(0.75))
    assert failing(on_machine(1), on_machine(1.25, python_ms=3)) == ["(step)"]


def test_a_step_that_lost_time_in_a_few_calls_of_every_op_is_unclear(tmp_path):
    def preempted(name, victim):
        build, now = Build(tmp_path / name), 0
        for step in range(49):
            began = now
            for op in [*range(12)] * 3:
                is_hit = now - began < 12 * MS and op == victim(step)
                build.op(f"op{op}", now, now := now + (MS + 12 * MS * is_hit))
            build.step(step, began, now)
        return build

    quiet = preempted("quiet", lambda step: None)
    assert step_of(quiet, preempted("busy", lambda step: step % 12)) == ("unclear", 36, 48)
    changes = measured_diff(quiet.load(), preempted("slow", lambda step: 3).load())
    assert rows(changes.query("change == 'slower'"), "name") == [("(step)",), ("(total)",), ("op3",)]


def test_work_after_the_last_step_is_compared_too(tmp_path):
    a, b = loop(tmp_path / "a", [9] * 10), loop(tmp_path / "b", [9] * 10)
    a.op("evaluate", 200 * MS, 290 * MS)
    b.op("evaluate", 200 * MS, 470 * MS)
    assert step_of(a, b)[0] == "same" and failing(a, b) == ["(outside steps)"]


def validating(directory, wait_ms, epochs=3, source="optimizer", op_ms=1):
    """After every eight steps of 10 ms, a wait and an op."""
    build, now = Build(directory), 0
    for step in range(8 * epochs):
        build.op("mm", now, now + MS)
        build.step(step, now, now := now + 10 * MS, source=source)
        if step % 8 == 7:
            build.op("evaluate", now := now + wait_ms * MS, now := now + op_ms * MS)
    return build


def test_waits_between_and_after_steps_fail_the_gate(tmp_path):
    a, b = validating(tmp_path / "a", 30), validating(tmp_path / "b", 600)
    rest = rows(measured_diff(a.load(), b.load()).query("kind == 'rest'"), "change", "a_ns", "b_ns")
    assert rest == [("slower", round(93 * MS / 23), round(1803 * MS / 23))]
    assert failing(a, b) == ["(outside steps)"] and not failing(b, a) and not failing(b, b)


def test_a_brief_wait_between_steps_passes_but_slower_ops_there_do_not(tmp_path):
    assert not failing(validating(tmp_path / "a", 5), validating(tmp_path / "b", 40))
    assert failing(validating(tmp_path / "c", 200), validating(tmp_path / "d", 200, op_ms=30)) == ["(outside steps)"]


@pytest.mark.parametrize(("wait_ms", "op_ms"), [(400, 1), (1, 400)])
def test_validation_that_takes_a_third_longer_fails_the_gate(tmp_path, wait_ms, op_ms):
    a, b = (
        validating(tmp_path / "a", wait_ms, op_ms=op_ms),
        validating(tmp_path / "b", wait_ms * 4 // 3, op_ms=op_ms * 4 // 3),
    )
    assert failing(a, b) == ["(outside steps)"] and not failing(b, a)


def test_a_servers_waits_and_steps_left_out_are_no_time_between_steps(tmp_path):
    a, b = (validating(tmp_path / str(wait_ms), wait_ms, source="decoding") for wait_ms in (30, 600))
    assert not failing(a, b)
    some = optap.load(loop(tmp_path / "c", [9] * 20).save(), steps=[2, 3, 4, 15, 16])
    assert "rest" not in set(measured_diff(some, some)["kind"])


def test_much_time_outside_unequal_numbers_of_steps_is_mentioned(tmp_path):
    a, b = validating(tmp_path / "a", 30), validating(tmp_path / "b", 600, epochs=2)
    with pytest.warns(optap.OptapWarning, match="outside steps, 93.0 ms against 1.20 s, is not compared"):
        measured_diff(a.load(), b.load())


def test_steps_and_ranges_alone_can_be_compared(tmp_path):
    a, b = Build(tmp_path / "a"), Build(tmp_path / "b")
    for build, length in ((a, 10 * MS), (b, 11 * MS)):
        for step in range(9):
            build.step(step, step * length, (step + 1) * length)
            build.range("request", step * length, (step + 1) * length)
    assert rows(measured_diff(a.load(), b.load()), "name", "change") == [("(step)", "slower"), ("request", "slower")]


def without_steps(directory, gap_ms):
    build = Build(directory)
    for call in range(10):
        build.op("mm", call * gap_ms * MS, (call * gap_ms + 1) * MS)
    return build


def test_without_steps_the_whole_run_leads(tmp_path):
    a, b = without_steps(tmp_path / "a", 10), without_steps(tmp_path / "b", 30)
    assert step_of(a, b) == ("slower", 91, 271) and failing(a, b) == ["(step)", "(outside ops)"]
    with pytest.warns(optap.OptapWarning, match="only one of the two runs has steps"):
        assert step_of(a, loop(tmp_path / "c", [8] * 11)) == ("same", 91, 91)


def test_a_run_that_paused_needs_steps(tmp_path):
    a, b = without_steps(tmp_path / "a", 10), without_steps(tmp_path / "b", 10)
    b.add("windows", 0, 100 * MS)
    done = cli("diff", a.save(), b.save(), "--fail-above", 5)
    assert done.returncode == 2 and "no length to compare" in done.stderr and "(step)" not in done.stdout


def test_a_run_without_op_types_makes_no_op_new_or_gone():
    level0, level1 = (optap.load(sample(f"ascend/level{level}")) for level in (0, 1))
    for a, b in ((level0, level1), (level1, level0)):
        with pytest.warns(optap.OptapWarning, match="device times are not compared"):
            assert set(measured_diff(a, b)["kind"]) == {"step", "outside", "total", "kernel"}


PROGRAM = """
import sys, time, torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(6):
    time.sleep(float(sys.argv[1]))
    model(torch.ones(8)).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
def test_a_real_program_that_waits_between_its_ops(tmp_path):
    for name, seconds in (("a", 0), ("b", 0.258)):
        cli("run", "-o", tmp_path / name, sys.executable, "-c", PROGRAM, seconds, check=True)
    found = regressions(optap.load(tmp_path / "a").diff(optap.load(tmp_path / "b")), 5).set_index("name")
    assert found.index[0] == "(step)" and found.loc["(outside ops)", "b_ns"] >= 258 * MS
