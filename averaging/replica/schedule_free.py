"""Schedule-free optimizers, which keep a second sequence of weights and swap a blend of the two in for evaluation."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from averaging.replica.joint import members_of


def iterates_of(optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
    """Return the names in its state of weights that must be averaged with the parameters."""
    return ("z",) if _schedule_free(optimizer) else ()


@contextlib.contextmanager
def training_mode(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Rounds work on the weights that are trained, also if the script has called `optimizer.eval()`."""
    evaluating = [each for each in _schedule_free(optimizer) if not _is_training(each)]
    for each in evaluating:
        each.train()
    try:
        yield
    finally:
        for each in evaluating:
            each.eval()


def _schedule_free(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [each for each in members_of(optimizer) if hasattr(each, "train") and hasattr(each, "eval")]


def _is_training(optimizer: Any) -> bool:
    return bool(optimizer.param_groups[0].get("train_mode", getattr(optimizer, "train_mode", True)))
