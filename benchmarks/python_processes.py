"""What announcing a Python process, timing its garbage collections and following its threads cost."""

import os
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from common import Figure, alternate

from optap.collectors.hijack.collector import HijackCollector
from optap.collectors.hijack.python.scheduler import MOST_SWITCHES_PER_S
from optap.collectors.hijack.python.switches import SwitchRecords
from optap.plugins import Options

# Each prints the CPU seconds that its work takes once.
TIMED = """
import resource, time, timeit
def cpu_time(): return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
print(min(timeit.repeat(work, timer=cpu_time, number={0}, repeat={1})) / {0})
"""
COLLECTION = "import gc\ndef work(): gc.collect(0)" + TIMED.format(2000, 20)
FORK = "import os\ndef work(): os.fork() or os._exit(0); os.wait()" + TIMED.format(10, 8)
START = "import subprocess, sys\ndef work(): subprocess.run([sys.executable, '-Sc', ''])" + TIMED.format(3, 8)
PING_PONG = """
import os, threading, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
ping, pong = threading.Lock(), threading.Lock()
ping.acquire(), pong.acquire()
def answer():
    while ping.acquire(): pong.release()
threading.Thread(target=answer, daemon=True).start()
def work(): ping.release(); pong.acquire()
""" + TIMED.format(500, 100)
SLEEPERS = """
import threading, time
def nap():
    while True: time.sleep({seconds})
[threading.Thread(target=nap, daemon=True).start() for _ in range({threads})]
time.sleep(3); print(0)
"""


def measure(rounds):
    for name, source in (("a garbage collection", COLLECTION), ("a fork", FORK), ("a start", START)):
        seconds = compare(rounds, source)
        detail = f"bare, it takes {seconds['bare'] * 1e6:.3g} µs"
        yield Figure(f"Time added to {name}", (seconds["optap"] - seconds["bare"]) * 1e6, "µs", detail=detail)
    seconds = compare(rounds, PING_PONG)
    detail = f"{2 / seconds['bare']:,.0f} switches a second"
    yield Figure(
        "Two threads that only switch", seconds["optap"] / seconds["bare"], "x bare", at_most=1.01, detail=detail
    )
    cost_s = cost_of_a_switch()
    detail = f"{cost_s * 1e9:.0f} ns for each of {MOST_SWITCHES_PER_S:,} a second"
    yield Figure("Switch records at their limit", 100 * cost_s * MOST_SWITCHES_PER_S, "%", at_most=1, detail=detail)
    for threads, seconds in ((1, 1), (1, 0.0005), (500, 0.1)):
        share = recorded(SLEEPERS.format(threads=threads, seconds=seconds))[1]
        yield Figure(f"Following {threads} that wake every {seconds:g} s", 100 * share, "% of a core", at_most=2)


def compare(rounds, source):
    return alternate(rounds, bare=lambda: seconds_of(source, os.environ), optap=lambda: recorded(source)[0])


def seconds_of(source, environment):
    return float(subprocess.check_output([sys.executable, "-c", source], env=environment))


def recorded(source):
    """Also returns the share of a core that optap's thread for these records took."""
    with closing(HijackCollector(Options(sample_rate=0))) as collector:
        collector.prepare(environment := dict(os.environ))
        [thread] = (each for each in threading.enumerate() if each.name == "optap-python")
        began, seconds = time.monotonic(), seconds_of(source, environment)
        return seconds, time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) / (time.monotonic() - began)


def cost_of_a_switch():
    """A thread and `cat` take turns on one core, before and while the thread has records."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as echo:

        def one_turn():
            began = time.perf_counter()
            echo.stdin.write(b".")
            echo.stdout.read(1)
            return time.perf_counter() - began

        def turn():
            return statistics.median(one_turn() for _ in range(200))

        def added():
            bare = turn()
            with closing(SwitchRecords(threading.get_native_id())):
                return turn() - bare

        def in_new_thread():  # records leave a cost behind
            with ThreadPoolExecutor() as pool:
                return pool.submit(added).result()

        cost_s = statistics.median(in_new_thread() for _ in range(50))
    os.sched_setaffinity(0, cores)
    return cost_s
