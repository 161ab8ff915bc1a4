"""Programs in which a change can really be made. Each alternates between blocks of steps without it and with it.

Run with the names of some of them, which share a runtime. It prints the step numbers of each block.
"""

import functools
import json
import math
import os
import sys
import time
from typing import NamedTuple

import optap

ROUNDS = int(os.environ.get("WHAT_IF_ROUNDS", "3"))


class Case(NamedTuple):
    runtime: str
    program: object  # from the factor that is applied, a generator that runs a step for each item
    name: str  # what the change speeds up
    factor: float
    about: str
    rank: int | None = None  # the only one that is changed
    steps: int = 12  # in a block
    settling: int = 2  # steps at the start of a block, in which queues fill


def spin(ms):
    """Python that takes as long on a slow machine as on a fast one."""
    until = time.perf_counter() + ms / 1000
    while time.perf_counter() < until:
        pass


# ---- PyTorch on the CPU ----


@functools.cache
def model():
    import torch

    torch.set_num_threads(1)
    layers = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU(), torch.nn.Linear(512, 512))
    return layers, torch.optim.SGD(layers.parameters(), 1e-4), torch.randn(96, 512)


def train():
    layers, optimizer, batch = model()
    layers(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def read_file(ms):
    with optap.range("read_file"):  # a new worker is not sampled at once
        time.sleep(ms / 1000)


def decode(ms):
    with optap.range("decode"):
        spin(ms)


def log_metrics(ms):
    time.sleep(ms / 1000)


class Data:
    def __init__(self, fetch):
        self.fetch = fetch

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.fetch()
        return index


def loading(workers, fetch, then):
    from torch.utils.data import DataLoader

    model()
    for _ in DataLoader(Data(fetch), num_workers=workers):
        train()
        then()
        yield


def products(factor):
    import torch

    square = torch.ones(384, 384)
    while True:
        train()
        for _ in range(round(24 / factor)):
            torch.bmm(square[None], square[None])
        yield


def slow_workers(factor):
    return loading(2, lambda: read_file(140 / factor), lambda: log_metrics(20))


def busy_worker(factor):
    return loading(1, lambda: decode(50 / factor), lambda: None)


def hidden_workers(factor):
    return loading(2, lambda: read_file(40 / factor), lambda: log_metrics(30))


def behind_the_loader(factor):
    return loading(2, lambda: read_file(100), lambda: log_metrics(20 / factor))


def loader_comes_next(factor):
    return loading(3, lambda: read_file(105), lambda: log_metrics(50 / factor))


def prefetching_thread(factor):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(read_file, 0)
        while True:
            following.result()
            following = pool.submit(read_file, 60 / factor)
            train()
            log_metrics(20)
            yield


# ---- Two ranks, with gloo ----


@functools.cache
def parallel_model():
    import torch

    torch.distributed.init_process_group("gloo")
    layers, optimizer, batch = model()
    return torch.nn.parallel.DistributedDataParallel(layers), optimizer, batch[:64]


def two_ranks(first_ms, second_ms):
    layers, optimizer, batch = parallel_model()
    while True:
        with optap.range("prepare"):
            read_file([first_ms, second_ms][int(os.environ["RANK"])])
        layers(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


# ---- OpenCL, with two queues ----

_SOURCE = "".join(
    f"kernel void {name}(global float *x, int n) {{ float v = x[0]; for (int i = 0; i < n; i++) v = v * 0.999f + 1; "
    "x[0] = v; }"
    for name in ("first", "second", "last")
)
_TURNS_A_MS = 800_000  # roughly


@functools.cache
def opencl():
    import pyopencl as cl

    context = cl.create_some_context(interactive=False)
    program = cl.Program(context, _SOURCE).build()
    kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}
    buffers = {name: cl.Buffer(context, cl.mem_flags.READ_WRITE, 4) for name in kernels}
    return cl.CommandQueue(context), cl.CommandQueue(context), kernels, buffers


def launch(queue, name, ms, after=None):
    import numpy as np

    kernels, buffers = opencl()[2:]
    event = kernels[name](queue, (1,), (1,), buffers[name], np.int32(ms * _TURNS_A_MS), wait_for=after)
    queue.flush()
    return event


def fork_and_join(first_ms, second_ms):
    one, other = opencl()[:2]
    while True:
        launch(one, "first", first_ms)
        launch(one, "last", 6, [launch(other, "second", second_ms)])
        one.finish()
        yield


def running_ahead(factor):
    """The host waits only for the step before the last."""
    one, other = opencl()[:2]
    events = []
    while True:
        log_metrics(20)
        events.append(launch(other, "last", 4, [launch(one, "first", 40 / factor)]))
        if len(events) > 2:
            events.pop(0).wait()
        yield


CASES = {
    "products": Case("torch", products, "aten::bmm", 3, "an op on the path"),
    "slow_workers": Case("torch", slow_workers, "read_file", 5, "two workers' I/O; the bound moves to the model"),
    "busy_worker": Case("torch", busy_worker, "decode", 2, "a worker's Python, which stays the bound"),
    "hidden_workers": Case("torch", hidden_workers, "read_file", math.inf, "workers off the path: no gain"),
    "slower_workers": Case("torch", hidden_workers, "read_file", 0.3, "workers slowed until they are the bound"),
    "behind_the_loader": Case("torch", behind_the_loader, "log_metrics", math.inf, "the loader is the bound: no gain"),
    "loader_comes_next": Case(
        "torch", loader_comes_next, "log_metrics", 10, "the bound moves to three workers", steps=30, settling=15
    ),
    "prefetching_thread": Case("torch", prefetching_thread, "read_file", 1.5, "a thread that prefetches"),
    "straggler": Case("gloo", lambda by: two_ranks(30, 70 / by), "prepare", 4, "the late rank; the other is next", 1),
    "early_rank": Case("gloo", lambda by: two_ranks(30 / by, 70), "prepare", 4, "the rank that waits: no gain", 0),
    "both_ranks": Case("gloo", lambda by: two_ranks(30 / by, 70 / by), "prepare", 2, "both ranks"),
    "long_branch": Case(
        "opencl", lambda by: fork_and_join(40 / by, 20), "first", 4, "the bound moves to the other queue"
    ),
    "short_branch": Case(
        "opencl", lambda by: fork_and_join(40, 20 / by), "second", 4, "a kernel off the path: no gain"
    ),
    "running_ahead": Case(
        "opencl",
        running_ahead,
        "first",
        4,
        "a device behind its host; the bound moves to the host",
        steps=14,
        settling=4,
    ),
}


def main(names):
    blocks, step = [], 0
    for name in names:
        case = CASES[name]
        for factor in [1, case.factor] * ROUNDS:
            steps = case.program(factor)
            for _ in range(case.steps):
                next(steps)
                optap.step()
            steps.close()
            blocks.append({"case": name, "changed": factor != 1, "steps": [step + case.settling, step + case.steps]})
            step += case.steps
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(blocks))


if __name__ == "__main__":
    main(sys.argv[1:])
