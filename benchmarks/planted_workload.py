"""Small programs with one planted cause each: python planted_workload.py NAME...

Each takes `planted`, which is true and false in turns, and runs in a process of its own. The comment `# planted: NAME`
marks the lines that an explanation may name. Most causes add 20 to 40 ms to a step of about 5 ms, and `small_share`,
`short_steps` and `graph_break` add far less.
"""

import asyncio
import copy
import gc
import itertools
import json
import logging
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch._dynamo  # which every optimizer imports: once, and not in each program
import torch.distributed as dist
from planted_turns import Turns
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm

BATCH, WIDTH = 64, 512
PROGRAMS = {}


def program(cause, **turns):
    def register(function):
        PROGRAMS[function.__name__] = function, cause, turns
        return function

    return register


def network(width=WIDTH):
    return nn.Sequential(nn.Linear(WIDTH, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


def train(planted, batches=None, model=None, after_step=None):
    model = network() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    batches = itertools.repeat(torch.randn(BATCH, WIDTH)) if batches is None else batches
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        loss = model(batch).square().mean()  # planted: busy_neighbours too_many_threads
        loss.backward()  # planted: busy_neighbours too_many_threads slow_rank
        optimizer.step()  # planted: busy_neighbours too_many_threads
        if not planted.step():
            return
        if after_step:
            after_step(step)


def background(work, planted):
    """While the cause is planted, calls `work` again and again on another thread."""
    wanted = threading.Event()
    planted.on_switch = lambda: wanted.set() if planted else wanted.clear()

    def repeat():
        while wanted.wait():
            work()

    threading.Thread(target=repeat, daemon=True).start()


class Rows(Dataset):
    def __init__(self, planted=False):
        self.planted, self.rows = planted, torch.randn(1024, WIDTH)

    def __len__(self):
        return BATCH * 10_000

    def __getitem__(self, index):
        return self.rows[index % 1024]


class Texts(Rows):
    def __getitem__(self, index):
        if self.planted:
            self.checksum = sum(ord(letter) * 31 % 7 for letter in "some text " * 600)  # planted: getitem worker spawn
        return super().__getitem__(index)


class Remote(Rows):
    def __getitem__(self, index):
        if self.planted and index % 8 == 0:
            time.sleep(0.008)  # planted: sleep_in_worker
        return super().__getitem__(index)


class Images(Rows):
    pixels = np.random.default_rng(0).random((192, 192))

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
    train(planted, DataLoader(Texts(planted), BATCH))


@program("python", settle=4, pairs=8)
def worker(planted):
    train(planted, DataLoader(Texts(planted), BATCH, num_workers=1))


@program("python", settle=4, pairs=8)
def spawn(planted):
    train(planted, DataLoader(Texts(planted), BATCH, num_workers=1, multiprocessing_context="spawn"))


@program("blocked", settle=6, pairs=8)
def sleep_in_worker(planted):
    train(planted, DataLoader(Remote(planted), BATCH, num_workers=2))


@program("python")
def numpy_transform(planted):
    train(planted, DataLoader(Images(planted), BATCH))


@program("python")
def json_stream(planted):
    train(planted, DataLoader(Lines(planted), BATCH))


@program("python")
def collate(planted):
    def pad(rows):
        if planted:
            pad.masks = [[int(column < row) for column in range(4500)] for row in range(len(rows))]  # planted: collate
        return torch.stack(rows)

    train(planted, DataLoader(Rows(), BATCH, collate_fn=pad))


def accuracy(count):
    return sum(guess % 10 == guess % 7 for guess in range(count)) / count  # planted: callback short long_steps thread


@program("python")
def callback(planted):
    train(planted, after_step=lambda step: planted and accuracy(300_000))


@program("python", length=2, pairs=5)
def short(planted):
    train(planted, after_step=lambda step: planted and accuracy(400_000))


@program("python", length=1, pairs=4)
def long_steps(planted):
    batches = itertools.repeat(torch.randn(512, WIDTH))
    train(planted, batches, network(1024), lambda step: planted and accuracy(5_000_000))


@program("python")
def thread(planted):
    trainer = threading.Thread(target=callback, args=[planted])
    trainer.start()
    trainer.join()


@program("python")
def hook(planted):
    def histogram(gradient):
        if planted:
            values = gradient.flatten()[:70_000].tolist()  # planted: hook
            histogram.bins = [round(value * 1000, 1) for value in values]  # planted: hook

    model = network()
    model[0].weight.register_hook(histogram)
    train(planted, model=model)


@program("python")
def compress(planted):
    state = np.random.default_rng(0).integers(0, 16, 600_000, dtype=np.uint8).tobytes()
    train(planted, after_step=lambda step: planted and zlib.compress(state))  # planted: compress


@program("python")
def logs(planted):
    def report(step):
        for index in range(2000 if planted else 0):
            log.info("step %d, sample %d", step, index)  # planted: logs

    log = logging.getLogger("train")
    log.setLevel(logging.INFO)
    with tempfile.TemporaryFile("w") as file:
        log.addHandler(logging.StreamHandler(file))
        train(planted, after_step=report)


@program("python", pairs=40)
def small_share(planted):
    def report(step):
        report.best = max(index % 97 for index in range(25_000))  # planted: small_share

    train(planted, after_step=lambda step: planted and report(step))


@program("python", length=10, pairs=40)
def short_steps(planted):
    def report(step):
        report.best = max(index % 97 for index in range(25_000))  # planted: short_steps

    train(planted, model=network(32), after_step=lambda step: planted and report(step))


@program("blocked")
def sleep(planted):
    train(planted, after_step=lambda step: planted and time.sleep(0.025))  # planted: sleep


@program("blocked", length=10, pairs=8, settle=0)
def every_tenth(planted):
    def upload(step):
        if planted and step % 10 == 5:
            time.sleep(0.25)  # planted: every_tenth

    train(planted, after_step=upload)


@program("python blocked")  # how much of it waits depends on the disk
def checkpoint(planted):
    model = network()
    state = {"model": model.state_dict(), "average": torch.randn(3 << 20)}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/checkpoint.pt"
        train(planted, model=model, after_step=lambda step: planted and torch.save(state, path))  # planted: checkpoint


@program("python blocked")
def fsync(planted):
    def journal(step):
        for _ in range(60 if planted else 0):
            os.write(file.fileno(), b"loss 0.1\n")
            os.fsync(file.fileno())  # planted: fsync

    with tempfile.TemporaryFile() as file:
        train(planted, after_step=journal)


@program("blocked")
def shell(planted):
    train(planted, after_step=lambda step: planted and subprocess.run(["sleep", "0.025"]))  # planted: shell


@program("blocked")
def lock(planted):
    metrics = threading.Lock()

    def upload():
        with metrics:
            time.sleep(0.03)
        time.sleep(0.001)

    def report(step):
        with metrics:  # planted: lock
            report.step = step

    background(upload, planted)
    train(planted, after_step=report)


@program("blocked", settle=4, pairs=8)
def prefetch(planted):
    ready, batch = queue.Queue(2), torch.randn(BATCH, WIDTH)
    packed = np.random.default_rng(0).integers(0, 16, 800_000, dtype=np.uint8).tobytes()

    def produce():
        while True:
            if planted:
                zlib.compress(packed)
            ready.put(batch)

    def batches():
        while True:
            yield ready.get()  # planted: prefetch

    threading.Thread(target=produce, daemon=True).start()
    train(planted, batches())


@program("gc", length=3, pairs=4)
def collect(planted):
    train(planted, after_step=lambda step: planted and gc.collect())  # planted: collect


@program("gc", length=10, pairs=4)
def large_heap(planted):
    index = [{"tokens": [number]} for number in range(300_000)]
    recent = []

    def remember(step):
        recent[:] = [[[] for _ in range(100)] for _ in range(600)]  # planted: large_heap

    planted.on_switch = lambda: gc.enable() if planted else gc.disable()
    train(planted, after_step=remember)
    del index


@program("gil", length=3, pairs=4)
def gil(planted):
    def summarize():
        return sum(number * number for number in range(100_000))  # planted: gil

    background(summarize, planted)
    train(planted)


@program("preempted", length=10)
def busy_neighbours(planted):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    neighbours = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2)]
    planted.on_switch = lambda: [it.send_signal(signal.SIGCONT if planted else signal.SIGSTOP) for it in neighbours]
    try:
        train(planted)
    finally:
        for neighbour in neighbours:
            neighbour.kill()
            neighbour.wait()


