"""Time added to each OpenCL launch, beside that of Intel's cliloader. The collector is attached and storing."""

import itertools
import os
import shutil
import subprocess
import sys

from common import HERE, Figure, alternate, run, scratch

import optap


def measure(rounds):
    if not (cliloader := shutil.which("cliloader")):
        print("OpenCL is NOT compared with its peer: Intel's cliloader is not on PATH")
    with scratch() as folder:
        program = folder / "launches"
        subprocess.run(["cc", "-O2", HERE / "opencl_launches.c", "-lOpenCL", "-o", program], check=True)
        for device in ("pthread", "basic"):  # with worker threads, and running each launch in its caller
            yield from figures(device, launch_times(program, device, cliloader, rounds))


def launch_times(program, device, cliloader, rounds):
    folder, env = program.parent, {**os.environ, "POCL_DEVICES": device}
    sessions = (folder / f"{device}-{number}" for number in itertools.count())
    contenders = {
        "bare": lambda: run([program], env=env).result["launch_ns"],
        "events": lambda: run([program, "with events"], env=env).result["launch_ns"],
        "optap": lambda: profiled([program], next(sessions), env),
    }
    if cliloader:
        home = {**env, "HOME": str(folder)}  # where it reads its settings and leaves its reports
        contenders["peer"] = lambda: run([cliloader, "-d", program], env=home).result["launch_ns"]
    return alternate(rounds, **contenders)


def figures(device, launch_ns):
    bare = launch_ns["bare"]
    added = {name: time - bare for name, time in launch_ns.items() if name != "bare"}
    if min(added["optap"], added.get("peer", 1)) <= 0:
        print(f"OpenCL, {device}: no result, since a profiled launch was no slower: rerun on a quiet machine")
        return
    detail = f"{added['optap']:.0f} ns added to {bare:.0f} ns; a program that reads its own events: "
    detail += f"{launch_ns['events'] / bare:.2f}"
    yield Figure(
        f"Time per OpenCL launch, {device}", launch_ns["optap"] / bare, "of the bare launch", 1.2, detail=detail
    )
    if "peer" in added:
        ratio, detail = added["optap"] / added["peer"], f"{added['optap']:.0f} ns against {added['peer']:.0f} ns"
        yield Figure(f"Added time per launch, {device}", ratio, "of cliloader -d's", 0.75, detail=detail)


def profiled(program, session, env):
    result = run(program, session=session, env=env).result
    if (recorded := optap.load(session).kernel_summary()["calls"].sum()) != result["launches"]:
        sys.exit(f"{recorded} of {result['launches']} launches were recorded")
    return result["launch_ns"]
