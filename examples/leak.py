"""A training loop with a leak, which ends by asking for more memory than there is. See docs/find-a-leak.md."""

import torch
from torch import nn

torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10))
optimizer = torch.optim.Adam(model.parameters())
held_out = torch.randn(256, 256), torch.randint(10, (256,))

history = []
for _ in range(100):
    inputs, labels = torch.randn(64, 256), torch.randint(10, (64,))
    loss = nn.functional.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    held_out_loss = nn.functional.cross_entropy(model(held_out[0]), held_out[1])
    history.append(held_out_loss)  # with its graph, and so the activations that the graph has saved

weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()] * 32)
try:
    covariance = torch.outer(weights, weights)
except RuntimeError:
    print("skipping the covariance")
