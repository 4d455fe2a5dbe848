"""Peers train on their own, and average their parameters in the background."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from averaging import arguments
from averaging.collective.meeting import Meeting, Outcome, patience
from averaging.collective.member import Member
from averaging.collective.tally import Tally
from averaging.errors import AveragingError
from averaging.strategies.base import Running, Strategy, counts_in
from averaging.training.source import Selection


@dataclass(frozen=True)
class LocalSGD(Strategy):
    """Starts a round of parameter averaging every few steps. Training goes on while it runs.

    :param every: the optimizer steps from one round to the next.
    :param statistics: names in the optimizer's state to average too. The default is `exp_avg_sq`, if there is one.
    :param statistics_every: average those only this often, in steps. It must be a multiple of `every`.
    :param max_delay: wait for a round that is still running this many steps after its start. It keeps peers abreast.
    """

    every: int
    statistics: Sequence[str] | None = None
    statistics_every: int | None = None
    max_delay: int | None = None

    def __post_init__(self) -> None:
        every = arguments.count(self.every, "every")
        period = every if self.statistics_every is None else arguments.count(self.statistics_every, "statistics_every")
        if period % every:
            raise ValueError(f"statistics_every ({period}) must be a multiple of every ({every})")
        object.__setattr__(self, "every", every)
        object.__setattr__(self, "statistics_every", period)
        if self.max_delay is not None:
            object.__setattr__(self, "max_delay", arguments.count(self.max_delay, "max_delay", least=0))
        if self.statistics is not None:
            object.__setattr__(self, "statistics", arguments.names(self.statistics))

    def _start(self, member: Member, timeout: float | None) -> Running:
        return _Running(self, member, timeout)


class _Running(Running):
    needs_one_group = False

    def __init__(self, strategy: LocalSGD, member: Member, timeout: float | None) -> None:
        super().__init__(strategy, member, timeout)
        self._every = strategy.every
        self._rounds_per_statistics = (strategy.statistics_every or 0) // strategy.every
        names = ("exp_avg_sq",) if strategy.statistics is None else tuple(strategy.statistics)
        self.replica.selection = Selection(True, False, names, statistics_may_be_absent=strategy.statistics is None)
        self._countdown = self._every
        self._max_delay = strategy.max_delay
        self._meeting: Meeting | None = None
        self._sent = Tally()

    def before_step(self, batch: Tally, seconds: float) -> None:
        self.tally += batch
        self.member.post(period=seconds * self._every)

    def before_local_step(self, batch: Tally) -> None:
        self.tally += batch

    def after_step(self) -> None:
        self.member.steps += 1
        self._countdown -= 1
        self.member.safepoints.after_step()
        if self._meeting and (self._meeting.is_done() or self._is_overdue()):
            self._finish()
        if self._meeting is None:
            self.member.catch_up()
            if self._countdown <= 0:
                self._meeting = self._meet()
                if self._is_overdue() or (self.member.is_alone and self._meeting.is_done()):
                    self._finish()

    def _is_overdue(self) -> bool:
        return self._max_delay is not None and self._every - self._countdown >= self._max_delay

    def export(self) -> dict[str, Any]:
        return {"countdown": 0 if self._meeting else self._countdown}

    def validate(self, state: dict[str, Any]) -> None:
        counts_in(state, "countdown")

    def install(self, state: dict[str, Any]) -> None:
        self._countdown = min(self._every, state["countdown"])
        self._meeting = None
        self.tally = Tally()
        self._sent = Tally()

    def settle(self) -> None:
        if self._meeting:
            self._end_background_round(patience(self.member))

    def _end_background_round(self, timeout: float | None) -> None:
        if self._meeting and self._meeting.wait(timeout):
            self._finish()
        elif self._meeting:
            self._meeting, self._countdown, self._sent, self.tally = None, 0, Tally(), self._sent + self.tally

    def _finish(self) -> None:
        meeting, self._meeting = self._meeting, None
        assert meeting is not None
        try:
            if self._conclude(meeting) is None:
                self._countdown = 0
        except AveragingError as error:
            self._tolerate(error)

    def _meet(self) -> Meeting:
        is_due = (self.member.position.rounds + 1) % self._rounds_per_statistics == 0
        self.replica.selection.statistics_are_due = is_due or self.is_flushing
        self.tally = self._sent + self.tally  # from a round that did not count
        meeting = Meeting(self.member, self._card(), self.tally, self.timeout)
        self._sent, self.tally, self._countdown = self.tally, Tally(), self._every
        return meeting

    def _on_counted(self, outcome: Outcome) -> None:
        self._sent = Tally()
