"""Advice, the idle time and a diff name the causes, sizes and lines that the explanation does."""

import pytest
from click.testing import CliRunner

import optap
from advice.loops import Loop, only, rules, run
from advice.test_verdicts import VERDICTS
from explain.threads import MS, US, Thread, on_cpu
from optap.cli.commands.advise import advise
from optap.cli.commands.diff import diff
from optap.hardware.cpu_limits import quota_millicores
from support import sample

LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
STEPS = 4


def by_cause(rows, column):
    return rows.groupby(rows["cause"].astype(str))[column].sum()


def assert_advice_agrees(session):
    advice = session.advice()
    # A straggler's finding is about the time of the other ranks.
    for rank, own in advice[advice["rule"] != "straggler"].groupby("rank_id"):
        explained = by_cause(session.narrow(ranks=rank).explain(), "time_ns")
        assert (by_cause(own, "cause_ns") <= explained.reindex(by_cause(own, "cause_ns").index)).all()
        assert (own["cause_ns"] <= own["saving_ns"]).all()
    return advice


def looping(folder, fault, **cpu):
    build = on_cpu(folder)
    build.rows["devices"][0].update(cpu)
    main, other = Thread(build), Thread(build, tid=2)
    for _ in range(STEPS):
        main.op("aten::mm", 10 * MS)
        other.now = main.now
        fault(main, other)
        main.step()
    return build


def hogs_gil(main, other):
    main.wants_gil(12 * MS, 9)
    other.python(12 * MS, 31, "hog")


def holds_lock(main, other):
    main.blocked(12 * MS, 31, "lock")
    other.python(12 * MS, 70, "keep")


def collects_by_itself(main, _):
    for at in range(11):
        main.build.add("garbage_collections", main.now + at, main.now + at + 1, generation=1, collected=0, **main.place)
    main.now += 20
    main.collect(12 * MS - 20, 31)


def loads_slowly(main, _):
    worker = Thread(main.build, pid=9)
    worker.now = began = main.now
    worker.python(12 * MS, 31, "__getitem__")
    worker.range("DataLoader worker: batch", began)
    main.blocked(12 * MS, 8, "poll")
    main.range(LOADER, began)


