"""A joiner's copy is taken on another thread. Stand-ins have what CUDA and MPS forbid there."""

import contextlib
import threading

import pytest
import torch

from averaging.replica import randomness
from averaging.tensors import fence
from averaging.training.safepoints import Safepoints
from tests.helpers import eventually, together


class Stream:
    """An event is the work that was queued before it."""

    def __init__(self, device="cuda:0"):
        self.device, self.queued, self.awaited = device, [], []

    def record_event(self):
        return list(self.queued)

    def wait_event(self, event):
        self.awaited += event


class Pretending(torch.Tensor):
    is_cuda = is_mps = False


def pretending(**claims):
    return torch.zeros(3).as_subclass(type("Claimed", (Pretending,), claims))


@pytest.mark.parametrize(("has_ranks", "awaited"), [(True, ["step"]), (False, ["step", "all-gather"])])
def test_a_copy_waits_for_the_last_step_and_never_for_a_collective_or_the_device(monkeypatch, has_ranks, awaited):
    trainers, own = Stream(), Stream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: trainers)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", pytest.fail)
    monkeypatch.setattr(fence, "_reading_stream", lambda device: own)
    weights = [pretending(is_cuda=True)]
    safepoints = Safepoints(threading.RLock(), lambda: weights, has_ranks=has_ranks)
    trainers.queued.append("step"), safepoints.after_step(), trainers.queued.append("all-gather")
    assert safepoints.read(lambda: weights, lambda state: list(own.awaited)) == awaited


def test_on_mps_a_copy_is_taken_only_while_the_trainer_is_parked():
    weights, is_working, seen = [pretending(is_mps=True)], threading.Event(), []
    safepoints = Safepoints(threading.RLock(), lambda: weights)
    is_working.set()

    def train():
        eventually(lambda: safepoints._visits)
        threading.Event().wait(0.3)  # in which any other device would be copied
        is_working.clear(), safepoints.park()

    together(lambda job: job(), [train, lambda: safepoints.read(lambda: seen.append(is_working.is_set()), str)])
    assert seen == [False]


def test_an_optimizer_that_draws_is_told_apart_by_the_model_of_its_gpu(monkeypatch):
    import pytorch_optimizer

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"model {device.index}")
    weights, gpu = [torch.zeros(1, requires_grad=True)], torch.device("cuda:1")
    assert randomness.generator_of(pytorch_optimizer.Lion(weights), gpu) == "model 1"
    assert randomness.generator_of(torch.optim.Adam(weights), gpu) == "cuda"
