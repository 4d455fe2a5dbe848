"""A plain training loop. Peers average their parameters, Adam's second moment and BatchNorm's statistics."""

import torch
from torch import nn

import averaging

model = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
held_out = torch.linspace(-2, 2, 256).view(4, 64).T.sin()


def loss_on(inputs: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(inputs), inputs.abs().sum(1, keepdim=True))


with averaging.attach(optimizer, run="plain", strategy=averaging.LocalSGD(every=20), model=model, min_peers=2) as swarm:
    for _ in range(400):
        inputs = torch.randn(32, 4)
        loss = loss_on(inputs)
        optimizer.zero_grad()
        loss.backward()
        swarm.record(samples=len(inputs), loss=loss)
        optimizer.step()
    swarm.flush()

model.eval()
untrained = held_out.abs().sum(1).square().mean()  # the loss of a model that answers 0
print(f"loss {untrained:.3f} -> {loss_on(held_out):.3f}, weights {model[0].weight.sum().item()}")
