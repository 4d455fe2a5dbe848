"""Keeps a peer on the run's learning rate where no scheduler that steps with the optimizer does."""

import logging

from torch.optim.lr_scheduler import ReduceLROnPlateau

from averaging.protocol.run.positions import RoundRecord
from averaging.replica import param_groups
from averaging.replica.replica import Replica

logger = logging.getLogger(__name__)

FAR = 2.0  # a rate this many times the run's is not just a few steps off
LEAST_OFFSET = 10  # steps. Peers that start together may be fewer apart.
WATCHED_STEPS = 2  # after a jump. A loop that counts by itself writes its rate at once.


class Rates:
    """The run's rate stands in for this peer's only within a step, so the script's own schedule goes on untouched."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._scaled = param_groups.ScaledRates(replica.optimizer)
        self._seen = self._own()
        self._changes = 0  # steps in a row before which the script has set another rate
        self._held: param_groups.Numbers = []
        self._is_far = False
        self._unseen_steps = 0  # that the run has taken without this peer, since the script last read `steps`
        self._watched_steps = 0
        self._has_said = False

    def on_skipped(self, steps: int) -> None:
        """This peer has loaded a state, or counts steps that a faster one has taken."""
        self._unseen_steps += abs(steps)
        self._watched_steps = WATCHED_STEPS
        self._seen = self._own()

    def on_steps_read(self) -> None:
        self._unseen_steps = 0

    def check(self) -> None:
        """The script has called `step`. Raises ValueError if its rate follows a counter that is off."""
        before, self._seen = self._seen, self._own()
        self._changes = self._changes + 1 if self._seen[: len(before)] != before else 0
        is_watched, self._watched_steps = self._watched_steps > 0, max(0, self._watched_steps - 1)
        if (
            self._changes
            and is_watched
            and self._unseen_steps >= LEAST_OFFSET
            and not self._replica.schedule.schedulers
        ):
            raise ValueError(
                f"The loop sets the learning rate by a counter of its own, which is {self._unseen_steps} steps off the "
                "run's. Loop with `for step in averager.range(stop)`, and compute the rate from that step."
            )
        if self._changes > 1 and not self._is_far:
            self._held = []

    def apply(self, scale: float) -> None:
        self._scaled.apply(scale, self._held)

    def undo(self) -> None:
        self._scaled.undo()

    def on_round(self, record: RoundRecord, me: str, *, holds: bool) -> None:
        """With `holds`, step at the guide's rate until the next round, if it is not ours."""
        ours, guides = record.claims[me], record.claims[record.guide]
        self._held = []
        if ours.rate == guides.rate or self._replica.schedule.is_per_step:
            return
        own = param_groups.rates_in(param_groups.numbers_of(self._replica.optimizer))
        theirs = param_groups.differences(own, guides.options)
        is_by_plateau = any(isinstance(each, ReduceLROnPlateau) for each in self._replica.schedule.schedulers)
        self._is_far = max(ours.rate, guides.rate) > FAR * min(ours.rate, guides.rate)
        if is_by_plateau and guides.rate < param_groups.highest_rate(self._replica.optimizer):
            param_groups.set_options(self._replica.optimizer, theirs)  # so that it stays down if the guide leaves
        elif holds and (self._is_far or self._changes <= 1):
            self._held = [{**mine, **other} for mine, other in zip(own, theirs, strict=False)]
            if not (self._has_said or ours.is_flushing):
                self._has_said = True
                logger.warning("This peer's lr is %g, but it steps with the swarm's, %g", ours.rate, guides.rate)

    def _own(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self._replica.optimizer.param_groups]
