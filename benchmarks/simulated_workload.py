"""An ordinary training script for a GPU, which knows nothing of optap: simulated_workload.py MODEL [DEVICE]."""

import json
import os
import resource
import sys

import torch
from torch import nn


def perceptron():
    layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.GELU())]
    return nn.Sequential(*layers), torch.ones(1024, 512)


def convolutions():
    stages = [(nn.Conv2d(width, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for width in (3, 32, 32, 32, 32, 32)]
    return nn.Sequential(*(layer for stage in stages for layer in stage), nn.MaxPool2d(4)), torch.ones(16, 3, 32, 32)


def transformer():
    layers = [nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True) for _ in range(4)]
    return nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Linear(128, 1000)), torch.randint(1000, (8, 128))


def llama():
    """Llama 3 8B in float32, built on the host."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    return LlamaForCausalLM(LlamaConfig(**sizes, use_cache=False)), torch.randint(128256, (1, 2048))


def train(name, device="cuda"):
    model, batch = globals()[name]()
    if "WORLD_SIZE" in os.environ:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        torch.distributed.init_process_group("nccl")
        for part in (*model.model.layers, model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)  # as a GPU does unasked
    for _ in range(3):
        inputs = batch.to(device)
        with torch.autocast(device, torch.bfloat16, enabled=name == "llama"):
            loss = model(inputs, labels=inputs).loss if name == "llama" else model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    print(json.dumps({"loss": loss.item(), "host_bytes": host_bytes}))


if __name__ == "__main__":
    train(*sys.argv[1:])
