"""Every optimizer of torch and pytorch_optimizer, and every scheduler of torch, against one process."""

import random

import numpy as np
import pytest
import pytorch_optimizer
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

from averaging import LocalSGD, SyncGradients
from tests.averaging.strategies.trainee import Trainee, batch, through_a_file
from tests.conftest import Run
from tests.helpers import all_same, together

pytestmark = pytest.mark.simulated

STEPS = 8
TORCH = {
    f"torch.{name}": kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
}
OPTIMIZERS = TORCH | {
    name: kind for name, kind in pytorch_optimizer.optimizer.OPTIMIZERS.items() if kind not in TORCH.values()
}
OPTIMIZERS |= {
    name: getattr(pytorch_optimizer, name) for name in ("Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "TRAC")
}
del OPTIMIZERS["ssam"]  # a kind of SAM, whose ascent is each peer's own, and so is not that of one process
WRAPPERS = {"Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "TRAC"}
USUAL = {*TORCH, *WRAPPERS, "kron", "magma", "spam", "soap", "adafactor", "prodigy", "schedulefreeadamw"}
ARGUMENTS = {"ranger21": {"num_iterations": 100}, "bsam": {"num_data": 100}}
REFUSED = {
    "torch.LBFGS": "evaluates the loss",
    "alig": "evaluates the loss",
    "bsam": "evaluates the loss",
    "adahessian": "second derivatives",
    "sophiah": "second derivatives",
    "lomo": "never calls step",
    "adalomo": "never calls step",
    "torch.SparseAdam": "sparse gradients",
}


@pytest.fixture(autouse=True, scope="module")
def process_group():
    """Some optimizers want one, if only of themselves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


class Learner:
    def __init__(self, name):
        torch.manual_seed(0)
        has_bias = name not in ("torch.Muon", "spectralsphere")
        self.model = nn.Sequential(nn.Linear(6, 8, has_bias), nn.Tanh(), nn.Linear(8, 4, has_bias))
        parameters = list(self.model.parameters())
        if name in WRAPPERS:
            self.optimizer = OPTIMIZERS[name](torch.optim.Adam(parameters, 0.01))
        elif name in ("lomo", "adalomo", "adammini"):
            self.optimizer = OPTIMIZERS[name](self.model)
        else:
            is_muon = "use_muon" in (OPTIMIZERS[name].__doc__ or "")
            groups = [{"params": parameters[::2], "use_muon": True}, {"params": parameters[1::2], "use_muon": False}]
            self.optimizer = OPTIMIZERS[name](groups if is_muon else parameters, **ARGUMENTS.get(name, {}))
        getattr(self.optimizer, "train", lambda: None)()

    def train(self, steps, repeats=1, seed=0):
        for step in steps:
            for _ in range(repeats):
                if seed is not None:
                    torch.manual_seed(seed + step), random.seed(seed + step), np.random.seed(seed + step)
                self.optimizer.zero_grad()
                inputs = batch(0, step).float()
                (self.model(inputs) - inputs[:, :4].sin()).square().mean().backward()
                self.optimizer.step()
        return list(self.model.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_accumulates_joins_and_resumes_as_one_process_would_or_is_refused(run, name):
    strategy = SyncGradients(target_batch_size=2)
    first, joiner, resumed = (Learner(name) for _ in range(3))
    if name in REFUSED:
        with pytest.raises(TypeError, match=REFUSED[name]):
            run.attach(first.optimizer, strategy, model=first.model)
        return
    expected = Learner(name).train(range(STEPS))

    donor = run.attach(first.optimizer, strategy, model=first.model)
    first.train(range(3), repeats=2)
    saved = through_a_file(donor.state_dict())
    with run.attach(joiner.optimizer, strategy, model=joiner.model):
        donor.shutdown()
    with run.attach(resumed.optimizer, strategy, model=resumed.model, resume=saved):
        torch.testing.assert_close(resumed.train(range(3, STEPS), repeats=2), expected, rtol=0, atol=0)
    torch.testing.assert_close(joiner.train(range(3, STEPS)), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in USUAL else pytest.mark.thorough)
        for name in OPTIMIZERS
        if name not in REFUSED
    ],
)
def test_two_peers_with_the_same_batches_train_as_one_process(shared_swarm, caplog, name):
    expected = Learner(name).train(range(4))
    is_random = not all_same([expected, Learner(name).train(range(4), seed=100)])
    for strategy in (SyncGradients(), LocalSGD(2, max_delay=0)):
        learners = [Learner(name), Learner(name)]
        with Run(shared_swarm.nodes) as run:
            for each in learners:
                run.attach(each.optimizer, strategy, model=each.model, min_peers=2, target_group_size=2)
            weights = together(lambda each: each.train(range(4), seed=None), learners)
        assert all_same(weights if is_random else [expected, *weights])
    assert "drifted" not in caplog.text


class HandOver(schedules.LRScheduler):
    """A warm-up that holds the scheduler that follows it, and a function."""

    def __init__(self, optimizer):
        self.after = schedules.ExponentialLR(optimizer, 0.5)
        self.ramp = lambda step: (step + 1) / 3
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.ramp(self.last_epoch) for rate in self.base_lrs]

    def step(self):
        super().step() if self.last_epoch < 2 else self.after.step()


SCHEDULERS = {
    schedules.LambdaLR: lambda each: [lambda step: 0.8**step],
    schedules.MultiplicativeLR: lambda each: [lambda step: 0.8],
    schedules.StepLR: lambda each: [2, 0.5],
    schedules.MultiStepLR: lambda each: [[2, 5], 0.5],
    schedules.ConstantLR: lambda each: [0.5, 5],
    schedules.LinearLR: lambda each: [0.2, 1, 6],
    schedules.ExponentialLR: lambda each: [0.8],
    schedules.PolynomialLR: lambda each: [STEPS, 2],
    schedules.CosineAnnealingLR: lambda each: [STEPS],
    schedules.CosineAnnealingWarmRestarts: lambda each: [2, 2],
    schedules.CyclicLR: lambda each: [0.001, 0.05, 3],
    schedules.OneCycleLR: lambda each: [0.05, STEPS],
    schedules.SequentialLR: lambda each: [[schedules.LinearLR(each), schedules.OneCycleLR(each, 0.05, 6)], [2]],
    torch.optim.swa_utils.SWALR: lambda each: [0.001, 5],
    HandOver: lambda each: [],
}
MAKERS = {kind.__name__: lambda each, kind=kind: kind(each, *SCHEDULERS[kind](each)) for kind in SCHEDULERS}
MAKERS["ChainedScheduler"] = lambda each: schedules.ChainedScheduler(
    [MAKERS["OneCycleLR"](each), MAKERS["StepLR"](each)]
)


def test_the_sweep_has_every_scheduler():
    assert set(schedules.__all__) - MAKERS.keys() == {"LRScheduler", "ReduceLROnPlateau"}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", MAKERS)
def test_a_scheduler_follows_swarm_steps_on_a_first_peer_and_a_joiner(run, name):
    reference, first, joiner = (Trainee(scheduler=MAKERS[name]) for _ in range(3))
    reference.train(range(STEPS))
    strategy = SyncGradients(target_batch_size=8)
    first.attach(run, strategy).train([0, 0, 1, 1, 2, 2, 3])
    joiner.attach(run, strategy)
    first.handle.shutdown()
    joiner.train(sorted([*range(3, STEPS)] * 2))
    torch.testing.assert_close(joiner.weights, reference.weights, rtol=1e-12, atol=1e-12)
    assert joiner.optimizer.param_groups[0]["lr"] == reference.optimizer.param_groups[0]["lr"]


def test_a_plateau_scheduler_stays_the_loop_s(run):
    trainee, reference = Trainee(), Trainee()
    plateaus = [schedules.ReduceLROnPlateau(each.optimizer, patience=1) for each in (trainee, reference)]
    run.attach(trainee.optimizer, SyncGradients(target_batch_size=2), scheduler=plateaus[0])
    for step in range(STEPS):
        trainee.train([step, step]), reference.train([step])
        [each.step(1.0) for each in plateaus]
    torch.testing.assert_close(trainee.weights, reference.weights, rtol=1e-12, atol=1e-12)
    assert trainee.optimizer.param_groups[0]["lr"] < 1e-4


def test_an_optimizer_that_draws_from_numpy_draws_the_same_on_every_peer(run, caplog):
    class Noisy(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].data += np.random.random()

    weights = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    optimizers = [Noisy([each], {"lr": 1.0}) for each in weights]
    for weight, optimizer in zip(weights, optimizers, strict=True):
        weight.grad = torch.ones(1)
        run.attach(optimizer, SyncGradients(), min_peers=2)
    np.random.seed(0)
    together(lambda each: each.step(), optimizers)
    assert 0 < weights[0].item() == weights[1].item() and np.random.random() == np.random.RandomState(0).random()
