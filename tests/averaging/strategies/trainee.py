import io

import pytest
import torch

from averaging import DiLoCo, LocalSGD, SyncGradients
from tests.helpers import all_same, random, small_model, together, wait_for_links

STRATEGIES = [
    SyncGradients(),
    SyncGradients(target_batch_size=12),
    LocalSGD(2),
    DiLoCo(2),
    DiLoCo(4, fragments=2, delay=1),
]
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=["sync", "target", "local", "diloco", "streaming"])


def finish(trainees, steps):
    together(lambda each: (each.train(steps), each.handle.flush()), trainees)


def adam(parameters):
    return torch.optim.Adam(parameters, 0.02)


def momentum_sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9)


def decaying(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)


def batch(rank, step, size=4):
    return random(size, 6, seed=1000 * rank + step).double()


class Trainee:
    """A model in float64, so that a reference matches it closely, with or without an attachment."""

    def __init__(self, rank=0, *, seed=0, optimizer=adam, scheduler=None, model=small_model):
        self.rank, self.model, self.handle = rank, model(seed).double(), None
        self.optimizer = optimizer(self.model.parameters())
        self.scheduler = scheduler and scheduler(self.optimizer)

    def attach(self, run, strategy, **options):
        self.handle = run.attach(self.optimizer, strategy, model=self.model, scheduler=self.scheduler, **options)
        return self

    @property
    def weights(self):
        return list(self.model.parameters())

    def loss(self, inputs):
        return (self.model(inputs) - inputs[:, :3].sin()).square().mean()

    def step(self, inputs):
        self.optimizer.zero_grad()
        loss = self.loss(inputs)
        loss.backward()
        if self.handle:
            self.handle.record(samples=len(inputs), loss=loss)
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        return loss.item()

    def train(self, steps, size=4):
        for step in steps:
            self.step(batch(self.rank, step, size))


def team(run, strategy, size, *, options=None, **details):
    options = {"min_peers": size, "min_matchmaking_time": 0.5, **(options or {})}
    trainees = [Trainee(rank, **details).attach(run, strategy, **options) for rank in range(size)]
    wait_for_links([each.handle for each in trainees])
    return trainees


def assert_one_model(trainees, reference=None):
    assert all_same(each.weights for each in trainees)
    if reference:
        torch.testing.assert_close(trainees[0].weights, reference.weights, rtol=1e-9, atol=1e-9)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
