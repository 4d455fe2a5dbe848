"""Checks the promise as things happen, and keeps the transcript."""

import collections
import dataclasses
from fractions import Fraction

import msgspec

from averaging.protocol.round import events
from averaging.protocol.wire.messages import AveragingMode, Offer, Plan, Value


class ViolationError(AssertionError):
    def __init__(self, seed, reason, transcript):
        super().__init__(f"{transcript}\n\nSeed {seed}: {reason}\nReplay it with: scripts/simulate --seed {seed}")
        self.seed, self.reason = seed, reason


class Judge:
    def __init__(self, seed, clock):
        self._seed, self._clock, self._log = seed, clock, []
        self.verdicts, self.kinds = {}, collections.Counter()  # of the rounds that were applied
        self._values, self._results = {}, {}
        self._plans, self._rounds_by_ticket, self._digests = {}, {}, collections.defaultdict(dict)

    def note(self, who, what):
        self._log.append((self._clock.now, who, what))

    def require(self, condition, reason):
        if not condition:
            raise ViolationError(self._seed, reason, self.transcript())

    def on_start(self, peer, plan, values):
        self._values[plan.round_id, peer] = values
        self._plans[plan.round_id] = plan
        ticket = plan.seats[plan.peers.index(peer)].ticket
        self.require(ticket not in self._rounds_by_ticket, f"{peer} used a ticket twice")
        self._rounds_by_ticket[ticket] = plan.round_id

    def on_reduced(self, peer, round_id, digest, dropped):
        self._digests[round_id][peer, len(dropped)] = digest

    def on_verdict(self, peer, round_id, value):
        """`peer` has applied the round, or has told its user or another peer how the round ended."""
        first, verdict = self.verdicts.setdefault(round_id, (peer, value))
        self.require(
            verdict == value, f"disagreement: {first} has {verdict} for {_brief(round_id)}, and {peer} {value}"
        )
        if value:
            holders = [digest for (_, version), digest in self._digests[round_id].items() if version == value.version]
            is_held = 2 * holders.count(value.digest) > self._plans[round_id].trainers
            self.require(is_held, f"{peer} committed a result that most trainers have never held")

    def on_applied(self, peer, exchange, digest):
        """Compare with the means of the values that the listed members really had."""
        plan, listings, dropped = exchange.plan, exchange.sender.listings, exchange.roll.dropped
        self.on_verdict(peer, plan.round_id, Value(len(dropped), digest))
        result = exchange.means, listings
        self.require(self._results.setdefault(plan.round_id, result) == result, f"disagreement: {peer} has other means")
        senders = {rank: seat for rank, seat in enumerate(plan.seats) if seat.offer.mode is not AveragingMode.AUX}
        for index, listing in listings.items():
            listed = [seat for rank, seat in senders.items() if rank not in listing.missing]
            total = sum(int(each.offer.weight) * self._values[plan.round_id, each.peer][index] for each in listed)
            mean = Fraction(total, sum(int(each.offer.weight) for each in listed))
            self.require(exchange.means[index] == mean, f"chunk {index} is not the mean of those that it lists")
        gaps = {each.missing for each in listings.values()}
        if all(each.offer.allows_gaps for each in senders.values()) and not plan.is_partial:
            self.require(max(exchange.uploads.values(), default=1) == 1, f"{peer} sent a reducer a chunk twice")
            self.kinds["with gaps"] += len(gaps) > 1
        else:
            self.require(gaps == {dropped.intersection(senders)}, "an exact round has other members in other chunks")
        self.kinds["without a reducer"] += any(plan.seats[rank].share for rank in dropped)
        self.kinds["without a client"] += any(not plan.seats[rank].share for rank in dropped)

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
            return "".join(sorted(map(str, value)))
        case msgspec.Struct():
            fields = msgspec.structs.astuple(value)
        case _ if dataclasses.is_dataclass(value):
            fields = vars(value).values()
        case _:
            return str(value)
    return f"{type(value).__name__}({', '.join(map(_brief, fields))})"
