"""Causes and lines on the CPU."""

import pytest

from explain.threads import MS, US, Thread, on_cpu, times

FETCH = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


@pytest.mark.parametrize("switches", [True, False])
def test_each_cause_has_its_size_and_its_line(tmp_path, switches):
    build = on_cpu(tmp_path)
    main, other = Thread(build, switches=switches), Thread(build, tid=2, switches=switches)
    for _ in range(3):
        main.op("aten::mm", 10 * MS)
        main.python(6 * MS, 11)
        main.blocked(5 * MS, 12, "sleep")
        main.collect(4 * MS, 13)
        other.blocked(main.now - other.now, 70, "lock")
        main.wants_gil(9 * MS, 14)
        other.python(7 * MS, 71)
        other.collect(2 * MS, 72)
        other.blocked(MS, 70, "lock")
        other.collect(2 * MS, 73)  # which holds up no op
        main.op("aten::mm", 10 * MS)
        main.step()
    rows = build.load().explain()
    expected = {("compute", 50): 60, ("python", 11): 18, ("blocked", 12): 15, ("gc", 13): 12}
    assert times(rows, "cause", "line") == {**expected, ("gil", 71): 21, ("gc", 72): 6}
    assert rows.attrs["steps"] == 3 and rows.attrs["examined_ns"] == 3 * 44 * MS
    assert rows.loc[0, ["detail", "library_file"]].tolist() == ["aten::mm", "torch.py"]


def test_waits_shorter_than_a_sample_keep_their_exact_size(tmp_path):
    main = Thread(build := on_cpu(tmp_path))
    for _ in range(100):
        main.op("aten::mm", 415 * US)
        main.blocked(300 * US, 12, "file")
        main.op("aten::mm", 415 * US)
    main.step()
    assert times(build.load().explain(), "cause", "line") == {("compute", 50): 83, ("blocked", 12): 30}


def test_a_loop_of_three_lines_comes_before_a_smaller_cause_on_one(tmp_path):
    main = Thread(build := on_cpu(tmp_path))
    for line, ms in ((20, 7), (21, 9), (22, 8)):
        main.python(ms * MS, line, "augment")
    main.op("aten::mm", 15 * MS)
    main.step()
    rows = build.load().explain()
    assert rows["line"].tolist() == [21, 22, 20, 50]
    assert "62%  24.0 ms  python   forward, train.py:21 in augment and 2 more lines" in rows.attrs["verdict"]


def test_an_op_is_not_blamed_for_its_own_or_its_workers_wait_for_a_core(tmp_path):
    build = on_cpu(tmp_path)
    main, worker, background = Thread(build), Thread(build, tid=2), Thread(build, tid=3)
    for _ in range(4):
        main.op("aten::sqrt", 20 * MS)
    main.step()
    main.off_cpu("preempted", 2 * MS, 10 * MS)
    worker.off_cpu("preempted", 8 * MS, 14 * MS)  # 4 more
    worker.off_cpu("preempted", 30 * MS, 45 * MS)  # the second op ended without it, so 5
    main.off_cpu("preempted", 60 * MS, 80 * MS, 3 * MS)
    background.off_cpu("blocked", 0, 50 * MS)
    background.off_cpu("preempted", 50 * MS, 55 * MS)
    assert times(build.load().explain(), "cause") == {"preempted": 20, "compute": 60}


@pytest.mark.parametrize(
    ("waited_ms", "expected"), [(20, {("python", 6): 60}), (36, {("python", 6): 90, ("blocked", 5): 18})]
)
def test_a_wait_for_a_worker_goes_first_to_what_would_shorten_it_most(tmp_path, waited_ms, expected):
    build = on_cpu(tmp_path)
    main, worker = Thread(build), Thread(build, pid=7)
    for _ in range(3):
        began = worker.now
        worker.blocked(10 * MS, 5, "file")
        worker.python(30 * MS, 6, "__getitem__")
        worker.range("DataLoader worker: batch", began)
        main.op("aten::mm", (40 - waited_ms) * MS)
        main.blocked(waited_ms * MS, 30, "poll")
        main.range(FETCH, main.now - waited_ms * MS)
        main.step()
    rows = build.load().explain()
    found = times(rows, "cause", "line")
    assert {key: round(ms) for key, ms in found.items() if ms > 0.1} == {
        ("compute", 50): 120 - 3 * waited_ms,
        **expected,
    }
    assert set(rows.loc[rows["worker"], "phase"]) == {"data"}


