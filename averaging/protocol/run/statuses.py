"""What the other members of a run have last said, and what follows from it."""

from collections.abc import Collection

from averaging.limits import MAX_LINKED_PEERS
from averaging.protocol.run.news import Gossip, MemberDown, MemberUp, StatusHeard
from averaging.protocol.run.positions import Position, Status, best_of
from averaging.protocol.wire.fields import NEVER
from averaging.timeouts import LEASE_SECONDS, MAX_STRAGGLER_SECONDS

SLOWER = 1.5  # a peer that takes this many times as long is worth another batch of our own
JOINING = "the other peers are still loading the run's state"


class Statuses:
    def __init__(self) -> None:
        self.members: set[str] = set()
        self.latest: dict[str, Status] = {}  # of the members
        self.keepers: dict[str, Status | None] = {}
        self.heard_at: dict[str, float] = {}
        self.unfit: set[str] = set()  # their state does not suit this peer, so we go on without them
        self._distrusted: set[str] = set()  # of those, the ones that claim a history which nobody else has seen
        self.lost: set[str] = set()  # members that vanished in the middle of the run
        self.vanished: set[str] = set()  # the peers that last went without a goodbye, keepers included
        self._log_wanted_until = -NEVER

    def on_news(self, news: Gossip, now: float) -> None:
        match news:
            case MemberUp(peer, is_keeper):
                self._on_up(peer, is_keeper)
            case MemberDown(peer, has_left):
                self._on_down(peer, now, has_left)
            case StatusHeard(peer, status):
                self._on_status(peer, status, now)

    def _on_up(self, peer: str, is_keeper: bool) -> None:
        self.lost.discard(peer)
        self.vanished.discard(peer)
        if is_keeper:
            self.keepers[peer] = None
        else:
            self.members.add(peer)

    def _on_down(self, peer: str, now: float, has_left: bool) -> None:
        status = self.latest.pop(peer, None)
        if status and (status.wants_log or status.is_in_round) and not has_left:
            self._log_wanted_until = now + LEASE_SECONDS  # it may come back for the rest of its download or its round
        if status and not (has_left or status.has_flushed or status.is_away) and len(self.lost) < MAX_LINKED_PEERS:
            self.lost.add(peer)
        if not has_left:
            self.vanished = {*list(self.vanished)[1 - MAX_LINKED_PEERS :], peer}
        self.members.discard(peer)
        self.unfit.discard(peer)
        self._distrusted.discard(peer)
        self.keepers.pop(peer, None)
        self.heard_at.pop(peer, None)

    def _on_status(self, peer: str, status: Status, now: float) -> None:
        if peer in self.members:
            self.latest[peer] = status
            self.heard_at[peer] = now
        elif peer in self.keepers:
            self.keepers[peer] = status
        if status.is_loading:
            self.unfit.discard(peer)

    @property
    def have_all_spoken(self) -> bool:
        return self.members <= self.latest.keys() and all(self.keepers.values())

    @property
    def present(self) -> set[str]:
        """The members that a round may wait for."""
        return self.members - {peer for peer, status in self.latest.items() if status.is_away}

    def unlike(self, settings: tuple[tuple[str, str], ...]) -> dict[str, str]:
        """Return the members that no round of ours can seat, each with the setting that differs."""
        return {
            peer: _difference(name, own, peer, theirs)
            for peer, status in self.latest.items()
            if status.settings != settings
            for (name, own), (_, theirs) in zip(settings, status.settings, strict=False)
            if own != theirs
        }

    def unlike_all(self, settings: tuple[tuple[str, str], ...]) -> str:
        """Return what differs if every member that trains has other settings, and otherwise an empty string."""
        unlike = self.unlike(settings)
        entered = [peer for peer, status in self.latest.items() if not status.is_loading]
        return unlike[entered[0]] if entered and all(peer in unlike for peer in entered) else ""

    def distrust(self, peers: Collection[str]) -> list[str]:
        """Return those that were trusted until now."""
        fresh = [peer for peer in peers if peer in self.offers()]
        self.unfit.update(fresh)
        self._distrusted.update(fresh)
        return fresh

    def trust_those_at(self, own: Position) -> None:
        for peer in [peer for peer in self._distrusted if peer in self.latest and self.latest[peer].position == own]:
            self._distrusted.discard(peer)
            self.unfit.discard(peer)

    @property
    def want_seal(self) -> bool:
        return any(each and each.wants_seal for each in [*self.latest.values(), *self.keepers.values()])

    def want_log(self, now: float) -> bool:
        return now < self._log_wanted_until or any(status.wants_log for status in self.latest.values())

    def offers(self) -> dict[str, Status]:
        """Return the members and keepers that have a state to give."""
        everyone = {**self.keepers, **self.latest}
        return {
            peer: each for peer, each in everyone.items() if each and not each.is_loading and peer not in self.unfit
        }

    def donors(self, *others: Position) -> dict[str, Status]:
        """Return the peers that hold the best state on offer, unless one of `others` is better still."""
        offers = self.offers()
        best = best_of([*others, *(each.position for each in offers.values())]) if offers else None
        return {peer: each for peer, each in offers.items() if each.position == best}

    def ahead_of(self, position: Position) -> list[str]:
        return [peer for peer, status in self.donors(position).items() if not position.keeps_up_with(status.position)]

    def is_chased(self, *, costs_training: bool) -> bool:
        """Return whether a member is catching up. Where waiting is dear, only one that has been outrun counts."""
        others = (status for peer, status in self.latest.items() if peer not in self.unfit)
        return any(each.is_chasing if costs_training else each.is_loading and each.wants_log for each in others)

    def wanting_a_round(self) -> set[str]:
        return {peer for peer, each in self.latest.items() if each.is_flushing or each.is_in_round} - self.unfit

    def yet_to_flush(self, now: float, patience: float) -> dict[str, float]:
        ends = {
            peer: self.heard_at[peer] + patience
            for peer, status in self.latest.items()
            if not status.has_flushed and peer not in self.unfit
        }
        return {peer: end for peer, end in ends.items() if end > now}

    def straggler_wait(self, own_period: float, least: float) -> float:
        """Wait for a straggler twice as long as the slowest peer usually trains between rounds."""
        slowest = max([own_period, *(status.period for status in self.latest.values() if not status.is_away)])
        return max(least, min(MAX_STRAGGLER_SECONDS, 2 * slowest))

    def level_with(self, own: Position) -> list[Status]:
        """Peers that average in groups are never at quite the same point."""
        return [
            status
            for status in self.latest.values()
            if status.position.rounds >= own.rounds and own.keeps_up_with(status.position) and not status.is_loading
        ]

    def are_calling(self, own: Position) -> bool:
        return any((each.is_in_round or each.is_due) and not each.is_flushing for each in self.level_with(own))

    def are_ready(self, own_period: float, heard_since: float) -> bool:
        # Instead of waiting for a slower peer to finish its batch, we add more of our own.
        busy = [
            status
            for peer, status in self.latest.items()
            if self.heard_at[peer] > heard_since and not (status.is_in_round or status.is_flushing or status.is_away)
        ]
        return not any(status.period > SLOWER * own_period for status in busy)

    def why_absent(self) -> str:
        """Return why no other member was in a round, or an empty string if there is none."""
        training = self.members - {peer for peer, status in self.latest.items() if status.has_flushed}
        joining = {peer for peer, status in self.latest.items() if status.is_away or status.is_loading}
        if late := training - joining - self.unfit:
            return f"the other peers did not come to the round in time: it waited for {len(late)}"
        if training & self.unfit:
            return "the other peers have another model or other settings"
        if training:
            return JOINING
        return f"it has lost contact with the other peers: {len(self.lost)} went without a goodbye" if self.lost else ""


def _difference(name: str, own: str, peer: str, theirs: str) -> str:
    if name == "strategy":
        return f"{peer} has another strategy: it runs {theirs}, and this peer runs {own}"
    return f"its {name} is {own}, and that of {peer} is {theirs}"
