"""How a round's chunks are divided among its reducers, in which order they travel, and who must be in each."""

import collections
from collections.abc import Collection, Sequence

from averaging.limits import RETAINED_BYTES, THIN_WINDOW_BYTES, WINDOW_BYTES
from averaging.protocol.round.bans import Blame
from averaging.protocol.round.rates import limiting_rate
from averaging.protocol.wire.messages import AveragingMode, Plan

GOLDEN = 0.6180339887  # its multiples spread evenly, however many are taken
LEAST_THIN_WINDOW = 8  # chunks


class AttemptError(Exception):
    def __init__(self, reason: str, blame: Blame | None = None, excluded: str = "") -> None:
        super().__init__(reason)
        self.blame = blame
        self.excluded = excluded


class Division:
    """Every member derives the same one from the plan.

    :ivar allows_gaps: a chunk may lack some of its senders. Otherwise every chunk has the same members.
    :ivar voids: a member that is dropped is taken out of every chunk. An audit could not check a leaver's part.
    :ivar retains: reducers keep the contributions, so that takes no second upload.
    :ivar thin: the senders that no reducer waits for.
    """

    def __init__(
        self,
        plan: Plan,
        reducers: Sequence[int],
        senders: Sequence[Collection[int]],
        weighted: Collection[int],
        chunk_bytes: int,
        *,
        is_audited: bool = False,
        is_clipped: bool = False,
    ) -> None:
        """`reducers` and `senders` have an entry for each chunk, and `chunk_bytes` is the largest on the wire.

        :param weighted: the seats that count. One that sends nothing for a chunk may still count in it, as zeros.
        """
        self.plan = plan
        self.senders = senders
        self.all_senders = frozenset(weighted)
        offers = [seat.offer for seat in plan.seats if seat.offer.mode is not AveragingMode.AUX]
        is_uniform = all(len(each) == len(self.all_senders) for each in senders)
        self.allows_gaps = is_uniform and not plan.is_partial and all(each.allows_gaps for each in offers)
        self.voids = is_audited or not self.allows_gaps
        self.window = max(2, WINDOW_BYTES // (len(plan.seats) * max(1, chunk_bytes)))
        self.thin_window = max(LEAST_THIN_WINDOW, THIN_WINDOW_BYTES // max(1, chunk_bytes))
        self._reducers = reducers
        self._heirs = [seat_id for seat_id, seat in enumerate(plan.seats) if seat.share]
        self._is_clipped = is_clipped
        willing = [
            each for each in sorted(self.all_senders) if self.may_cut_off(each) and plan.seats[each].offer.is_thin
        ]
        self.thin = frozenset(willing[: len(self.all_senders) - self.needed(len(self.all_senders))])
        shards = collections.defaultdict(list)
        for index, reducer in enumerate(reducers):
            shards[reducer].append(index)
        held = max(map(len, shards.values()), default=0) * len(self.all_senders) * chunk_bytes
        is_upload_dear = limiting_rate(plan) is not None or len(offers) < len(plan.seats)
        self.retains = self.voids and plan.trainers > 2 and held <= (RETAINED_BYTES if is_upload_dear else WINDOW_BYTES)
        # A thin sender reaches the last chunks most easily, so those are other ones in each round.
        rounds = next((each.claim.position.rounds for each in offers if each.claim), 0) if self.thin else 0
        turn = rounds % (1 << 32) * GOLDEN % 1
        ranks = {
            index: (place - int(turn * len(shard))) % len(shard)
            for shard in shards.values()
            for place, index in enumerate(shard)
        }
        self.order = sorted(ranks, key=lambda index: (ranks[index], index))

    def reducer_of(self, index: int, dropped: Collection[int]) -> int:
        """A dropped reducer's chunks are dealt out to the others, and move again only if their heir is dropped."""
        if (reducer := self._reducers[index]) not in dropped:
            return reducer
        start = index % len(self._heirs)
        for heir in [*self._heirs[start:], *self._heirs[:start]]:
            if heir not in dropped:
                return heir
        raise AttemptError("every reducer has left")

    def needed(self, senders: int) -> int:
        """Return how many of that many a chunk must have. Clipping needs an honest majority of those."""
        return max(senders // 2 + 1, min(3, senders) if self._is_clipped else 0) if senders else 0

    def may_cut_off(self, seat_id: int) -> bool:
        """A member that flushes has no later round to carry its values into."""
        claim = self.plan.seats[seat_id].offer.claim
        return self.allows_gaps and not (claim and claim.is_flushing)

    def is_void(self, missing: Collection[int], dropped: Collection[int]) -> bool:
        """Return whether a mean has values in it that no longer count."""
        return self.voids and any(each in self.all_senders and each not in missing for each in dropped)

    def caught(self, seat_id: int, deed: str) -> AttemptError:
        peer = self.plan.peers[seat_id]
        return AttemptError(f"{peer} {deed}", Blame(peer))
