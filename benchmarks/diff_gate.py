"""How often `optap diff --fail-above 5` catches a step that is 10% slower, and passes a run of the same program."""

import os
import statistics
import sys
import time
from collections import Counter

from common import HERE, Figure, run, scratch

import optap
from optap.analysis.caveats import warnings_noted
from optap.analysis.gate import regressions

PAIRS, FAIL_ABOVE = 20, 5
_MOST_S = 320


def measure(rounds):
    for kind in ("paced", "bound by the CPU"):
        yield from rates(kind)


def rates(kind):
    """Each run is set against the one before, and against a slower one that follows it."""
    identical, slower, loads, began = [], [], [], time.monotonic()
    with scratch() as folder:
        before = record(folder / "first", "none", kind)
        while len(identical) < PAIRS and time.monotonic() - began < _MOST_S:
            count = len(identical)
            slower.append(judge(before, record(folder / f"slower{count}", ("python", "ops")[count % 2], kind)))
            identical.append(judge(before, before := record(folder / f"same{count}", "none", kind)))
            loads.append(os.getloadavg()[0])
    caught, passed = sum(fails for fails, _ in slower), sum(not fails for fails, _ in identical)
    yield Figure(
        f"Steps 10% slower that fail, {kind}", caught, f"of {len(slower)}", at_least=PAIRS, detail=told(slower)
    )
    unit = f"of {len(identical)}"
    yield Figure(f"Identical runs that pass, {kind}", passed, unit, at_least=PAIRS, detail=told(identical))
    yield Figure("Load average meanwhile", statistics.mean(loads), "", detail="about 1.2 is the benchmark's own")


def record(session, regression, kind):
    return optap.load(run([sys.executable, HERE / "gate_workload.py", regression, kind], session=session).session)


def judge(before, after):
    with warnings_noted():
        changes = before.diff(after)
    return not regressions(changes, FAIL_ABOVE).empty, changes.iloc[0]


def told(results):
    verdicts, percents = Counter(step["change"] for _, step in results), [step["percent"] for _, step in results]
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    return f"{counts}; measured {min(percents):+.0f}% to {max(percents):+.0f}%"