def test_the_backward_pass_is_followed_to_autograds_thread_and_into_a_hook(tmp_path):
    build = on_cpu(tmp_path)
    main, autograd = Thread(build), Thread(build, tid=2)
    main.op("aten::linear", 5 * MS)
    main.blocked(20 * MS, 31, "lock")
    autograd.blocked(5 * MS, 0, "lock")
    node = build.op("autograd::engine::evaluate_function: MmBackward0", 5 * MS, 25 * MS, tid=2)
    autograd.op("aten::mm", 8 * MS, parent=node)
    autograd.python(12 * MS, 9, "hook")
    main.step()
    expected = {("forward", "compute"): 5, ("backward", "compute"): 8, ("backward", "python"): 12}
    assert times(build.load().explain(), "phase", "cause") == expected


@pytest.mark.slow
@pytest.mark.lowest
def test_the_straggler_is_explained_and_the_others_wait_for_it(tmp_path):
    build = on_cpu(tmp_path, ranks=2)
    for rank, late_ms in enumerate((0, 20)):
        thread = Thread(build, pid=rank + 1, rank=rank)
        for step in range(3):
            thread.op("aten::mm", 10 * MS)
            thread.python(late_ms * MS, 40)
            began = thread.now
            thread.blocked((24 - late_ms) * MS, 41, "lock")
            collective = {"communication": True, "group": "0", "sequence": step, "device": rank, **thread.process}
            build.kernel("gloo:all_reduce", began, thread.now, **collective)
            thread.step()
    rows = build.load().explain()
    assert rows.attrs["rank"] == 1 and "of rank 1, the straggler" in rows.attrs["scope"]
    assert times(rows, "cause") == {"python": 60, "compute": 30, "communication": 12}
    rows = build.load(ranks=0).explain()
    assert times(rows, "cause") == {"straggler": 60, "compute": 30, "communication": 12}
    assert rows.loc[0, ["detail", "line"]].tolist() == ["rank 1", 41]


def test_the_verdict_says_what_was_different_about_the_slowest_steps(tmp_path):
    main = Thread(build := on_cpu(tmp_path))
    for step in range(12):
        main.op("aten::mm", 10 * MS)
        if step in (3, 9):
            main.collect(30 * MS, 13)
        main.step()
    verdict = build.load().explain().attrs["verdict"]
    assert "10.0 ms (median of 12, from 10.0 ms to 40.0 ms, mean 15.0 ms)" in verdict
    assert "Steps 3 and 9 took 30.0 ms longer than the rest, with 30.0 ms more of gc, mostly train.py:13" in verdict


def test_steps_that_are_a_little_slow_do_not_water_down_the_slowest(tmp_path):
    main = Thread(build := on_cpu(tmp_path))
    for step in range(12):
        main.op("aten::mm", (14 if step in (1, 2) else 10) * MS)
        if step == 5:
            main.blocked(100 * MS, 13, "sleep")
        main.step()
    assert "Step 5 took 99.3 ms longer than the rest" in build.load().explain().attrs["verdict"]


@pytest.mark.parametrize("holds_lock", [True, False])
def test_a_sleeping_thread_is_named_only_if_its_waking_ends_the_waits(tmp_path, holds_lock):
    build = on_cpu(tmp_path)
    main, other = Thread(build), Thread(build, tid=2)
    for _ in range(3):
        main.op("aten::mm", 5 * MS)
        main.blocked(20 * MS, 12, "lock")
        other.blocked(main.now - other.now + (-100 * US if holds_lock else 3 * MS), 70, "sleep")
        main.step()
    assert ("another thread was at train.py:70" in build.load().explain().attrs["verdict"]) == holds_lock


def test_building_a_probe_is_the_profilers_time(tmp_path):
    main = Thread(build := on_cpu(tmp_path))
    main.python(30 * MS, 1, python_stack='[["/env/optap/collectors/probe/compiler.py",66,"build_library"]]')
    main.op("aten::mm", 5 * MS)
    main.step()
    assert times(build.load().explain(), "cause") == {"profiler": 30, "compute": 5}


