"""An assistant's choice of the homes that reduce. They get shares only where that makes the round clearly shorter."""

import collections
import math
import statistics
import time
from collections.abc import Sequence

from msgspec.structs import replace

from averaging.limits import MAX_HUBS, MAX_LINKED_PEERS
from averaging.protocol.round.home_shares import Split, best_split, is_willing, with_restarts
from averaging.protocol.round.rates import FAST_LINK
from averaging.protocol.wire.messages import AveragingMode, Offer, Plan, Seat
from averaging.rounds.driver import Driver
from averaging.services import Service
from averaging.timeouts import DEPARTURES_SECONDS, LEAST_SAVED_SECONDS
from peers.limits import MAX_PAIRS
from peers.roles import Role
from peers.transport.link import Link

WORTH = 0.75  # of the time without homes, because their shards need audits and leave with them
USUAL_HOME = 2.5e6  # bytes a second up, until some homes have reduced
HEADROOM = 1.2  # beyond what a home has shown, because the other reducers set its pace
PAYLOAD_SHARE = 0.8  # of a measured peak, that a whole round keeps up. Pacing for more fills queues until they drop.
TRUSTED_ROUNDS = 256  # for which that counts
FIRST_PAUSE = 32  # rounds without homes, once they have cost more than their leeway. It doubles.
LEEWAY = 2.0  # rounds' worth of time that homes may lose, and the most that they can save up
PROBE_EVERY = 16  # rounds, because a server that is given less never shows that it could do more
PROBE = 1.5
USUAL_OVERHEAD, MOST_OVERHEAD = 1.25, 1.5  # a server whose link is full both ways does not get all of it


def are_worthwhile(seconds_with: float, seconds_without: float) -> bool:
    """Return whether homes shorten a round by enough to get shares."""
    return seconds_with < min(WORTH * seconds_without, seconds_without - LEAST_SAVED_SECONDS)


