"""A scheduler's state, and a schedule that follows the swarm's steps."""

import collections
import copy
from typing import Any

import torch

_SCHEDULED = ("lr", "betas", "momentum")


def scheduler_state(scheduler: Any) -> dict[str, Any] | None:
    return None if scheduler is None else copy.deepcopy(scheduler.state_dict())


def load_scheduler(scheduler: Any, state: object) -> None:
    if scheduler is not None and state is not None:
        scheduler.load_state_dict(_shaped_like(scheduler.state_dict(), state))


def set_option(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):
        group[key].fill_(value)
    else:
        group[key] = value


class SwarmSchedule:
    """Steps the scheduler once for each swarm step, and undoes what the training loop does to it in between."""

    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
        self._optimizer = optimizer
        self._scheduler = scheduler
        self.saved: dict[str, Any] = {}
        self._previous: dict[str, Any] = {}
        self._left_at: object = None
        self._loop_steps_it = False

    @staticmethod
    def can_drive(scheduler: object) -> bool:
        return hasattr(scheduler, "step") and not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)

    def save(self) -> None:
        groups = self._optimizer.param_groups
        values = [{key: _plain(group[key]) for key in _SCHEDULED if key in group} for group in groups]
        self.saved = {"scheduler": scheduler_state(self._scheduler), "groups": values}

    def restore(self) -> None:
        self._loop_steps_it |= self._left_at not in (None, getattr(self._scheduler, "last_epoch", None))
        self._left_at = None
        if self.saved:
            self._load(self.saved)
        else:
            self.save()

    def hand_back(self) -> None:
        """Leave the scheduler where the loop's own call brings it up to date, and not past the schedule's end."""
        if self._loop_steps_it and self._previous:
            self._load(self._previous)
        self._left_at = getattr(self._scheduler, "last_epoch", None)

    def replace(self, saved: dict[str, Any]) -> None:
        """It takes effect at the next `restore`. Raises ValueError if it does not fit."""
        match saved:
            case {"scheduler": dict(state), "groups": [*groups]} if all(isinstance(group, dict) for group in groups):
                _shaped_like(self._scheduler.state_dict(), state)
            case _ if saved != {}:
                raise ValueError("its learning rate schedule is malformed")
        self.saved = saved
        self._previous = {}
        self._left_at = None

    def _load(self, saved: dict[str, Any]) -> None:
        load_scheduler(self._scheduler, saved["scheduler"])
        for group, values in zip(self._optimizer.param_groups, saved["groups"], strict=False):
            for key in _SCHEDULED:
                if key in values:
                    set_option(group, key, values[key])

    def advance(self) -> None:
        self._previous = self.saved
        self._scheduler.step()
        self.save()


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _shaped_like(own: Any, theirs: Any) -> Any:
    """A scheduler copies its state into its attributes unchecked, so admit only what it already has."""
    if isinstance(own, collections.Counter):
        return collections.Counter(theirs)
    if isinstance(own, dict):
        if not isinstance(theirs, dict) or not {key for key in theirs if str(key)[0] != "_"} <= own.keys():
            raise ValueError("its scheduler is of another kind")
        return {key: _shaped_like(value, theirs.get(key, value)) for key, value in own.items()}
    if isinstance(own, list) and isinstance(theirs, list) and len(own) == len(theirs):
        return [_shaped_like(*pair) for pair in zip(own, theirs, strict=True)]
    return theirs
