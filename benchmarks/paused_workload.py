"""The programs of paused_cost.py. Each prints a line of JSON: instructions, or a block's CPU time in quiet moments."""

import ctypes
import functools
import gc
import json
import os
import statistics
import sys
import time
from pathlib import Path

import psutil

TASKS = 1000
TESTS = Path(__file__).parent.parent / "tests"


def hip():
    sys.path.insert(0, str(TESTS / "hip"))
    from client import Dim3, hip, register

    arguments = (register(), Dim3(2, 1, 1), Dim3(64, 1, 1), None, ctypes.c_size_t(0), None)
    return lambda: [hip.hipLaunchKernel(*arguments) for _ in range(TASKS)]


def ascend():
    acl, memory, size = ctypes.CDLL("libascendcl.so"), ctypes.c_void_p(), ctypes.c_size_t(8)
    assert acl.aclInit(None) == acl.aclrtSetDevice(0) == acl.aclrtMalloc(ctypes.byref(memory), size, 0) == 0
    return lambda: [acl.aclrtMemsetAsync(memory, size, 0, size, None) for _ in range(TASKS)]


def pytorch(name):
    import torch
    import torch_workload

    torch.set_num_threads(1)
    return getattr(torch_workload, name)()


def instructions():
    """The step does next to no arithmetic, so it is the worst case for the callback that stays on."""
    sys.path.insert(0, str(TESTS / "capture"))
    import torch
    from inside_torch import count_instructions

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 4), torch.ones(4)
    optimizer = torch.optim.AdamW(model.parameters())

    def ops():
        for _ in range(20):
            torch.add(x, x)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    def count(block, with_probe):
        set_probe(with_probe)
        for _ in range(100):
            block()
        return count_instructions(block)

    gc.disable()
    blocks = {"tiny ops": ops, "a step of one 4x4 layer": step}
    counts = {name: [count(block, False), count(block, True)] for name, block in blocks.items()}
    print(json.dumps(counts), flush=True)


def block_ns(block):
    began = time.process_time_ns()  # of all threads, the probe's included
    block()
    return time.process_time_ns() - began


@functools.cache
def probe():
    import torch

    from optap.collectors.hijack.pytorch.loader import build_probe

    return ctypes.CDLL(str(build_probe(torch, os.environ["OPTAP_PROBE_CORE"])))


def set_probe(present):
    """Two processes differ by more than a paused probe costs, even in instructions, since their heaps do."""
    probe().optap_torch_start(True, None) if present else probe().optap_torch_stop()


def against_no_probe(block, seconds):
    ratios, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        times = {}
        for paused in (True, False)[:: 1 if len(ratios) % 2 else -1]:
            set_probe(paused)
            times[paused] = block_ns(block)
        ratios.append(times[True] / times[False])
    return statistics.median(ratios)


def collector_cpu_s():
    recorder = psutil.Process().parent().children()[0]
    threads = Path(f"/proc/{recorder.pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def main(name, seconds, *more):
    block = {"hip": hip, "ascend": ascend}[name]() if name in ("hip", "ascend") else pytorch(name)
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        block()
    times, began, cpu_s = [], time.monotonic(), collector_cpu_s()
    while time.monotonic() < began + float(seconds):
        times.append(block_ns(block))
    figures = {"block_ns": sorted(times)[len(times) // 10]}
    if more:
        figures["ratio"] = against_no_probe(block, 3 * float(seconds))
        figures["collector_share"] = (collector_cpu_s() - cpu_s) / (time.monotonic() - began)
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    instructions() if sys.argv[1] == "instructions" else main(*sys.argv[1:])
