"""A real program, recorded once, with another cause planted in each run of steps."""

import pytest

import optap
from support import profile, python_script

pytestmark = pytest.mark.slow

STEPS = 8
SOURCE = f"""
    import gc, time, optap, torch

    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return {STEPS}
        def __getitem__(self, index):
            time.sleep(0.15)  # worker
            return index

    def spin():
        until = time.thread_time() + 0.1
        while time.thread_time() < until: pass  # python

    def sleep():
        time.sleep(0.1)  # blocked

    def collect():
        gc.collect()  # gc

    for act in (spin, sleep, collect):
        for _ in range({STEPS}):
            torch.ones(8).sum()
            act()
            optap.step()
    for _ in torch.utils.data.DataLoader(Slow(), num_workers=1):
        optap.step()
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain")
    done = profile(folder, python_script(folder, SOURCE))
    return optap.load(folder / "session"), (folder / "program.py").read_text().splitlines(), done.stderr


@pytest.mark.parametrize(("turn", "planted"), [*enumerate(["python", "blocked", "gc", "worker"])])
def test_the_top_row_is_the_planted_cause_and_line(recorded, turn, planted):
    session, lines, _ = recorded
    session = session.narrow(steps=range(turn * STEPS + 1, (turn + 1) * STEPS))
    rows = session.explain()
    assert rows["time_ns"].sum() == session.steps["duration_ns"].sum()
    top = rows[rows["cause"] != "preempted"].iloc[0]  # which is as large as the machine is busy
    assert (top["cause"], top["worker"]) == (planted.replace("worker", "blocked"), planted == "worker")
    assert lines[top["line"] - 1].endswith(f"# {planted}")
    if planted in ("python", "blocked"):
        assert rows["time_ns"][rows["cause"] == planted].sum() == pytest.approx((STEPS - 1) * 1e8, rel=0.1)


def test_the_run_ends_with_the_verdict(recorded):
    session, _, said = recorded
    assert "\nCauses " in said and f"optap explain {session.path}\n" in said
