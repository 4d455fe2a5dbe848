"""Checks the promise as things happen, and keeps the transcript."""

import collections
import dataclasses

import msgspec

from averaging.protocol.round import events
from averaging.protocol.wire.messages import Offer, Plan


class ViolationError(AssertionError):
    def __init__(self, seed, reason, transcript):
        super().__init__(f"{transcript}\n\nSeed {seed}: {reason}\nReplay it with: scripts/simulate --seed {seed}")
        self.seed, self.reason = seed, reason


class Judge:
    def __init__(self, seed, clock):
        self._seed, self._clock, self._log = seed, clock, []
        self.verdicts = {}
        self._plans, self._rounds_by_ticket, self._digests = {}, {}, collections.defaultdict(dict)

    def note(self, who, what):
        self._log.append((self._clock.now, who, what))

    def require(self, condition, reason):
        if not condition:
            raise ViolationError(self._seed, reason, self.transcript())

    def on_start(self, peer, plan):
        self._plans[plan.round_id] = plan
        ticket = plan.seats[plan.peers.index(peer)].ticket
        self.require(ticket not in self._rounds_by_ticket, f"{peer} used a ticket twice")
        self._rounds_by_ticket[ticket] = plan.round_id

    def on_reduced(self, peer, round_id, digest):
        self._digests[round_id][peer] = digest

    def on_verdict(self, peer, round_id, commit):
        """`peer` has applied the round, or has told its user or another peer how the round ended."""
        first, verdict = self.verdicts.setdefault(round_id, (peer, commit))
        if verdict != commit:
            committer, aborter = (peer, first) if commit else (first, peer)
            self.require(False, f"disagreement: {committer} committed {_brief(round_id)}, and {aborter} aborted it")
        if commit:
            digests = self._digests[round_id]
            is_whole = len(digests) == len(self._plans[round_id].seats) and len(set(digests.values()) - {b""}) == 1
            self.require(is_whole, f"{peer} committed a round without every member holding the same result")

    def transcript(self):
        return "\n".join(f"{time:9.3f}  {who}  {_brief(what)}" for time, who, what in self._log)


def _brief(value):
    match value:
        case bytes():
            return value.hex()[:4] or "-"
        case events.Received(peer, message):
            return f"<- {peer} {_brief(message)}"
        case Plan():
            return f"Plan({_brief(value.round_id)}: {' '.join(value.peers)})"
        case Offer():
            return value.mode.name
        case frozenset():
            return "".join(sorted(value))
        case msgspec.Struct():
            fields = msgspec.structs.astuple(value)
        case _ if dataclasses.is_dataclass(value):
            fields = vars(value).values()
        case _:
            return str(value)
    return f"{type(value).__name__}({', '.join(map(_brief, fields))})"
