"""What stack samples at 100 Hz cost the program, the machine and the disk, beside py-spy.

Each figure is beyond that of a run with no sampling. A program loses the time for which it is stopped and, where it has
no core to spare, the profiler's CPU time as well.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from common import HERE, OPTAP, Figure, alternate, scratch, size_on_disk

import optap

SECONDS = 8
PROGRAM = [sys.executable, HERE / "sampling_workload.py", SECONDS]
PY_SPY = [Path(sys.executable).with_name("py-spy"), "record", "--rate=100", "--idle", "--format=chrometrace"]


def measure(rounds):
    every_core = os.sched_getaffinity(0)
    yield from compare(rounds, {max(every_core)}, "one core")
    yield from compare(rounds, every_core, "every core")


def compare(rounds, cores, title):
    found = alternate(
        rounds,
        bare=lambda: [*costs([], cores)[0], 0, 0],
        off=lambda: with_optap(cores, 0),
        on=lambda: with_optap(cores, 100),
        blocking=lambda: with_py_spy(cores),
        nonblocking=lambda: with_py_spy(cores, "--nonblocking"),
    )
    pairs = (("on", "off"), ("blocking", "bare"), ("nonblocking", "bare"))
    for place, name in enumerate(("Program stopped", "Profiler's CPU time")):
        ours, blocking, nonblocking = (100 * (found[one][place] - found[base][place]) for one, base in pairs)
        detail = f"py-spy {blocking:.2f}, and with --nonblocking {nonblocking:.2f}"
        yield Figure(f"{name}, {title}", ours, "% of a core", at_most=1 if len(cores) == 1 else None, detail=detail)
    yield Figure(f"Samples of the busy thread, {title}", found["on"][3], "a second")
    detail = f"py-spy's chrometrace, its format with times, {found['nonblocking'][2]:.0f}"
    yield Figure(f"On disk, {title}", found["on"][2], "bytes a sample", detail=detail)


def costs(prefix, cores):
    done = subprocess.run(
        [*map(str, [*prefix, *PROGRAM])],
        capture_output=True,
        text=True,
        process_group=0,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    result = next((json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")), None)
    if result is None or "dropped" in done.stderr:
        sys.exit(f"{prefix} failed:\n{done.stderr[-3000:]}")
    return (result["stopped"], result["profiler"]), done.stdout


def with_optap(cores, rate):
    with scratch() as folder:
        shares, _ = costs([*OPTAP, "run", "-o", folder, "--sample-rate", rate, "--"], cores)
        if not rate:
            return [*shares, 0, 0]
        samples = optap.load(folder).samples
        busy = samples[samples["python_stack"].str.contains("nested")]
        size = size_on_disk(folder / "samples") / samples["sample_count"].sum()
        return [*shares, size, 1e9 * busy["sample_count"].sum() / busy["duration_ns"].sum()]


def with_py_spy(cores, *options):
    with scratch() as folder:
        shares, output = costs([*PY_SPY, *options, "-o", folder / "trace.json", "--"], cores)
        return [*shares, size_on_disk(folder) / int(output.partition("Samples: ")[2].split()[0]), 0]