@program("preempted")
def too_many_threads(planted):
    cores = len(os.sched_getaffinity(0))
    planted.on_switch = lambda: torch.set_num_threads(16 * cores if planted else cores)
    train(planted)


def train_rank(rank, port, planted):
    planted = Turns(**PROGRAMS["slow_rank"][2]) if rank else planted
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)

    def report(step):
        if planted and rank == 1:
            time.sleep(0.03)  # planted: slow_rank

    train(planted, model=nn.parallel.DistributedDataParallel(network(128)), after_step=report)
    dist.destroy_process_group()


@program("blocked")  # the late rank is the one explained
def slow_rank(planted):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    other = multiprocessing.get_context("fork").Process(target=train_rank, args=(1, port, planted))
    other.start()
    train_rank(0, port, planted)
    other.join()


@program("compile", length=20, pairs=40)
def graph_break(planted):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))

        def layer(self, layer, x, breaks):
            x = layer(x).relu()
            if breaks:
                torch._dynamo.graph_break()  # planted: graph_break
            return x * 0.9

        @torch.compile
        def whole(self, x):
            for layer in self.layers:
                x = self.layer(layer, x, False)
            return x

        @torch.compile
        def broken(self, x):
            for layer in self.layers:
                x = self.layer(layer, x, True)
            return x

        def forward(self, x):
            return self.broken(x) if planted else self.whole(x)

    train(planted, itertools.repeat(torch.randn(8, 16)), Model())


