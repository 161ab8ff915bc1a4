"""Times training steps of GPT-2, in turn with and without a recording. Prints one line of JSON.

Both sides run in one process, since two processes differ by more than the effect.
"""

import json
import sys
import time

import psutil
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import optap

# The narrow model runs the same ops on almost no data, so that what the probe adds to a step stands out.
SIZES = {"small": ({}, 256), "narrow": ({"n_embd": 12, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}, 4)}


def main(size, rounds, steps):
    settings, length = SIZES[size]
    model = GPT2LMHeadModel(GPT2Config(**settings))
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(model.config.vocab_size, (1, length))
    if size == "narrow":
        torch.set_num_threads(1)

    def step_s(count):
        began = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        return (time.perf_counter() - began) / count

    step_s(2)
    results, before = [], step_s(steps)
    for _ in range(rounds):
        with optap.profile() as session:
            step_s(warm_up := (steps + 1) // 2)  # the first rows and the first commit load more code
            cpu_before = recorder_cpu_s()
            recorded = step_s(steps)
            recorder = (recorder_cpu_s() - cpu_before) / steps
        if session.integrity.dropped:
            sys.exit("records were dropped")
        after = step_s(steps)
        results.append({"bare": (before + after) / 2, "recorded": recorded, "recorder": recorder})
        before = after
    print(json.dumps({"rounds": results, "ops": len(session.ops) // (warm_up + steps)}))


def recorder_cpu_s():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
