"""What stack samples at 100 Hz cost the program, the machine and the disk, beside py-spy.

The program's cost is the share of the time for which its busy thread was stopped or off its core, beyond that in a run
with no sampling. With one core, that includes all the work of the profiler.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from common import HERE, OPTAP, Figure, alternate, scratch, size_on_disk

import optap

SECONDS = 4
PROGRAM = [sys.executable, HERE / "sampling_workload.py", SECONDS]
PY_SPY = [Path(sys.executable).with_name("py-spy"), "record", "--rate=100", "--idle", "--format=chrometrace"]


def measure(rounds):
    every_core = os.sched_getaffinity(0)
    for title, cores in (("a core to spare", every_core), ("one core", {max(every_core)})):
        found = alternate(
            rounds,
            bare=lambda cores=cores: [*costs([], cores)[0], 0, 0],
            off=lambda cores=cores: with_optap(cores, 0),
            on=lambda cores=cores: with_optap(cores, 100),
            blocking=lambda cores=cores: with_py_spy(cores),
            nonblocking=lambda cores=cores: with_py_spy(cores, "--nonblocking"),
        )
        for place, measured, target in ((0, "Program's time lost", 1), (1, "Profiler's CPU time", None)):
            ours, whole, blocking, nonblocking = (
                100 * (found[name][place] - found[base][place])
                for name, base in (("on", "off"), ("on", "bare"), ("blocking", "bare"), ("nonblocking", "bare"))
            )
            detail = f"all of optap {whole:.2f}; py-spy {blocking:.2f}, with --nonblocking {nonblocking:.2f}"
            yield Figure(f"{measured} to samples, {title}", ours, "% of a core", at_most=target, detail=detail)
        yield Figure(f"Samples of a thread, {title}", found["on"][3], "a second")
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
    return (result["lost"], result["profiler"]), done.stdout


def with_optap(cores, rate):
    with scratch() as folder:
        shares, _ = costs([*OPTAP, "run", "-o", folder, "--sample-rate", rate, "--"], cores)
        if not rate:
            return [*shares, 0, 0]
        samples = optap.load(folder).samples
        count = samples["count"].sum()
        return [*shares, size_on_disk(folder / "samples") / count, 1e9 * count / samples["duration_ns"].sum()]


def with_py_spy(cores, *options):
    with scratch() as folder:
        shares, output = costs([*PY_SPY, *options, "-o", folder / "trace.json", "--"], cores)
        return [*shares, size_on_disk(folder) / int(output.partition("Samples: ")[2].split()[0]), 0]
