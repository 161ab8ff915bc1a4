"""Fits a device's figures to the times that were measured on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.collectors.simulator.model.costing import Kernel
from optap.collectors.simulator.model.timing import kernel_ns, transfer_ns
from optap.collectors.simulator.replay.recost import cost_tasks
from optap.errors import OptapError
from optap.hardware.catalog import DeviceModel
from optap.query.query import Query

Floats = npt.NDArray[np.float64]

# Each figure that can be fitted, and the work that shows it.
FIGURES = {
    "launch_ns": "short kernels",
    "matrix_launch_ns": "small matrix products",
    "memory_efficiency": "large elementwise ops",
    "indexing_flops": "large broadcasts, casts or strided copies",
    "matrix_efficiency": "large 16-bit or TF32 matrix products",
    "float32_efficiency": "large float32 matrix products without TF32",
    "convolution_efficiency": "large 16-bit or TF32 convolutions",
    "attention_efficiency": "fused attention on long sequences",
    "host_efficiency": "large copies of pinned memory",
    "pageable_gb_per_s": "large copies of pageable memory",
}

_DECIDING_SHARE = 0.4  # of a launch's time, that must follow from a figure for the launch to be evidence of it
_LEAST_LAUNCHES = 3
_PRIOR_WEIGHT = 0.002  # keeps two figures that explain the same times from drifting apart
_OUTLIER = 0.3  # a logarithm of predicted over measured beyond this counts in proportion, and not squared
_FURTHEST = 20  # times the figure that the fit starts from, either way
_STEPS = (2, 1.4, 1.2, 1.1, 1.05, 1.02)


class Measurements:
    """One session's tasks, summed for each distinct piece of work. Collectives wait for others, and are left out."""

    def __init__(self, query: Query, device: DeviceModel) -> None:
        tasks, kernels = cost_tasks(query, device)
        timed = (tasks["timing"] == "device") & ~tasks["communication"]
        self.recorded_ns = int(tasks["duration_ns"][timed].sum())
        ops = tasks[timed].groupby("covered_by")["duration_ns"].sum()
        ops = ops[np.array([bool(each) for each in kernels[ops.index]], np.bool_)]
        pageable = (tasks["host_memory"] == "pageable").to_numpy()[ops.index]
        codes, work = pd.factorize(pd.Series([*zip(kernels[ops.index], pageable, strict=True)], dtype=object))
        self._work: list[tuple[tuple[Kernel, ...], bool]] = list(work)
        self.measured_ns = np.bincount(codes, ops.to_numpy()).astype(np.float64)
        self.launches = np.bincount(codes)
        self.labels = tasks["label"].astype(str).to_numpy()[ops.index[np.unique(codes, return_index=True)[1]]]

    def predicted_ns(self, device: DeviceModel) -> Floats:
        def duration_ns(kernel: Kernel, pageable: bool) -> float:
            if kernel.work is None:
                return transfer_ns(kernel.name, kernel.bytes or 0, device, pageable=pageable)
            return kernel_ns(kernel.work, device, kernel.engine, kernel.precision)

        each = [sum(duration_ns(kernel, pageable) for kernel in kernels) for kernels, pageable in self._work]
        return np.maximum(1, np.array(each, np.float64)) * self.launches

    def error(self, device: DeviceModel) -> float:
        """Of the total, as a share of what was measured."""
        return float(self.predicted_ns(device).sum() / self.measured_ns.sum() - 1)

    def typical_error(self, device: DeviceModel) -> float:
        """The same, where too much for one piece of work does not make up for too little for another."""
        return float(np.abs(self.predicted_ns(device) - self.measured_ns).sum() / self.measured_ns.sum())

    def loss(self, device: DeviceModel) -> float:
        """Each piece of work weighs as the root of its time: by time alone, short kernels would have no say."""
        predicted, weights = self.predicted_ns(device), np.sqrt(self.measured_ns)
        ratios = np.log(predicted / np.maximum(1, self.measured_ns))
        each = 2 * _OUTLIER * (np.hypot(_OUTLIER, ratios) - _OUTLIER)
        return float(np.average(each, weights=weights)) + math.log(predicted.sum() / self.measured_ns.sum()) ** 2

    def evidence(self, device: DeviceModel, figure: str) -> int:
        """How many launches have a time that the figure largely decides."""
        nudged = changed(device, {figure: getattr(device, figure) * 0.95})
        response = np.log(self.predicted_ns(nudged) / self.predicted_ns(device)) / math.log(0.95)
        return int(self.launches[(np.abs(response) >= _DECIDING_SHARE) & (self.measured_ns > 0)].sum())


class Fit(NamedTuple):
    figures: dict[str, Any]
    undetermined: list[str]


def changed(device: DeviceModel, figures: dict[str, Any]) -> DeviceModel:
    return msgspec.structs.replace(device, **figures)


def fit(sessions: Sequence[tuple[Measurements, DeviceModel]], wanted: Iterable[str] = ()) -> Fit:
    """Figures for all the devices, starting from the first's. Without `wanted`, all that the sessions determine."""
    first = sessions[0][1]

    def is_determined(figure: str) -> bool:
        return sum(measured.evidence(device, figure) for measured, device in sessions) >= _LEAST_LAUNCHES

    asked = list(dict.fromkeys(wanted))
    free = [figure for figure in asked or FIGURES if is_determined(figure)]
    undetermined = [figure for figure in asked or FIGURES if figure not in free]
    if asked and undetermined:
        raise OptapError(f"cannot determine {undetermined[0]}: that needs {_needs(undetermined[0])}")
    if not free:
        raise OptapError(f"cannot determine any figure: launch_ns, for one, needs {_needs('launch_ns')}")
    start = {figure: getattr(first, figure) for figure in free}

    def loss(figures: dict[str, float]) -> float:
        strayed = [math.log(figures[figure] / start[figure]) for figure in free]
        if max(map(abs, strayed)) > math.log(_FURTHEST):
            return math.inf
        losses = [measured.loss(changed(device, figures)) for measured, device in sessions]
        return sum(losses) / len(losses) + _PRIOR_WEIGHT * sum(each**2 for each in strayed)

    best = _descend(loss, start)
    for figure in free:
        if abs(math.log(best[figure] / start[figure])) > math.log(_FURTHEST / 2):
            raise OptapError(
                f"{figure} would change more than {_FURTHEST // 2}-fold, so the times are not like a working "
                f"{first.name}'s: the device may have been shared, saving power or warming up"
            )
    return Fit({figure: _rounded(figure, value) for figure, value in best.items()}, undetermined)


def _needs(figure: str) -> str:
    return f"at least {_LEAST_LAUNCHES} launches of {FIGURES[figure]}"


def _descend(loss: Callable[[dict[str, float]], float], start: dict[str, float]) -> dict[str, float]:
    """One figure at a time, in ever smaller steps."""
    best, least = start, loss(start)
    for step in _STEPS:
        before = None
        while best != before:
            before = best
            for figure in start:
                for factor in (step, 1 / step):
                    tried = best | {figure: _bounded(figure, best[figure] * factor)}
                    if (found := loss(tried)) < least:
                        best, least = tried, found
    return best


def _bounded(figure: str, value: float) -> float:
    return min(1, max(0.01, value)) if figure.endswith("efficiency") else value


def _rounded(figure: str, value: float) -> float:
    rounded = float(f"{value:.2g}")
    return round(rounded) if figure.endswith(("_ns", "_flops")) else rounded
