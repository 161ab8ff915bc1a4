"""Unmodified programs give the same results under optap, and little of their time is left unexplained.

OLDEST_TORCH_PYTHON names an interpreter that has the oldest PyTorch that optap supports.
"""

import os
import re
import shutil
import subprocess
import sys

from common import HERE, OPTAP, Figure, run, scratch

import optap
from optap.collectors.hijack.pytorch.loader import OLDEST_TORCH

PROGRAMS = HERE / "programs"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TWO_RANKS = [*TORCHRUN, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", PROGRAMS / "two_ranks.py"]
ARGUMENTS = {
    "distilgpt2's generate": [PROGRAMS / "generate.py"],
    "ResNet-18 with loader workers": [PROGRAMS / "resnet.py"],
    "two ranks on gloo": TWO_RANKS,
    "torch.compile": [PROGRAMS / "compiled.py"],
    "Hugging Face's Trainer": [PROGRAMS / "trainer.py"],
}


def measure(rounds):
    for name, arguments in ARGUMENTS.items():
        yield from same_bits(name, [sys.executable, *arguments])
    yield from oldest_torch()
    yield from clpeak()


def same_bits(name, command):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with scratch() as folder:
        bare = run(command, env=env)
        profiled = run(command, session=folder / "session", options=["--stacks"], env=env)
        session = optap.load(profiled.session)
        detail = f"{len(session.ops):,} ops in {session.steps['step'].nunique()} steps"
        return compared(name, bare.result, profiled.result, detail), unexplained(name, session)


def oldest_torch():
    release = ".".join(map(str, OLDEST_TORCH))
    name = f"two ranks on PyTorch {release}"
    if not (python := os.environ.get("OLDEST_TORCH_PYTHON")):
        return skipped(name, f"set OLDEST_TORCH_PYTHON to a Python that has PyTorch {release}")
    version = output_of([python, "-c", "import torch; print(torch.__version__)"]).strip()
    if not version.startswith(f"{release}."):
        sys.exit(f"OLDEST_TORCH_PYTHON has PyTorch {version}, not {release}")
    return same_bits(name, [python, *TWO_RANKS])


def clpeak():
    """Its results are timings, which differ between any two runs. So the rest of what it prints is compared."""
    if not shutil.which("clpeak"):
        return skipped("clpeak", "it is not installed")
    command = ["clpeak", "--kernel-latency"]
    with scratch() as folder:
        outputs = output_of(command), output_of([*OPTAP, "run", "-o", folder / "session", "--", *command])
        session = optap.load(folder / "session")
        kernels, other = len(session.kernels), unexplained("clpeak", session)
    if not kernels:
        sys.exit(f"no kernel of clpeak's was recorded:\n{outputs[1]}")
    bare, profiled = (re.sub(r"[\d.]+ (us|MHz)$", r"\1", text, flags=re.MULTILINE) for text in outputs)
    return compared("clpeak", bare, profiled, f"{kernels:,} kernels; all its output but the timings is compared"), other


def output_of(command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def compared(name, bare, profiled, detail):
    return Figure(f"Runs that differ: {name}", int(bare != profiled), "", at_most=0, detail=detail)


def unexplained(name, session):
    rows = session.explain()
    shares = rows.groupby("cause", observed=True)["share"].sum() * 100
    detail = f"{shares.idxmax()} {shares.max():.0f}%, host {shares.get('host', 0):.1f}%"
    return Figure(f"Cause `other`: {name}", shares.get("other", 0), "% of the step", at_most=5, detail=detail)


def skipped(name, reason):
    return [Figure(f"Runs that differ: {name}", float("nan"), "", detail=f"SKIPPED: {reason}")]
