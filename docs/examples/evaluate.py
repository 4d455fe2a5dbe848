"""Scores the run of "Running a public swarm" on held-out data, and adds that curve to its dashboard.

peermean launch --key-file organiser.key --join ADDRESS evaluate.py
"""

import torch

import averaging

model = torch.nn.Linear(8, 1).eval()
inputs = torch.randn(4096, 8, generator=torch.Generator().manual_seed(1234))  # which no trainer draws
targets = inputs.sum(1, keepdim=True)

with averaging.follow(model, run="my-run") as follower, torch.no_grad():
    for step in follower:  # until the run has finished or is stopped
        loss = (model(inputs) - targets).square().mean()
        follower.record(held_out_loss=loss)
        print(f"step {step}: held-out loss {loss:.6g}")
