"""Advice on a long session: time and memory of `optap advise`, and what it adds to the end of `optap run`."""

import os
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pyarrow as pa
from common import OPTAP, Figure, alternate, scratch

import optap
from optap.advice.advisor import advice_on
from optap.advice.examination import AT_EXIT, Examination
from optap.hardware.identity import resolve
from optap.records import DEVICES, KERNELS, OPS, RUNTIME_CALLS, STEPS, Batch
from optap.reports.explanation import explanation_of
from optap.store.manifest import create_session
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.store.writer import SessionWriter
from optap.transport.status import Status
from optap.util.arrays import text_array

LAUNCHES_A_STEP, STEPS_A_COMMIT, EVENTS_A_LAUNCH, PERIOD_NS = 1000, 100, 4, 30_000
PROCESS = {"rank_id": 0, "pid": 1}


def write_session(folder, events):
    """A launch-bound loop, in which each launch is two ops, a runtime call and a kernel."""
    create_session(folder, "long")
    sink = SessionWriter(folder)
    info = SessionInfo(name="long", producers={"p": ProducerInfo(status=Status(state="finished"))})
    identity = resolve("NVIDIA H100 80GB HBM3").columns
    facts = {"device": 0, "ordinal": 0, "host": "host", "simulated": False, "runtime": "cuda"}
    sink.commit([DEVICES.batch(1, **identity, **facts, **PROCESS)], info)
    count = LAUNCHES_A_STEP * STEPS_A_COMMIT
    for first in range(0, events // EVENTS_A_LAUNCH, count):
        sink.commit(launches(np.arange(first, first + count)), info)
    sink.close()


def launches(numbers):
    count, starts, ids = len(numbers), 10**18 + numbers * PERIOD_NS, numbers * 3 + 1
    host = {"finished": True, "tid": 1, **PROCESS}
    shapes = text_array(numbers % 200, [f"[[{8 * size}, 64], [64, 64]]" for size in range(1, 201)])
    inputs = {"input_shapes": shapes, "input_dtypes": '["float32", "float32"]', "self_ns": 10_000, **host}
    names = text_array(numbers % 50, [f"kernel_{number}" for number in range(50)])
    work = {"op": ids + 1, "call": ids + 2, "device": 0, "stream": 0, "engine": "gpu", "timing": "device", **PROCESS}
    steps = {"step": numbers[::LAUNCHES_A_STEP] // LAUNCHES_A_STEP, "start_ns": starts[::LAUNCHES_A_STEP], **PROCESS}
    outer = OPS.table(count, id=ids, name="aten::matmul", start_ns=starts, duration_ns=20_000, **inputs)
    inner = OPS.table(count, id=ids + 1, parent=ids, name="aten::mm", start_ns=starts + 9, duration_ns=10_000, **inputs)
    in_order = np.arange(2 * count).reshape(2, -1)[::-1].T.ravel()  # each op is stored when it ends
    return [
        Batch(OPS, pa.concat_tables([outer, inner]).take(in_order)),
        RUNTIME_CALLS.batch(
            count, id=ids + 2, op=ids + 1, name="cudaLaunchKernel", start_ns=starts + 2000, duration_ns=4000, **host
        ),
        KERNELS.batch(count, name=names, start_ns=starts + 8000, duration_ns=5000, communication=False, **work),
        STEPS.batch(STEPS_A_COMMIT, duration_ns=LAUNCHES_A_STEP * PERIOD_NS, source="optimizer", **steps),
    ]


def run_advise(folder):
    """Seconds, CPU seconds and peak megabytes."""
    began = time.monotonic()
    # Through a shell that forks, or the peak would start from this process's.
    measuring = ["sh", "-c", '"$@"; exit $?', "sh", *OPTAP, "advise", str(folder)]
    with subprocess.Popen(measuring, stdout=subprocess.PIPE, text=True) as process:
        if "[launch_bound]" not in process.stdout.read():
            sys.exit("the advice missed that the session is launch-bound")
        _, _, usage = os.wait4(process.pid, 0)
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def at_exit(folder):
    """What advice adds to the verdict, whose reading and explanation it shares."""
    explanation_of(examination := Examination(optap.load(folder).query, AT_EXIT))
    began, cpu_began = time.monotonic(), time.process_time()
    advice_on(examination)
    return time.monotonic() - began, time.process_time() - cpu_began


def measure(rounds):
    for millions in (1, 10):
        with scratch() as folder:
            write_session(session := folder / "session", millions * 1_000_000)
            found = alternate(rounds, command=partial(run_advise, session), at_exit=partial(at_exit, session))
        seconds, cpu, megabytes = found["command"]
        yield Figure(f"optap advise, {millions} M events", seconds, "s", 10, None, f"{cpu:.1f} s of CPU")
        yield Figure(f"Its peak memory, {millions} M events", megabytes, "MB", 1000)
        seconds, cpu = found["at_exit"]
        yield Figure(f"Advice after the verdict, {millions} M events", seconds, "s", 0.5, None, f"{cpu:.2f} s of CPU")
