"""What the other members of a run have last said, and what follows from it."""

from averaging.protocol.positions import Position, Status
from averaging.timeouts import HOLD_SECONDS, MAX_STRAGGLER_SECONDS

SLOWER = 1.5  # a peer that takes this many times as long is worth another batch of our own


class Statuses:
    def __init__(self) -> None:
        self.members: set[str] = set()
        self.latest: dict[str, Status] = {}
        self.heard_at: dict[str, float] = {}
        self.unfit: set[str] = set()  # their state does not suit this peer, so we go on without them

    def on_up(self, peer: str) -> None:
        self.members.add(peer)

    def on_down(self, peer: str) -> None:
        self.members.discard(peer)
        self.unfit.discard(peer)
        self.latest.pop(peer, None)
        self.heard_at.pop(peer, None)

    def on_status(self, peer: str, status: Status, now: float) -> None:
        if peer in self.members:
            self.latest[peer] = status
            self.heard_at[peer] = now
        if status.is_loading:
            self.unfit.discard(peer)

    def donors(self) -> dict[str, Status]:
        """Return the peers that hold the best state on offer."""
        offers = {peer: each for peer, each in self.latest.items() if not each.is_loading and peer not in self.unfit}
        best = max((each.position for each in offers.values()), default=None)
        return {peer: each for peer, each in offers.items() if each.position == best}

    def ahead_of(self, position: Position) -> list[str]:
        return [
            peer
            for peer, status in self.donors().items()
            if status.position > position and not position.keeps_up_with(status.position)
        ]

    def wanting_a_round(self) -> set[str]:
        return {peer for peer, each in self.latest.items() if each.is_flushing or each.is_in_round} - self.unfit

    def yet_to_flush(self, now: float, patience: float) -> dict[str, float]:
        ends = {
            peer: self.heard_at[peer] + (HOLD_SECONDS if status.is_loading else patience)
            for peer, status in self.latest.items()
            if not status.has_flushed and peer not in self.unfit
        }
        return {peer: end for peer, end in ends.items() if end > now}

    def straggler_wait(self, own_period: float, least: float) -> float:
        """Wait for a straggler twice as long as the slowest peer usually trains between rounds."""
        slowest = max([own_period, *(status.period for status in self.latest.values())])
        return max(least, min(MAX_STRAGGLER_SECONDS, 2 * slowest))

    def have_gathered(self, own: Status, target: float, heard_since: float) -> bool:
        """Return whether it is time for the round of a batch that the whole swarm fills."""
        level = [status for status in self.latest.values() if status.position == own.position]
        is_called = any(status.is_in_round and not status.is_flushing for status in level)
        if not is_called and own.samples + sum(status.samples for status in level) < target:
            return False
        # Instead of waiting for a slower peer to finish its batch, we add more of our own.
        busy = [
            status
            for peer, status in self.latest.items()
            if self.heard_at[peer] > heard_since and not (status.is_in_round or status.is_flushing)
        ]
        is_held = any(status.is_loading for status in self.latest.values())
        return not is_held and not any(status.period > SLOWER * own.period for status in busy)
