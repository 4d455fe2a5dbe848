"""Words for a search that has not found a group."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

from averaging.errors import NoGroupError, SchemaMismatchError
from averaging.protocol.round.attendance import Attendance
from averaging.protocol.round.events import Begin
from averaging.protocol.wire.fields import Schema
from averaging.protocol.wire.messages import SETTING, AveragingMode
from averaging.timeouts import MAX_STRAGGLER_SECONDS, USUAL_START_SECONDS

MAX_LISTED = 8


def first_difference(ours: Schema, theirs: Schema, peer: str) -> str:
    settings = sum(name.startswith(SETTING) for name, _ in ours)
    for position, (own, other) in enumerate(itertools.zip_longest(ours, theirs), -settings):
        if own != other:
            name = (own or other)[0]
            if position < 0 and other and other[0] == name:
                return f"{name} differs: here it is {own[1]}, and on peer {peer} it is {other[1]}"
            here, there = ("missing" if tensor is None else " ".join(tensor) for tensor in (own, other))
            return f"{name} (position {position}) differs: here it is {here}, and on peer {peer} it is {there}"
    return f"peer {peer} has the same tensors but other averaging settings"


@dataclass
class Findings:
    """What one step has learned about why it has no group."""

    me: str
    request: Begin
    attendance: Attendance
    mismatches: dict[str, str] = field(default_factory=dict)
    shunned: Collection[str] = ()
    last_abort: str = ""
    no_quorum: str = ""

    def is_outvoted(self) -> bool:
        """Return whether waiting is hopeless: too few peers may fit, and at least as many are known not to."""
        if not self.mismatches:
            return False
        may_fit = 1 + len(self.attendance.peers.keys() - self.mismatches.keys())
        return may_fit < self.request.topology.least and may_fit <= len(self.mismatches)

    def is_usual(self, seconds: float) -> bool:
        """Return whether this is only a wait for peers that are starting, or that are slower."""
        members = 1 + sum(not attendee.is_assistant for attendee in self.attendance.peers.values())
        patience = MAX_STRAGGLER_SECONDS if members >= self.request.topology.least else USUAL_START_SECONDS
        return seconds < patience and not (self.mismatches or self.shunned or self.last_abort or self.no_quorum)

    def summary(self) -> str:
        peers = self.attendance.peers
        states = [f"{peer} {self._state(peer)}" for peer in itertools.islice(peers, MAX_LISTED)]
        seen = f"{len(peers)} other peer(s) in this run: {'; '.join(states)}" if peers else "no other peer in this run"
        summary = f"A group needs {self.request.topology.least} members, and this peer sees {seen}."
        if self.no_quorum:
            return f"The group has no quorum: {self.no_quorum}. This peer sees {seen}."
        if not peers:
            summary += " Check that all peers use the same run name (prefix), and initial peers from one swarm."
        if not peers and self.request.offer.mode is AveragingMode.CLIENT:
            summary += " This peer only dials out, so another must accept connections: run `peermean node --assist`."
        return f"{summary} The last attempt was aborted: {self.last_abort}." if self.last_abort else summary

    def error(self, seconds: float) -> NoGroupError:
        if self.mismatches:
            return SchemaMismatchError(
                f"{next(iter(self.mismatches.values()))}. "
                f"All peers must average the same tensors in the same order, with the same settings. {self.summary()}"
            )
        return NoGroupError(f"No group formed within {seconds:.3g} s. {self.summary()}")

    def _state(self, peer: str) -> str:
        if peer in self.mismatches:
            return "has different tensors or settings"
        attendee = self.attendance.peers[peer]
        if peer in self.shunned:
            return "is left out for spoiling rounds"
        if attendee.announce and self.me in attendee.announce.shunned:
            return "leaves this peer out for a while, for spoiling rounds"
        if attendee.is_assistant:
            return "only assists"
        if attendee.is_loading:
            return "is loading the swarm's state"
        return "is looking for a group too" if attendee.announce else "has not called step"
