"""The probe's own estimate of what an op costs, which explanations use, against the cost of taking the probe out."""

import sys

from common import HERE, Figure, run, scratch

from optap.advice.examination import AT_A_GLANCE, Examination
from optap.analysis.explain.own_cost import cost_per_op_ns
from optap.query.query import Query
from optap.records import OPS

CASES = [
    *((workload, ()) for workload in ("tiny", "transformer", "convolutions", "inference")),
    *((workload, (flag,)) for workload in ("tiny", "transformer") for flag in ("--no-shapes", "--stacks")),
    ("gpt2", ()),  # which the estimate was not fitted to
]


def measure(rounds):
    for workload, options in CASES:
        with scratch() as folder:
            program = [sys.executable, HERE / "own_cost_workload.py", workload, 1 + rounds]
            done = run(program, session=folder / "session", options=options)
            query = Query.open(done.session)
            estimate_ns = cost_per_op_ns(Examination(query, AT_A_GLANCE).first)
            ops = query.stored_rows(OPS) / done.result["blocks"]
        real_ns = done.result["added_ns"] / ops
        detail = f"{estimate_ns} ns against {real_ns:.0f}, on a bare {done.result['bare_ns'] / ops:.0f}"
        title = " ".join(["Error in the cost of an op,", workload, *options])
        yield Figure(title, 100 * abs(estimate_ns / real_ns - 1), "%", goal=20, at_most=30, detail=detail)
