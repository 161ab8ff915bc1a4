"""What the benchmarks share: running a program with or without optap, and reporting a figure."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

HERE = Path(__file__).parent
OPTAP = [str(Path(sys.executable).with_name("optap"))]


class Figure(NamedTuple):
    measure: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""
    goal: float | None = None  # further than the target, in the same direction

    def __str__(self):
        target = self.at_least if self.at_most is None else self.at_most
        verdicts = [self._verdict(bound) for bound in (target, self.goal) if bound is not None]
        return f"{self.measure:<52} {self.value:>8.3g} {self.unit:<20} {'; goal '.join(verdicts):<22} {self.detail}"

    def _verdict(self, bound):
        met, side = (self.value >= bound, "least") if self.at_most is None else (self.value <= bound, "most")
        return f"{'met' if met else 'MISSED'}: at {side} {bound:g}"


class Run(NamedTuple):
    result: dict  # the program's last line of output
    ended: float  # time.monotonic() when the whole command had exited
    session: Path | None


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="optap-bench-") as folder:
        yield Path(folder)


def run(command, *, session=None, options=(), env=None, whole=True):
    """Runs `command`, under optap if given a session folder. A run that dropped records is no measurement."""
    prefix = [*OPTAP, "run", "-o", session, *options, "--"] if session else []
    done = subprocess.run([*map(str, [*prefix, *command])], capture_output=True, text=True, env=env)
    ended = time.monotonic()
    if done.returncode or (whole and ("dropped" in done.stderr or "not recorded" in done.stderr)):
        sys.exit(f"{command} failed:\n{done.stderr[-3000:]}")
    return Run(json.loads(done.stdout.splitlines()[-1]), ended, session)


def alternate(rounds, **contenders):
    """Runs each contender once per round, so that a slow spell falls on all alike. Returns the medians.

    A contender gives one number, or several, which then have a median each.
    """
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return {name: np.median(values, axis=0).tolist() for name, values in samples.items()}


def size_on_disk(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
