"""Who is linked, who is looking for a group, and how long each is worth waiting for."""

from dataclasses import dataclass

from averaging.limits import MAX_LINKED_PEERS
from averaging.protocol.run.positions import Position, Status, best_of
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.messages import Announce, Decline, Plan
from averaging.timeouts import QUIET_SECONDS

PATIENCE_DECAY = 0.25  # for each round in a row that a peer sits out
MAX_ABSENCES = 8

# Assistants lead because everyone can reach them, and veterans because they know who to expect.
ASSISTANT, VETERAN, NEWCOMER, CLIENT = range(4)


@dataclass
class Attendee:
    is_assistant: bool
    announce: Announce | None = None
    follows_another: bool = False  # so there is no use in joining it
    absences: int = 0
    announced_lately: bool = False  # since our own last plan
    is_loading: bool = False
    is_away: bool = False
    due_from: float = float("-inf")  # when it finished loading
    status: Status | None = None
    declined: Decline | None = None  # by an assistant


class Attendance:
    def __init__(self, now: float) -> None:
        self.peers: dict[str, Attendee] = {}
        self.gone: dict[str, bool] = {}  # with whether that is certain
        self.shunned_by_any: set[str] = set()  # of the linked peers, at some time
        self.leaders: set[str] = set()  # whose last announcement says that they could lead
        self.is_veteran = False  # we have been in a group, so the roster has had time to fill
        self.unlinked: set[str] = set()  # they lacked a link in our last plan, so waiting would not bring one
        self._most_peers = 0
        self._members = 0
        self._last_arrival = now

    def on_up(self, peer: str, is_assistant: bool, now: float) -> None:
        self.peers[peer] = Attendee(is_assistant)
        self.gone.pop(peer, None)
        self._members += not is_assistant
        self._most_peers = max(self._most_peers, self._members)
        self._last_arrival = now

    def on_down(self, peer: str) -> None:
        self._members -= not self.peers.pop(peer).is_assistant
        self.leaders.discard(peer)
        self.shunned_by_any.discard(peer)

    def on_gone(self, peer: str, is_certain: bool) -> None:
        self.gone[peer] = is_certain
        if len(self.gone) > MAX_LINKED_PEERS:
            del self.gone[next(iter(self.gone))]

    def on_announce(self, peer: str, announce: Announce) -> None:
        attendee = self.peers[peer]
        (self.leaders.discard if announce.tier == CLIENT else self.leaders.add)(peer)
        self.shunned_by_any.update(each for each in announce.shunned if each in self.peers)
        attendee.announce = announce
        attendee.announced_lately = True
        attendee.follows_another = False
        attendee.absences = 0
        attendee.due_from = float("-inf")

    def on_status(self, peer: str, status: Status, now: float) -> None:
        """A peer that has loaded a state is a fresh straggler: it has yet to compute a batch on it."""
        attendee = self.peers[peer]
        if attendee.is_assistant:
            return  # the status is that of its keeper, and says nothing about rounds
        if (attendee.is_away, attendee.is_loading) != (status.is_away, status.is_loading):
            attendee.absences = 0
            attendee.due_from = -NEVER if status.is_loading or status.is_away else now
        attendee.status = status
        attendee.is_away = status.is_away
        attendee.is_loading = status.is_loading

    def on_withdraw(self, peer: str, ticket: bytes) -> None:
        attendee = self.peers.get(peer)
        if attendee and attendee.announce and attendee.announce.ticket == ticket:
            attendee.announce = None

    def on_grouped(self, plan: Plan) -> None:
        self.is_veteran = True
        for peer, attendee in self.peers.items():
            if peer in plan.seat_ids:
                self.on_withdraw(peer, plan.seats[plan.seat_ids[peer]].ticket)
            elif not (attendee.announce or attendee.announced_lately):
                attendee.absences = min(MAX_ABSENCES, attendee.absences + 1)
            attendee.announced_lately = False

    def patience_for(self, peer: str, schema_digest: bytes) -> float:
        """Return the fraction of the wait for stragglers that `peer` gets."""
        attendee = self.peers[peer]
        if (
            attendee.is_away
            or (attendee.declined and attendee.declined.schema_digest == schema_digest)
            or (attendee.announce and attendee.announce.schema_digest != schema_digest)
        ):
            return 0.0
        return PATIENCE_DECAY**attendee.absences

    def may_vote(self, peer: str) -> bool:
        return peer not in self.gone and not (peer in self.peers and self.peers[peer].declined)

    def is_disowned(self, peer: str) -> bool:
        """Return whether most of the other members that look for a group refuse to sit with it."""
        if peer not in self.shunned_by_any:
            return False
        others = [
            each.announce
            for name, each in self.peers.items()
            if each.announce and name != peer and not each.is_assistant
        ]
        return 2 * sum(peer in each.shunned for each in others) > len(others)

    def will_assist(self, peer: str, schema_digest: bytes) -> bool:
        """Return whether it is an assistant that is only late, as it is while it holds a round with other members."""
        attendee = self.peers[peer]
        return attendee.is_assistant and not attendee.announce and self.patience_for(peer, schema_digest) > 0

    def is_taking_the_run_on(self, peer: str, own: Position) -> bool:
        """Return whether it is in a round at our position, or has come out of one. Ours would be a second."""
        attendee = self.peers[peer]
        status = attendee.status
        if status is None or attendee.announce or status.is_loading or status.is_away:
            return False
        if status.position == own:
            return status.is_in_round
        return status.position.rank > own.rank and best_of([own, status.position]) != own

    def trusted_at(self, target_size: int | None, straggler_wait: float) -> float:
        """Return the time from which the roster counts as complete."""
        if self.is_veteran or (target_size and self._most_peers + 1 >= target_size):
            return float("-inf")
        return self._last_arrival + (straggler_wait if target_size else min(straggler_wait, QUIET_SECONDS))
