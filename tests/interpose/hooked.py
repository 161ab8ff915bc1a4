"""Runs a program under hooks and reads its rings directly, which takes a fraction of the time of `optap run`."""

import os
from contextlib import closing

import pyarrow as pa

from optap.collectors.hijack.collector import HijackCollector
from optap.plugins import Options
from support import execute


class Recording:
    def __init__(self, collector):
        self._collector, self._tables = collector, {}
        self.warnings, self.dropped, self.invalid = [], 0, 0

    def collect(self, final=False):
        while True:
            harvest = self._collector.collect(final)
            self.warnings += harvest.warnings
            self.dropped += harvest.dropped
            self.invalid += harvest.invalid
            for frame, table in harvest.batches:
                self._tables.setdefault(frame.name, []).append(table)
            if not harvest.more:
                return self

    def frame(self, name):
        return pa.concat_tables(self._tables[name]).to_pandas()

    def rows(self, frame, *columns):
        """Whole rows as dicts, or tuples of `columns`, or the values of one column."""
        rows = pa.concat_tables(self._tables[frame]).to_pylist() if frame in self._tables else []
        if len(columns) == 1:
            return [row[columns[0]] for row in rows]
        return [tuple(row[column] for column in columns) for row in rows] if columns else rows


def prepared(collector, env=None):
    environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
    collector.prepare(environment)
    return environment


def record(command, *, env=None, launch=None):
    """`launch(command, environment)` may edit the environment that the taps made, and returns what to run."""
    with closing(HijackCollector(Options())) as collector:
        environment = prepared(collector, env)
        done = execute(launch(command, environment) if launch else command, env=environment)
        recording = Recording(collector).collect(final=True)
    recording.outcome = outcome(done)
    recording.stdout = done.stdout
    return recording


def outcome(done):
    return done.returncode, done.stdout, done.stderr


def record_unharmed(command, *, env=None, **options):
    """Also checks that the program succeeds, and says the same, with and without the hooks."""
    bare = execute(command, env=env)
    assert bare.returncode == 0, bare.stderr
    recording = record(command, env=env, **options)
    assert recording.outcome == outcome(bare)
    return recording