def test_recording_costs_a_multiple_of_what_the_probe_measured(tmp_path):
    main = Thread(build := on_cpu(tmp_path), sampled=False)
    build.callbacks(392)  # with two kinds of op, 1 us in all
    for _ in range(50):
        main.python(10 * US, 1)
        outer = main.op("aten::t", 3 * US, after_python=False)
        build.op("aten::transpose", main.now - 2 * US, main.now, parent=outer, after_python=False)
    main.step()
    assert times(build.load().explain(), "cause") == {"profiler": 0.1, "compute": 0.075, "host": 0.475}


@pytest.mark.slow
@pytest.mark.lowest
def test_a_program_with_no_ops_is_explained_past_its_launcher(tmp_path):
    build = on_cpu(tmp_path)
    launcher, script = Thread(build), Thread(build, pid=2)
    launcher.blocked(50 * MS, 1, "child")
    script.python(10 * MS, 3)
    script.blocked(40 * MS, 4, "socket")
    rows = build.load().explain()
    assert times(rows, "cause", "line") == {("blocked", 4): 40, ("python", 3): 10} and rows.attrs["steps"] == 0
    assert times(build.load(time=(0.02, 0.03)).explain(), "cause") == pytest.approx({"blocked": 10}, abs=1e-5)


def test_a_job_with_no_ops_says_which_rank_is_explained(tmp_path):
    build = on_cpu(tmp_path)
    Thread(build, pid=9, rank=-1).blocked(50 * MS, 1, "child")
    for rank in range(2):
        Thread(build, pid=rank + 1, rank=rank).python(40 * MS, 3)
    assert "of rank 0. Choose among ranks 0-1 with --ranks." in build.load().explain().attrs["scope"]


def test_an_empty_session_says_so(tmp_path):
    rows = on_cpu(tmp_path).load().explain()
    assert rows.empty and rows.attrs["examined_ns"] == 0 and rows.attrs["scope"].startswith("There are no ops")


def test_a_wait_on_a_queue_names_the_line_of_the_thread_that_works_meanwhile(tmp_path):
    build = on_cpu(tmp_path)
    main, producer, bystander = (Thread(build, tid=tid) for tid in (1, 2, 3))
    main.blocked(30 * MS, 8, "lock")
    main.step()
    producer.python(25 * MS, 60, "prefetch")
    bystander.blocked(30 * MS, 90, "sleep")
    verdict = build.load().explain().attrs["verdict"]
    assert "train.py:8 in main (lock, while another thread was at train.py:60 in prefetch)" in verdict


@pytest.mark.slow
@pytest.mark.lowest
def test_the_first_imports_are_the_warm_up_of_a_program_with_no_steps(tmp_path):
    script, importing = Thread(build := on_cpu(tmp_path)), '[["<frozen importlib._bootstrap>",1,"_find_and_load"]]'
    script.python(60 * MS, 1, python_stack=importing)
    script.python(30 * MS, 5)
    script.python(5 * MS, 6, python_stack=importing)
    rows = build.load().explain()
    assert times(rows, "line") == {5: 30, 6: 5} and "The first 60.0 ms went on imports" in rows.attrs["scope"]
    assert times(build.load(time=(0, None)).explain(), "line") == {1: 60, 5: 30, 6: 5}


def test_a_sample_counts_where_it_was_taken_and_not_in_the_middle_of_its_row(tmp_path):
    main = Thread(build := on_cpu(tmp_path), sampled=False)
    main.python(3 * MS, 0)
    main.op("aten::mm", 17 * MS)
    main.step()
    sample = {"sample_count": 1, "state": "running", "file": "train.py", "python_stack": "[]"}
    build.add("samples", 0, 8 * MS, lead_ns=2 * MS, line=11, holds_gil=True, **sample)
    build.add("samples", 8 * MS, 20 * MS, lead_ns=6 * MS, line=50, holds_gil=False, **sample)
    assert times(build.load().explain(), "cause", "line") == {("python", 11): 3, ("compute", 50): 17}


