"""The programs of budget.py. Each prints a line of JSON."""

import ctypes
import json
import statistics
import sys
import time
from pathlib import Path

import psutil
import torch
import torch_workload
from paused_workload import collector_cpu_s

STALL_S = 0.1


def gpt2(size):
    from gpt2_workload import SIZES
    from transformers import GPT2Config, GPT2LMHeadModel

    settings, length = SIZES[size]
    model = GPT2LMHeadModel(GPT2Config(**settings))
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(model.config.vocab_size, (1, length))

    def step():
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


def cpu_ns(step):
    began = time.process_time_ns()  # of all threads, the probe's included
    step()
    return time.process_time_ns() - began


def save_checkpoint():
    time.sleep(STALL_S)


def train(name, warm_up, steps, slow_step=-1):
    if name != "small":
        torch.set_num_threads(1)
    step, times = torch_workload.transformer() if name == "transformer" else gpt2(name), []
    for number in range(warm_up + steps):
        if number == warm_up:
            began, own_s = time.monotonic(), collector_cpu_s()
        if number == slow_step:
            save_checkpoint()
        times.append(cpu_ns(step))
    return step, {"cpu_ns": times, "wall_s": time.monotonic() - began, "own_s": collector_cpu_s() - own_s}


def against_no_probe(step, pairs):
    """The ratio of a step that is only counted to one with no hook at all, and its standard error."""
    has_callbacks = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))._ZN2at12hasCallbacksEv
    has_callbacks.restype = ctypes.c_bool
    assert not has_callbacks(), "the optimizer's hook is not all that is left in an unrecorded step"
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    all_hooks, ratios = dict(hooks), []
    for pair in range(pairs):
        times = {}
        for present in (True, False)[:: 1 if pair % 2 else -1]:
            hooks.update(all_hooks) if present else hooks.clear()
            times[present] = cpu_ns(step)
        ratios.append(times[True] / times[False])
    low, median, high = statistics.quantiles(ratios)
    return median, 0.93 * (high - low) / pairs**0.5


def hour(seconds, folder):
    """Mostly asleep, so that it can run beside other work. Says every few minutes how large things are."""
    torch.set_num_threads(1)
    model, batch = torch.nn.Linear(8, 8), torch.ones(4, 8)
    optimizer, rows, began = torch.optim.SGD(model.parameters(), 0.001), [], time.monotonic()
    processes, steps = {"program": psutil.Process(), "optap": psutil.Process().parent().children()[0]}, 0
    while len(rows) < 12:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        time.sleep(0.08)
        steps += 1
        if time.monotonic() - began > seconds * (len(rows) + 1) / 12:
            row = {"s": round(time.monotonic() - began), "steps": steps}
            row |= {name: process.memory_info().rss for name, process in processes.items()}
            row["disk"] = sum(map(size_of, Path(folder).rglob("*.*")))
            rows.append(row)
            print(row, file=sys.stderr, flush=True)
    return rows


def size_of(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:  # compaction has just merged it
        return 0


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "hour":
        result = hour(float(sys.argv[2]), sys.argv[3])
    else:
        *numbers, pairs = map(int, sys.argv[2:])
        step, result = train(sys.argv[1], *numbers)
        result["hooks"] = against_no_probe(step, pairs) if pairs else None
    print(json.dumps(result), flush=True)
