"""How a leader gets a quorum for its group, with the votes that absent voters lend it."""

from collections.abc import Callable, Mapping

import blake3
import msgspec

from averaging.protocol.round import quorum
from averaging.protocol.round.attendance import Attendance
from averaging.protocol.run.positions import best_of
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.messages import AskVote, AveragingMode, Join, LendVote, MatchMessage
from averaging.timeouts import RECOUNT_SECONDS


class Canvass:
    """For one ticket of the leader's."""

    def __init__(self, ticket: bytes, attendance: Attendance, send: Callable[[str, MatchMessage], None]) -> None:
        self.problem = ""  # at the last count
        self._ticket = ticket
        self._attendance = attendance
        self._send = send
        self._lent: dict[str, bytes] = {}  # by whom, and for which members
        self._asked_at = -NEVER

    def on_lent(self, peer: str, loan: LendVote) -> None:
        if loan.ticket == self._ticket:
            self._lent[peer] = loan.members

    def mandate(self, joins: Mapping[str, Join], is_last_resort: bool, now: float) -> int | None:
        """Return the rounds that this group would give up, which are mostly 0, or None if it must wait."""
        positions = {peer: join.offer.claim.position for peer, join in joins.items() if join.offer.claim}
        if not positions:
            return 0  # plain averagers keep no history
        position = best_of(positions.values())
        # In groups, those who lag a little know of other voters.
        votes = {
            peer: join.vote if positions.get(peer) == position else msgspec.structs.replace(join.vote, voters=None)
            for peer, join in joins.items()
        }
        members = {peer: joins[peer].ticket for peer in positions}
        lent = [peer for peer, whom in self._lent.items() if whom == digest_of(members)]
        offers = [join.offer for join in joins.values()]
        has_assistant = any(each.is_assistant for each in offers) or any(
            each.declined for each in self._attendance.peers.values()
        )
        has_host = has_assistant or any(each.mode is not AveragingMode.CLIENT for each in offers)
        result = quorum.count(
            position, votes, lent, self._attendance.gone, has_host=has_host, has_assistant=has_assistant
        )
        self.problem = result.problem
        if not result.problem or is_last_resort:
            return result.outranks
        if now >= self._asked_at + RECOUNT_SECONDS:
            self._asked_at = now
            for peer in result.missing:
                self._send(peer, AskVote(self._ticket, position, members))
        return None


def digest_of(members: Mapping[str, bytes]) -> bytes:
    return blake3.blake3(msgspec.msgpack.encode(sorted(members.items()))).digest(16)
