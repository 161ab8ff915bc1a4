"""Whether `optap explain` finds a planted cause: its name, its line, and its size beside what removing it gains.

The programs run one after another under optap, with default flags. Each switches its cause on and off every few steps,
and its own clock gives the gain, with a 95% interval. Only the steps with the cause are explained.
`python benchmarks/planted.py FOLDER [NAME...]` also prints the verdicts, and keeps the session. A session that is
already in FOLDER is judged again.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import planted_workload
from common import Figure, run, scratch
from planted_workload import LEAKED_BYTES, PROGRAMS

import optap

WORKLOAD = Path(planted_workload.__file__)


def measure(rounds):
    """One run of each is judged, as a user would have only one."""
    with scratch() as folder:
        for name, times in recorded(PROGRAMS, folder).items():
            yield judged(name, planted_steps(folder, times), times)


def recorded(names, folder):
    """The times of each program's turns."""
    if not (clock := folder / "times.json").exists():
        clock.write_text(json.dumps(run([sys.executable, WORKLOAD, *names], session=folder / "session").result))
    return {name: times for name, times in json.loads(clock.read_text()).items() if name in names}


def planted_steps(folder, times):
    session, spans = optap.load(folder / "session"), np.array(times["with"])
    steps = session.steps
    starts, ends = steps["start_ns"], steps["start_ns"] + steps["duration_ns"]
    chosen = np.searchsorted(spans.ravel(), starts + steps["duration_ns"] // 2) % 2 == 1
    span = [(edge - session.query.origin_ns) / 1e9 for edge in (starts[chosen].min(), ends[chosen].max())]
    return session.narrow(time=span, steps=sorted(set(steps["step"][chosen])))


def gain(times):
    """The mean step with the cause, what its removal gains, and half the width of that gain's 95% interval.

    Those very steps are explained, so all that is uncertain is how long they would have taken without the cause. The
    changes from each turn without it to the next say how well one turn foretells another.
    """
    planted, unplanted = (np.diff(times[kind]).ravel() / times["length"] for kind in ("with", "without"))
    changes = np.diff(unplanted) if len(unplanted) > 1 else np.zeros(1)
    freedom = len(changes)
    student = 1.96 + 2.4 / freedom + 3.7 / freedom**2  # within 1% from 3 degrees of freedom
    return planted.mean(), (planted - unplanted).mean(), student * np.sqrt((changes**2).mean() / len(planted))


def judged(name, session, times):
    (step_ns, gain_ns, margin_ns), causes = gain(times), PROGRAMS[name][1].split()
    if causes == ["leak"]:
        top = session.memory_lines().iloc[0]
        size = top["step_growth_bytes"]
        return figure(name, is_planted(name, top), size / LEAKED_BYTES, f"{size:,} of {LEAKED_BYTES:,} bytes a step")

    rows = session.explain()
    steps, totals = rows.attrs["steps"], rows.groupby("cause", observed=True)["time_ns"].sum()
    is_largest = gain_ns > step_ns / 2
    top = (rows if is_largest else rows[rows["cause"] != "compute"]).iloc[0]
    is_right = top["cause"] in causes and is_planted(name, top) and (totals.idxmax() in causes or not is_largest)
    own = rows[rows["cause"].isin(causes)]
    if causes in (["python"], ["compute"]):  # which every step has some of
        own = own[[is_planted(name, row) for _, row in own.iterrows()]]
    size_ns = own["time_ns"].sum() / steps
    sizes = (
        f"{size_ns / 1e6:.3g} ms, and it gains {gain_ns / 1e6:.3g} ± {margin_ns / gain_ns:.0%} of {step_ns / 1e6:.3g}"
    )
    return figure(name, is_right, size_ns / gain_ns, f"{top['cause']} at line {top['line']}: {sizes}")


def figure(name, is_right, ratio, detail):
    error = abs(ratio - 1) * 100 if is_right else float("inf")
    return Figure(f"Error in the size: {name}", error, "%", at_most=10, detail=detail + ", WRONG" * (not is_right))


def is_planted(name, row):
    if row["file"] != str(WORKLOAD):
        return False
    return bool(re.search(rf"# planted:.* {name}\b", WORKLOAD.read_text().splitlines()[row["line"] - 1]))


if __name__ == "__main__":
    kept = Path(sys.argv[1])
    kept.mkdir(exist_ok=True)
    for each, turns in recorded(sys.argv[2:] or PROGRAMS, kept).items():
        part = planted_steps(kept, turns)
        print(judged(each, part, turns), part.explain().attrs["verdict"], sep="\n", end="\n\n", flush=True)
