"""Records a program that is short of a core, and prints what it and optap each say of its waits.

The arguments are the source of rows to wait for, and what a seccomp filter on this process returns for perf_event_open.
"""

import ctypes
import json
import os
import struct
import subprocess
import sys
from contextlib import closing

from interpose.hooked import Recording, prepared
from optap.collectors.hijack.collector import HijackCollector
from optap.plugins import Options
from support import wait_until

PROGRAM = """
import hashlib, json, os, select, sys, threading, time

def totals(tid):
    with open(f"/proc/self/task/{tid}/schedstat") as file:
        return [time.time_ns(), *map(int, file.read().split())]

def spin(data=bytes(1 << 20)):
    while True:
        hashlib.sha256(data)  # without the GIL
        if (tid := threading.get_native_id()) not in readings:
            readings[tid] = totals(tid)

def all_totals():  # each reads its own, since the kernel counts a wait for a core only once it has ended
    readings.clear()
    readings[os.getpid()] = totals(os.getpid())
    while len(readings) < len(tids):
        time.sleep(0.005)
    return [readings[tid] for tid in tids]

readings = {}
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
rivals = [threading.Thread(target=spin, daemon=True) for _ in range(2)]
[rival.start() for rival in rivals]
tids = [os.getpid(), *(rival.native_id for rival in rivals)]
while not select.select([0], [], [], 0.01)[0]:
    pass
before = all_totals()
for _ in range(int(sys.argv[1])):
    time.sleep(0.01)
    hashlib.sha256(bytes(1 << 21))
print(json.dumps(list(zip(tids, before, all_totals()))), flush=True)
input(), input()
"""


def measure(source):
    """For each thread and state, the kernel's own figure and optap's, as shares of the time."""
    with closing(HijackCollector(Options())) as collector:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-c", PROGRAM, "20" if source == "switch" else "100"]  # sums blur the two ends
        with subprocess.Popen(command, env=prepared(collector), bufsize=0, **pipes) as program:
            recording = Recording(collector)

            def follows_all():
                return (
                    len({tid for of, tid in recording.collect().rows("off_cpu", "source", "tid") if of == source}) == 3
                )

            wait_until(follows_all, f"rows from {source}")
            program.stdin.write(b"\n")
            threads = json.loads(program.stdout.readline())
            rows = recording.collect(final=True).frame("off_cpu")
            program.stdin.write(b"\n")
    assert set(rows["pid"]) == {program.pid} and (rows["off_cpu_ns"] <= rows["duration_ns"]).all()
    for tid, before, after in threads:
        elapsed, running, ready, _ = (b - a for a, b in zip(before, after, strict=True))
        overlap = (rows["start_ns"] + rows["duration_ns"]).clip(upper=after[0]) - rows["start_ns"].clip(lower=before[0])
        amounts = (overlap.clip(lower=0) / rows["duration_ns"] * rows["off_cpu_ns"])[rows["tid"] == tid]
        for state, truth in (("preempted", ready), ("blocked", elapsed - running - ready)):
            yield truth / elapsed, amounts[rows["state"] == state].sum() / elapsed


def forbid_perf(action):
    number = {"x86_64": 298, "aarch64": 241}[os.uname().machine]
    load, jump_if_equal, leave, allow = 0x20, 0x15, 0x06, 0x7FFF0000
    steps = [(load, 0, 0, 0), (jump_if_equal, 0, 1, number), (leave, 0, 0, action), (leave, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0


if __name__ == "__main__":
    forbid_perf(int(sys.argv[2]))
    print(json.dumps(list(measure(sys.argv[1]))))
