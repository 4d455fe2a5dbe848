"""Sharpness-aware minimization. Each peer ascends on its own batch, and only the second gradient is averaged."""

import torch
from pytorch_optimizer import SAM
from torch import nn

import averaging

model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = SAM(model.parameters(), torch.optim.SGD, rho=0.05, lr=0.1, momentum=0.9)
losses = []

with averaging.attach(optimizer, run="sam", strategy=averaging.SyncGradients(), model=model, min_peers=2) as swarm:
    while swarm.steps < 100:
        inputs = torch.randn(32, 4)
        labels = (inputs[:, 0] * inputs[:, 1] > 0).long()

        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.first_step(zero_grad=True)

        nn.functional.cross_entropy(model(inputs), labels).backward()
        swarm.record(samples=len(inputs), loss=loss)
        optimizer.second_step(zero_grad=True)
        losses.append(swarm.last_round.metrics["loss"])
    swarm.flush()

print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, weights {model[0].weight.sum().item()}")
