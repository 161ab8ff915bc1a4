"""Real PyTorch programs. A busy machine can stretch any step, so the tests judge the fastest of several."""

import pytest

import optap
from advice.loops import rules
from support import profile, python_script

pytestmark = pytest.mark.slow

PROGRAM = """
    import time, optap, torch
    from torch.utils.data import DataLoader, Dataset
    torch.set_num_threads(1)
    values, matrix = torch.rand(400), torch.rand(200, 200)

    class Slow(Dataset):
        def __len__(self): return 99
        def __getitem__(self, index):
            time.sleep(0.01)
            return matrix

    def loop():
        total = torch.zeros(())
        for _ in range(400):
            total = total + total  # the loop
    def items():
        return [values[index].item() for index in range(400)]  # the reads
    def whole():
        return (matrix @ matrix).sum().item(), values.tolist()
    slow, quick = iter(DataLoader(Slow())), iter(DataLoader(range(99)))
    static = torch.compile(lambda x: x.sin() * 2, backend="eager", dynamic=False)
    dynamic = torch.compile(lambda x: x.cos() * 2, backend="eager", dynamic=True)
    sizes = iter(range(2, 99))
    cases = {
        "loop": (40, loop),
        "items": (40, items),
        "whole": (10, whole),
        "slow_data": (5, lambda: next(slow) @ matrix),
        "quick_data": (5, lambda: (next(quick), time.sleep(0.05))),
        "static": (4, lambda: static(torch.ones(next(sizes)))),
        "dynamic": (4, lambda: dynamic(torch.ones(next(sizes)))),
    }
    optap.step()
    for name, (steps, work) in cases.items():
        for _ in range(steps):
            with optap.range(name):
                work()
            optap.step()
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advice")
    return profile(folder, python_script(folder, PROGRAM), flags=["--stacks"]).session


def steps_of(session, case):
    starts = session.ranges.loc[session.ranges["name"] == case, "start_ns"]
    return session.steps.take(session.steps["start_ns"].searchsorted(starts, "right") - 1)


def in_fastest_step(session, case):
    step = steps_of(session, case).nsmallest(1, "duration_ns")["step"]
    return optap.load(session.path, steps=step).advice().set_index("rule")


def line_of(mark):
    return next(number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith(mark))


def test_a_python_loop_of_tiny_ops(session):
    finding = in_fastest_step(session, "loop").loc["tiny_ops"]
    assert "aten::add" in finding["evidence"]
    assert finding["file"].endswith("program.py") and finding["line"] == line_of("# the loop")


def test_item_in_a_loop_is_not_called_a_wait_on_the_cpu(session):
    finding = in_fastest_step(session, "items").loc["host_sync"]
    assert finding["evidence"].startswith("400 calls") and "On the CPU that is all they cost" in finding["evidence"]
    assert ".tolist()" in finding["remedy"] and finding["line"] == line_of("# the reads")


def test_whole_tensors_and_one_item_a_step(session):
    advice = optap.load(session.path, steps=steps_of(session, "whole")["step"]).advice()
    assert not {"tiny_ops", "host_sync"} & set(rules(advice))


def test_a_slow_dataset_and_a_quick_one(session):
    assert in_fastest_step(session, "slow_data").loc["data_wait", "saving_ns"] >= 5_000_000  # less any wait for a core
    assert "data_wait" not in in_fastest_step(session, "quick_data").index


def test_shapes_that_recompile_and_shapes_that_do_not(session):
    static, dynamic = (
        optap.load(session.path, steps=steps_of(session, case)["step"].iloc[1:]).advice().set_index("rule")
        for case in ("static", "dynamic")
    )
    assert static.loc["recompilation", "evidence"].startswith("3 recompilations")
    assert "recompilation" not in dynamic.index


def test_a_run_ends_with_its_advice_and_its_own_status(tmp_path):
    source = """
        import sys, time, optap, torch
        for batch in torch.utils.data.DataLoader(range(6), collate_fn=lambda _: time.sleep(0.1)):
            torch.ones(8)
            optap.step()
        sys.exit(3)
    """
    done = profile(tmp_path, python_script(tmp_path, source), status=3)
    table, _, advice = done.stderr.partition("For every line")
    assert "aten::ones" in table and "The program waits for the DataLoader (saves up to " in advice
    assert advice.endswith(f"optap advise {tmp_path / 'session'}\n")
