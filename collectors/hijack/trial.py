"""Runs a short program under the probes, without a bus, to see what they catch."""

from __future__ import annotations

import os
import subprocess
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field

from optap.plugins import Options

_TIMEOUT_S = 180


@dataclass
class Trial:
    status: int | None = None  # None if it hung
    output: str = ""
    rows: Counter[str] = field(default_factory=Counter)  # by frame
    timed_kernels: int = 0  # those with more than the time of their launch call
    warnings: list[str] = field(default_factory=list)


def run_trial(command: list[str]) -> Trial:
    from optap.collectors.hijack.collector import HijackCollector  # which imports every tap
    from optap.records import KERNELS  # every tap imports this file, and a program must not wait for numpy and Arrow

    trial, environment = Trial(), dict(os.environ)
    with closing(HijackCollector(Options(sample_rate=0))) as collector:
        collector.prepare(environment)
        try:
            done = subprocess.run(
                command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S
            )
            trial.status, trial.output = done.returncode, done.stdout.decode(errors="replace").strip()
        except subprocess.TimeoutExpired:
            pass
        while True:
            harvest = collector.collect(final=True)
            trial.warnings += filter(None, [*harvest.warnings, harvest.silence])
            for batch in harvest.batches:
                trial.rows[batch.frame.name] += batch.table.num_rows
                if batch.frame is KERNELS:
                    trial.timed_kernels += sum(timing != "enqueue" for timing in batch.table["timing"].to_pylist())
            if not harvest.more:
                return trial