FAULTS = {
    "gc.collect() stops": (lambda main, _: main.collect(12 * MS, 31), "gc", "4 of generation 2", "Remove the call"),
    "Automatic garbage": (collects_by_itself, "gc", "4 of generation 2", "gc.set_threshold"),
    "sleeps": (lambda main, _: main.blocked(12 * MS, 31, "sleep"), "blocked", "train.py:31", "Remove the sleep"),
    "file I/O": (lambda main, _: main.blocked(12 * MS, 31, "file"), "blocked", "train.py:31", "faster disk"),
    "on a lock": (holds_lock, "blocked", "another thread was at train.py:70 in keep", "Hold the lock"),
    "holds the GIL": (hogs_gil, "gil", "train.py:31 in hog", "process of its own"),
    "Python code in log": (lambda main, _: main.python(12 * MS, 31, "log"), "python", "train.py:31", "keep the result"),
    "DataLoader": (loads_slowly, "python", "python in a worker: 48.0 ms, at train.py:31 in __getitem__", "num_workers"),
}


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("message", FAULTS)
def test_each_cause_has_its_own_finding_with_the_explanations_size_and_line(tmp_path, message):
    fault, cause, evidence, remedy = FAULTS[message]
    session = looping(tmp_path, fault).load()
    (finding,), top = session.advice().to_dict("records"), session.explain().iloc[0]
    assert message in finding["message"] and evidence in finding["evidence"] and remedy in finding["remedy"]
    assert (finding["cause"], finding["line"]) == (top["cause"], top["line"]) == (cause, 31)
    assert finding["saving_ns"] == finding["cause_ns"] == pytest.approx(top["time_ns"], abs=US) == STEPS * 12 * MS


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize(
    ("cpu", "evidence", "remedy"),
    [
        ({"allowed_cores": 8}, "may run on 8 cores", "Other programs took"),
        ({"allowed_cores": 1}, "may run on 1 core", "compete with each other"),
        ({"allowed_cores": 8, "quota_millicores": 1000}, "quota is 1 core", "container's CPU limit"),
    ],
)
def test_a_wait_for_a_core_is_no_ops_fault(tmp_path, cpu, evidence, remedy):
    build = on_cpu(tmp_path)
    build.rows["devices"][0].update(cpu)
    main, other = Thread(build), Thread(build, pid=9)
    for _ in range(STEPS):
        main.op("aten::mm", 20 * MS, shapes=[[512, 512]] * 2, dtypes=["float64"] * 2)
        for thread in (main, other):
            thread.off_cpu("preempted", main.now - 20 * MS, main.now, 10 * MS)
        main.step()
    advice = assert_advice_agrees(build.load())
    assert rules(advice) == ["too_few_cores", "float64_matmul"]
    assert list(advice["saving_ns"]) == pytest.approx([40 * MS, 20 * MS], rel=0.01)  # half of the time that it ran
    assert "2 threads in 2 processes wanted 2.0 cores on average, and got 1.0" in advice["evidence"][0]
    assert evidence in advice["evidence"][0] and remedy in advice["remedy"][0] and advice["file"].isna()[0]


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000", "cpu.max": "400000 100000"}, 1500),
        ("3:cpu,cpuacct:/a", {f"cpu,cpuacct/cpu.cfs_{it}_us": "50000\n" for it in ("quota", "period")}, 1000),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_quota_of_a_cgroup(tmp_path, line, files, expected):
    for name, text in {"proc/7/cgroup": line, **{f"sys/fs/cgroup/{name}": it for name, it in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert quota_millicores(7, tmp_path) == expected


def test_tiny_ops_are_not_charged_for_the_profiler(tmp_path):
    main = Thread(build := on_cpu(tmp_path))
    build.callbacks(700)
    for _ in range(300):
        main.python(3 * US, 7)
        view = main.op("aten::t", 3 * US, after_python=False, self_ns=2 * US)
        build.op("aten::as_strided", main.now - US, main.now, view, **main.place)
    main.step()
    session = build.load()
    finding, explained = only(session.advice(), "tiny_ops"), by_cause(session.explain(), "time_ns")
    assert explained["profiler"] > 0 and finding["saving_ns"] == pytest.approx(explained.drop("profiler").sum(), 0.01)


def test_a_program_with_no_ops_gets_advice(build):
    main = Thread(build)
    main.python(300 * MS, 4, "parse")
    main.blocked(700 * MS, 9, "socket")
    advice = assert_advice_agrees(build.load())
    assert advice[["cause", "line", "saving_ns"]].to_numpy().tolist() == [
        ["blocked", 9, 700 * MS],
        ["python", 4, 300 * MS],
    ]


def test_a_late_import_is_not_called_slow_code(build):
    build.sample(0, 10 * MS, ("train.py", 2, "main"))
    build.sample(10 * MS, 900 * MS, ("train.py", 3, "main"), ("<frozen importlib._bootstrap>", 9, "_find_and_load"))
    assert only(build.load().advice(), "host_stall")["message"] == "The program is importing modules"


def test_imports_before_the_first_op_are_start_up(build):
    build.sample(0, 990 * MS, ("train.py", 1, "main"), ("<frozen importlib._bootstrap>", 9, "_find_and_load"))
    build.op("aten::mm", 990 * MS, 1000 * MS)
    advice = build.load().advice()
    assert advice.empty and advice.attrs["examined_ns"] == 10 * MS


def test_a_busy_device_is_told_what_bounds_it(tmp_path):
    loop = run(tmp_path, lambda loop: (loop.launch(7 * MS, kernel="attend"), loop.launch(3 * MS), loop.sync()))
    said = " ".join(CliRunner().invoke(advise, [str(loop.build.save())]).stdout.split())
    assert "busy 99.9% of the time. The step is bound by kernels" in said and "attend (70%) and work (30%)" in said


@pytest.mark.slow
@pytest.mark.lowest
def test_idle_time_has_the_explanations_causes(build):
    loop, host = Loop(build), Thread(build)
    for _ in range(STEPS):
        loop.launch(2 * MS)
        host.now = loop.host_ns
        host.collect(8 * MS, 31)
        host.blocked(4 * MS, 32, "sleep")
        loop.host_ns = host.now
        loop.launch(1 * MS)
        loop.sync()
        loop.step()
    session = build.load()
    idle, explained = session.idle_summary().iloc[0], by_cause(session.explain(), "time_ns")
    assert [idle["cause_gc_ns"], idle["cause_blocked_ns"]] == list(explained[["gc", "blocked"]])
    assert idle.filter(like="cause_").sum() == idle["idle_ns"] and idle["cause_blocked_ns"] == STEPS * 4 * MS
    advice = assert_advice_agrees(session)
    assert list(advice["saving_ns"]) == list(explained[["gc", "blocked"]]) and list(advice["line"]) == [31, 32]


@pytest.mark.slow
@pytest.mark.lowest
def test_a_diff_names_the_cause_and_line_and_does_not_gate_on_them(tmp_path):
    def sleeping(folder, line, then):
        return looping(tmp_path / folder, lambda main, _: (main.blocked(5 * MS, line, "sleep"), then(main))).save()

    before = sleeping("a", 20, lambda main: main.python(12 * MS, 25, "log"))
    after = sleeping("b", 22, lambda main: main.collect(12 * MS, 31))  # the sleep has moved down the file
    a, b = optap.load(before), optap.load(after)
    changes = a.diff(b)
    assert sorted(changes[["name", "change", "delta_ns"]][:3].to_numpy().tolist()) == [
        ["(step)", "same", 0],
        ["gc at train.py:31", "new", 12 * MS],
        ["python at train.py:25", "gone", -12 * MS],
    ]
    assert changes.loc[changes["cause"] == "blocked", ["change", "delta_ns"]].to_numpy().tolist() == [["same", 0]]
    done = CliRunner().invoke(diff, [str(before), str(after), "--fail-above", "0", "--steps", "1-3", "--ranks", "0"])
    assert done.exit_code == 0 and "gc at train.py:31" in done.stdout and "2 steps of A" in done.stderr


@pytest.mark.slow
@pytest.mark.lowest
def test_causes_are_not_compared_with_a_run_that_has_no_samples(tmp_path):
    builds = [looping(tmp_path / name, lambda main, _: main.python(12 * MS, 25)) for name in "ab"]
    builds[0].rows["samples"].clear()
    with pytest.warns(optap.OptapWarning, match="only one of the two runs has stack samples"):
        assert builds[0].load().diff(builds[1].load())["cause"].isna().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in VERDICTS if "hip_api" not in name])
def test_a_real_trace(name):
    session = optap.load(sample(name))
    assert_advice_agrees(session)
    rows, idle = session.explain(), session.idle_summary()
    explained = by_cause(rows, "time_ns")
    assert (idle["unexamined_ns"] >= 0).all()
    if len(idle) == 1:
        causes = idle.filter(like="cause_").iloc[0].rename(lambda column: column[6:-3])
        assert (causes <= explained.reindex(causes.index, fill_value=0)).all()
        assert idle["unexamined_ns"][0] == 0 or rows.attrs["steps"]
    each_ns = by_cause(session.diff(session).dropna(subset="cause"), "a_ns")
    assert each_ns.to_dict() == pytest.approx((explained / max(rows.attrs["steps"], 1)).to_dict(), abs=2)
