"""Whom a member keeps links to: every peer if it is a hub, and otherwise the hubs, assistants and keepers."""

import math
import time
from collections.abc import Callable

from averaging.limits import MAX_ASSISTANTS, SPARE_HUBS
from averaging.protocol.round.topology import Topology, chosen
from averaging.protocol.wire import encoding
from averaging.protocol.wire.messages import Hubs, Plan
from peers.mesh.relay import NEIGHBOURS_EACH_WAY
from peers.mesh.roster import Roster
from peers.roles import Role


class Neighbours:
    """Every method runs on the event loop."""

    def __init__(self, roster: Roster, topology: Topology) -> None:
        self.is_hub = True
        self.distant: frozenset[str] = frozenset()  # the run's members, where this peer does not hear from them all
        self._roster = roster
        self._count = topology.hubs
        self._named: tuple[str, ...] = ()
        self._named_at = -math.inf
        self._assistants: tuple[str, ...] = ()
        self._seated: frozenset[str] = frozenset()  # in our last round, if that was of the whole run

    def choose(self, listeners: set[str]) -> Callable[[str], bool]:
        """Given the other peers that accept connections, return a test for whom to dial."""
        me = self._roster.me
        helpers = {*self._roster.peers(Role.ASSISTANT), *self._roster.keepers(), *self._assistants}
        candidates = (listeners | {me} if self._roster.is_reachable else listeners) - helpers
        hubs = chosen(self._named, candidates, self._count)
        self._roster.recommend(helpers | chosen(self._named, candidates, self._count + SPARE_HUBS))
        is_hub = self.is_hub = len(candidates) <= self._count or me in hubs
        hears_all = is_hub and (self._roster.is_reachable or len(self._seated) <= 2 * NEIGHBOURS_EACH_WAY + 1)
        self.distant = frozenset() if hears_all else self._seated or frozenset(candidates)
        return lambda peer: is_hub or peer in hubs or peer in helpers

    def on_committed(self, plan: Plan) -> None:
        seated = frozenset(seat.peer for seat in plan.seats if not seat.offer.is_assistant)
        self._seated = frozenset() if plan.is_partial else seated
        named = tuple(plan.seats[seat_id].peer for seat_id in plan.hubs)
        has_changed = set(named) != set(self._named)
        self._named = named
        self._named_at = time.monotonic()
        if has_changed:
            for peer in self._roster.links.keys() - seated:
                self.tell(peer)

    def tell(self, peer: str) -> None:
        """Tell a member which peers it needs links to."""
        assistants = tuple(self._roster.peers(Role.ASSISTANT)[:MAX_ASSISTANTS])
        if (self._named or assistants) and self._roster.profile_of(peer).role is Role.MEMBER:
            age = time.monotonic() - self._named_at if self._named else None
            self._roster.send(peer, [encoding.encode(Hubs(self._named, age, assistants))])

    def on_hubs(self, message: Hubs) -> None:
        self._assistants = message.assistants or self._assistants
        if message.age is not None and (named_at := time.monotonic() - message.age) > self._named_at:
            self._named = message.peers
            self._named_at = named_at
