import os
import subprocess
import sys
import time

from optap.collectors.metrics.processes import Processes
from support import wait_until

MIB = 1 << 20
WORKER = """
import os, sys, time
kept = b"x" * (64 << 20)
with open("/dev/zero", "rb", 0) as zeros, open(os.devnull, "wb", 0) as nowhere:
    nowhere.write(zeros.read(32 << 20)[: 16 << 20])
while time.process_time() < 0.15:
    pass
print(time.process_time(), flush=True)
sys.stdin.read()
"""


def test_readings_add_up_to_what_each_process_did_and_nothing_counts_twice():
    pids, taken, began_ns = [os.getpid()], [], time.monotonic_ns()
    processes = Processes(lambda: pids, time.clock_gettime_ns(time.CLOCK_BOOTTIME))

    def has_read(pid):
        taken.extend(readings := [(process.pid, reading) for process, reading in processes.read()])
        return pid in dict(readings)

    def total(pid, column):
        return sum(getattr(reading, column) for owner, reading in taken if owner == pid)

    processes.add(pids)
    processes.followed[os.getpid()].rank = 3
    with subprocess.Popen([sys.executable, "-Sc", WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        cpu_s = float(child.stdout.readline())
        pids.append(child.pid)
        wait_until(lambda: has_read(child.pid), "its reading")
        assert processes.followed[child.pid].best_rank == 3
    wait_until(lambda: has_read(os.getpid()), "a reading after its end")
    assert abs(total(child.pid, "cpu_ns") / 1e9 - cpu_s) < 0.03
    assert 64 * MIB < total(child.pid, "resident_bytes") < 128 * MIB
    assert [total(child.pid, column) // MIB for column in ("read_bytes", "written_bytes")] == [32, 16]
    assert total(os.getpid(), "interval_ns") < time.monotonic_ns() - began_ns  # and not its whole life
    assert total(os.getpid(), "written_bytes") < MIB and child.pid not in processes.followed
