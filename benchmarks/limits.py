"""Time and peak memory on outsized input: a million distinct names, and small files that unpack to huge names."""

import gzip
import json
import os
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
from common import OPTAP, Figure, scratch

from optap.hardware.identity import resolve
from optap.records import DEVICES, KERNELS, MEMORY, OPS, RANGES, RUNTIME_CALLS, STEPS, Batch
from optap.reports.catalog import REPORTS
from optap.store.manifest import create_session
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.store.writer import SessionWriter
from optap.transport.status import Status
from optap.util.arrays import text_array

NAMES, NAMES_A_COMMIT, PERIOD_NS = 1_000_000, 100_000, 30_000
PROCESS = {"rank_id": 0, "pid": 1}
# A child's peak starts from its parent's, so the parent must be small.
PEAK = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def write_session(folder, names=NAMES):
    """Each range holds an op, its allocation, its launch and its kernel. No name, shape, file or module repeats."""
    create_session(folder, "names")
    sink = SessionWriter(folder)
    info = SessionInfo(name="names", producers={"p": ProducerInfo(status=Status(state="finished"))})
    facts = {"device": 0, "ordinal": 0, "host": "host", "simulated": False, "runtime": "cuda"}
    sink.commit([DEVICES.batch(1, **resolve("NVIDIA H100 80GB HBM3").columns, **facts, **PROCESS)], info)
    for first in range(0, names, NAMES_A_COMMIT):
        sink.commit(requests(np.arange(first, first + NAMES_A_COMMIT)), info)
    sink.close()


def requests(numbers):
    def each(pattern):
        return text_array(np.arange(count), [*map(pattern.format, numbers.tolist())])

    def timed(after_ns, duration_ns):
        return {"start_ns": 10**18 + numbers * PERIOD_NS + after_ns, "duration_ns": duration_ns, **PROCESS}

    count, ids, jitter = len(numbers), numbers * 3 + 1, numbers * 7919 % 1000
    host, names = {"finished": True, "tid": 1}, each("custom::op_{}")
    inputs = {"input_shapes": each("[[{}, 64], [64, 64]]"), "input_dtypes": '["float32", "float32"]'}
    source = {"file": each("generated_{}.py"), "line": 1, "module": each("Model.expert_{}")}
    origin = {"op": ids + 1, "call": ids + 2, "op_name": "aten::mm", "op_stack": each('["custom::op_{}", "aten::mm"]')}
    task = {"device": 0, "stream": 0, "engine": "gpu", "timing": "device", "communication": False, **origin}
    block = {"event": "alloc", "address": numbers * 512, "bytes": 512, "allocator": "pytorch", "device": 0}
    step = {"step": numbers[:1] // count, "start_ns": timed(0, 0)["start_ns"][:1], "duration_ns": count * PERIOD_NS}
    outer = OPS.table(count, id=ids, name=names, self_ns=9000 + jitter, **timed(9, 19_000 + jitter), **source, **host)
    inner = OPS.table(count, id=ids + 1, parent=ids, name="aten::mm", self_ns=9000, **timed(99, 9000), **inputs, **host)
    return [
        RANGES.batch(count, name=each("request {}"), **timed(0, 25_000 + jitter), **host),
        Batch(OPS, pa.concat_tables([outer, inner])),
        RUNTIME_CALLS.batch(count, id=ids + 2, op=ids + 1, name=each("launch_{}"), **timed(2000, 4000), **host),
        KERNELS.batch(count, name=each("triton_fused_{}"), **timed(8000, 5000 + jitter), **task),
        MEMORY.batch(count, op=ids, **timed(50, 0), **block),
        STEPS.batch(1, source="profiler", **step, **PROCESS),
    ]


def write_trace(path, events, name_bytes):
    with gzip.open(path, "wt") as file:
        file.write('{"deviceProperties": [], "traceEvents": [')
        for number in range(events):
            event = {"ph": "X", "cat": "cpu_op", "name": f"{number}".ljust(name_bytes, "a"), "ts": number, "dur": 1}
            file.write("," * bool(number) + json.dumps(event))
        file.write("]}")


def cost(*arguments):
    """Seconds and peak megabytes of a command that gives its result, or refuses in one line."""
    began = time.monotonic()
    done = subprocess.run([sys.executable, "-c", PEAK, *OPTAP, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode and "than the limit of" not in done.stderr:
        sys.exit(f"{arguments} failed:\n{done.stderr[-3000:]}")
    return time.monotonic() - began, int(done.stdout) / 1000


def measure(rounds):
    """Once each, whatever the rounds: the peaks hardly vary."""
    with scratch() as folder:
        write_session(session := folder / "session")
        write_trace(huge := folder / "huge.json.gz", 150, 16 << 20)
        write_trace(long := folder / "long.json.gz", 40_000, 60_000)
        commands = {
            "150 names of 16 MiB": ["report", huge],
            "40,000 names of 60 kB": ["report", long],
            **{f"1 M names: report --by {by}": ["report", session, "--by", by] for by in REPORTS},
            "1 M names: report --format html": ["report", session, "--format", "html", "-o", folder / "page.html"],
            "1 M names: advise": ["advise", session],
            "1 M names: diff": ["diff", session, session],
            "1 M names: export": ["export", session, "-o", os.devnull],
        }
        for title, arguments in commands.items():
            seconds, megabytes = cost(*arguments)
            holds_rows = "diff" in title or "html" in title  # a million of them, whatever their names
            yield Figure(title, megabytes / 1000, "GB", at_most=1.5 if holds_rows else 1, detail=f"{seconds:.1f} s")