@program("compile", length=15, pairs=6, settle=0)
def recompile(planted):
    class Model(nn.Linear):
        def forward(self, x):  # planted: recompile
            return super().forward(x).relu()  # planted: recompile

    batches = (torch.randn(BATCH + (step // 15 if planted else 0), WIDTH) for step in itertools.count())
    train(planted, batches, torch.compile(Model(WIDTH, WIDTH), dynamic=False, backend="aot_eager"))


@program("compute")
def oversized_op(planted):
    class Model(nn.Sequential):
        table = torch.randn(WIDTH, 20_000)

        def forward(self, x):
            if planted:
                self.nearest = x @ self.table  # planted: oversized_op
            return super().forward(x)

    train(planted, model=Model(*network()))


@program("leak", length=100, pairs=1)
def leak(planted):
    history = []

    def remember(step):
        features = torch.ones(BATCH, 1024)  # planted: leak
        if planted:
            history.append(features)

    train(planted, after_step=remember)


LEAKED_BYTES = BATCH * 1024 * 4


# Programs with loops of their own, in other styles.


@program("blocked")
def feature_server(planted):
    def serve(listener):
        connection, _ = listener.accept()
        while request := connection.recv(1):
            time.sleep(0.025 * request[0])
            connection.sendall(b"features\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.get_context("fork").Process(target=serve, args=[listener], daemon=True).start()
        client = socket.create_connection(listener.getsockname())
    replies, batch = client.makefile("rb"), torch.randn(BATCH, WIDTH)

    def batches():
        while True:
            client.sendall(bytes([bool(planted)]))
            replies.readline()  # planted: feature_server
            yield batch

    train(planted, batches())


@program("blocked")
def log_handler(planted):
    class Webhook(logging.Handler):
        def emit(self, record):
            if planted:
                threading.Event().wait(0.025)  # planted: log_handler

    log = logging.getLogger("train")
    log.addHandler(Webhook())
    train(planted, after_step=lambda step: log.warning("step %d", step))


@program("python")
def progress_bar(planted):
    scores = {f"class {index}": index / 7 for index in range(6000)}
    with tempfile.TemporaryFile("w") as file:
        bar = tqdm(DataLoader(Rows(), BATCH), file=file)
        train(planted, bar, after_step=lambda step: planted and bar.set_postfix(scores))  # planted: progress_bar
        bar.close()


@program("python")
def callbacks(planted):
    class Snapshot:
        def on_train_batch_end(self, trainer):
            if planted:
                self.best = copy.deepcopy(trainer.history)  # planted: callbacks

    class Trainer:
        history, hooks = [{"loss": index / 7, "epoch": index} for index in range(12_000)], [Snapshot()]

        def call(self, name):
            for each in self.hooks:
                getattr(each, name)(self)

    train(planted, after_step=lambda step: Trainer().call("on_train_batch_end"))


@program("python", length=3, pairs=8)
def accumulation(planted):
    model, replay = network(), [(index, str(index), index / 7) for index in range(40_000)]
    optimizer = torch.optim.AdamW(model.parameters())
    for index, batch in enumerate(DataLoader(Rows(), BATCH), 1):
        model(batch).square().mean().backward()
        if planted:
            pickle.dumps(replay)  # planted: accumulation
        if index % 4 == 0:
            optimizer.step()
            if not planted.step():
                return
            optimizer.zero_grad()


@program("python")
def no_optimizer(planted):
    model = network().eval()
    with torch.inference_mode(), tempfile.TemporaryFile("w") as file:
        for batch in DataLoader(Rows(), BATCH):
            scores = model(batch).tolist()
            if planted:
                json.dump(scores * 30, file, indent=1)  # planted: no_optimizer
            if not planted.step():
                return


@program("blocked")
def futures(planted):
    def upload(step):
        list(pool.map(time.sleep, [0.005] * 8 if planted else []))  # planted: futures

    with ThreadPoolExecutor(2) as pool:
        train(planted, after_step=upload)


@program("blocked")
def event_loop(planted):
    def rewards(step):
        loop.run_until_complete(asyncio.sleep(0.025 if planted else 0))  # planted: event_loop

    loop = asyncio.new_event_loop()
    train(planted, after_step=rewards)


def run(name, results):
    function, _, turns = PROGRAMS[name]
    torch.set_num_threads(1)
    function(planted := Turns(**turns))
    results.put(planted.times())


if __name__ == "__main__":
    forking, times = multiprocessing.get_context("fork"), {}
    for each in sys.argv[1:]:
        process = forking.Process(target=run, args=(each, results := forking.SimpleQueue()))
        process.start()
        process.join()
        times[each] = sys.exit(f"{each} failed") if process.exitcode else results.get()
    print(json.dumps(times))
