"""A stretch in which a peer has no quorum in sight, and so commits nothing."""

from averaging.errors import NoGroupError
from averaging.protocol.run import actions
from averaging.protocol.run.actions import Procedure
from averaging.protocol.run.positions import Position
from averaging.protocol.run.situation import Situation
from averaging.protocol.wire.fields import NEVER
from averaging.timeouts import LAST_RESORT_SECONDS, QUORUM_GRACE_SECONDS, RECOUNT_SECONDS


class Outage:
    def __init__(self, known: Situation) -> None:
        self.problem = ""
        self.met_at: Position | None = None  # where this peer last was in one
        self._known = known
        self._since = NEVER
        self._has_said = False

    def update(self) -> None:
        """Call it whenever the links or the position have changed."""
        self.problem = self._known.contact.problem(self._known.electorate)
        self._since = min(self._since, self._known.now) if self.problem else NEVER
        self._has_said &= bool(self.problem)

    @property
    def begins_at(self) -> float:
        return self._since + QUORUM_GRACE_SECONDS

    @property
    def is_on(self) -> bool:
        return self._known.now >= self.begins_at and self.last_resort != 0

    @property
    def bars_rounds(self) -> bool:
        return self.is_on or self._has_no_voter

    @property
    def _has_no_voter(self) -> bool:
        """No leader would then know of anyone to wait for, so this peer must not ask for a round."""
        return bool(self.problem) and not self._known.electorate.voters and self.last_resort != 0

    @property
    def can_train_on(self) -> bool:
        return not (self._known.rules.is_synchronous or self._known.is_flushing)

    @property
    def last_resort(self) -> float | None:
        """The seconds until this peer would go on without a quorum, or None if it would not."""
        known = self._known
        if not known.contact.allows_last_resort(known.electorate, can_train_on=self.can_train_on):
            return None
        return max(0.0, min(self._since, known.now) + LAST_RESORT_SECONDS - known.now)

    def wait_for_a_voter(self, deadline: float) -> Procedure[bool]:
        """Return whether that took any time."""
        known = self._known
        deadline = min(deadline, known.now + (NEVER if known.rules.timeout is None else known.rules.timeout))
        has_waited = False
        while self._has_no_voter and not known.others.ahead_of(known.progress.position):
            if known.now >= deadline:
                raise NoGroupError(f"No round could be held in time. This peer has no quorum: {self.problem}.")
            has_waited = True
            yield from self.say_so()
            yield actions.Wait(min(deadline, known.now + RECOUNT_SECONDS))
        return has_waited

    def say_so(self) -> Procedure[None]:
        if self.is_on and not self._has_said:
            self._has_said = True
            self.met_at = self._known.progress.position
            meanwhile = "It trains on, and keeps its work for the next round" if self.can_train_on else "It waits"
            seconds = self.last_resort
            end = "" if seconds is None else f" In {seconds / 60:.0f} min it goes on without them."
            yield actions.Warn(f"This peer can hold no round, because {self.problem}. {meanwhile}.{end}")
