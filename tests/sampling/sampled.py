"""Runs a program under the collector alone, and reads its samples while it runs."""

import json
import os
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from optap.collectors.hijack.collector import HijackCollector
from optap.collectors.hijack.python import sampler
from optap.plugins import Options
from optap.records import SAMPLES
from support import ROOT, missing, wait_until

HERE = Path(__file__).parent
VERSIONS = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.14t"]
every_python = pytest.mark.parametrize("version", [pytest.param(each, marks=pytest.mark.slow) for each in VERSIONS])


def python_of(version):
    path = ROOT / f"build/python{version}/bin/python"
    return path if path.exists() else missing(f"no build/python{version}: run make vendor-files")


def line_of(file, marker):
    lines = Path(file).read_text(encoding="utf-8").splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {marker}"))


class Sampled:
    def __init__(self, collector, program):
        self.collector, self.program = collector, program
        self.rows, self.warnings, self.dropped = [], [], 0

    def collect(self, final=False):
        harvest = self.collector.collect(final)
        for row in (row for frame, table in harvest.batches if frame is SAMPLES for row in table.to_pylist()):
            self.rows.append({**row, "python_stack": json.loads(row["python_stack"])})
        self.warnings += harvest.warnings
        self.dropped += harvest.dropped

    def having(self, **values):
        return [row for row in self.rows if values.items() <= row.items()]

    def wait_for(self, **values):
        """The first such row."""
        return wait_until(lambda: self.having(**values) or self.collect(), f"a sample with {values}")[0]

    def finish(self):
        """Closes the program's input, and returns the rest of its output."""
        output = self.program.communicate()[0]
        assert self.program.returncode == 0
        self.collect(final=True)
        return output


@contextmanager
def sampled(command, **options):
    with closing(HijackCollector(Options(**options))) as collector, patch.object(sampler, "_BATCH_S", 0):
        collector.prepare(environment := dict(os.environ))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*map(str, command)], env=environment, text=True, **pipes) as program:
            try:
                yield Sampled(collector, program)
            finally:
                program.kill()
