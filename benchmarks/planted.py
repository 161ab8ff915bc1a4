"""Whether `optap explain` finds a planted cause: its name, its line, and its size beside what removing it gains.

The program runs under optap with default flags. Just before and after, it runs without the cause and without optap.
`python benchmarks/planted.py FOLDER [NAME...]` also prints the verdicts, and keeps the sessions.
"""

import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import planted_workload
from common import Figure, run, scratch
from planted_workload import LEAKED_BYTES, PROGRAMS, mean_step_ns

import optap

WORKLOAD = Path(planted_workload.__file__)


def measure(rounds):
    """One run of each is judged, as a user would have only one."""
    with scratch() as folder:
        for name in PROGRAMS:
            yield judged(name, folder / name)


def judged(name, path):
    before = unplanted_step_ns(name)
    step_ns = run([sys.executable, WORKLOAD, name], session=path).result["step_ns"]
    gain_ns = step_ns - np.mean([before, unplanted_step_ns(name)])
    session, causes = optap.load(path), PROGRAMS[name][1].split()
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


def unplanted_step_ns(name):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "torch._dynamo", "pandas", "optap"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(mean_step_ns, name, False).result()


if __name__ == "__main__":
    for each in sys.argv[2:] or PROGRAMS:
        kept = Path(sys.argv[1], each)
        print(judged(each, kept), optap.load(kept).explain().attrs["verdict"], sep="\n", end="\n\n", flush=True)
