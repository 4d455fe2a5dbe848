"""What a step returns."""

import functools
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from averaging.limits import MAX_SEATS
from averaging.protocol.round.manifest import Tally
from averaging.protocol.round.pooling import weighted_mean
from averaging.protocol.round.weights import stated_weights
from averaging.protocol.wire.messages import Plan, Seat
from averaging.tensors import trees
from peers.text import printable
from peers.transport.hivemind_parts import PeerID

logger = logging.getLogger(__name__)

WHOLE = Tally()


class RoundResult(dict[PeerID, Any]):
    """Maps each member's peer id to the `gather` value that it passed to `step`.

    :ivar weights: the weight that each member counted with. It is 0 for excluded and auxiliary members.
    :ivar delivered: the part of each member's values that the round took, from 0 to 1. Its weight is scaled by that.
    :ivar metrics: the weighted mean of each metric, over the members that gave a finite value for it.
    :ivar excluded: why a member's values were left out. It still received the average.
    :ivar clipped: the members whose values or weight were cut down, and which, by bounding or clipping.
    :ivar is_partial: whether the swarm averaged in several groups, so that this is only one group's mean.
    :ivar digest: a hash of the round's plan and average, the same on every member.
    :ivar attempts: how many groups this step joined.
    :ivar seconds: the time from the snapshot to the decision.
    :ivar bytes_sent: what this peer sent for the step, before encryption.
    """

    def __init__(
        self,
        plan: Plan,
        digest: bytes = b"",
        attempts: int = 1,
        seconds: float = 0.0,
        bytes_sent: int = 0,
        weights: Sequence[float] | None = None,
        clipped: Collection[str] = (),
        tally: Tally = WHOLE,
    ) -> None:
        stated = dict(zip(plan.peers, stated_weights(plan), strict=True))
        counted = dict(zip(plan.peers, weights, strict=True)) if weights else stated
        members = (seat for seat in plan.seats if not (seat.offer.is_assistant or seat.peer in tally.void))
        seats = {_peer_id(seat.peer): seat for seat in members}
        clipped = self.outliers = frozenset(clipped)
        super().__init__({peer: _gathered(seat) for peer, seat in seats.items()})
        self.excluded = {peer: printable(seat.offer.excluded) for peer, seat in seats.items() if seat.offer.excluded}
        reasons = {
            peer: _clipping(stated[seat.peer], counted[seat.peer], seat.peer in clipped) for peer, seat in seats.items()
        }
        self.clipped = {peer: reason for peer, reason in reasons.items() if reason}
        self.delivered = {peer: tally.delivered.get(seat.peer, 1.0) for peer, seat in seats.items()}
        self.weights = {
            peer: _weight(seat, stated[seat.peer], counted[seat.peer], peer in self.clipped) * self.delivered[peer]
            for peer, seat in seats.items()
        }
        self.metrics = _pooled_metrics(
            plan.seats, {peer: each * tally.delivered.get(peer, 1.0) for peer, each in counted.items()}
        )
        self.is_partial = plan.is_partial
        self.digest = digest.hex()
        self.attempts = attempts
        self.seconds = seconds
        self.bytes_sent = bytes_sent
        self.uncredited: frozenset[str] = frozenset()
        self.tally = tally


@functools.lru_cache(maxsize=MAX_SEATS)
def _peer_id(peer: str) -> PeerID:
    return PeerID.from_base58(peer)  # which is slow


def _weight(seat: Seat, stated: float, counted: float, was_clipped: bool) -> float:
    """An attached peer weighs as its own samples, whatever it has carried over from a small group."""
    if (claim := seat.offer.claim) is None or not counted:
        return counted
    samples = claim.samples * (stated / seat.offer.weight) if claim.unrecorded and stated else claim.samples
    return min(counted, samples) if was_clipped or seat.offer.excluded else samples


def _clipping(stated: float, weight: float, was_far: bool) -> str:
    reasons = ["its values lay far from the others'"] if was_far else []
    if 0 < weight < stated:
        reasons.append(f"its weight of {stated:.4g} counted as {weight:.4g}")
    return ", and ".join(reasons)


def _gathered(seat: Seat) -> Any:
    try:
        return trees.unpack(seat.offer.gather)
    except ValueError as error:
        logger.warning("The gather value of %s stands as None, because it is %s", seat.peer, error)
        return None


def _pooled_metrics(seats: Sequence[Seat], weights: Mapping[str, float]) -> dict[str, float]:
    reports: dict[str, list[tuple[float, float]]] = {}
    for seat in seats:
        for name, value in dict(seat.offer.metrics).items():
            usable = reports.setdefault(name, [])
            if weights[seat.peer] and math.isfinite(value):
                usable.append((weights[seat.peer], value))
    return {name: weighted_mean(pairs) for name, pairs in reports.items()}
