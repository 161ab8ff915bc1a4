"""A prediction for loader workers, threads and ranks equals the same program with the change made."""

import json
import math

import pytest

import optap
from explain.threads import MS, US, Thread, on_cpu

LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


def loading(folder, making_ms, model_ms, workers=3, steps=26):
    """As PyTorch's loader: the workers take turns, and each fetch asks for the batch two turns ahead."""
    build = on_cpu(folder)
    main, pool, made = Thread(build), [Thread(build, pid=10 + number) for number in range(workers)], []

    def ask():
        worker = pool[len(made) % workers]
        worker.now = began = max(worker.now, main.now) + 20 * US
        worker.op("aten::decode", making_ms * MS)
        worker.range("DataLoader worker: batch", began)
        made.append(worker.now)

    for _ in range(2 * workers):
        ask()
    for step in range(steps):
        began = main.now
        main.blocked(max(made[step] - main.now, 0) + 50 * US, 8, "poll")
        main.range(LOADER, began)
        ask()
        main.op("aten::mm", model_ms * MS)
        main.step()
    return build.load(steps=range(12, steps))  # not a whole number of turns


def predicted_ms(session, speedups):
    row = session.what_if(speedups).iloc[0]
    return pytest.approx(row["predicted_ns"] / row["step_ns"], rel=0.03), row["bound_name"]


def test_a_faster_model_gains_until_the_workers_are_the_bound(tmp_path):
    session = loading(tmp_path, 30, 20)
    assert predicted_ms(session, {"aten::mm": 10}) == (10 / 20, "aten::decode")
    assert predicted_ms(session, {"data": math.inf}) == (1, "aten::mm")


@pytest.mark.slow
def test_faster_workers_gain_until_the_model_is_the_bound(tmp_path):
    session = loading(tmp_path, 60, 8, steps=27)
    assert predicted_ms(session, {"aten::decode": 2}) == (10 / 20, "aten::decode")
    assert predicted_ms(session, {"aten::decode": 10}) == (8 / 20, "aten::mm")
    assert predicted_ms(session, {"aten::mm": 4}) == (1, "aten::decode")
    path = session.critical_path()
    assert list(path.groupby("step")["duration_ns"].sum()) == list(session.steps["duration_ns"])
    assert path.loc[path["lane"] == "worker", "duration_ns"].sum() > 0.5 * path["duration_ns"].sum()


@pytest.mark.slow
def test_a_late_rank_gains_until_another_is_last_whatever_their_clocks_say(tmp_path):
    build, skew = on_cpu(tmp_path, ranks=2), 3_600_000 * MS
    ranks = [Thread(build, pid=rank + 1, rank=rank) for rank in range(2)]
    ranks[1].now = ranks[1]._step_began = skew
    for step in range(3):
        for rank, thread in enumerate(ranks):
            thread.op("aten::mm", (10, 30)[rank] * MS)
            call, began = thread.op("c10d::allreduce_", 10 * US), thread.now
            thread.blocked((25, 5)[rank] * MS, 9, "lock")
            identity = {"group": "0", "sequence": step, "device": rank, "engine": "cpu", **thread.process}
            build.kernel("gloo:all_reduce", began, thread.now, call, communication=True, **identity)
            thread.step()
    early, late = (build.load(ranks=rank) for rank in range(2))
    assert predicted_ms(late, {"aten::mm": 10}) == (15 / 35, "aten::mm")
    assert predicted_ms(early, {"aten::mm": 10}) == (1, "aten::mm")
    path = early.critical_path().groupby(["rank_id", "cause"], observed=True)["duration_ns"].sum()
    assert path[1, "compute"] == pytest.approx(90 * MS, rel=0.01) and path.sum() == early.steps["duration_ns"].sum()


@pytest.mark.slow
def test_a_thread_that_prefetches(tmp_path):
    build = on_cpu(tmp_path)
    main, other = Thread(build), Thread(build, tid=2)
    for _ in range(4):
        other.blocked(1 * MS, 70, "lock")
        other.op("aten::decode", 29 * MS)
        main.op("aten::mm", 11 * MS)
        main.range("Optimizer.step#SGD.step", main.now - MS)
        main.blocked(19 * MS, 9, "lock")
        main.step()
    assert predicted_ms(build.load(), {"aten::decode": 2}) == (15.5 / 30, "aten::decode")


