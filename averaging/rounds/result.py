"""What a step returns."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from averaging.protocol.messages import Plan, Seat
from averaging.tensors import trees
from peers.libp2p import PeerID
from peers.text import printable

logger = logging.getLogger(__name__)


class RoundResult(dict[PeerID, Any]):
    """Maps each member's peer id to the `gather` value that it passed to `step`.

    :ivar weights: the weight that each member counted with. It is 0 for excluded and auxiliary members.
    :ivar metrics: the weighted mean of each metric, over the members that gave a finite value for it.
    :ivar excluded: why a member's values were left out. It still received the average.
    :ivar digest: a hash of the round's plan and average, the same on every member.
    :ivar attempts: how many groups this step joined.
    :ivar seconds: the time from the snapshot to the decision.
    :ivar bytes_sent: what this peer sent for the step, before encryption.
    """

    def __init__(self, plan: Plan, digest: bytes, attempts: int, seconds: float, bytes_sent: int) -> None:
        seats = {PeerID.from_base58(seat.peer): seat for seat in plan.seats}
        super().__init__({peer: _gathered(seat) for peer, seat in seats.items()})
        self.weights = {peer: seat.offer.counted_weight for peer, seat in seats.items()}
        self.excluded = {peer: printable(seat.offer.excluded) for peer, seat in seats.items() if seat.offer.excluded}
        self.metrics = _pooled_metrics(plan.seats)
        self.digest = digest.hex()
        self.attempts, self.seconds, self.bytes_sent = attempts, seconds, bytes_sent


def _gathered(seat: Seat) -> Any:
    try:
        return trees.unpack(seat.offer.gather)
    except ValueError as error:
        logger.warning("The gather value of %s stands as None, because it is %s", seat.peer, error)
        return None


def _pooled_metrics(seats: Sequence[Seat]) -> dict[str, float]:
    reports: dict[str, list[tuple[float, float]]] = {}
    for seat in seats:
        for name, value in dict(seat.offer.metrics).items():
            usable = reports.setdefault(name, [])
            if seat.offer.counted_weight and math.isfinite(value):
                usable.append((seat.offer.counted_weight, value))
    return {name: _weighted_mean(pairs) for name, pairs in reports.items()}


def _weighted_mean(pairs: list[tuple[float, float]]) -> float:
    if not pairs:
        return math.nan
    heaviest = max(weight for weight, _ in pairs)
    total = sum(weight / heaviest for weight, _ in pairs)
    return sum(weight / heaviest / total * value for weight, value in pairs)