class Homes(Service):
    def __init__(self, driver: Driver) -> None:
        super().__init__(driver.roster)
        self._driver = driver
        self._payload_bytes = self._rounds = 0
        self._carried = math.inf  # the trainers of the last round, if it needed no homes
        self._seconds_without = math.inf  # that the running round would have taken, by its bytes alone
        self._overhead = USUAL_OVERHEAD  # of the last round without homes, as a multiple of that
        self._saved = 0.0  # by the homes, in rounds without them
        self._paused_until, self._pause = 0, FIRST_PAUSE
        self._shares: dict[str, int] = {}  # the round of each member's last one
        self._usual = USUAL_HOME, 0  # with the round from which it is known
        self._departures: collections.deque[float] = collections.deque(maxlen=MAX_LINKED_PEERS)

    def on_round(self, plan: Plan, payload_bytes: int, seconds: float) -> None:
        if plan.home_reducers:
            self._judge_homes(seconds / (self._overhead * self._seconds_without))
        elif 0 < self._seconds_without < math.inf:
            self._overhead = max(1.0, min(MOST_OVERHEAD, seconds / self._seconds_without))
        reducers = (seat.peer for seat in plan.seats if seat.share and seat.peer in self.roster.links)
        self._shares |= dict.fromkeys(reducers, self._rounds)
        self._payload_bytes = payload_bytes
        self._carried = math.inf if plan.home_reducers else plan.trainers
        self._rounds += 1

    def _judge_homes(self, rounds_taken: float) -> None:
        """Homes are judged over many rounds, because one with a spot check is long even where they help."""
        self._saved = min(LEEWAY, self._saved + 1 - rounds_taken)
        if self._saved < -LEEWAY:
            self._paused_until, self._pause = self._rounds + self._pause, min(TRUSTED_ROUNDS, 2 * self._pause)
            self._saved = 0.0
        elif self._saved == LEEWAY:
            self._pause = FIRST_PAUSE

    def on_link_down(self, link: Link, reason: str) -> None:
        self._shares.pop(link.peer, None)
        if link.profile.role is Role.MEMBER:
            self._departures.append(time.monotonic())

    def divide(self, plan: Plan) -> Plan:
        """Return a plan that this peer leads with the best shares, and open the pairs that those need."""
        if (split := self._split_with_homes(plan.peers, self._with_likely_uplinks(plan.seats))) is None:
            return plan
        seats = tuple(replace(seat, share=share) for seat, share in zip(plan.seats, split.shares, strict=True))
        return replace(plan, seats=seats, pace=PAYLOAD_SHARE / split.seconds)

    def _with_likely_uplinks(self, seats: Sequence[Seat]) -> list[Offer]:
        """A member that has not reduced has not been asked for much, so it counts like those that have."""
        oldest = self._rounds - TRUSTED_ROUNDS
        shown = {
            seat.peer: HEADROOM * seat.offer.uplink
            for seat in seats[1:]
            if seat.offer.uplink and self._shares.get(seat.peer, oldest) > oldest
        }
        if shown:
            self._usual = statistics.median(shown.values()), self._rounds
        usual = self._usual[0] if self._usual[1] > oldest else USUAL_HOME
        rates = (
            min(shown.get(each.peer) or max(usual, each.offer.uplink), each.offer.max_rate or FAST_LINK)
            for each in seats[1:]
        )
        return [
            seats[0].offer,
            *(replace(each.offer, uplink=rate) for each, rate in zip(seats[1:], rates, strict=True)),
        ]

    def _split_with_homes(self, peers: Sequence[str], offers: Sequence[Offer]) -> Split | None:
        broker = self.roster.broker
        clients = {peer for peer, offer in zip(peers, offers, strict=True) if offer.mode is AveragingMode.CLIENT}
        # Under clipping, the assistant would have to reduce every home's shard again.
        is_checkable = self._driver.settings.aggregator.is_linear or not self._driver.settings.audits
        if (
            not (offers[0].uplink and 2 < len(clients) <= MAX_PAIRS and is_checkable)
            or self._rounds < self._paused_until
        ):
            return None
        hopes = self._candidates(peers, offers)
        if self._worthwhile(offers, hopes) is None:
            return None
        tunnels = {
            seat_id: len(clients - broker.direct_partners(peers[seat_id])) - 1
            for seat_id in hopes
            if all(broker.pair(peers[seat_id], other) for other in sorted(clients - {peers[seat_id]}))
        }
        return self._worthwhile(offers, tunnels)

    def _candidates(self, peers: Sequence[str], offers: Sequence[Offer]) -> dict[int, int]:
        """Return their seats, each with its known tunnels. Those that have their direct paths come first."""
        broker, links, seated = self.roster.broker, self.roster.links, set(peers)
        failed = {
            seat_id: len(broker.failed_partners(peer) & seated)
            for seat_id, (peer, offer) in enumerate(zip(peers, offers, strict=True))
            if offer.mode is AveragingMode.CLIENT
            and is_willing(offer)
            and peer in links
            and links[peer].profile.punches
        }
        direct = {seat_id: len(broker.direct_partners(peers[seat_id])) for seat_id in failed}

        def merit(seat_id: int) -> float:
            return offers[seat_id].uplink * (1 + 2 * direct[seat_id] / len(peers))

        # Even a few pairs with the present reducers show a strict router.
        able = [seat_id for seat_id, count in failed.items() if direct[seat_id] or count < 3]
        return {seat_id: failed[seat_id] for seat_id in sorted(able, key=merit, reverse=True)[:MAX_HUBS]}

    def _worthwhile(self, offers: Sequence[Offer], homes: dict[int, int]) -> Split | None:
        rate = offers[0].uplink * (PROBE if (self._rounds + 1) % PROBE_EVERY == 0 else 1)
        rate *= max(1.0, sum(not each.is_assistant for each in offers) / self._carried)  # it may well carry more
        split = best_split(offers, homes, rate)
        before, after = (each.seconds * self._payload_bytes for each in (best_split(offers, {}, rate), split))
        self._seconds_without = before
        if self._driver.settings.audits or not all(each.allows_gaps for each in offers if not each.is_assistant):
            recent = sum(each > time.monotonic() - DEPARTURES_SECONDS for each in self._departures)
            after = with_restarts(after, recent / DEPARTURES_SECONDS)
        return split if are_worthwhile(after, before) else None
