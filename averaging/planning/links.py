"""How long a round's bytes take, and who carries them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from averaging.limits import MAX_HUBS
from averaging.protocol.round import topology
from averaging.protocol.round.home_shares import best_split, with_restarts
from averaging.protocol.wire.messages import AveragingMode, Offer
from averaging.roles.homes import PAYLOAD_SHARE, are_worthwhile
from peers.limits import MAX_PAIRS

LINK_SHARE = 0.92  # of its speed, that a round gets
ROUTED_SHARE = 0.84  # the same from a home, with its delay and the audit
SERVER_SHARE = 0.7  # the same for a server whose link is full both ways
HOME_AUDIT_SECONDS = 0.6  # the round trips that it takes to check the homes' shards
EVENING = 4 * 3600.0  # seconds that a volunteer stays


@dataclass(frozen=True)
class Links:
    """Rates are in bytes a second."""

    peers: int
    up: float
    down: float
    server: float | None  # with one, the volunteers are behind routers. Otherwise their ports are open.
    relayed: float  # the part of the pairs of homes that cannot punch

    @property
    def strict(self) -> int:
        """Return the homes that cannot punch. Pairs fail because of one end's router, and not at random."""
        return round(self.peers * (1 - math.sqrt(1 - self.relayed)))

    @property
    def slower(self) -> tuple[float, str]:
        which = "links" if self.up == self.down else "uplinks" if self.up < self.down else "downlinks"
        return min(self.up, self.down), f"the volunteers' {which}"


class Exchange(NamedTuple):
    seconds: float
    limit: str  # what sets that time
    sent: float  # payloads, by the average volunteer
    sent_by_server: float = 0.0


def exchange(links: Links, payload: float, model_bytes: int) -> Exchange:
    peers, (rate, limit) = links.peers, links.slower
    if links.server is None:
        reducers = min(peers, topology.count_for(model_bytes))
        return Exchange(payload * (1 + (peers - 2) / reducers) / rate / LINK_SHARE, limit, 2 * (peers - 1) / peers)
    through_server = payload * peers / links.server
    slowest = max((through_server / SERVER_SHARE, "the server's link"), (payload / rate / ROUTED_SHARE, limit))
    alone = Exchange(*slowest, 1.0, peers)
    if not 2 < peers <= MAX_PAIRS or through_server <= payload / rate:
        return alone
    shared = _with_homes(links, links.server, payload)
    expected = with_restarts(shared.seconds * PAYLOAD_SHARE, peers / EVENING)  # as the server reckons
    if not are_worthwhile(expected, through_server):
        return alone
    return shared._replace(seconds=shared.seconds + HOME_AUDIT_SECONDS)


def _with_homes(links: Links, server: float, payload: float) -> Exchange:
    peers, (rate, limit) = links.peers, links.slower
    tunnels = links.strict
    offers = [Offer(AveragingMode.AUX, 0.0), *[Offer(AveragingMode.CLIENT, 1.0, uplink=rate)] * peers]
    split = best_split(offers, dict.fromkeys(range(1, min(peers - tunnels, MAX_HUBS) + 1), tunnels), server)
    at_homes = 1 - split.shares[0]
    return Exchange(
        payload * split.seconds / PAYLOAD_SHARE,
        f"{limit}, and the server's link" if split.shares[0] else "the server's link",
        1 + (peers - 2) * at_homes / peers,
        peers * split.shares[0] + 2 * tunnels * at_homes,
    )


def download_seconds(links: Links, nbytes: float, sources: int) -> float:
    """`sources` is how many peers can each give a part."""
    uplinks = links.up * min(sources, links.peers)
    if links.server is not None:
        uplinks = uplinks * (1 - links.relayed) + min(uplinks * links.relayed, links.server)
    return nbytes / min(links.down, uplinks) / LINK_SHARE
