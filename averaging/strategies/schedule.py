"""Keeps the learning rate the same on every peer that takes a synchronous step."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from averaging.collective.cards import Card
from averaging.collective.replica import Replica

logger = logging.getLogger(__name__)

_SCHEDULED = ("lr", "betas", "momentum")


class SwarmSchedule:
    """Steps the scheduler once for each swarm step, and undoes what the training loop does to it in between."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.saved: dict[str, Any] = {}
        self._previous: dict[str, Any] = {}
        self._left_at: object = None
        self._loop_steps_it = False

    @staticmethod
    def can_drive(scheduler: object) -> bool:
        return hasattr(scheduler, "step") and not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)

    def save(self) -> None:
        groups = self._replica.optimizer.param_groups
        values = [{key: _plain(group[key]) for key in _SCHEDULED if key in group} for group in groups]
        self.saved = {"scheduler": self._replica.scheduler_state(), "groups": values}

    def restore(self) -> None:
        self._loop_steps_it |= self._left_at not in (None, getattr(self._replica.scheduler, "last_epoch", None))
        self._left_at = None
        if self.saved:
            self._load(self.saved)
        else:
            self.save()

    def hand_back(self) -> None:
        """Leave the scheduler where the loop's own call brings it up to date, and not past the schedule's end."""
        if self._loop_steps_it and self._previous:
            self._load(self._previous)
        self._left_at = getattr(self._replica.scheduler, "last_epoch", None)

    def replace(self, saved: dict[str, Any]) -> None:
        self.saved = saved
        self._previous = {}
        self._left_at = None
        self.restore()

    def _load(self, saved: dict[str, Any]) -> None:
        self._replica.load_scheduler(saved["scheduler"])
        for group, values in zip(self._replica.optimizer.param_groups, saved["groups"], strict=False):
            for key in _SCHEDULED:
                if key in values:
                    _set(group, key, values[key])

    def advance(self) -> None:
        self._previous = self.saved
        self._replica.scheduler.step()
        self.save()


class SharedRates:
    """For the length of one step, uses the learning rates of the member that has been in the run the longest."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._own: tuple[float, ...] = ()
        self._has_warned = False

    def current(self) -> tuple[float, ...]:
        return tuple(abs(float(group.get("lr") or 0)) for group in self._replica.optimizer.param_groups)

    def adopt(self, cards: Mapping[str, Card], me: str) -> None:
        senior = max(cards, key=lambda peer: (not cards[peer].is_flushing, cards[peer].seniority, peer))
        theirs = cards[senior].learning_rates
        own = self.current()
        if theirs != own and len(theirs) == len(own):
            if not (self._has_warned or cards[me].is_flushing):
                self._has_warned = True
                logger.warning("This peer's learning rate is %s, but it steps with the swarm's, %s", own[0], theirs[0])
            self._own = own
            self._write(theirs)

    def restore(self) -> None:
        own, self._own = self._own, ()
        self._write(own)

    def _write(self, rates: tuple[float, ...]) -> None:
        for group, rate in zip(self._replica.optimizer.param_groups, rates, strict=False):
            if group.get("lr") is not None:
                _set(group, "lr", rate)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):
        group[key].fill_(value)
    else:
        group[key] = value
