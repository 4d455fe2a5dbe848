"""A head that stays frozen at first, and a teacher that is a moving average of the student."""

import copy

import torch
from torch import nn

import averaging

student = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
teacher = copy.deepcopy(student).requires_grad_(False)
head = student[2].requires_grad_(False)
optimizer = torch.optim.AdamW(student.parameters(), lr=0.02)
both = nn.ModuleDict({"student": student, "teacher": teacher})  # so that a late peer receives the teacher too
losses = []

with averaging.attach(optimizer, run="ema", strategy=averaging.SyncGradients(), model=both, min_peers=2) as swarm:
    while swarm.steps < 100:
        head.requires_grad_(swarm.steps >= 30)
        labelled = torch.randn(32, 4)
        unlabelled = torch.randn(32, 4)
        loss = nn.functional.mse_loss(student(labelled), labelled.sum(1, keepdim=True))
        consistency = nn.functional.mse_loss(student(unlabelled), teacher(unlabelled))
        optimizer.zero_grad()
        (loss + 0.1 * consistency).backward()
        swarm.record(samples=len(labelled), loss=loss)
        optimizer.step()
        losses.append(swarm.last_round.metrics["loss"])

        # The students are identical, so the teachers are too, with no traffic.
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.1)
    swarm.flush()

print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, weights {teacher[0].weight.sum().item()}")
