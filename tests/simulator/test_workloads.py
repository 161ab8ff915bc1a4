import itertools
import json

import numpy as np
import pandas as pd
import pytest

import optap
from optap.collectors.simulator.workloads.files import SHIPPED
from optap.collectors.simulator.workloads.schedule import QUEUE_DEPTH
from optap.errors import OptapError
from simulator.simulating import ends, simulate, simulation
from support import assert_one_clear_line, cli

FRAMES = ("devices", "ops", "runtime_calls", "kernels", "transfers", "memory", "ranges", "steps")
BIG = '{ op = "aten::mm", args = ["4096, 4096", "4096, 4096"] }'


def step(*entries, repeat=1):
    return f"[[step]]\nrepeat = {repeat}\nops = [{', '.join(entries)}]\n"


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize(("name", "device"), [*zip(SHIPPED, ("H100", "MI300X", "Ascend910B3"), strict=True)])
def test_a_shipped_workload_gives_a_whole_and_causal_session(tmp_path, name, device):
    session = simulate(tmp_path, name, device=device, ranks=2, steps=2)
    assert session.integrity.finished and session.integrity.warnings == []
    for frame in FRAMES:
        assert set(getattr(session, frame)["rank_id"]) == {0, 1} and getattr(session, frame).attrs["simulated"]
    ops, calls = session.ops.set_index("id"), session.runtime_calls.set_index("id")
    assert ops.index.append(calls.index).is_unique and ops["input_shapes"].notna().all()
    tasks = pd.concat([session.kernels, session.transfers]).sort_values("start_ns")
    assert set(tasks["timing"]) == {"simulated"}
    assert list(tasks["op_name"]) == list(ops.loc[tasks["op"], "name"])
    assert (tasks["start_ns"].to_numpy() > ends(calls.loc[tasks["call"]]).to_numpy()).all()
    for _, queue in tasks.groupby(["device", "stream"]):
        assert (queue["start_ns"].to_numpy()[1:] >= ends(queue).to_numpy()[:-1]).all()
    collectives = session.kernels.query("communication")
    together = ends(collectives).groupby(collectives["sequence"])
    assert (together.size() == 2).all() and (together.nunique() == 1).all() and (collectives["bytes"] > 0).all()
    assert session.step_summary()["kernels"].sum() == len(session.kernels)
    assert not session.rank_summary()["straggler"].any()
    assert ("dsa" in set(session.kernels["engine"])) == (device == "Ascend910B3")


@pytest.mark.slow
@pytest.mark.lowest
def test_the_seed_decides_the_frames_and_a_longer_run_begins_alike(tmp_path):
    first, again, other, longer = (
        simulate(tmp_path / str(at), "cnn", seed, steps=steps)
        for at, (seed, steps) in enumerate([(7, 2), (7, 2), (8, 2), (7, 5)])
    )
    assert all(getattr(first, frame).equals(getattr(again, frame)) for frame in FRAMES)
    assert not first.kernels.equals(other.kernels)
    assert first.kernels.equals(longer.kernels[: len(first.kernels)])


def test_collectives_and_copies_overlap_compute_unless_something_waits(tmp_path):
    reduce, copy = '{ op = "c10d::allreduce_", args = ["100000000"] }', '{ copy = "host_to_device", args = ["9000000"]'
    free = simulate(tmp_path / "a", step(reduce, copy + ", stream = 2 }", BIG), ranks=2, steps=1)
    assert (free.breakdown()["overlap_ns"] == free.breakdown()["compute_ns"]).all()
    assert ends(free.transfers).min() > free.kernels.query("not communication")["start_ns"].max()
    waiting = simulate(tmp_path / "b", step(reduce, "{ wait = 1 }", BIG), ranks=2, steps=1)
    assert not waiting.breakdown()["overlap_ns"].any()


def test_two_streams_share_the_cores(tmp_path):
    kernels = simulate(tmp_path, step(BIG, BIG.replace(" }", ", stream = 5 }")), steps=1).kernels
    assert list(kernels["stream"]) == [0, 5] and kernels["start_ns"][1] > ends(kernels)[0]


def test_the_host_runs_ahead_only_as_far_as_the_launch_queue(tmp_path):
    session = simulate(tmp_path, step(BIG, repeat=2 * QUEUE_DEPTH), steps=1)
    launched = ends(session.runtime_calls.query("name == 'cudaLaunchKernel'"))
    started = np.searchsorted(session.kernels["start_ns"], launched, "right")
    assert (np.arange(1, len(launched) + 1) - started).max() == QUEUE_DEPTH


