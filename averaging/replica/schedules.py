"""The schedulers of one peer, moved together."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from averaging.replica.schedule import Schedule

_SEVERAL = "several"

Arguments = list[dict[str, Any]]  # for each scheduler


class Schedules:
    """It has the methods of `Schedule`.

    :ivar on_call: surrounds each call that changes them, so that other ranks can be told to `call` it too.
    """

    def __init__(self, schedulers: Sequence[Any]) -> None:
        self.on_call: Callable[[str, Arguments], contextlib.AbstractContextManager[None]]
        self.on_call = lambda name, arguments: contextlib.nullcontext()
        self._schedules = [Schedule(each) for each in schedulers or [None]]

    @property
    def epochs(self) -> int:
        counts = [getattr(each.scheduler, "last_epoch", 0) for each in self._schedules]
        return max(each if type(each) is int else 0 for each in counts)

    def follow(self, lock: contextlib.AbstractContextManager[Any], *, drives: bool) -> None:
        for each in self._schedules:
            each.follow(lock, drives=drives)

    def close(self) -> None:
        for each in self._schedules:
            each.close()

    def before_step(self) -> None:
        self._call_all("before_step")

    def after_step(self, *, has_stepped: bool, had_round: bool) -> None:
        self._call_all("after_step", has_stepped=has_stepped, had_round=had_round)

    def after_idle_step(self) -> None:
        self._call_all("after_idle_step")

    def skip(self, steps: int) -> None:
        self._call_all("skip", steps=steps)

    def entries(self) -> dict[str, Any]:
        first, *rest = (each.entries() for each in self._schedules)
        return {"scheduler": [first, *rest], "pace": _SEVERAL} if rest else first

    def load(self, entries: Mapping[str, Any]) -> None:
        self.call("load", [{"entries": each} for each in self._split(entries)])

    def resume(self, entries: Mapping[str, Any]) -> None:
        self.call("resume", [{"entries": each} for each in self._split(entries)])

    def call(self, name: str, arguments: Arguments) -> None:
        with self.on_call(name, arguments):
            for schedule, own in zip(self._schedules, arguments, strict=True):
                getattr(schedule, name)(**own)

    def _call_all(self, name: str, **arguments: int) -> None:
        self.call(name, [arguments] * len(self._schedules))

    def _split(self, entries: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        if entries["scheduler"] is None or self._schedules[0].scheduler is None:
            return [{"scheduler": None}] * len(self._schedules)
        own = {"scheduler": entries["scheduler"], "pace": entries.get("pace")}
        parts: list[Mapping[str, Any]] = entries["scheduler"] if own["pace"] == _SEVERAL else [own]
        if len(parts) != len(self._schedules):
            raise ValueError(f"it has {len(parts)} scheduler(s), and this peer has {len(self._schedules)}")
        return parts
