"""Re-costs real traces on their own devices, and prints predicted against measured time, in total and per op.

python benchmarks/simulator_accuracy.py                            the sample traces
python benchmarks/simulator_accuracy.py --clones DIR [--held-out]  the public ones too: see simulator_fit.py
python benchmarks/simulator_accuracy.py TRACE... [--device NAME]   any others
"""

import argparse
from pathlib import Path

import pandas as pd
from common import Figure
from simulator_fit import Trace, traces

TARGET_PERCENT, GOAL_PERCENT = 25, 10
OPS_SHOWN = 8


def measure(_rounds):
    for trace in traces(None, ["fitted", "tuned"]):
        yield from figures(trace)


def figures(trace):
    measured, device = trace.measure()
    if not measured.measured_ns.sum():
        print(f"nothing in {trace.path} has a cost model")
        return
    rows = pd.DataFrame({"measured": measured.measured_ns, "predicted": measured.predicted_ns(device)})
    ops = rows.groupby(measured.labels).sum().sort_values("measured", ascending=False)
    name = f"{trace.name} on {device.name}"
    print(f"\n{name}{', assumed' * bool(trace.device)}; {trace.role}")
    print(f"  {'':<46}{'measured us':>13}{'predicted us':>14}{'error':>8}")
    for op, (real, modelled) in [*ops.head(OPS_SHOWN).iterrows(), ("all modelled ops", ops.sum())]:
        print(f"  {op[:45]:<46}{real / 1e3:>13,.0f}{modelled / 1e3:>14,.0f}{modelled / max(real, 1) - 1:>+8.0%}")
    error, covered = measured.error(device), measured.measured_ns.sum() / measured.recorded_ns
    detail = f"{error:+.0%}, {measured.typical_error(device):.0%} op by op, {trace.role}; covers {covered:.0%}"
    yield Figure(
        f"Simulated {name}: total", 100 * abs(error), "% off", TARGET_PERCENT, detail=detail, goal=GOAL_PERCENT
    )
    named = len(set(ops.index[:3]) & set(ops["predicted"].nlargest(3).index))
    yield Figure(f"Simulated {name}: three costliest ops", named, "named", at_least=min(3, len(ops)), detail=trace.role)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", metavar="TRACE", nargs="*", type=Path)
    parser.add_argument("--device", default="")
    parser.add_argument("--clones", type=Path)
    parser.add_argument("--held-out", action="store_true", help="only those that played no part in the model")
    arguments = parser.parse_args()
    given = [Trace(path.name, "given", path, arguments.device) for path in arguments.paths]
    for trace in given or traces(arguments.clones, ["held out"] if arguments.held_out else ["fitted", "tuned"]):
        for figure in figures(trace):
            print(figure, flush=True)


if __name__ == "__main__":
    main()
