"""Re-costs real traces on their own devices, and prints predicted against measured time, in total and per op.

python benchmarks/simulator_accuracy.py                          the sample traces
python benchmarks/simulator_accuracy.py TRACE... [--device NAME] any others, which the fit has not seen
"""

import argparse
from pathlib import Path

import msgspec
from common import Figure
from simulator_fit import TRACES, Trace, compare, family, fit

import optap
from optap.collectors.simulator.replay.retarget import own_device
from optap.hardware.catalog import find_device

TARGET_PERCENT = 25
OPS_SHOWN = 8


def measure(_rounds):
    for trace in TRACES:
        if not trace.path.exists():
            print(f"skipped, since it is absent: {trace.path}")
            continue
        device = find_device(trace.device)
        yield from figures(trace, device, "in-sample" if trace.fitted else "left out of the fit")
        others = [other for other in TRACES if other.fitted and other != trace and family(other) == family(trace)]
        if trace.fitted and others:
            refitted = msgspec.structs.replace(device, **fit(others))
            yield from figures(trace, refitted, "left out of a fit to the chip's other traces", targets=False)


def figures(trace, device, standing, targets=True):
    rows = compare(optap.load(trace.path), device)
    ops = rows.dropna().groupby("op")[["measured", "predicted"]].sum().sort_values("measured", ascending=False)
    measured, predicted = ops.sum()
    if not measured:
        print(f"nothing in {trace.path} has a cost model")
        return
    name = trace.path.name.partition(".")[0]
    assumed = f", assumed: {trace.assumption}" if trace.assumption else ""
    print(f"\n{name} on {device.name}{assumed}; {standing}")
    print(f"  {'':<46}{'measured us':>13}{'predicted us':>14}{'error':>8}")
    for op, (real, modelled) in [*ops.head(OPS_SHOWN).iterrows(), ("all modelled ops", (measured, predicted))]:
        print(f"  {op[:45]:<46}{real / 1e3:>13,.0f}{modelled / 1e3:>14,.0f}{modelled / max(real, 1) - 1:>+8.0%}")
    computing = rows[~rows["communication"]]
    covered = f"{measured / rows['measured'].sum():.0%} of device time"
    covered += f", {computing.dropna()['measured'].sum() / computing['measured'].sum():.0%} without collectives"
    error = 100 * (predicted / measured - 1)
    detail = f"{error:+.0f}%, {standing}; covers {covered}"
    yield Figure(f"Simulated {name}: total", abs(error), "% off", TARGET_PERCENT if targets else None, detail=detail)
    named = len(set(ops.index[:3]) & set(ops["predicted"].nlargest(3).index))
    least = min(3, len(ops)) if targets else None
    yield Figure(f"Simulated {name}: three costliest ops", named, "named", at_least=least, detail=standing)


def others(paths, name):
    for path in paths:
        device = find_device(name) if name else own_device(optap.load(path).query)
        if device is None:
            print(f"{path} names no device of the catalog: give --device")
            continue
        yield from figures(
            Trace(path, device.name, False, "by --device" if name else ""), device, "left out of the fit"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    for figure in others(arguments.traces, arguments.device) if arguments.traces else measure(1):
        print(figure, flush=True)


if __name__ == "__main__":
    main()
