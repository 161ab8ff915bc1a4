"""Runs 32 frames deep beside three idle threads, and reports its time stopped and its profiler's CPU time."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

SETTLING_S = 6  # for the profiler's own start


def nested(levels, until):
    if levels:
        return nested(levels - 1, until)
    while time.monotonic() < until:
        sorted(str(number) for number in range(100))
        json.dumps({"numbers": [number * 2 for number in range(100)]})
    return None


def profiler_cpu_s():
    """Of the other processes in this process group."""
    total = 0.0
    for pid in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with suppress(OSError):
            if pid != os.getpid() and os.getpgid(pid) == os.getpgrp():
                total += time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid gives it
    return total


def ready_s():
    """On a core, or waiting for one."""
    waited_ns = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
    return time.thread_time() + waited_ns / 1e9


for _ in range(3):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
time.sleep(SETTLING_S)
profiler_s, active_s, began = profiler_cpu_s(), ready_s(), time.monotonic()
nested(30, began + float(sys.argv[1]))
wall_s, active_s = time.monotonic() - began, ready_s() - active_s
print(json.dumps({"stopped": 1 - active_s / wall_s, "profiler": (profiler_cpu_s() - profiler_s) / wall_s}))
