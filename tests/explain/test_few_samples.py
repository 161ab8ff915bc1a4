"""On a full machine samples are taken further apart than a step is long."""

import pytest

from explain.threads import MS, US, Thread, on_cpu, times


def sample(thread, start, end, line, *, count=1, lead_ns, state="running", function="main", **columns):
    columns |= {"file": "train.py", "line": line, "function": function, "python_stack": "[]", **thread.place}
    holds_gil = state == "running"
    thread.build.add(
        "samples", start, end, sample_count=count, lead_ns=lead_ns, state=state, holds_gil=holds_gil, **columns
    )


def steps(folder, count):
    """Each is 6 ms outside ops, then 4 ms of ops with 50 us of Python after each."""
    main = Thread(on_cpu(folder), sampled=False)
    for _ in range(count):
        main.python(6 * MS, 0)
        for _ in range(4):
            main.op("aten::mm", 950 * US)
            main.python(50 * US, 0)
        main.step()
    return main


def test_a_sample_whose_time_is_a_guess_goes_with_its_equals(tmp_path):
    main = steps(tmp_path, 10)
    sample(main, 0, 40 * MS, 7, count=3, lead_ns=3 * MS)  # at 3 and 35 ms, and so seemingly in an op at 19 ms
    sample(main, 40 * MS, 100 * MS, 8, lead_ns=5 * MS)
    found = times(main.build.load().explain(), "cause", "line")
    assert found["python", 7] == pytest.approx(0.4 * found["python", 7] + 0.4 * found["python", 8], rel=0.01)


def test_the_python_between_ops_is_not_added_to_a_slow_line(tmp_path):
    main = steps(tmp_path, 10)
    sample(main, 0, 100 * MS, 7, lead_ns=3 * MS)
    rows = main.build.load().explain()
    assert times(rows, "cause", "line")["python", 7] == pytest.approx(60, abs=0.5)


@pytest.mark.parametrize("blocked_ms", [12, 54])
def test_summed_waits_have_the_schedulers_size_and_the_samples_line(tmp_path, blocked_ms):
    main = steps(tmp_path, 10)
    main.off_cpu("blocked", 0, 100 * MS, blocked_ms * MS)
    sample(main, 0, 50 * MS, 7, lead_ns=3 * MS)
    sample(main, 50 * MS, 100 * MS, 8, lead_ns=3 * MS, state="blocked", blocked_in="sleep")
    found = times(main.build.load().explain(), "cause", "line")
    assert [found["blocked", 8], found["python", 7]] == pytest.approx([blocked_ms, 60 - blocked_ms], abs=0.5)


def test_samples_decide_until_a_threads_first_record_from_the_scheduler(tmp_path):
    main = steps(tmp_path, 10)
    main.off_cpu("blocked", 90 * MS, 96 * MS)
    sample(main, 0, 90 * MS, 8, lead_ns=3 * MS, state="blocked", blocked_in="sleep")
    assert times(main.build.load().explain(), "cause", "line")["blocked", 8] == pytest.approx(60, abs=0.5)


def test_a_sample_that_took_the_threads_core_names_the_code_that_it_interrupted(tmp_path):
    main = steps(tmp_path, 10)
    main.off_cpu("preempted", 3 * MS - 100 * US, 3 * MS + 200 * US)
    sample(main, 0, 100 * MS, 7, lead_ns=3 * MS)
    assert times(main.build.load().explain(), "cause", "line")["python", 7] == pytest.approx(60, abs=0.5)


def test_a_collection_keeps_its_line_where_it_is_interrupted(tmp_path):
    main = Thread(on_cpu(tmp_path), sampled=False)
    main.collect(100 * MS, 0)
    main.op("aten::mm", MS)
    main.step()
    main.off_cpu("preempted", 90 * MS, 95 * MS)
    sample(main, 0, 80 * MS, 7, count=8, lead_ns=5 * MS)
    assert times(main.build.load().explain(), "cause", "line")["gc", 7] == 100


@pytest.mark.parametrize("inner", ["load.<locals>.<genexpr>", "<listcomp>"])
def test_a_comprehension_counts_with_its_function(tmp_path, inner):
    main = Thread(on_cpu(tmp_path))
    main.python(6 * MS, 7, inner)
    main.python(5 * MS, 7, "load")
    main.op("aten::mm", 8 * MS)
    main.step()
    assert main.build.load().explain().loc[0, ["function", "time_ns"]].tolist() == ["load", 11 * MS]


def test_an_op_that_sleeps_until_too_many_workers_have_had_a_core_is_preempted(tmp_path):
    main = Thread(build := on_cpu(tmp_path), sampled=False)
    main.op("aten::mm", 100 * MS)
    main.step()
    main.off_cpu("blocked", 40 * MS, 100 * MS)
    for tid in range(2, 32):
        worker = Thread(build, tid=tid)
        worker.off_cpu("blocked", 0, 100 * MS, 65 * MS)
        worker.off_cpu("preempted", 0, 100 * MS, 30 * MS)
    assert times(build.load().explain(), "cause") == pytest.approx({"preempted": 60, "compute": 40}, abs=0.1)
