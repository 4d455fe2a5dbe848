"""The product's `Sender` and `Reducer` on whole numbers, with a chunk that is one number."""

import collections
import hashlib
from fractions import Fraction
from typing import NamedTuple

from averaging.protocol.round import events
from averaging.protocol.round.division import AttemptError, Division
from averaging.protocol.round.gathering import Reducer
from averaging.protocol.round.roll import Roll
from averaging.protocol.round.sending import Listing, Sender
from averaging.protocol.wire.messages import AveragingMode


class Data(NamedTuple):
    round_id: bytes
    index: int
    value: object
    listing: Listing | None = None  # of a mean


def division_of(plan, chunks, chunk_bytes=1 << 21):
    """Its chunks are large enough for the windows to matter."""
    reducers = [seat_id for seat_id, seat in enumerate(plan.seats) if seat.share]
    senders = frozenset(seat_id for seat_id, seat in enumerate(plan.seats) if seat.offer.counted_weight)
    return Division(
        plan,
        [reducers[len(reducers) * index // chunks] for index in range(chunks)],
        [senders] * chunks,
        senders,
        chunk_bytes,
    )


class Exchange:
    """:param send: takes a peer and `Data`. :param tell: takes an event for the participant."""

    def __init__(self, me, division, values, now, send, tell):
        self.plan, self.seat_id, self.roll = division.plan, division.plan.seat_ids[me], Roll()
        self.means, self.uploads, self.is_over = {}, collections.Counter(), False
        self.sender = Sender(self.seat_id, division, 1.0, lambda reducer: False)
        self.reducer = Reducer(self.seat_id, division, now) if self.plan.seats[self.seat_id].share else None
        self._values, self._send, self._tell = values, send, tell
        self._inbox, self._is_settled = [], False

    def post(self, mail):
        """`mail` is a `Roll`, or a peer with its `Data`."""
        if isinstance(mail, Roll):
            self.is_over |= self.seat_id in mail.out
            self._is_settled &= not (mail.is_confirmed and mail.dropped != self.roll.dropped)
        self._inbox.append(mail)

    def advance(self, now):
        if self.is_over or self._is_settled:
            return
        try:
            while self._inbox:
                self._read(self._inbox.pop(0), now)
            while self._contribute(now) | self._reduce():
                pass
        except AttemptError as error:
            self.is_over = True
            return self._tell(events.ReduceFailed(self.plan.round_id, str(error), blame=error.blame))
        if self.sender.is_done:
            self._is_settled = True
            listings = sorted(self.sender.listings.items())
            described = [(self.means[index], each.reducer, sorted(each.missing)) for index, each in listings]
            is_aux = self.plan.seats[self.seat_id].offer.mode is AveragingMode.AUX
            digest = b"" if is_aux else hashlib.sha256(repr([described, sorted(self.roll.dropped)]).encode()).digest()
            excused = frozenset().union(*(each.missing for _, each in listings))
            self._tell(events.Reduced(self.plan.round_id, digest, self.roll.dropped, excused))

    def _read(self, mail, now):
        if isinstance(mail, Roll):
            self.roll = mail
            self.sender.on_roll(mail)
            if self.reducer and (lacking := self.reducer.on_roll(mail)):
                self._tell(events.Lacking(self.plan.round_id, lacking))
            return
        peer, data = mail
        if data.listing is None:
            self.reducer.on_contribution(self.plan.seat_ids[peer], data.index, data.value, now)
        elif self.sender.on_mean(data.index, data.listing):
            self.means[data.index] = data.value

    def _contribute(self, now):
        for index, reducer in (due := self.sender.due(100)):
            self.uploads[index, reducer] += 1
            if reducer == self.seat_id:
                self.reducer.on_contribution(reducer, index, self._values[index], now)
            else:
                self._send(self.plan.peers[reducer], Data(self.plan.round_id, index, self._values[index]))
        return bool(due)

    def _reduce(self):
        for index, values, missing in (closed := self.reducer.close(100) if self.reducer else []):
            weights = {seat_id: int(self.plan.seats[seat_id].offer.weight) for seat_id in values}
            mean = self.means[index] = Fraction(
                sum(weights[each] * values[each] for each in values), sum(weights.values())
            )
            data = Data(self.plan.round_id, index, mean, Listing(self.seat_id, missing))
            self.sender.on_mean(index, data.listing)
            for seat_id, peer in enumerate(self.plan.peers):
                if seat_id != self.seat_id and seat_id not in self.roll.out:
                    self._send(peer, data)
        return bool(closed)
