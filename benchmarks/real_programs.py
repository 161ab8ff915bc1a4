"""Unmodified programs give the same bits under optap."""

import os
import sys

from common import HERE, Figure, run, scratch

import optap

PROGRAMS = HERE / "programs"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
LOOPBACK = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
COMMANDS = {
    "distilgpt2's generate": [sys.executable, PROGRAMS / "generate.py"],
    "ResNet-18 with loader workers": [sys.executable, PROGRAMS / "resnet.py"],
    "two ranks on gloo": [*TORCHRUN, *LOOPBACK, PROGRAMS / "two_ranks.py"],
    "torch.compile": [sys.executable, PROGRAMS / "compiled.py"],
}


def measure(rounds):
    for name, command in COMMANDS.items():
        yield same_bits(name, command)


def same_bits(name, command):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with scratch() as folder:
        bare = run(command, env=env)
        profiled = run(command, session=folder / "session", options=["--stacks"], env=env)
        detail = f"{optap.load(profiled.session).op_summary()['calls'].sum():,} ops"
    return Figure(f"Runs that differ: {name}", int(bare.result != profiled.result), "", at_most=0, detail=detail)
