"""Who is linked, who is looking for a group, and how long each is worth waiting for."""

from dataclasses import dataclass

from averaging.protocol.messages import Announce

QUIET_SECONDS = 2.0  # a newcomer trusts its roster once nobody has arrived for this long
PATIENCE_DECAY = 0.25  # for each round in a row that a peer sits out
MAX_ABSENCES = 8
HOLD_SECONDS = 1800.0  # the longest that a group waits for a peer that is loading state


@dataclass
class Attendee:
    announce: Announce | None = None
    follows_another: bool = False  # so there is no use in joining it
    absences: int = 0
    announced_lately: bool = False  # since our own last plan
    excused: bool = False  # it found a full group while we were looking
    is_holding: bool = False
    due_from: float = float("-inf")  # when its hold ends or ended


class Attendance:
    def __init__(self, now: float) -> None:
        self.peers: dict[str, Attendee] = {}
        self.is_veteran = False  # we have been in a group, so the roster has had time to fill
        self._most_peers = 0
        self._last_arrival = now

    def on_up(self, peer: str, now: float) -> None:
        self.peers[peer] = Attendee()
        self._most_peers = max(self._most_peers, len(self.peers))
        self._last_arrival = now

    def on_down(self, peer: str) -> None:
        del self.peers[peer]

    def on_announce(self, peer: str, announce: Announce) -> None:
        self.peers[peer] = Attendee(announce, announced_lately=True)

    def on_hold(self, peer: str, is_holding: bool, now: float) -> None:
        attendee = self.peers[peer]
        if is_holding != attendee.is_holding:
            attendee.is_holding, attendee.absences = is_holding, 0
            attendee.due_from = now + HOLD_SECONDS * is_holding

    def on_withdraw(self, peer: str, ticket: bytes, *, excused: bool = False) -> None:
        attendee = self.peers.get(peer)
        if attendee and attendee.announce and attendee.announce.ticket == ticket:
            attendee.announce, attendee.excused = None, excused

    def on_begin(self) -> None:
        for attendee in self.peers.values():
            attendee.excused = False

    def on_grouped(self, tickets: dict[str, bytes]) -> None:
        self.is_veteran = True
        for peer, attendee in self.peers.items():
            if peer in tickets:
                self.on_withdraw(peer, tickets[peer])
            elif not (attendee.announce or attendee.announced_lately):
                attendee.absences = min(MAX_ABSENCES, attendee.absences + 1)
            attendee.announced_lately = False

    def patience_for(self, peer: str, schema_digest: bytes) -> float:
        """Return the fraction of the wait for stragglers that `peer` gets."""
        attendee = self.peers[peer]
        if attendee.excused or (attendee.announce and attendee.announce.schema_digest != schema_digest):
            return 0.0
        return PATIENCE_DECAY**attendee.absences

    def trusted_at(self, target_size: int | None, straggler_wait: float) -> float:
        """Return the time from which the roster counts as complete."""
        if self.is_veteran or (target_size and self._most_peers + 1 >= target_size):
            return float("-inf")
        return self._last_arrival + (straggler_wait if target_size else min(straggler_wait, QUIET_SECONDS))
