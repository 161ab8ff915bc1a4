"""Predictions against changes that are then really made, and the replay's error on real traces.

A program alternates between short blocks of steps without the change and with it. Each prediction is made from one
block without, and held against the block that follows, under a second later, so that both meet the same machine. The
figure is the median over the rounds. Both blocks are recorded, so the profiler's own cost is in both.

The replay of a trace forgets when each task began and how long each wait lasted. It keeps only the length of each
task and of the host's work between waits, and finds the rest again from the dependencies, with one usual latency for
each kind. A missing or false dependency therefore shows as an error: the same replay with no waits at all is beside it.
"""

import os
import sys
import warnings

import numpy as np
from common import HERE, Figure, run, scratch
from real_programs import TWO_RANKS
from what_if_workload import CASES

import optap
from optap.analysis.path.lanes import Kind
from optap.reports.path import examined_job

SHARED = HERE.parent.parent / "shared"
TRACES = ["samples/kineto/*.json.gz", "samples/kineto/two_ranks", "samples/nsys/*.sqlite", "formats/kineto/*.json.gz"]
_PYTHONS = {"gloo": TWO_RANKS[:-1]}
_LEAST_ROUNDS = 7  # on shared cores, one round's measured step is itself uncertain by more than 10%


def measure(rounds, names=CASES):
    warnings.simplefilter("ignore", optap.OptapWarning)
    rounds = max(rounds, _LEAST_ROUNDS)
    for runtime in dict.fromkeys(CASES[name].runtime for name in names if name in CASES):
        yield from live(runtime, [name for name in names if name in CASES and CASES[name].runtime == runtime], rounds)
    if names is CASES or "traces" in names:
        yield from replayed()


def live(runtime, names, rounds):
    env = {**os.environ, "WHAT_IF_ROUNDS": str(rounds), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *_PYTHONS.get(runtime, []), HERE / "what_if_workload.py", *names]
    with scratch() as folder:
        blocks, _, path = run(command, session=folder / "session", env=env)
        session = optap.load(path)
        for name in names:
            case, own = CASES[name], [range(*block["steps"]) for block in blocks if block["case"] == name]
            rows = [compared(session, case, *pair) for pair in zip(own[::2], own[1::2], strict=True)]
            before, predicted, after, bound = sorted(rows, key=lambda row: row[1] / row[2])[len(rows) // 2]
            errors = " ".join(f"{row[1] / row[2] - 1:+.0%}" for row in rows)
            times = f"{before:.1f} ms, predicted {predicted:.1f} ({bound}), measured {after:.1f}"
            title, error = f"{name}: {case.name}={case.factor:g}", abs(predicted / after - 1) * 100
            yield Figure(title, error, "% error", at_most=10, detail=f"{times}; {errors}. {case.about}")


def compared(session, case, before, after):
    row = session.narrow(steps=before, ranks=case.rank).what_if({case.name: case.factor}).iloc[0]
    steps = session.steps[session.steps["step"].isin(after) & (session.steps["rank_id"] == 0)]
    return row["step_ns"] / 1e6, row["predicted_ns"] / 1e6, steps["duration_ns"].mean() / 1e6, row["bound"]


def replayed():
    errors = []
    for path in sorted(path for pattern in TRACES for path in SHARED.glob(pattern)):
        job = examined_job(optap.load(path).query)[0]
        if not job.subject.activity.on_device:
            continue
        derived, unlinked = (
            job.graph.replay(job.exits, job.left_out, repeats=job.repeats, derived=True, holds=holds).length_ns
            / job.examined_ns
            - 1
            for holds in ({}, dict.fromkeys(Kind, 0))
        )
        errors.append(abs(derived) * 100)
        yield Figure(f"replay of {path.name}", derived * 100, "% error", detail=f"with no waits {unlinked:+.1%}")
    if errors:
        detail = f"median {np.median(errors):.1f}, worst {max(errors):.1f}"
        yield Figure(f"replay of {len(errors)} traces", np.mean(errors), "% mean error", at_most=3, detail=detail)


if __name__ == "__main__":
    for figure in measure(_LEAST_ROUNDS, sys.argv[1:] or CASES):
        print(figure, flush=True)
