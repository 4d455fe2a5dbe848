"""Peers train on their own, and an outer optimizer steps on the mean of their changes."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from averaging import arguments
from averaging.collective.meeting import Meeting, Outcome
from averaging.collective.member import Member
from averaging.collective.tally import Tally
from averaging.errors import AveragingError
from averaging.strategies.base import Running, Strategy, counts_in
from averaging.strategies.outer import OuterOptimizer


@dataclass(frozen=True)
class DiLoCo(Strategy):
    """Every few steps, the peers' mean change since the last round drives a Nesterov step on the common weights.

    :param every: the optimizer steps between two rounds of the same parameter.
    :param outer_lr: the outer learning rate.
    :param outer_momentum: the outer momentum.
    :param fragments: split the parameters into this many parts, whose rounds are spread over the period.
    :param delay: train on for this many steps while a round runs. It is at most `every // fragments`.
    """

    every: int
    outer_lr: float = 0.7
    outer_momentum: float = 0.9
    fragments: int = 1
    delay: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", arguments.count(self.every, "every"))
        object.__setattr__(self, "outer_lr", arguments.positive(self.outer_lr, "outer_lr"))
        object.__setattr__(self, "outer_momentum", arguments.amount(self.outer_momentum, "outer_momentum"))
        object.__setattr__(self, "fragments", arguments.count(self.fragments, "fragments"))
        object.__setattr__(self, "delay", arguments.count(self.delay, "delay", least=0))
        if self.outer_momentum >= 1:
            raise ValueError(f"outer_momentum must be below 1, but it is {self.outer_momentum}")
        if self.fragments > self.every:
            raise ValueError(f"fragments ({self.fragments}) must not exceed every ({self.every})")
        if self.delay > self.every // self.fragments:
            raise ValueError(
                f"delay ({self.delay}) must not exceed every // fragments ({self.every // self.fragments}), "
                "because a round must end before the next begins"
            )

    def _start(self, member: Member, timeout: float | None) -> Running:
        return _Running(self, member, timeout)


class _Running(Running):
    def __init__(self, strategy: DiLoCo, member: Member, timeout: float | None) -> None:
        super().__init__(strategy, member, timeout)
        self._settings = strategy
        self.final_rounds = strategy.fragments
        self._outer = OuterOptimizer(self.replica, strategy.outer_lr, strategy.outer_momentum, strategy.fragments)
        self.replica.changes = self._outer
        self._fragment = 0
        self._countdown = self._gap_before(0)
        self._unsent = [Tally() for _ in range(strategy.fragments)]  # since each fragment's last round began
        self._sent = Tally()
        self._meeting: Meeting | None = None
        self._merge_in = 0

    def before_step(self, batch: Tally, seconds: float) -> None:
        self.before_local_step(batch)
        self.member.post(period=seconds * self._settings.every / self._settings.fragments)

    def before_local_step(self, batch: Tally) -> None:
        self._outer.anchor_new_parameters()
        self._unsent = [tally + batch for tally in self._unsent]

    def after_step(self) -> None:
        self.member.steps += 1
        self._countdown = self._countdown - 1
        self._merge_in = self._merge_in - 1
        self.member.safepoints.after_step()
        try:
            if self._meeting and self._merge_in <= 0:
                self._finish()
            if self._meeting is None:
                self.member.catch_up()
            if self._meeting is None and self._countdown <= 0:
                if self._settings.delay:
                    self._meeting = self._meet()
                    self._merge_in = self._settings.delay
                else:
                    self._round_that_counts()
        except AveragingError as error:
            self._tolerate(error)

    def export(self) -> dict[str, Any]:
        countdown = 0 if self._outer.is_in_round else self._countdown
        return {"fragment": self._fragment, "countdown": countdown, **self._outer.export()}

    def validate(self, state: dict[str, Any]) -> None:
        counts_in(state, "fragment", "countdown")
        self._outer.validate(state)

    def install(self, state: dict[str, Any]) -> None:
        self._outer.install(state)
        self._fragment = state["fragment"] % self._settings.fragments
        self._countdown = min(self._settings.every, state["countdown"])
        self._meeting = None
        self._sent = Tally()
        self._unsent = [Tally() for _ in self._unsent]

    def export_unsent(self) -> dict[str, Any]:
        return {
            "tallies": [dataclasses.asdict(tally) for tally in [self._sent, *self._unsent]],
            "round": self._outer.export_round() if self._meeting else None,
            "countdowns": [self._countdown, self._merge_in],
        }

    def install_unsent(self, state: dict[str, Any]) -> None:
        self._sent, *self._unsent = [Tally(**tally) for tally in state["tallies"]]
        self._countdown, self._merge_in = state["countdowns"]
        if state["round"] is not None:  # it starts again from the same snapshot
            self._outer.begin_round(self._fragment, state["round"])
            self.tally = self._sent
            self._meeting = Meeting(self.member, self._card(), self.tally, self.timeout)

    def _end_background_round(self, timeout: float | None) -> None:
        self._outer.anchor_new_parameters()
        if self._meeting and self._meeting.wait(timeout):
            self._finish()
        elif self._meeting:
            self._outer.end_round()
            self._meeting = None

    def _gap_before(self, fragment: int) -> int:
        every = self._settings.every
        count = self._settings.fragments
        return (fragment + 1) * every // count - fragment * every // count

    def _finish(self) -> None:
        meeting, self._meeting = self._meeting, None
        assert meeting is not None
        if self._conclude(meeting) is None:
            self._countdown = 0

    def _conclude(self, meeting: Meeting) -> Outcome | None:
        try:
            return super()._conclude(meeting)
        finally:
            self._outer.end_round()

    def _meet(self) -> Meeting:
        self.tally = self._sent = self._sent + self._unsent[self._fragment]  # `_sent` is from a round that failed
        self._unsent[self._fragment] = Tally()
        self._countdown = self._gap_before((self._fragment + 1) % self._settings.fragments)
        self._outer.begin_round(self._fragment)
        return Meeting(self.member, self._card(), self.tally, self.timeout)

    def _on_counted(self, outcome: Outcome) -> None:
        is_poisoned = self.member.peer_id in outcome.result.excluded
        self._outer.step(moves=bool(outcome.samples), keeps_progress=not is_poisoned)
        if not outcome.samples:  # so that a peer that missed this round knows which fragment is next
            self.member.advance(0.0, bytes.fromhex(outcome.result.digest)[:16])
        self._sent = Tally()
        self._fragment = (self._fragment + 1) % self._settings.fragments
