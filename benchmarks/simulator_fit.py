"""Fits the catalog's few free parameters to real traces, and prints them for configs/devices.toml.

python benchmarks/simulator_fit.py
"""

import math
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec
import pandas as pd
from common import HERE

import optap
from optap.collectors.simulator.replay.recost import cost_tasks
from optap.hardware.catalog import DeviceModel, find_device

SAMPLES = HERE.parent.parent / "shared/samples"
# A parameter that no trace says much about stays near the catalog's default.
PRIOR_WEIGHT = 0.004
STEPS = (2, 1.4, 1.2, 1.1, 1.05, 1.02)


class Trace(NamedTuple):
    path: Path
    device: str
    fitted: bool
    assumption: str = ""


_BY_CLOCK = "the file names no SoC; its counters show 24 cores at {} MHz"
TRACES = [
    Trace(SAMPLES / "kineto/h100_bert_small.json.gz", "H100", True),
    Trace(SAMPLES / "kineto/mi300_bert_small.json.gz", "MI300X", True),
    Trace(SAMPLES / "kineto/b200_eager.json.gz", "B200", True),
    Trace(SAMPLES / "kineto/two_ranks", "A100", False, "the file names no GPU; its kernels are Ampere's"),
    Trace(SAMPLES / "ascend/level1", "Ascend910B2", True, _BY_CLOCK.format(1800)),
    Trace(SAMPLES / "ascend/ai_cpu", "Ascend910B1", True, _BY_CLOCK.format(1850)),
    Trace(SAMPLES / "ascend/op_summary.csv", "Ascend910B1", True, _BY_CLOCK.format(1850)),
]


def compare(session, device):
    """A row per recorded task. `predicted` is null where there is no cost model."""
    tasks, kernels = cost_tasks(session.query, device)
    predicted = [None if each is None else sum(kernel.duration_ns for kernel in each) for each in kernels]
    rows = {"op": tasks["label"].astype(str), "measured": tasks["duration_ns"], "shapes": tasks["op_input_shapes"]}
    rows["shapes"] = rows["shapes"].astype(object).fillna(tasks["input_shapes"].astype(object)).fillna("")
    return pd.DataFrame(rows).assign(communication=tasks["communication"], predicted=pd.Series(predicted, dtype=float))


def family(trace):
    return find_device(trace.device).identity.family


def fit(traces):
    """The parameters that the catalog marks as fitted, by coordinate descent from their defaults."""
    sessions = [(optap.load(trace.path), find_device(trace.device)) for trace in traces]
    free = [name for name, source in sessions[0][1].sources.items() if source.startswith("fitted")]
    priors = {field.name: field.default for field in msgspec.structs.fields(DeviceModel) if field.name in free}

    def loss(values):
        if any(value > 1 for name, value in values.items() if name.endswith("efficiency")):
            return math.inf
        errors = [_error(compare(session, msgspec.structs.replace(device, **values))) for session, device in sessions]
        strayed = sum(math.log(values[name] / priors[name]) ** 2 for name in priors)
        return sum(errors) / len(errors) + PRIOR_WEIGHT * strayed

    best, least = priors, loss(priors)
    for step in STEPS:
        for name in priors:
            for factor in (step, 1 / step):
                while (found := loss(tried := {**best, name: best[name] * factor})) < least:
                    best, least = tried, found
    return {name: int(round(value, -2)) if name.endswith("_ns") else round(value, 2) for name, value in best.items()}


def _error(rows):
    """The squared logarithm of predicted over measured for each op and shape, weighted by the root of its time.

    By time alone, the short kernels would have no say in what a launch costs.
    """
    sums = rows.dropna().groupby(["op", "shapes"])[["measured", "predicted"]].sum().query("measured > 0 < predicted")
    ratios = (sums["predicted"] / sums["measured"]).map(math.log)
    weights = sums["measured"] ** 0.5
    return (weights * ratios**2).sum() / weights.sum()


def main():
    if not SAMPLES.exists():
        sys.exit(f"the sample traces are not in {SAMPLES}")
    fitted = [trace for trace in TRACES if trace.fitted]
    for name in dict.fromkeys(map(family, fitted)):
        own = [trace for trace in fitted if family(trace) == name]
        print(f"[{own[0].device}]", *(f"{key} = {value}" for key, value in fit(own).items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
