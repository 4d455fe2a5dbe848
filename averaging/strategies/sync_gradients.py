"""Every peer takes the same step, on the average of all gradients."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from averaging import arguments
from averaging.collective.meeting import Meeting, Outcome, patience
from averaging.collective.member import Member
from averaging.collective.tally import Tally
from averaging.strategies.base import Running, Strategy, counts_in
from averaging.strategies.gradients import Accumulator, Hidden, Scaling
from averaging.strategies.schedule import SharedRates, SwarmSchedule
from averaging.training.source import Selection

logger = logging.getLogger(__name__)

MAX_CHECK_INTERVAL = 128  # rounds between two checks for drift, once it keeps coming back
SLOWER = 1.5  # a peer that takes this many times as long is worth another batch of our own


@dataclass(frozen=True)
class SyncGradients(Strategy):
    """Each `optimizer.step()` waits for the other peers and applies the mean gradient, weighted by samples.

    :param target_batch_size: add up gradients instead, and step when the swarm has this many samples.
    :param max_grad_norm: clip the averaged gradient to this norm.
    """

    target_batch_size: float | None = None
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        for name in ("target_batch_size", "max_grad_norm"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, arguments.positive(getattr(self, name), name))

    def _start(self, member: Member, timeout: float | None) -> Running:
        if isinstance(member.replica.optimizer, torch.optim.LBFGS):
            raise TypeError("LBFGS evaluates the loss several times a step, which SyncGradients cannot follow")
        return _Running(self, member, timeout)


class _Running(Running):
    def __init__(self, strategy: SyncGradients, member: Member, timeout: float | None) -> None:
        super().__init__(strategy, member, timeout)
        self._target = strategy.target_batch_size
        self._max_norm = strategy.max_grad_norm
        self.replica.selection = Selection(parameters=False, gradients=True, statistics=())
        self._scaling = Scaling(self.replica.optimizer)
        self._hidden = Hidden()
        self._accumulator = Accumulator(self.replica)
        self._rates = SharedRates(self.replica)
        drives = self._target and SwarmSchedule.can_drive(self.replica.scheduler)
        self._schedule = SwarmSchedule(self.replica) if drives else None
        self._next_check = 0
        self._check_interval = 1
        self._is_repairing = False
        self._is_stepping = False
        self._idle_groups: list[dict[str, Any]] = []
        self._meeting: Meeting | None = None

    def before_step(self, batch: Tally, seconds: float) -> None:
        self._hidden.forget()
        self._is_stepping = False
        if not self._scaling.unscale(self.replica.parameters()):
            batch = Tally()
        if self._target is None:
            self.tally = batch
        elif batch.samples and self._accumulator.add(batch.samples):
            self.tally += batch
        self.member.post(samples=self.tally.samples if self._target else 0.0, period=seconds)
        if self._target is not None:
            self._hidden.hide(self.replica.parameters())
            if self._schedule:
                self._schedule.restore()
        try:
            if self._target is None or self.member.catch_up() or self._is_due(self._target):
                self._round_that_counts()
        except BaseException:
            self._hidden.restore()
            raise
        self._idle_groups = [] if self._is_stepping else [dict(group) for group in self.replica.optimizer.param_groups]

    def after_step(self) -> None:
        self._rates.restore()
        if self._is_stepping:
            self.member.steps += 1
            if self._schedule:
                self._schedule.advance()
        # Some optimizers count steps in their groups, even those that had no gradient.
        for group, before in zip(self.replica.optimizer.param_groups, self._idle_groups, strict=False):
            if "step" in group:
                group["step"] = before.get("step", 0)
        self._idle_groups = []
        if self._schedule and not self.is_flushing:
            self._schedule.hand_back()
        self._hidden.restore()
        self.member.safepoints.after_step()

    def before_local_step(self, batch: Tally) -> None:
        self._hidden.forget()
        if not self._scaling.unscale(self.replica.parameters()):
            self._hidden.hide(self.replica.parameters())

    def after_local_step(self) -> None:
        self._hidden.restore()

    def close(self) -> None:
        self._scaling.close()

    def export(self) -> dict[str, Any]:
        schedule = self._schedule.saved if self._schedule else {}
        return {"next_check": self._next_check, "check_interval": self._check_interval, "schedule": schedule}

    def validate(self, state: dict[str, Any]) -> None:
        counts_in(state, "next_check", "check_interval")
        match state.get("schedule"):
            case {"scheduler": dict(), "groups": [*groups]} if all(isinstance(group, dict) for group in groups):
                pass
            case schedule if schedule != {}:
                raise ValueError("its learning rate schedule is malformed")

    def install(self, state: dict[str, Any]) -> None:
        self._next_check = state["next_check"]
        self._check_interval = state["check_interval"]
        if self._schedule:
            self._schedule.replace(state["schedule"])
        # After drift, the gradients still belong to this step.
        if not (self._meeting and self._meeting.had_drift):
            self.tally = Tally()
            self._accumulator.sums = {}

    def export_unsent(self) -> dict[str, Any]:
        return {**super().export_unsent(), "gradient_sums": self._accumulator.sums}

    def install_unsent(self, state: dict[str, Any]) -> None:
        super().install_unsent(state)
        self._accumulator.sums = {name: total.clone() for name, total in state["gradient_sums"].items()}

    def _is_due(self, target: float) -> bool:
        member = self.member
        statuses = member.statuses().values()
        here = [status for status, _ in statuses if status.position == member.position]
        is_called = any(status.is_meeting and not status.is_flushing for status in here)
        if not is_called and self.tally.samples + sum(status.samples for status in here) < target:
            return False
        # Instead of waiting for a slower peer to finish its batch, we add more of our own.
        longest = patience(member)
        return not member.is_anyone_catching_up() and not any(
            status.period > SLOWER * member.period and age < longest and not (status.is_meeting or status.is_flushing)
            for status, age in statuses
        )

    def _meet(self) -> Meeting:
        self._is_repairing |= bool(self._meeting and self._meeting.had_drift)
        if self._target is not None:
            self._accumulator.write_means(self.tally.samples)
        elif not self.tally.samples:
            self._hidden.hide(self.replica.parameters())
        is_checking = not self.member.is_alone and (self.is_flushing or self.member.position.rounds >= self._next_check)
        card = self._card(
            fingerprint=self.replica.fingerprint() if is_checking else b"", learning_rates=self._rates.current()
        )
        self._meeting = Meeting(self.member, card, self.tally, self.timeout)
        return self._meeting

    def _on_counted(self, outcome: Outcome) -> None:
        self.member.safepoints.before_step()
        self._is_stepping = bool(outcome.samples)
        self._meeting = None
        self.tally = Tally()
        self._accumulator.sums = {}
        self._plan_next_check()
        if not outcome.samples:
            self._hidden.hide(self.replica.parameters())
            return
        if self._target is None:
            self._hidden.forget()
        self._rates.adopt(outcome.cards, str(self.member.peer_id))
        if self._max_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.replica.parameters(), self._max_norm)

    def _plan_next_check(self) -> None:
        """Unlike hardware drifts at every step, so the checks thin out while they keep finding drift."""
        rounds = self.member.position.rounds
        if rounds > self._next_check:
            doubled = min(MAX_CHECK_INTERVAL, 2 * self._check_interval)
            halved = max(1, self._check_interval // 2)
            self._check_interval = doubled if self._is_repairing else halved
            self._next_check = rounds + self._check_interval - 1
            self._is_repairing = False

    def _flush_round(self) -> Outcome:
        self._hidden.forget()
        self._is_stepping = False
        if self._target is None:
            self.tally = Tally()
        if self._schedule:
            self._schedule.restore()
        self._hidden.hide(self.replica.parameters())
        try:
            outcome = self._round_that_counts()
            if self._is_stepping:
                self.replica.optimizer.step()
            return outcome
        finally:
            self.after_step()
