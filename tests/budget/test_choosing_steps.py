"""Real programs under a budget. Those that need a known chance have no governor, since nothing collects meanwhile."""

import subprocess
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from commands.running import running
from interpose.hooked import Recording, prepared
from optap.collectors.hijack.collector import HijackCollector
from optap.monitor.hangs import diagnose_stored
from optap.plugins import Options
from optap.store.snapshot import Snapshot
from support import TIMEOUT_S, profile, python_script, wait_until

MARKED_STEPS = """
import os, optap
rank = int(os.fork() == 0)
os.environ["RANK"] = str(rank)
for step in range(3000):
    with optap.range(str(step)):
        pass
    optap.step()
rank or os.wait()
"""


def record(folder, source, chance, follows_up=False):
    with closing(HijackCollector(Options(budget=0.02, sample_rate=0))) as collector:
        env, control = prepared(collector, None), collector._folder.control
        control.chance, control.follows_up = int(chance * 2**32), follows_up
        subprocess.run(python_script(folder, source), env=env, check=True, timeout=TIMEOUT_S)
        recording = Recording(collector).collect(final=True)
    assert (recording.dropped, recording.invalid) == (0, 0)
    return recording


def frame(recording, name, *columns):
    return pd.DataFrame({column: recording.rows(name, column) for column in columns})


def recorded_steps(recording, rank=0):
    steps = frame(recording, "steps", "step", "recorded", "rank_id")
    return set(steps.loc[steps["recorded"] & (steps["rank_id"] == rank), "step"])


def test_ranks_record_the_same_whole_steps_with_no_period_and_hosts_nested_ones(tmp_path):
    recording = record(tmp_path, MARKED_STEPS, 0.2)
    chosen = recorded_steps(recording)
    assert chosen == recorded_steps(recording, rank=1)
    assert len(recording.rows("steps", "step")) == 2 * 3000
    assert set(map(int, recording.rows("ranges", "name"))) - {0} == chosen
    assert len(chosen) == pytest.approx(600, rel=0.15)
    for period in range(2, 17):
        counts = np.bincount([step % period for step in chosen], minlength=period)
        assert counts.min() > 0.5 * counts.mean()
    assert {2, 5} < recorded_steps(record(tmp_path, MARKED_STEPS, 0.05)) < chosen


@pytest.mark.slow
def test_the_steps_after_a_slow_one_are_recorded(tmp_path):
    source = """
        import time, optap
        longest = 0
        for step in range(30):
            began = time.monotonic()
            time.sleep(10 * longest if step == 20 else 0.01)
            optap.step()
            longest = max(longest, time.monotonic() - began)
    """
    assert {21, 22} <= recorded_steps(record(tmp_path, source, 0, follows_up=True))
    assert recorded_steps(record(tmp_path, source, 0)) == {2, 5}


@pytest.mark.slow
def test_recording_stops_in_a_step_that_goes_on_and_on(tmp_path):
    source = """
        import ctypes, os, time, optap
        core = ctypes.CDLL(os.environ["OPTAP_PROBE_CORE"])
        core.optap_recording.restype = ctypes.c_bool
        optap.step(), optap.step()
        assert core.optap_recording()
        while core.optap_recording():
            time.sleep(0.01)
        for _ in range(5):
            optap.step()
    """
    assert recorded_steps(record(tmp_path, source, 0)) == {5}


@pytest.mark.slow
def test_pytorch_steps_are_whole_with_workers_validation_and_two_optimizers(tmp_path):
    source = """
        import torch
        model, other = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        first = torch.optim.SGD(model.parameters(), 0.01)
        for batch in torch.utils.data.DataLoader(torch.ones(100, 4), num_workers=1):
            model(batch).sum().backward()
            first.step()
        with torch.no_grad():
            for batch in torch.utils.data.DataLoader(torch.ones(7, 4)):
                model(batch).relu()
        second = torch.optim.SGD(other.parameters(), 0.01)
        for batch in torch.utils.data.DataLoader(torch.ones(200, 4)):
            for layer, optimizer in ((model, first), (other, second)):
                layer(batch).sum().backward()
                optimizer.step()
    """
    done = profile(tmp_path, python_script(tmp_path, source), flags=["--budget", "40%"])
    session, steps = done.session, done.session.steps
    assert steps["step"].tolist() == list(range(300))
    assert steps["start_ns"][100] > steps["start_ns"][99] + steps["duration_ns"][99]  # validation lies between
    for part, passes in ((range(100), 1), (range(101, 300), 2)):
        assert 0 < steps["recorded"][part].sum() < len(part)
        calls = session.narrow(steps=part).op_summary().set_index("name")["calls"]
        assert calls["aten::addmm"] == calls["AddmmBackward0"] == passes * len(part)
    assert (session.ranges["name"] == "DataLoader worker: batch").sum() == 100
    assert session.ranges["name"].str.startswith("enumerate(DataLoader)").sum() == 101 + 8 + 201
    assert set(session.memory["allocator"]) <= {"malloc"}  # tensors that were seen only in some steps would mislead
    assert session.memory_holdings.empty
    assert "sampled under a budget" in done.stderr
    assert "Sampled  ops and kernels are from" in done.stderr


@pytest.mark.slow
def test_a_program_without_steps_gets_windows_of_time(tmp_path):
    source = """
        import ctypes, os, torch
        core = ctypes.CDLL(os.environ["OPTAP_PROBE_CORE"])
        core.optap_recording.restype = ctypes.c_bool
        x, calls = torch.ones(4), 0
        for recording in (False, True, False, True, False):
            while core.optap_recording() != recording:
                x.neg()
                calls += 1
        print(calls)
    """
    done = profile(tmp_path, python_script(tmp_path, source), flags=["--budget", "10%"])
    ops = done.session.op_summary().set_index("name")
    assert 0 < (done.session.ops["name"] == "aten::neg").sum() < min(int(done.stdout), ops["calls"]["aten::neg"])
    assert done.session.steps.empty
    assert done.session.samples["duration_ns"].sum() > done.session.windows["duration_ns"].sum()


@pytest.mark.slow
def test_a_hang_in_an_unrecorded_step_is_found_with_its_line(tmp_path):
    source = """
        import sys, optap
        for _ in range(20):
            optap.step()
        print("ready", flush=True)
        sys.stdin.read()
    """
    program, output = python_script(tmp_path, source), tmp_path / "session"
    with running("--budget", "0.1%", "-o", output, "--", *program) as job:
        job.stdout.readline()

        def stalled_lines():
            diagnosis = diagnose_stored(Snapshot(output).info, hang_after_s=3)
            return diagnosis.hung and [stack.frames[-1][1] for stack in diagnosis.ranks[0].health.stacks]

        wait_until(lambda: stalled_lines() == [6], "the hang")
        job.finish()
        assert job.returncode == 0
