"""GPU scripts on the simulated device: its peak memory beside a real run's, and what an 8 B model takes of the host."""

import sys
import time

from common import HERE, Figure, run, scratch

import optap

WORKLOAD = [sys.executable, HERE / "simulated_workload.py"]
SIMULATE = ["--simulate", "H100", "--no-compute"]


def peak_bytes(folder):
    """Of the simulated device if there is one, and else of the CPU's tensors."""
    session = optap.load(folder)
    pools, simulated = session.memory_summary(), session.devices.query("simulated")["device"]
    chosen = pools["device"].isin(simulated) if len(simulated) else pools["allocator"] == "pytorch"
    return pools.loc[chosen, "peak_bytes"].max()


def measure(rounds):
    with scratch() as folder:
        for model in ("perceptron", "convolutions", "transformer"):
            real = peak_bytes(run([*WORKLOAD, model, "cpu"], session=folder / f"real-{model}").session)
            simulated = peak_bytes(run([*WORKLOAD, model], session=folder / model, options=SIMULATE).session)
            detail = f"{simulated / 1e6:.1f} MB, and {real / 1e6:.1f} MB really run on the CPU"
            yield Figure(f"error in peak memory, {model}", abs(simulated / real - 1) * 100, "%", 5, detail=detail)
        for name, ranks in (("one H100", []), ("eight under FSDP", ["--ranks", "8"])):
            began = time.monotonic()
            done = run([*WORKLOAD, "llama"], session=folder / name, options=[*SIMULATE, *ranks])
            yield Figure(f"Llama 8B on {name}: three steps", done.ended - began, "s", at_most=60)
            yield Figure("  the program's peak on the host", done.result["host_bytes"] / 1e9, "GB", at_most=2)
            bound = {"at_most" if ranks else "at_least": 80}
            yield Figure("  peak on the device", peak_bytes(done.session) / 2**30, "GiB", **bound)
