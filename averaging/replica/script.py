"""Tells what the script sets from what training has made of it, so that an edit survives the loading of a state."""

import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from averaging.replica import param_groups
from averaging.replica.replica import Replica
from averaging.replica.schedule import joined, parts_of
from averaging.replica.source import steps_taken
from averaging.transfer.state import State

logger = logging.getLogger(__name__)

_SETTINGS = ("lr", "weight_decay", "betas", "momentum", "eps")  # other options may be counters
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "betas", "momentum", "max_momentum", "base_momentum")

Entries = dict[str, Any]


class Edits(NamedTuple):
    own: Entries
    keys: set[str]  # of the groups
    ratios: list[float]  # of each group's new rate to its old one
    schedulers: list[Entries]  # the entries of each that have changed
    is_rescheduled: bool


class Script:
    """The options and schedulers as they were before any step. Its methods run on the training thread.

    :ivar entries: those that the state has been trained under, which a saved state holds.
    :param insists: take no settings from other peers at all.
    """

    def __init__(self, replica: Replica, *, insists: bool) -> None:
        self._replica = replica
        self._insists = insists
        self._is_overridden = False
        self.entries: Entries | None = None
        self.note()

    def note(self) -> None:
        """A restored optimizer or scheduler no longer shows what the script has set."""
        replica = self._replica
        own = {"groups": param_groups.options_of(replica.optimizer), **replica.schedule.entries()}
        self._own = self.entries = None if steps_taken(replica.optimizer) or replica.schedule.epochs else own

    @property
    def knows_its_settings(self) -> bool:
        return self._own is not None

    def adapted(self, state: State, *, is_return: bool) -> State:
        """Return it with our schedulers in the place of others. With `is_return`, no live run has it."""
        if not (self._own and (is_return or self._insists) and self._replica.schedule.can_replay):
            return state
        ours, theirs = parts_of(self._own), parts_of(state.schedule)
        if not (ours and theirs) or _kinds(ours) == _kinds(theirs) or not all(_kinds(theirs)):
            return state
        epochs, pace = theirs[0]["scheduler"].get("last_epoch", 0), theirs[0]["pace"]
        parts = [
            {"scheduler": each["scheduler"] | {"last_epoch": epochs}, "pace": pace | {"kind": each["pace"]["kind"]}}
            for each in ours
        ]
        return replace(state, schedule=joined(parts))

    def edits_to(self, state: State, *, is_return: bool) -> Edits | None:
        """Return what the script has changed, or None if the state's settings hold. It raises for a malformed state."""
        if not ((own := self._own) and (is_return or self._insists)):
            return None
        saved = state.script or self._guessed(own, state)
        pairs = list(zip(own["groups"], saved["groups"], strict=False))
        keys = {key for new, old in pairs for key in new.keys() & old.keys() if _differ(new[key], old[key])}
        ours, theirs = parts_of(own), parts_of(saved)
        schedulers = [
            {key: each for key, each in new.items() if _differ(each, old.get(key, each))}
            for new, old in zip(_states(ours), _states(theirs), strict=False)
        ]
        ratios = [float(new["lr"]) / float(old["lr"]) if "lr" in new and old.get("lr") else 1.0 for new, old in pairs]
        is_rescheduled = _kinds(ours) != _kinds(theirs) or any(schedulers)
        return Edits(own, keys, ratios, schedulers, is_rescheduled)

    def on_loaded(self, state: State, edits: Edits | None, *, is_return: bool) -> None:
        """Have the edits take effect, or else go on under the run's settings."""
        if edits:
            self._take(edits, is_guess=state.script is None)
            if parts_of(edits.own) and not parts_of(state.schedule):
                self._replica.schedule.skip(state.progress.steps)
        elif state.script and _differ(self._own, state.script):
            self._own = None
        self.entries = edits.own if edits else state.script
        self._is_overridden = not is_return

    def on_replayed(self) -> None:
        self._is_overridden = True

    def enforce(self) -> None:
        """Undo what a donor's loop has done to the settings, if this peer insists on its own."""
        if self._insists and self._is_overridden and (own := self._own):
            schedule = self._replica.schedule
            if schedule.can_replay:
                self._restart(own, _SETTINGS)
            else:  # a plateau can only have lowered it
                self._set(own, ("weight_decay", "eps"))
                for group, first in zip(self._groups(), own["groups"], strict=False):
                    if "lr" in first:
                        param_groups.set_option(group, "lr", min(float(group["lr"]), float(first["lr"])))
        self._is_overridden = False

    def _take(self, edits: Edits, *, is_guess: bool) -> None:
        own, schedule = edits.own, self._replica.schedule
        if edits.keys or edits.is_rescheduled:
            changes = [*sorted(edits.keys), *(["schedule"] if edits.is_rescheduled else [])]
            logger.warning("The script differs from the saved state, so the script's holds for: %s", ", ".join(changes))
        if not schedule.schedulers:
            return self._set(own, {*edits.keys, *(_SCHEDULED if edits.is_rescheduled else ())})
        self._set(own, edits.keys - {"lr"})
        if schedule.can_replay and (is_guess or edits.is_rescheduled or edits.keys.intersection(_SCHEDULED)):
            self._restart(own, ())
        elif edits.keys or edits.is_rescheduled:
            for group, ratio in zip(self._groups(), edits.ratios, strict=False):
                param_groups.set_option(group, "lr", float(group["lr"]) * ratio)
            live = parts_of(schedule.entries())
            for state, changed in zip(_states(live), edits.schedulers, strict=False):
                state.update(changed)
            schedule.load(joined(live))

    def _restart(self, own: Entries, keys: tuple[str, ...]) -> None:
        self._set(own, {*keys, *_SCHEDULED})
        self._replica.schedule.replay(own)

    def _set(self, own: Entries, keys: Collection[str]) -> None:
        options = [{key: each for key, each in group.items() if key in keys} for group in own["groups"]]
        param_groups.set_options(self._replica.optimizer, options)

    def _groups(self) -> list[dict[str, Any]]:
        return self._replica.optimizer.param_groups

    @staticmethod
    def _guessed(own: Entries, state: State) -> Entries:
        """For a state that does not say: what no scheduler has moved is as its script had it."""
        is_scheduled = bool(parts_of(own) or parts_of(state.schedule))
        keys = {"initial_lr", *_SETTINGS}.difference(("lr", "betas", "momentum") if is_scheduled else ())
        return own | {"groups": [{key: each[key] for key in keys & each.keys()} for each in state.optimizer.groups]}


def _states(parts: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [each["scheduler"] for each in parts]


def _kinds(parts: list[Mapping[str, Any]]) -> list[str]:
    return [(each["pace"] or {}).get("kind", "") for each in parts]


def _differ(one: Any, other: Any) -> bool:
    """An entry that only one has comes from another release of torch."""
    one, other = (each.tolist() if isinstance(each, torch.Tensor) else each for each in (one, other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        is_keyed_by_value = one.keys() != other.keys() and not all(isinstance(key, str) for key in [*one, *other])
        return is_keyed_by_value or any(_differ(one[key], other[key]) for key in one.keys() & other.keys())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) != len(other) or any(map(_differ, one, other))
    return bool(one != other)
