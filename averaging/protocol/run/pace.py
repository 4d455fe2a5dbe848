"""When a peer's next round is due, and how its count of steps keeps up with the others'."""

from msgspec.structs import replace

from averaging.limits import MAX_SKIPPED_STEPS
from averaging.protocol.run.positions import RoundRecord
from averaging.protocol.run.situation import Situation
from averaging.protocol.wire.fields import NEVER
from averaging.timeouts import APPROACH_SECONDS, LAST_RESORT_SECONDS


class Pace:
    def __init__(self, known: Situation) -> None:
        self.samples = 0.0  # gathered for the next round
        self.period = 0.0  # seconds of training from one chance of a round to the next
        self.is_due = False
        self._known = known
        self._training_since = known.now
        self._usual_steps = 0  # from the last round until the next was first due
        self._was_overdue = (
            False  # the last round, or this peer was late for it, so the members have taken unequal numbers of steps
        )
        self._chased_since = NEVER

    @property
    def all_steps(self) -> int:
        return self._known.progress.prior_steps + self._known.progress.steps

    @property
    def straggler_wait(self) -> float:
        return self._known.others.straggler_wait(self.period, self._known.rules.straggler_wait)

    def restart_clock(self) -> None:
        self._training_since = self._known.now

    def on_round_started(self) -> None:
        self.is_due = False
        self.restart_clock()

    def on_moved(self, record: RoundRecord | None, *, was_late: bool = False) -> None:
        """This peer is at a new position, by that round or else by loading a state."""
        self.samples = 0.0
        self._usual_steps = 0
        claims = record.claims.values() if record and not self._known.is_flushing else ()
        self._was_overdue = any(claim.periods > 1 or was_late for claim in claims)

    def has_gathered(self, samples: float, target: float) -> bool:
        self.samples = samples
        level = self._known.others.level_with(self._known.progress.position)
        return self._is_time(samples + sum(each.samples for each in level) >= target)

    def has_trained_for(self, seconds: float) -> bool:
        return self._is_time(self._known.now - self._training_since >= seconds)

    def note_due(self) -> float:
        """Return how many times as long as usual this peer has trained since the last round."""
        steps = max(1, self.all_steps - self._known.progress.position.steps)
        self._usual_steps = self._usual_steps or steps
        return steps / self._usual_steps

    def follow_the_fastest(self) -> int:
        """Count the steps that another peer has taken beyond ours, and return how many that are."""
        known = self._known
        position = known.progress.position
        if known.rules.steps_at_own_pace:
            fastest = max([position.steps, *(each.steps for each in known.others.level_with(position))])
        else:
            fastest = position.steps + known.progress.steps_since_round if self._was_overdue else 0
        skipped = max(0, min(MAX_SKIPPED_STEPS, fastest - self.all_steps))
        known.progress = replace(known.progress, steps=known.progress.steps + skipped)
        return skipped

    def holds_back_until(self) -> float:
        """Alone, rounds cost no time, so a joiner on a slow link could never gain on them."""
        known = self._known
        is_dear = known.rules.is_synchronous
        is_chased = not (known.others.present or known.is_flushing) and known.others.is_chased(costs_training=is_dear)
        self._chased_since = min(self._chased_since, known.now) if is_chased else NEVER
        is_slow = is_dear or known.now > self._chased_since + APPROACH_SECONDS
        return self._chased_since + LAST_RESORT_SECONDS if is_chased and is_slow else -NEVER

    def _is_time(self, is_due: bool) -> bool:
        known = self._known
        self.is_due = is_due
        is_called = is_due or known.others.are_calling(known.progress.position)
        return is_called and known.others.are_ready(self.period, known.now - self.straggler_wait)
