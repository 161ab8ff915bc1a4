import os
import subprocess
import sys

import pytest

from optap.collectors.hijack.collector import HijackCollector
from optap.plugins import Options
from optap.recording import poll_schedule


class Clock:
    """Stands for both the time and an end that never comes."""

    now = 0.0

    def wait(self, seconds):
        self.now += seconds + 1e-6

    def monotonic(self):
        return self.now


class Plain:
    pass


class Quiet:
    def __init__(self, clock, until_s=float("inf")):
        self.can_wait = lambda: clock.now < until_s


class Resting(Quiet):
    can_pause = True
    record_for = print

    def is_at_rest(self):
        return True


@pytest.mark.parametrize(
    ("sources", "stores_itself", "waited_s"),
    [
        (lambda clock: [Quiet(clock)], True, 0.7),
        (lambda clock: [Quiet(clock)], False, 0.4),
        (lambda clock: [Quiet(clock, until_s=0.25)], True, 0.3),
        (lambda clock: [Quiet(clock), Plain()], True, 0.1),
        (lambda clock: [Resting(clock)], True, 1.0),
        (lambda clock: [Resting(clock), Quiet(clock)], False, 0.4),
    ],
)
def test_a_round_waits_only_as_long_as_every_source_can(monkeypatch, sources, stores_itself, waited_s):
    monkeypatch.setattr(poll_schedule, "time", clock := Clock())
    rounds = poll_schedule.PollSchedule(sources(clock), stores_itself=stores_itself)
    assert rounds.claim_status()
    rounds.wait_for_round(clock)
    assert clock.now == pytest.approx(waited_s, abs=0.01)
    assert rounds.claim_status() == (waited_s >= 0.4)


RECORD_ON_DEMAND = """
import ctypes, os, sys
core = ctypes.CDLL(os.environ["OPTAP_PROBE_CORE"])
core.optap_begin_range.restype = ctypes.c_void_p
for line in sys.stdin:
    for _ in range(int(line)):
        core.optap_end(ctypes.c_void_p(core.optap_begin_range(core.optap_intern_string(b"range"))))
    print(flush=True)
"""


def test_rings_can_wait_unless_one_is_new_or_filling(monkeypatch):
    monkeypatch.setenv("OPTAP_RING_BYTES", str(1024 * 64))
    collector, environment = HijackCollector(Options()), dict(os.environ)
    collector.prepare(environment)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RECORD_ON_DEMAND], env=environment, **pipes) as program:

        def can_wait_after(records):
            print(records, file=program.stdin, flush=True)
            program.stdout.readline()
            return collector.can_wait()

        assert not can_wait_after(1)
        collector.collect(final=False)
        assert can_wait_after(100)
        assert not can_wait_after(200)
    collector.close()