def test_modules_functions_and_causes_are_names(tmp_path):
    main = Thread(build := on_cpu(tmp_path))
    for _ in range(2):
        main.op("aten::mm", 10 * MS, module="blocks.0.mlp", module_classes="GPT.ModuleList.Block.MLP")
        main.python(6 * MS, 7, "dump", python_stack=json.dumps([["train.py", 3, "Log.save"], ["train.py", 7, "dump"]]))
        main.collect(4 * MS, 9)
        main.step()
    with pytest.warns(optap.OptapWarning, match="'copy' takes no time"):
        found = build.load().what_if({"blocks": 2, "Block": 5, "save": 3, "gc": math.inf, "copy": 2})
    assert found["predicted_ns"][0] == 3 * MS and found["bound"][0] == "python"
    assert found.attrs["affected_ns"] == {"blocks": 10 * MS, "Block": 10 * MS, "save": 6 * MS, "gc": 4 * MS, "copy": 0}


@pytest.mark.slow
def test_of_too_many_ranks_the_latest_are_followed_and_the_rest_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("optap.analysis.path.job.MOST_RANKS", 2)
    build = on_cpu(tmp_path, ranks=4)
    for rank, work_ms in enumerate([30, 5, 10, 20]):
        thread = Thread(build, pid=rank + 1, rank=rank)
        for step in range(3):
            thread.op("aten::mm", work_ms * MS)
            call, began = thread.op("c10d::allreduce_", 10 * US), thread.now
            thread.blocked((35 - work_ms) * MS, 9, "lock")
            identity = {"group": "0", "sequence": step, "device": rank, "engine": "cpu", **thread.process}
            build.kernel("gloo:all_reduce", began, thread.now, call, communication=True, **identity)
            thread.step()
    with pytest.warns(optap.OptapWarning, match=r"2 ranks of the job \(1-2\)"):
        assert predicted_ms(build.load(ranks=0), {"aten::mm": 10}) == (25 / 35, "aten::mm")


@pytest.mark.parametrize(("early_ms", "late_ms"), [(2, 0), pytest.param(0, 3, marks=pytest.mark.slow)])
def test_a_wait_for_a_rank_is_one_though_a_busy_host_blurs_its_end(tmp_path, early_ms, late_ms):
    """Rank 0 is recorded as waiting for a core before rank 1 has come, or mostly finishes the collective late."""
    build = on_cpu(tmp_path, ranks=2)
    for rank, work_ms in enumerate([10, 30]):
        thread = Thread(build, pid=rank + 1, rank=rank)
        for step in range(3):
            thread.op("aten::mm", work_ms * MS)
            call, began = thread.op("c10d::allreduce_", 10 * US), thread.now
            early, late = (early_ms * MS, late_ms * MS * (step != 1)) if rank == 0 else (0, 0)
            thread.blocked((31 - work_ms) * MS - early + late, 9, "lock")
            if early:
                thread.off_cpu("preempted", thread.now, thread.now + early)
                thread.now += early
            identity = {"group": "0", "sequence": step, "device": rank, "engine": "cpu", **thread.process}
            build.kernel("gloo:all_reduce", began, thread.now, call, communication=True, **identity)
            thread.op("aten::add_", 4 * MS - late)
            thread.step()
    row = build.load(ranks=1).what_if({"aten::mm": 10}).iloc[0]
    assert row["predicted_ns"] == pytest.approx(15 * MS, rel=0.08)


def test_a_wait_for_the_first_of_two_collectives_under_way_is_a_wait_for_a_rank(tmp_path):
    """As with two buckets of gradients, of which the first is copied back while the second is on its way."""
    build = on_cpu(tmp_path, ranks=2)
    for rank, work_ms in enumerate([10, 30]):
        thread = Thread(build, pid=rank + 1, rank=rank)
        for step in range(3):
            thread.op("aten::mm", work_ms * MS)
            calls = [(thread.op("c10d::allreduce_", 10 * US), thread.now) for _ in range(2)]
            for bucket, ((call, began), wait_ms) in enumerate(zip(calls, [31 - work_ms, 1], strict=True)):
                began = thread.now if rank else began  # the late rank's second begins after its first has ended
                thread.blocked(wait_ms * MS, 9, "lock")
                identity = {"group": "0", "sequence": 2 * step + bucket, "device": rank, "engine": "cpu"}
                ended = thread.now - 10 * US
                build.kernel("gloo:all_reduce", began, ended, call, communication=True, **identity, **thread.process)
                thread.op("aten::copy_", 1 * MS)
            thread.step()
    row = build.load(ranks=1).what_if({"aten::mm": 10}).iloc[0]
    assert row["predicted_ns"] == pytest.approx(14 * MS, rel=0.02)
