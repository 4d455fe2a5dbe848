"""Sends a driver's messages, and packs large plans for their way."""

from collections.abc import Sequence

from averaging.limits import MAX_GROUP
from averaging.protocol.wire import encoding, plans
from averaging.protocol.wire.audit_messages import Evidence
from averaging.protocol.wire.messages import Contribution, Mean, Message, PackedPlan, Plan
from peers.errors import LinkError
from peers.mesh.roster import Roster
from peers.text import printable
from peers.transport.link import Link
from peers.transport.packets import Buffer


class Post:
    """Every method runs on the event loop."""

    def __init__(self, roster: Roster) -> None:
        self.bytes_sent = 0
        self._roster = roster
        self._partners: frozenset[str] = frozenset()  # in the latest attempt
        self._broker = ""
        self._encoded: tuple[Message | None, bytes] = None, b""  # most messages go to many
        self._base = b"", b""  # the id and the table of our last round's plan, if that was large
        self._bases: dict[str, bytes] = {}  # the last round of each follower
        self._packed: tuple[Plan | None, bytes, dict[bytes, bytes]] = None, b"", {}  # its table, and that by each base

    def send(self, peer: str, message: Message, data: Sequence[Buffer] = ()) -> None:
        if isinstance(message, Plan) and len(message.seats) > MAX_GROUP:
            message = self._packed_for(peer, message)
        if message is not self._encoded[0]:
            self._encoded = message, encoding.encode(message)
        header = self._encoded[1]
        is_bulk = isinstance(message, Contribution | Mean | Evidence)
        tag = (getattr(message, "round_id", b""), isinstance(message, Mean)) if is_bulk else None
        if not (isinstance(message, Contribution | Mean) and peer in self._partners):
            self._roster.send(peer, [header, *data], tag)
        elif pair := self._link_to(peer):
            self._roster.send_on(pair, [header, *data], tag)
        self.bytes_sent += len(header) + sum(map(len, data))

    def backlog(self, peer: str) -> int:
        return link.bulk_backlog if (link := self._link_to(peer)) else 0

    def withdraw(self, peer: str, round_id: bytes) -> None:
        if link := self._link_to(peer):
            link.discard((round_id, False))

    def hurry(self, peer: str) -> None:
        if link := self._link_to(peer):
            link.hurry()

    def begin_attempt(self, plan: Plan) -> None:
        self._partners, self._broker = plan.partners(self._roster.me), plan.peers[0]

    def unpaired(self) -> list[str]:
        return [peer for peer in sorted(self._partners) if not self._link_to(peer)]

    def _link_to(self, peer: str) -> Link | None:
        return (
            self._roster.pairs.link_to(peer, self._broker) if peer in self._partners else self._roster.links.get(peer)
        )

    def end_attempt(self, round_id: bytes, *, has_committed: bool) -> None:
        """The means of a round that has committed go on to the members that still lack them."""
        self._roster.discard((round_id, False))
        if not has_committed:
            self._roster.discard((round_id, True))

    def on_join(self, peer: str, last_round: bytes) -> None:
        self._bases[peer] = last_round

    def on_committed(self, plan: Plan) -> None:
        self._base = (plan.round_id, plans.table_of(plan)) if len(plan.seats) > MAX_GROUP else (b"", b"")
        self._packed = None, b"", {}

    def forget(self, peer: str) -> None:
        self._bases.pop(peer, None)

    def unpacked(self, message: PackedPlan) -> Plan:
        """Raises LinkError."""
        try:
            return plans.unpacked(message, self._base[1] if message.base == self._base[0] else b"")
        except encoding.MalformedError as error:
            raise LinkError(f"it sent a malformed message: {printable(error)}") from error

    def _packed_for(self, peer: str, plan: Plan) -> PackedPlan:
        if plan is not self._packed[0]:
            self._packed = plan, plans.table_of(plan), {}
        _, table, by_base = self._packed
        name, base = self._base if self._bases.get(peer) == self._base[0] else (b"", b"")
        if name not in by_base:
            by_base[name] = plans.compressed(table, base)
        seat_ids = (plan.seat_ids[each] for each in [peer, *plan.contacts(peer)])
        return PackedPlan(plan.round_id, name, by_base[name], {each: plan.seats[each].ticket for each in seat_ids})
