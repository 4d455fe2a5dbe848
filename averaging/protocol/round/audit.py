"""Whether a round's reducers have told the truth. It runs between the all-reduce and Ready, with no I/O and no clock.

1. Once every member holds its means, the voters reveal nonces that they had pledged. Those seed a random projection.
2. Each member sends the voters the projections of its contribution. A mean is linear, so they add up to the mean's.
3. A voter reduces a shard a second time where they do not, and where the seed picks the round for a spot check.
4. A voter that finds a shard false has the other voters check it too, and then aborts. Each judges for itself.

Only step 3 can accuse anyone, so a projection that is off by chance costs time and raises no alarm.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from averaging.limits import SKETCH_VALUES, SPOT_CHECKS
from averaging.protocol.round.bans import Blame
from averaging.protocol.wire.audit_messages import ROW_BYTES, AuditMessage, Checked, Doubt, Held, Reveal, Sketch
from averaging.protocol.wire.messages import AveragingMode, Plan

SUM_ERROR = 1e-5  # of the terms' sizes, for projections that are computed in float32

_ROW = struct.Struct(f"<{SKETCH_VALUES}f")


class Section(NamedTuple):
    """The part of one reducer's shard that has one dtype and one codec."""

    reducer: int
    tolerance: float  # for rounding, as a part of the mean's size


class Finding(NamedTuple):
    reason: str
    blame: Blame
    is_lie: bool = False  # this peer has seen it for itself


def audited_reducers(plan: Plan, is_trusted: Callable[[str], bool], dropped: Collection[int] = ()) -> list[int]:
    """A lone voter has nobody to check it, because clients may have no link to each other."""
    voters = [peer for peer in plan.voters if plan.seat_ids[peer] not in dropped]
    checkable = [*(voters if len(voters) > 1 else ()), *(plan.peers[each] for each in sorted(plan.home_reducers))]
    seat_ids = (plan.seat_ids[peer] for peer in checkable if plan.size > 1 and not is_trusted(peer))
    untrusted = [seat_id for seat_id in seat_ids if seat_id not in dropped]
    return [seat_id for seat_id in untrusted if plan.seats[seat_id].share]