def test_tiny_kernels_leave_the_device_waiting_for_the_host(tmp_path):
    idle = simulate(tmp_path, step('{ op = "aten::relu", args = ["8"] }', repeat=100), steps=1).idle_summary()
    assert idle["host_ns"][0] > 0.7 * idle["idle_ns"][0] > 0


def test_an_op_with_no_cost_model_is_listed_with_its_share(tmp_path):
    session = simulate(tmp_path, step(BIG, BIG, BIG, '{ op = "my::scan" }', '{ op = "aten::view", args = ["4", [2]] }'))
    assert session.integrity.warnings[0].endswith("no cost model, 25.0% of the launches: my::scan 25.0%")
    assert set(session.ops["name"]) - set(session.kernels["op_name"]) == {"my::scan", "aten::view"}


def test_many_ranks_come_in_bounded_harvests(tmp_path):
    harvests = itertools.islice(simulation(tmp_path, "transformer", ranks=512, steps=10**6).harvests(), 3)
    assert all(0 < sum(len(batch.table) for batch in harvest.batches) <= 1 << 18 for harvest in harvests)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("steps = 3", "missing required field `step`"),
        ('extends = "transfromer"', "did you mean transformer"),
        ('extends = "cnn"\nrank = 2', "unknown field `rank`"),
        ('extends = "cnn"\nsizes.bacth = 2', "did you mean batch"),
        ('extends = "cnn"\nsizes.batch = "side ** 2"', "is not a size"),
        ('extends = "cnn"\nsizes.batch = "1 - 2"', "is negative"),
        ('extends = "cnn"\nfaults = [{ kind = "fire" }]', "'fire'"),
        ('extends = "cnn"\nfaults = [{ kind = "slow_rank", rank = 1 }]', "on rank 1, but the run has 1 rank"),
        ('extends = "cnn"\nfaults = [{ kind = "hung_collective" }]', "at least 2 ranks"),
        ('extends = "cnn"\nfaults = [{ kind = "leak", op = "aten::sin" }]', "which the step does not have"),
        (step('{ op = "aten::relu", wait = 1 }'), "exactly one of"),
        (step('{ op = "aten::relu", args = ["wdith"] }'), "no size is named 'wdith'"),
        (step('{ op = "aten::relu", args = ["half: 4"] }'), "'half' is not a dtype"),
        (step('{ op = "aten::linear", args = ["4, 4", "4, 4"] }'), "no kernel of its own"),
        (step('{ op = "aten::softmax", args = ["4, 4"] }'), "no kernel of its own"),
        (step('{ op = "aten::mm", args = ["4, 4", "5, 4"] }'), r"cannot take the shapes \[\[4, 4\], \[5, 4\]\]"),
        (step('{ op = "aten::mm", args = [[4, 4], [4, 4]] }'), "each tensor as text"),
        (step('{ op = "mm", args = ["4, 4", "4, 4"] }'), "did you mean aten::mm"),
        (step('{ copy = "host_to_device" }'), "needs a tensor"),
        (step(BIG, repeat=10**9), "at most 100,000 ops"),
    ],
)
def test_a_bad_workload_is_refused_before_it_runs(tmp_path, text, complaint):
    with pytest.raises(OptapError, match=complaint):
        simulation(tmp_path, text)


def test_the_command_sends_a_workload_through_the_bus_and_reports_mark_it(tmp_path):
    done = cli("simulate", "--ranks", 2, "--steps", 2, "--seed", 3, "-o", tmp_path / "s", check=True)
    assert "simulated, not measured" in done.stderr
    sent, direct = optap.load(tmp_path / "s"), simulate(tmp_path, "transformer", 3, ranks=2, steps=2)
    assert all(getattr(sent, frame).equals(getattr(direct, frame)) for frame in FRAMES)
    rows = json.loads(cli("report", sent.path, "--by", "kernel", "--format", "json").stdout)
    assert all(row["simulated"] for row in rows)
    assert sum(row["total_ns"] for row in rows) == sent.kernels["duration_ns"].sum()


def test_the_command_refuses_a_workloads_flags_for_a_session(tmp_path):
    assert_one_clear_line(cli("simulate", tmp_path, "--ranks", 2, cwd=tmp_path), "are for workloads")
    assert not list(tmp_path.iterdir())
