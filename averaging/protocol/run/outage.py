"""A stretch in which a peer has no quorum in sight, and so commits nothing."""

from averaging.protocol.run import actions
from averaging.protocol.run.actions import Procedure
from averaging.protocol.run.situation import Situation
from averaging.protocol.wire.fields import NEVER
from averaging.timeouts import LAST_RESORT_SECONDS, QUORUM_GRACE_SECONDS


class Outage:
    def __init__(self, known: Situation) -> None:
        self.problem = ""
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
    def can_train_on(self) -> bool:
        return not (self._known.rules.is_synchronous or self._known.is_flushing)

    @property
    def last_resort(self) -> float | None:
        """The seconds until this peer would go on without a quorum, or None if it would not."""
        known = self._known
        if not known.contact.allows_last_resort(known.electorate, can_train_on=self.can_train_on):
            return None
        return max(0.0, min(self._since, known.now) + LAST_RESORT_SECONDS - known.now)

    def say_so(self) -> Procedure[None]:
        if self.is_on and not self._has_said:
            self._has_said = True
            meanwhile = "It trains on, and keeps its work for the next round" if self.can_train_on else "It waits"
            seconds = self.last_resort
            end = "" if seconds is None else f" In {seconds / 60:.0f} min it goes on without them."
            yield actions.Warn(f"This peer can hold no round, because {self.problem}. {meanwhile}.{end}")
