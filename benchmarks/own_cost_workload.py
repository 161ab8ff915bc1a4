"""Runs blocks in turns with and without the PyTorch probe. Prints the CPU time that it adds to one, as JSON."""

import ctypes
import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
from paused_workload import probe
from torch_workload import tiny, transformer  # noqa: F401

_TURN_S = 0.05


def convolutions():
    layers = [each for _ in range(4) for each in (torch.nn.Conv2d(4, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU())]
    model, images = torch.nn.Sequential(*layers), torch.ones(2, 4, 12, 12)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def block():
        optimizer.zero_grad()
        model(images).sum().backward()
        optimizer.step()

    return block


def inference():
    model, inputs = torch.nn.LSTMCell(16, 16), torch.ones(1, 16)

    @torch.no_grad()
    def block():
        state = None
        for _ in range(20):
            state = model(inputs, state)
            state[0][0, -1].item()

    return block


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_embd=24, n_layer=2, vocab_size=64, bos_token_id=0, eos_token_id=0))
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(64, (1, 8))

    def block():
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return block


def site_finder():
    if os.environ["OPTAP_STACKS"] != "1":
        return None
    library = next(word for word in Path("/proc/self/maps").read_text().split() if "liboptap-frames" in word)
    return ctypes.cast(ctypes.CDLL(library).optap_find_site, ctypes.c_void_p)


def main(name, seconds):
    torch.set_num_threads(1)
    block, finder, recorded = globals()[name](), site_finder(), 0

    def block_ns(with_probe):
        """Leaves out the first half of a turn, in which the probe learns the tensors anew."""
        nonlocal recorded
        probe().optap_torch_start(
            os.environ["OPTAP_SHAPES"] == "1", finder
        ) if with_probe else probe().optap_torch_stop()
        times, end = [], time.thread_time() + _TURN_S
        while time.thread_time() < end:
            began = time.thread_time_ns()
            block()
            times.append(time.thread_time_ns() - began)
        recorded += len(times) * with_probe
        return statistics.fmean(times[len(times) // 2 :])

    turns = [(block_ns(True), block_ns(False)) for _ in range(int(float(seconds) / _TURN_S / 2))]
    bare_ns = statistics.fmean(without for _, without in turns)
    added = statistics.median(each / without - 1 for each, without in turns)
    print(json.dumps({"bare_ns": bare_ns, "added_ns": added * bare_ns, "blocks": recorded}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