@pytest.mark.parametrize(("waited_ms", "expected"), [(15, {"python": 20}), (0, {"preempted": 3, "profiler": 2})])
def test_a_lack_of_cores_before_a_wait_for_a_worker_is_part_of_that_wait(tmp_path, waited_ms, expected):
    build = on_cpu(tmp_path)
    main, worker = Thread(build), Thread(build, pid=7)
    worker.python((10 + waited_ms) * MS, 6, "__getitem__")
    worker.range("DataLoader worker: batch", 0)
    main.op("aten::mm", 10 * MS)
    main.off_cpu("preempted", 2 * MS, 7 * MS, profiler_percent=40)
    main.blocked(waited_ms * MS, 30, "poll")
    main.range(FETCH, 10 * MS)
    main.step()
    assert times(build.load().explain(), "cause") == {"compute": 5, **expected}


@pytest.mark.parametrize("last", ["item", "resolve_neg", "sum"])
def test_what_follows_an_evaluation_is_no_forward_pass(tmp_path, last):
    main, reads_loss = Thread(build := on_cpu(tmp_path)), last != "sum"
    for name in ("linear", "item", "linear", "item", "linear", "mean", last):
        main.op(f"aten::{name}", MS)
    main.python(20 * MS, 60, "save")
    for name in ("clone", "item") * reads_loss:
        main.op(f"aten::{name}", MS)
    main.step()
    assert times(build.load().explain(), "phase") == {"forward": 7, "other": 20 + 2 * reads_loss}


@pytest.mark.parametrize("frame", ["op", "range"])
def test_compiling_in_a_trace_of_pytorchs_profiler_is_compile(tmp_path, frame):
    main = Thread(build := on_cpu(tmp_path), sampled=False)
    getattr(build, frame)("_compile.compile_inner (dynamo_timed)", 0, 30 * MS)
    build.op("aten::mm", 5 * MS, 6 * MS)  # on fake tensors
    main.now = 30 * MS
    main.op("aten::mm", 10 * MS)
    main.step()
    assert times(build.load().explain(), "cause") == {"compile": 30, "compute": 10}


def test_an_ops_line_in_an_installed_package_is_the_librarys_frame(tmp_path):
    main, layers = Thread(build := on_cpu(tmp_path)), "/venv/site-packages/transformers/layers.py"
    build.op("aten::mm", 0, 10 * MS, file=layers, line=7)
    main.python(10 * MS, 50)
    build.rows["samples"][-1]["holds_gil"] = False
    main.step()
    found = times(build.load().explain(), "file", "line", "library_file", "library_line")
    assert found == {("train.py", 50, layers, 7): 10}


def test_optaps_own_part_of_a_wait_for_a_core_is_the_profilers(tmp_path):
    main = Thread(build := on_cpu(tmp_path))
    main.op("aten::mm", 40 * MS)
    main.step()
    main.off_cpu("preempted", 0, 10 * MS, profiler_percent=80)
    main.off_cpu("preempted", 20 * MS, 25 * MS)
    assert times(build.load().explain(), "cause") == {"compute": 25, "profiler": 8, "preempted": 7}


def test_one_line_of_python_is_one_cause_in_whichever_phases_it_runs(tmp_path):
    main = Thread(build := on_cpu(tmp_path))
    for phase, ms in (("forward", 8), ("optimizer", 7)):
        main.python(ms * MS, 20, "record")
        main.range(phase, main.now - ms * MS)
    main.op("aten::mm", 10 * MS)
    main.step()
    assert "Causes   60%  15.0 ms  python   train.py:20 in record\n" in build.load().explain().attrs["verdict"]


def test_a_wait_for_a_core_on_being_woken_for_the_gil_is_the_gils(tmp_path):
    main = Thread(build := on_cpu(tmp_path))
    main.wants_gil(10 * MS, 14)
    main.op("aten::mm", 10 * MS)
    main.step()
    main.off_cpu("preempted", 10 * MS, 12 * MS)
    main.off_cpu("preempted", 15 * MS, 16 * MS)
    assert times(build.load().explain(), "cause") == {"gil": 12, "compute": 7, "preempted": 1}
