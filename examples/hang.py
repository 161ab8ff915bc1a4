"""Trains on three ranks, one of which gets stuck in step 20. See docs/debug-a-hang.md.

optap run -o stuck -- python examples/hang.py
"""

import argparse
import multiprocessing
import queue
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import record_function

RANKS = 3


def train(rank, store, started):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    model = nn.Linear(64, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = queue.Queue()
    for _ in range(20 if rank == 1 else 30):  # the fault: rank 1 has fewer batches than the others
        batches.put(torch.randn(32, 64))
    for _ in range(30):
        with record_function("next batch"):
            batch = batches.get()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        started.set()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time-limit", type=int, default=15, help="seconds of training until the ranks are killed")
    time_limit = parser.parse_args().time_limit
    fork = multiprocessing.get_context("fork")
    started = fork.Event()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [fork.Process(target=train, args=(rank, f"{folder}/store", started)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        started.wait(timeout=120)
        ranks[0].join(time_limit)
        for process in ranks:  # as a scheduler does at a job's time limit
            process.kill()


if __name__ == "__main__":
    main()
