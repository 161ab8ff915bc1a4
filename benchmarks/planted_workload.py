"""Small programs with one planted cause each: python planted_workload.py NAME

Each takes `planted`, which is false to remove the cause, and returns when each step ended by its own clock. The comment
`# planted: NAME` marks the lines that an explanation may name.
"""

import contextlib
import gc
import itertools
import json
import logging
import multiprocessing
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zlib

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

BATCH, WIDTH, STEPS = 64, 512, 100
PROGRAMS = {}


def program(cause):
    def register(function):
        PROGRAMS[function.__name__] = function, cause
        return function

    return register


def network(width=WIDTH):
    return nn.Sequential(nn.Linear(WIDTH, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


def train(batches=None, model=None, after_step=None, steps=STEPS, threads=1):
    torch.set_num_threads(threads)
    model = network() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    batches = itertools.repeat(torch.randn(BATCH, WIDTH)) if batches is None else batches
    ends = []
    for step, batch in enumerate(itertools.islice(batches, steps + 1)):
        optimizer.zero_grad()
        loss = model(batch).square().mean()  # planted: busy_neighbours too_many_threads
        loss.backward()  # planted: busy_neighbours too_many_threads slow_rank
        optimizer.step()  # planted: busy_neighbours too_many_threads
        ends.append(time.time_ns())
        if after_step:
            after_step(step)
    return ends


@contextlib.contextmanager
def background(work, wanted):
    """Calls `work` again and again on another thread."""
    stop = threading.Event()

    def repeat():
        while wanted and not stop.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class Rows(Dataset):
    def __init__(self, planted=False):
        self.planted, self.rows = planted, torch.randn(1024, WIDTH)

    def __len__(self):
        return BATCH * (STEPS + 1)

    def __getitem__(self, index):
        return self.rows[index % 1024]


class Texts(Rows):
    def __getitem__(self, index):
        if self.planted:
            self.checksum = sum(ord(letter) * 31 % 7 for letter in "some text " * 300)  # planted: getitem worker spawn
        return super().__getitem__(index)


class Remote(Rows):
    def __getitem__(self, index):
        if self.planted and index % 8 == 0:
            time.sleep(0.004)  # planted: sleep_in_worker
        return super().__getitem__(index)


class Images(Rows):
    pixels = np.random.default_rng(0).random((128, 128))

    def __getitem__(self, index):
        if self.planted:
            self.spectrum = np.fft.fft2(self.pixels)  # planted: numpy_transform
        return super().__getitem__(index)


class Lines(IterableDataset):
    def __init__(self, planted):
        self.planted, self.row = planted, torch.randn(WIDTH)
        self.line = json.dumps([{"token": index, "score": index / 7} for index in range(400)])

    def __iter__(self):
        while True:
            if self.planted:
                self.record = json.loads(self.line)  # planted: json_stream
            yield self.row


@program("python")
def getitem(planted):
    return train(DataLoader(Texts(planted), BATCH))


@program("python")
def worker(planted):
    return train(DataLoader(Texts(planted), BATCH, num_workers=1))


@program("python")
def spawn(planted):
    return train(DataLoader(Texts(planted), BATCH, num_workers=1, multiprocessing_context="spawn"))


@program("blocked")
def sleep_in_worker(planted):
    return train(DataLoader(Remote(planted), BATCH, num_workers=2))


@program("python")
def numpy_transform(planted):
    return train(DataLoader(Images(planted), BATCH))


@program("python")
def json_stream(planted):
    return train(DataLoader(Lines(planted), BATCH))


@program("python")
def collate(planted):
    def pad(rows):
        if planted:
            pad.masks = [[int(column < row) for column in range(2000)] for row in range(len(rows))]  # planted: collate
        return torch.stack(rows)

    return train(DataLoader(Rows(), BATCH, collate_fn=pad))


def accuracy(count):
    return sum(guess % 10 == guess % 7 for guess in range(count)) / count  # planted: callback short long_steps thread


@program("python")
def callback(planted):
    return train(after_step=lambda step: planted and accuracy(120_000))


@program("python")
def short(planted):
    return train(after_step=lambda step: planted and accuracy(200_000), steps=10)


@program("python")
def long_steps(planted):
    batches = itertools.repeat(torch.randn(1024, WIDTH))
    return train(batches, network(1536), lambda step: planted and accuracy(5_000_000), steps=5)


@program("python")
def thread(planted):
    times = []
    trainer = threading.Thread(target=lambda: times.extend(callback(planted)))
    trainer.start()
    trainer.join()
    return times


@program("python")
def hook(planted):
    def histogram(gradient):
        values = gradient.flatten()[:40_000].tolist()
        histogram.bins = [round(value * 1000, 1) for value in values]  # planted: hook

    model = network()
    if planted:
        model[0].weight.register_hook(histogram)
    return train(model=model)


@program("python")
def compress(planted):
    state = np.random.default_rng(0).integers(0, 16, 200_000, dtype=np.uint8).tobytes()
    return train(after_step=lambda step: planted and zlib.compress(state))  # planted: compress


@program("python")
def logs(planted):
    def report(step):
        for index in range(600 * planted):
            log.info("step %d, sample %d", step, index)  # planted: logs

    log = logging.getLogger(f"train.{planted}")
    log.setLevel(logging.INFO)
    with tempfile.TemporaryFile("w") as file:
        log.addHandler(logging.StreamHandler(file))
        return train(after_step=report)


@program("python")
def small_share(planted):
    def report(step):
        report.best = max(index % 97 for index in range(25_000))  # planted: small_share

    return train(after_step=report if planted else None, steps=300)


@program("python")
def short_steps(planted):
    def report(step):
        report.best = max(index % 97 for index in range(25_000))  # planted: short_steps

    return train(model=network(32), after_step=report if planted else None, steps=600)


@program("blocked")
def sleep(planted):
    return train(after_step=lambda step: planted and time.sleep(0.01))  # planted: sleep


@program("blocked")
def every_tenth(planted):
    def upload(step):
        if planted and step % 10 == 5:
            time.sleep(0.1)  # planted: every_tenth

    return train(after_step=upload)


@program("python blocked")  # how much of it waits depends on the disk
def checkpoint(planted):
    model = network()
    state = {"model": model.state_dict(), "average": torch.randn(1 << 20)}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/checkpoint.pt"
        return train(model=model, after_step=lambda step: planted and torch.save(state, path))  # planted: checkpoint


@program("python blocked")
def fsync(planted):
    def journal(step):
        for _ in range(20 * planted):
            os.write(file.fileno(), b"loss 0.1\n")
            os.fsync(file.fileno())  # planted: fsync

    with tempfile.TemporaryFile() as file:
        return train(after_step=journal)


@program("blocked")
def shell(planted):
    return train(after_step=lambda step: planted and subprocess.run(["sleep", "0.01"]))  # planted: shell


@program("blocked")
def lock(planted):
    metrics = threading.Lock()

    def upload():
        with metrics:
            time.sleep(0.02)
        time.sleep(0.001)

    def report(step):
        with metrics:  # planted: lock
            report.step = step

    with background(upload, planted):
        return train(after_step=report)


@program("blocked")
def prefetch(planted):
    ready, batch = queue.Queue(2), torch.randn(BATCH, WIDTH)
    packed = np.random.default_rng(0).integers(0, 16, 400_000, dtype=np.uint8).tobytes()

    def produce():
        for _ in range(STEPS + 1):
            if planted:
                zlib.compress(packed)
            ready.put(batch)

    def batches():
        while True:
            yield ready.get()  # planted: prefetch

    threading.Thread(target=produce).start()
    return train(batches())


@program("gc")
def collect(planted):
    return train(after_step=lambda step: planted and gc.collect(), steps=20)  # planted: collect


@program("gc")
def large_heap(planted):
    index = [{"tokens": [number]} for number in range(300_000)]
    recent = []

    def remember(step):
        recent[:] = [[[] for _ in range(100)] for _ in range(600)]  # planted: large_heap

    gc.enable() if planted else gc.disable()
    times = train(after_step=remember, steps=60)
    del index
    return times


@program("gil")
def gil(planted):
    def summarize():
        return sum(number * number for number in range(100_000))  # planted: gil

    with background(summarize, planted):
        return train(steps=12 if planted else STEPS)


@program("preempted")
def busy_neighbours(planted):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    neighbours = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2 * planted)]
    try:
        return train()
    finally:
        for neighbour in neighbours:
            neighbour.kill()
            neighbour.wait()