class Audit:
    """After each input, the caller looks whether `needs_sketch` or `next_check()` has work for it.

    :param checks_all: the mean is not linear, so every shard gets a second reducer.
    """

    def __init__(
        self,
        me: str,
        plan: Plan,
        sections: Sequence[Section],
        nonce: bytes,
        checks_all: bool,
        send: Callable[[str, AuditMessage], None],
        dropped: frozenset[int] = frozenset(),
    ) -> None:
        seats = [seat for seat_id, seat in enumerate(plan.seats) if seat_id not in dropped]
        self.seed = b""
        self.findings: dict[int, Finding] = {}  # by the shard's reducer
        self._me = me
        self._plan = plan
        self._peers = plan.peers
        self._dropped = dropped
        self._members = {seat.peer for seat in seats}
        self._voters = [peer for peer in plan.voters if peer in self._members]
        self._contacts = [peer for peer in plan.contacts(me) if peer in self._members]
        self._shares = {seat.peer: seat.share for seat in plan.seats}
        self._trainers = {seat.peer for seat in seats if seat.offer.mode is not AveragingMode.AUX}
        self._sections = sections
        self._shards = {section.reducer for section in sections}
        self._nonce = nonce
        self._checks_all = checks_all
        self._send = send
        self._held: dict[str, bytes] = {}
        self._nonces: dict[str, bytes] = {}
        self._sketches: dict[str, Sketch] = {}
        self._has_sketched = me not in self._trainers
        self._is_screened = False
        self._unchecked: set[int] = set()
        self._checked: set[int] = set()
        self._doubters: dict[str, set[int]] = {}  # who wait for our checks
        self._unconfirmed: set[str] | None = None  # the voters that we wait for, once we have doubted

    @property
    def needs_sketch(self) -> bool:
        return bool(self.seed) and not self._has_sketched

    @property
    def has_passed(self) -> bool:
        if self._me not in self._voters:
            return self._has_sketched and not self.findings
        return self._is_screened and not (self._unchecked or self.findings)

    @property
    def has_failed(self) -> bool:
        """Whether the round is to be aborted now, with the other voters having seen why."""
        return self._unconfirmed == set()

    def next_check(self) -> int | None:
        """Return a reducer whose shard this peer must reduce again."""
        return min(self._unchecked, default=None) if self._is_screened else None

    def on_held(self) -> None:
        pledge = _hash(self._nonce) if self._me in self._voters else b""
        self._tell(self._contacts, Held(self._plan.round_id, pledge, self._dropped))

    def on_sketched(self, contribution: bytes, mean: bytes, mean_digests: dict[int, bytes]) -> None:
        self._has_sketched = True
        self._tell(self._voters, Sketch(self._plan.round_id, contribution, mean, mean_digests))

    def on_checked(
        self,
        reducer: int,
        is_right: bool,
        mean_digest: bytes,
        shown: Mapping[int, bytes],
        receipts: Mapping[int, bytes],
    ) -> None:
        """Judge a second reduction.

        :param is_right: the mean that the reducer has shown us fits the contributions that the members have shown us.
        :param shown: a hash of each of those. `receipts` has the same for what the reducer says that it got.
        """
        name = self._peers[reducer]
        witnesses = [self._me] if self._me in self._trainers else [peer for peer in self._sketches if peer != name]
        agreeing = sum(self._sketches[peer].mean_digests.get(reducer) == mean_digest for peer in witnesses)
        disputed = [self._peers[seat_id] for seat_id, digest in shown.items() if receipts.get(seat_id) != digest]
        is_plain = not disputed or self._me in disputed or name in disputed or len(disputed) > max(1, len(shown) / 2)
        if 2 * agreeing < len(witnesses) or (not is_right and is_plain):
            self.findings[reducer] = Finding(f"{name} has sent a false mean", Blame(name), is_lie=True)
        elif not is_right:
            reason = f"{name} and {disputed[0]} disagree on what the latter has contributed"
            self.findings[reducer] = Finding(reason, Blame((name, disputed[0])[self.seed[0] % 2], is_certain=False))
        self._unchecked.discard(reducer)
        self._checked.add(reducer)
        self._advance()

    def on_message(self, peer: str, message: AuditMessage) -> None:
        is_among_voters = peer in self._voters and self._me in self._voters
        match message:
            case Held() if peer in self._members:
                self._held.setdefault(peer, message.pledge)
            case Reveal() if peer in self._voters and peer not in self._nonces:
                if _hash(message.nonce) != self._held.get(peer):
                    self._refuse(peer, "has revealed another nonce than it pledged")
                else:
                    self._nonces[peer] = message.nonce
            case Sketch() if peer in self._trainers:
                if {len(message.contribution), len(message.mean)} != {len(self._sections) * ROW_BYTES}:
                    self._refuse(peer, "has sent a sketch that does not fit the plan")
                else:
                    self._sketches.setdefault(peer, message)
            case Doubt() if is_among_voters and peer != self._me:
                doubted = {
                    seat_id
                    for seat_id in message.shards
                    if seat_id in self._shards and self._peers[seat_id] != self._me
                }
                self._doubters[peer] = doubted
                self._unchecked |= doubted - self._checked
            case Checked() if self._unconfirmed:
                self._unconfirmed.discard(peer)
        self._advance()

    def _advance(self) -> None:
        is_voter = self._me in self._voters
        if is_voter and self._me not in self._nonces and len(self._held) == len(self._members):
            return self._tell(self._contacts, Reveal(self._plan.round_id, self._nonce))
        if not self.seed and len(self._nonces) == len(self._voters):
            self.seed = _hash(b"".join(self._nonces[voter] for voter in self._voters))
        if is_voter and self.seed and not self._is_screened and len(self._sketches) == len(self._trainers):
            self._is_screened = True
            self._unchecked |= {seat_id for seat_id in self._suspects() if self._peers[seat_id] != self._me}
        for peer in [peer for peer, shards in self._doubters.items() if shards <= self._checked]:
            del self._doubters[peer]
            self._send(peer, Checked(self._plan.round_id))
        if self.findings and self._unconfirmed is None and not self._unchecked:
            self._unconfirmed = set(self._voters) - {self._me, *(self._peers[seat_id] for seat_id in self.findings)}
            for voter in self._voters:
                if voter in self._unconfirmed:
                    self._send(voter, Doubt(self._plan.round_id, tuple(self.findings)))

    def _suspects(self) -> set[int]:
        picked = {seat_id for seat_id in self._shards if self._second_reducer_of(seat_id) == self._me}
        if self._checks_all:
            return picked
        terms = zip(*(_ROW.iter_unpack(each.contribution) for each in self._sketches.values()), strict=True)
        witnesses = [self._sketches[self._me]] if self._me in self._trainers else self._sketches.values()
        means = zip(*(_ROW.iter_unpack(rows) for rows in {each.mean for each in witnesses}), strict=True)
        sections = zip(self._sections, terms, means, strict=True)
        return picked | {each.reducer for each, rows, held in sections if not _adds_up(rows, held, each.tolerance)}

    def _second_reducer_of(self, reducer: int) -> str | None:
        """Voters take turns round a ring, so that each checks about one shard. Those with slow links are spared."""
        if not self._checks_all and int.from_bytes(_hash(self.seed)) % SPOT_CHECKS:  # all at once costs least
            return None
        ring = self._voters
        if reducer not in self._plan.home_reducers:
            place = ring.index(self._peers[reducer])
            ring = [*ring[place + 1 :], *ring[:place]]
        largest = max(self._shares[peer] for peer in ring)
        able = [peer for peer in ring if 2 * self._shares[peer] >= largest]
        return able[int.from_bytes(self.seed) % len(able)]

    def _refuse(self, peer: str, deed: str) -> None:
        self.findings.setdefault(self._plan.seat_ids[peer], Finding(f"{peer} {deed}", Blame(peer)))
        self._unconfirmed = set()

    def _tell(self, peers: Collection[str], message: AuditMessage) -> None:
        """A voter hears its own word too."""
        for peer in peers:
            if peer != self._me:
                self._send(peer, message)
        if self._me in self._voters:
            self.on_message(self._me, message)


def _adds_up(terms: Sequence[Sequence[float]], means: Sequence[Sequence[float]], tolerance: float) -> bool:
    total = [sum(column) for column in zip(*terms, strict=True)]
    allowed = tolerance * math.hypot(*total) + SUM_ERROR * sum(math.hypot(*row) for row in terms)
    return math.isfinite(allowed) and all(math.dist(total, mean) <= allowed for mean in means)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
