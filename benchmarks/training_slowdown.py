"""How much slower a realistic training step is while everything is recorded: timed whole, and from its two parts."""

import statistics
import sys

from common import HERE, Figure, run


def measure(rounds):
    small, narrow = steps("small", 3 * rounds, 2), steps("narrow", 3 * rounds, 20)
    step_s = median(small, lambda each: each["bare"])
    percents = [100 * (each["recorded"] / each["bare"] - 1) for each in small["rounds"]]
    low, middle, high = statistics.quantiles(percents)
    detail = f"quartiles {low:+.1f}% to {high:+.1f}%; a step has {small['ops']:,} ops and takes {step_s:.1f} s"
    yield Figure("Slowdown of a GPT-2 small step on the CPU", middle, "%", at_most=1, detail=detail)
    added_s = median(narrow, lambda each: each["recorded"] - each["bare"])
    detail = f"{added_s * 1e3:.1f} ms, timed on a narrow model with {narrow['ops']:,} ops"
    yield Figure("Of that step, added inside the program", 100 * added_s / step_s, "%", detail=detail)
    share = median(small, lambda each: each["recorder"] / each["recorded"])
    detail = "it slows only a program that fills every core"
    yield Figure("optap's own process beside that step", 100 * share, "% of a core", detail=detail)


def steps(size, rounds, count):
    return run([sys.executable, HERE / "gpt2_workload.py", size, rounds, count]).result


def median(result, figure):
    return statistics.median(map(figure, result["rounds"]))
