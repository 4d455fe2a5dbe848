"""Whom a peer keeps links to: its cells of the grid, or the hubs."""

import functools
import time
from collections.abc import Callable

from averaging.limits import MAX_ASSISTANTS
from averaging.protocol.round import events, grid, topology
from averaging.protocol.wire import encoding
from averaging.protocol.wire.messages import Hubs, Plan
from peers.mesh.roster import Roster
from peers.roles import Role


class Neighbours:
    """Every method runs on the event loop. `tell` passes news to the rounds."""

    def __init__(self, roster: Roster, tell: Callable[[events.Event], None]) -> None:
        self.distant: frozenset[str] = frozenset()  # the run's members, as far as a peer that is no hub knows them
        self._roster = roster
        self._tell = tell
        self._gridded: object = None
        self._depths = grid.UNDIVIDED
        self._named: tuple[str, ...] = ()
        self._named_at = float("-inf")
        self._assistants: tuple[str, ...] = ()
        self._seated: frozenset[str] = frozenset()  # in our last round
        self._is_hub = True

    def on_the_grid(self, others: set[str], sizes: tuple[int, int] | None) -> Callable[[str], bool]:
        if (others, sizes) != self._gridded:
            self._gridded = others, sizes
            depths = grid.depths_for(self._roster.me, others, *sizes) if sizes else grid.UNDIVIDED
            if depths != self._depths:
                self._depths = depths
                self._tell(events.Regridded(depths))
        return functools.partial(grid.are_neighbours, self._roster.me, self._depths)

    def among_hubs(self, others: set[str], count: int, *, listens: bool) -> Callable[[str], bool]:
        me = self._roster.me
        helpers = {*self._roster.peers(Role.ASSISTANT), *self._roster.keepers(), *self._assistants}
        candidates = (others | {me} if listens else others) - helpers
        chosen = topology.chosen(self._named, candidates, count)
        is_small = len(candidates) <= count
        is_hub = is_small or me in chosen
        self.distant = frozenset() if is_hub else self._seated or frozenset(candidates)
        if is_hub != self._is_hub:
            self._is_hub = is_hub
            self._tell(events.Reseated(is_hub))
        return lambda peer: is_hub or peer in chosen or peer in helpers

    def on_committed(self, plan: Plan) -> None:
        self._seated = frozenset(seat.peer for seat in plan.seats if not seat.offer.is_assistant)
        named = tuple(plan.seats[seat_id].peer for seat_id in plan.hubs)
        has_changed = set(named) != set(self._named)
        self._named = named
        self._named_at = time.monotonic()
        for peer in self._roster.links.keys() - self._seated if has_changed else ():
            self.on_peer_up(peer)

    def on_peer_up(self, peer: str) -> None:
        if self._named and self._roster.profile_of(peer).role is Role.MEMBER:
            assistants = tuple(self._roster.peers(Role.ASSISTANT)[:MAX_ASSISTANTS])
            self._roster.send(peer, [encoding.encode(Hubs(self._named, time.monotonic() - self._named_at, assistants))])

    def on_hubs(self, message: Hubs) -> None:
        named_at = time.monotonic() - message.age
        if named_at > self._named_at:
            self._named = message.peers
            self._named_at = named_at
            self._assistants = message.assistants
