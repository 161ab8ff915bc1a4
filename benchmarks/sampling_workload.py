"""Runs Python 32 frames deep beside three idle threads, and reports the time it lost and its profiler used."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

SETTLING_S = 2.5  # for the profiler's own start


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


for _ in range(3):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
nested(30, time.monotonic() + SETTLING_S)
profiler_s, cpu_s, began = profiler_cpu_s(), time.thread_time(), time.monotonic()
nested(30, began + float(sys.argv[1]))
wall_s, cpu_s = time.monotonic() - began, time.thread_time() - cpu_s
print(json.dumps({"lost": 1 - cpu_s / wall_s, "profiler": (profiler_cpu_s() - profiler_s) / wall_s}))
