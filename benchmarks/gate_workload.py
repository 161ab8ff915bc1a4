"""Trains a small transformer on the CPU. `python` and `ops` make each step 10% longer, outside ops or in them.

With `paced`, each step waits until a fixed time has passed, as for a device, so the machine's speed hardly counts.
"""

import json
import sys
import time

import torch
from torch import nn

SLOWDOWN, PACE_S = 0.1, 0.04

regression, is_paced = sys.argv[1], sys.argv[2] == "paced"
torch.set_num_threads(1)
torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2)]
model = nn.Sequential(nn.Embedding(512, 64), *layers, nn.Linear(64, 512))
optimizer = torch.optim.AdamW(model.parameters())
tokens, spare = torch.randint(512, (8, 32)), torch.randn(128, 128)
for _ in range(30 if is_paced else 100):
    began = time.perf_counter()
    optimizer.zero_grad()
    with torch.profiler.record_function("forward"):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    with torch.profiler.record_function("backward"):
        loss.backward()
    optimizer.step()
    if is_paced:
        time.sleep(max(0, began + PACE_S - time.perf_counter()))
    until = began + (1 + SLOWDOWN) * (time.perf_counter() - began)
    while regression != "none" and time.perf_counter() < until:
        if regression == "ops":
            spare @ spare
print(json.dumps({"loss": loss.item()}))
