"""Runs a Python program under --paused, and switches recording on and off whenever it asks."""

import subprocess
import textwrap
from contextlib import closing

import optap
from commands.running import running
from interpose.hooked import Recording, prepared
from optap.collectors.hijack.collector import HijackCollector
from optap.collectors.simulator.programs.collector import SimulatingCollector
from optap.plugins import Options
from optap.recording.capture import ask, find_job
from support import TIMEOUT_S, python_script

PRELUDE = """
import ctypes, os, sys, time
core = ctypes.CDLL(os.environ["OPTAP_PROBE_CORE"])
core.optap_recording.restype = ctypes.c_bool
def until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
def wait_for(recording):
    until(lambda: core.optap_recording() == recording)
def switch(recording):
    print("on" if recording else "off", flush=True)
    wait_for(recording)
"""


def record_paused(folder, source, env=None, may_warn=None, **options):
    """Without the bus, which is much quicker. Returns the Recording, and the other lines printed."""
    program, printed = python_script(folder, PRELUDE + textwrap.dedent(source)), []
    kind = SimulatingCollector if "simulate" in options else HijackCollector
    with closing(kind(Options(paused=True, **options))) as collector:
        with subprocess.Popen(program, env=prepared(collector, env), stdout=subprocess.PIPE, text=True) as process:
            for line in map(str.strip, process.stdout):
                if line in ("on", "off"):
                    collector.record_for(600 * (line == "on"))
                else:
                    printed.append(line)
        recording = Recording(collector).collect(final=True)
    warnings = [warning for warning in recording.warnings if not may_warn or may_warn not in warning]
    assert (process.returncode, recording.dropped, recording.invalid, warnings) == (0, 0, 0, [])
    assert all(recording.rows("runtime_calls", "finished"))
    return recording, printed


def run_paused(folder, source, *flags, env=None):
    """Returns the session, and the other lines that the program printed."""
    program, output, printed = python_script(folder, PRELUDE + textwrap.dedent(source)), folder / "session", []
    with running("--paused", *flags, "-o", output, "--", *program, env=env) as job:
        for line in map(str.strip, job.stdout):
            if line in ("on", "off"):
                session, address = find_job(output, TIMEOUT_S)
                ask(address, session, 600 * (line == "on"), TIMEOUT_S)
            else:
                printed.append(line)
        assert job.wait(TIMEOUT_S) == 0, job.stderr.read()
    session = optap.load(output)
    integrity = session.integrity
    assert (integrity.finished, integrity.dropped, integrity.invalid) == (True, 0, 0), integrity
    assert integrity.open_ops.empty and session.runtime_calls["finished"].all()
    return session, printed
