"""Time added to each op, with shapes, beside torch.profiler's. The collector is attached and storing."""

import itertools
import sys

from common import HERE, Figure, alternate, run, scratch, size_on_disk

EVENTS = 400_000


def measure(rounds):
    for workload in ("tiny", "transformer"):
        yield from overhead(workload, rounds + 2)  # each is a ratio of two small differences


def overhead(workload, rounds):
    program = [sys.executable, HERE / "torch_workload.py", workload]
    events = run(program).result["events"]
    program += ["--blocks", EVENTS // events]
    with scratch() as folder:
        sessions = (folder / str(number) for number in itertools.count())

        def op_ns(*arguments, **optap):
            return run([*program, *arguments], **optap).result["block_ns"] / events

        times = alternate(
            rounds,
            optap=lambda: op_ns(session=next(sessions)),
            peer=lambda: op_ns("--torch-profiler"),
            bare=op_ns,
            stacks=lambda: op_ns(session=next(sessions), options=["--stacks"]),
            peer_stacks=lambda: op_ns("--torch-profiler", "--with-stack"),
        )
        growth = size_on_disk(folder / "1") / size_on_disk(folder / "0")

    def compared(ours, theirs):
        added, peer = times[ours] - times["bare"], times[theirs] - times["bare"]
        return {"value": added / peer, "detail": f"{added:.0f} ns against {peer:.0f}, on a bare {times['bare']:.0f}"}

    unit, per_op = "of torch.profiler's", f"Added time per op, {workload}"
    yield Figure(per_op, unit=unit, at_most=0.6, goal=0.4, **compared("optap", "peer"))
    yield Figure(f"{per_op}, with stacks", unit=unit, at_most=1, **compared("stacks", "peer_stacks"))
    yield Figure(f"Session size with stacks, {workload}", growth, "of that without")
