"""An assistant's word that a position is the run's. Members that have missed a round cannot tell it from a lie."""

from averaging.limits import MAX_SEALS
from averaging.protocol.run.positions import Position, RoundRecord
from averaging.protocol.wire.state_messages import AskSeal, Testimony


class Notary:
    def __init__(self) -> None:
        self._known: dict[Position, None] = {}  # the latest, oldest first

    def on_committed(self, record: RoundRecord, members: int) -> None:
        """The first round counts. So does one that began at a position that does, or where most `members` sat."""
        starts = [claim.position for claim in record.claims.values()]
        if starts and (starts[0] in self._known or not self._known or 2 * len(starts) > members):
            self._known[record.position] = None
        if len(self._known) > MAX_SEALS:
            del self._known[next(iter(self._known))]

    def testify(self, question: AskSeal) -> Testimony:
        """Any thread. It has no state to compare, and the run may have held rounds without it."""
        return Testimony(question, True if question.end in self._known else None)
