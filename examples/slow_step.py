"""Trains a classifier with two common faults, each of which a flag cures. See docs/slow-step.md.

optap run -o slow -- python examples/slow_step.py
"""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH, ROWS, WIDTH, STEPS = 16, 256, 32, 30


class Recordings(Dataset):
    def __len__(self):
        return BATCH * STEPS

    def __getitem__(self, index):
        time.sleep(0.005)  # stands in for reading a file over a network
        return torch.randn(ROWS, WIDTH), index % 10


def normalize_each_row(batch):
    return torch.stack([row / row.norm() for row in batch.flatten(0, 1)]).view_as(batch)


def normalize(batch):
    return batch / batch.norm(dim=-1, keepdim=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0, help="read the data in so many processes")
    parser.add_argument("--vectorized", action="store_true", help="normalize a whole batch at once")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(ROWS * WIDTH, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch, labels in DataLoader(Recordings(), BATCH, num_workers=options.workers):
        inputs = normalize(batch) if options.vectorized else normalize_each_row(batch)
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
