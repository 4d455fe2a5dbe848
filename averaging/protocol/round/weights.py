"""What each member's values count with. Everyone who has the plan comes to the same weights."""

import statistics
from collections.abc import Sequence

from averaging.protocol.run.positions import Claim, Position
from averaging.protocol.wire.messages import Plan

BOUND = 25.0  # times the usual size. Honest members' sizes differ by their data, and seldom by a tenth of this.
BOUND_IN_A_PAIR = 100.0  # where either could be the odd one
FADE = 4  # the power by which a weight falls beyond the bound

_NO_CLAIM = Claim(Position(0.0, 0, b""))


def stated_weights(plan: Plan) -> list[float]:
    """A batch that was not recorded counts like the members' usual one."""
    claims = [seat.offer.claim for seat in plan.seats]
    recorded = [each for each in claims if each and each.batches > each.unrecorded and each.samples > each.unrecorded]
    sizes = [(each.samples - each.unrecorded) / max(1.0, each.batches - each.unrecorded) for each in recorded]
    usual = statistics.median_low(sizes) if sizes else 1.0
    shares = [min(1.0, each.unrecorded / each.samples) if each and each.samples else 0.0 for each in claims]
    return [
        min(seat.offer.counted_weight * (1 + share * (usual - 1)), 1e308) if share else seat.offer.counted_weight
        for seat, share in zip(plan.seats, shares, strict=True)
    ]


class Bounds:
    """How large each member's gradient or change may be, judged by the sizes that the members state.

    :ivar usual: by seat, the size that the others' suggest for it. It is 0 where there is nobody to compare with.
    :ivar allowances: by seat, how many times the members' median size that is.
    """

    def __init__(self, plan: Plan) -> None:
        self._weights = stated_weights(plan)
        self._offers = [seat.offer for seat in plan.seats]
        self._claims = [each.claim or _NO_CLAIM for each in self._offers]
        self.usual = [0.0] * len(plan.seats)
        self.allowances = [1.0] * len(plan.seats)
        training = [place for place, weight in enumerate(self._weights) if weight and self._claims[place].size]
        # One that has finished still knows what is usual, or the last peer to train would be unchecked.
        sizes = [self._claims[place].size for place in training]
        sizes += [
            each.claim.usual_size for each in self._offers if each.is_idle and each.claim and each.claim.usual_size
        ]
        self.factor = BOUND if len(sizes) > 2 else BOUND_IN_A_PAIR
        if training and len(sizes) > 1:
            self._compare(statistics.median_low(sizes), training)

    def excess(self) -> list[float]:
        """Return how many times its bound each member's size is."""
        pairs = zip(self._claims, self.usual, strict=True)
        return [claim.size / (self.factor * usual) if usual else 0.0 for claim, usual in pairs]

    def weights(self) -> list[float]:
        excess = self.excess()
        faded = [weight * fade(each) for weight, each in zip(self._weights, excess, strict=True)]
        if any(weight and each <= 1 for weight, each in zip(self._weights, excess, strict=True)):
            return faded
        most = max(self._weights)
        return [most if offer.is_idle else weight for offer, weight in zip(self._offers, faded, strict=True)]

    def _compare(self, median: float, training: Sequence[int]) -> None:
        """A change grows with the steps behind it, and a small batch is noisy and weighs little."""
        steps = [1.0 if claim.arithmetic else max(1.0, claim.batches) for claim in self._claims]
        batches = [weight / count for weight, count in zip(self._weights, steps, strict=True)]
        per_step = min(median, statistics.median_low(self._claims[place].size / steps[place] for place in training))
        usual_batch = statistics.median_high(batches[place] for place in training)
        for place, batch in enumerate(batches):
            if batch:
                longer = max(1.0, steps[place] * per_step / median) if len(training) > 1 else 1.0
                self.allowances[place] = longer * max(1.0, usual_batch / batch) ** 0.5
                self.usual[place] = median * self.allowances[place]


def fade(excess: float) -> float:
    """Return the part of its weight that a contribution keeps. There is no jump, so all machines agree on it."""
    return 1.0 if excess <= 1 else max(1e-300, (1 / excess) ** FADE)