@program("preempted")
def too_many_threads(planted):
    cores = len(os.sched_getaffinity(0))
    return train(threads=16 * cores if planted else cores)


def train_rank(rank, port, planted, results):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)

    def report(step):
        if planted and rank == 1:
            time.sleep(0.02)  # planted: slow_rank

    times = train(model=nn.parallel.DistributedDataParallel(network(128)), after_step=report)
    if rank == 0:
        results.put(times)
    dist.destroy_process_group()


@program("blocked")  # the late rank is the one explained
def slow_rank(planted):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    results = multiprocessing.SimpleQueue()
    torch.multiprocessing.start_processes(train_rank, (port, planted, results), nprocs=2, start_method="fork")
    return results.get()


@program("compile")
def graph_break(planted):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))

        def layer(self, layer, x):
            x = layer(x).relu()
            if planted:
                torch._dynamo.graph_break()  # planted: graph_break
            return x * 0.9

        def forward(self, x):
            for layer in self.layers:
                x = self.layer(layer, x)
            return x

    torch.compiler.reset()
    return train(itertools.repeat(torch.randn(8, 16)), torch.compile(Model()), steps=600)


@program("compile")
def recompile(planted):
    class Model(nn.Linear):
        def forward(self, x):  # planted: recompile
            return super().forward(x).relu()  # planted: recompile

    torch.compiler.reset()
    batches = (torch.randn(BATCH + planted * (step // 15), WIDTH) for step in itertools.count())
    return train(batches, torch.compile(Model(WIDTH, WIDTH), dynamic=False, backend="aot_eager"))


@program("compute")
def oversized_op(planted):
    class Model(nn.Sequential):
        table = torch.randn(WIDTH, 20_000)

        def forward(self, x):
            if planted:
                self.nearest = x @ self.table  # planted: oversized_op
            return super().forward(x)

    return train(model=Model(*network()))


@program("leak")
def leak(planted):
    history = []

    def remember(step):
        features = torch.ones(BATCH, 1024)  # planted: leak
        if planted:
            history.append(features)

    return train(after_step=remember)


LEAKED_BYTES = BATCH * 1024 * 4


if __name__ == "__main__":
    function, _ = PROGRAMS[sys.argv[1]]
    print(json.dumps({"before": function(False), "planted": function(True), "after": function(False)}))
