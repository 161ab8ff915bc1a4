"""Whether `optap explain` finds a planted cause: its name, its line, and its size beside what removing it gains.

Each program runs once under optap, with default flags: without the cause, with it, and without it again, so that a
machine's drift falls on both alike. The steps with the cause are explained.
`python benchmarks/planted.py FOLDER [NAME...]` also prints the verdicts, and keeps the sessions.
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
        for name in PROGRAMS:
            yield judged(name, *recorded(name, folder))


def recorded(name, folder):
    """The part of the session that has the cause, and the mean step with it and without. An earlier run is reused."""
    path, clock = folder / name, folder / f"{name}.json"
    if not clock.exists():
        clock.write_text(json.dumps(run([sys.executable, WORKLOAD, name], session=path).result))
    ends = json.loads(clock.read_text())
    steps = optap.load(path).steps
    middles = steps["start_ns"] + steps["duration_ns"] // 2
    steps = steps[middles.between(ends["planted"][0], ends["planted"][-1])]
    first_ns = optap.load(path).query.origin_ns
    span = [
        (edge - first_ns) / 1e9 for edge in (steps["start_ns"].min(), (steps["start_ns"] + steps["duration_ns"]).max())
    ]
    unplanted = np.r_[np.diff(ends["before"]), np.diff(ends["after"])]
    return optap.load(path, time=span), np.diff(ends["planted"]).mean(), unplanted.mean()


def judged(name, session, step_ns, unplanted_ns):
    gain_ns, causes = step_ns - unplanted_ns, PROGRAMS[name][1].split()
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
    sizes = f"{size_ns / 1e6:.3g} ms, and it gains {gain_ns / 1e6:.3g} of {step_ns / 1e6:.3g}"
    return figure(name, is_right, size_ns / gain_ns, f"{top['cause']} at line {top['line']}: {sizes}")


def figure(name, is_right, ratio, detail):
    error = abs(ratio - 1) * 100 if is_right else float("inf")
    return Figure(f"Error in the size: {name}", error, "%", at_most=10, detail=detail + ", WRONG" * (not is_right))


def is_planted(name, row):
    if row["file"] != str(WORKLOAD):
        return False
    return bool(re.search(rf"# planted:.* {name}\b", WORKLOAD.read_text().splitlines()[row["line"] - 1]))


if __name__ == "__main__":
    for each in sys.argv[2:] or PROGRAMS:
        part, *times = recorded(each, Path(sys.argv[1]))
        print(judged(each, part, *times), part.explain().attrs["verdict"], sep="\n", end="\n\n", flush=True)
