"""What readings cost optap's process, storing them included. GPUs are left out: only hardware can time NVML."""

import subprocess
import time
from contextlib import closing

from common import Figure, scratch

from optap.collectors.metrics.monitor import Monitor
from optap.plugins import Harvest
from optap.store.manifest import create_session
from optap.store.metadata import SessionInfo
from optap.store.writer import SessionWriter

SECONDS, ROUND_S = 21, 0.7


def cpu_share(count):
    """Of a core, less this loop's own waking. Each commit has only these rows, so they pay for its manifest too."""
    children = [subprocess.Popen(["cat"], stdin=subprocess.PIPE) for _ in range(count)]
    with scratch() as folder:
        create_session(folder, "cost")
        with closing(SessionWriter(folder)) as writer:
            monitor = Monitor(lambda: [child.pid for child in children], 0, 0)
            time.sleep(4)  # the first readings come sooner
            began_s, cpu_s, readings = time.monotonic(), time.process_time(), 0
            while time.monotonic() - began_s < SECONDS:
                before_s = time.thread_time()
                time.sleep(ROUND_S)
                cpu_s += time.thread_time() - before_s
                monitor.collect(harvest := Harvest(), {}, final=False)
                if harvest.batches:
                    writer.commit(harvest.batches, SessionInfo(name="cost"))
                    readings += len(harvest.batches[0].table)
            share = (time.process_time() - cpu_s) / (time.monotonic() - began_s)
            monitor.stop()
    for child in children:
        child.communicate()
    return share, readings


def measure(_rounds):
    for count in (2, 64):
        share, readings = cpu_share(count)
        yield Figure(f"Metrics of {count} processes", 100 * share, "% of a core", 0.2, detail=f"{readings} readings")
