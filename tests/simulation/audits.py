"""Audits of a model all-reduce, with messages that arrive in any order, and with reducers that may lie."""

import collections
import hashlib
import random
import struct

from averaging.limits import SKETCH_VALUES
from averaging.protocol.round.audit import Audit, Section, audited_reducers
from averaging.protocol.wire.messages import AveragingMode, Offer, Plan, Seat

NODE, CLIENT, AUX = AveragingMode


def packed(rows):
    return b"".join(struct.pack(f"<{SKETCH_VALUES}f", *row) for row in rows)


def digest(value):
    return hashlib.sha256(repr(value).encode()).digest()[:16]


class AuditedRound:
    """A shard has as many values as a sketch, so each is its own. Every mean is off by a codec's error."""

    def __init__(self, seed, liars=0, framers=0):
        rng = self.rng = random.Random(seed)
        modes = [NODE] * (2 + liars + framers) + rng.choices([NODE, CLIENT, AUX], k=rng.randrange(4))
        self.names = [chr(ord("a") + rank) for rank in range(len(modes))]
        self.liars, self.framers = set(range(liars)), set(range(liars, liars + framers))
        seats = (Seat(name, bytes(16), Offer(mode), 1.0) for name, mode in zip(self.names, modes, strict=True))
        self.plan = Plan(rng.randbytes(16), tuple(seats))
        self.trainers = [rank for rank, mode in enumerate(modes) if mode is not AUX]
        self.shards = audited_reducers(self.plan, lambda _: False)
        self.error = rng.choice([0, 0.01, 0.2])
        self.values = {
            (rank, shard): [rng.gauss(0, 1) for _ in range(SKETCH_VALUES)]
            for rank in self.trainers
            for shard in self.shards
        }
        self.means = {shard: self._mean_of(shard) for shard in self.shards}
        self._links = collections.defaultdict(collections.deque)
        sections = [Section(shard, 1e-7 + self.error / 2) for shard in self.shards]  # so some are off by chance
        clips = rng.random() < 0.3
        self.audits = [
            Audit(name, self.plan, sections, rng.randbytes(16), clips, self._sender(name)) for name in self.names
        ]

    def _mean_of(self, shard):
        total = map(sum, zip(*(self.values[rank, shard] for rank in self.trainers), strict=True))
        return [
            each * (1 + self.rng.uniform(-1, 1) * self.error) * (-1 if shard in self.liars else 1) for each in total
        ]

    def _sender(self, name):
        return lambda peer, message: self._links[name, peer].append(message)

    def run(self):
        unheld = list(range(len(self.audits)))
        for _ in range(100_000):
            ready = {rank: audit for rank, audit in enumerate(self.audits) if rank not in unheld}
            moves = [(self._hold, unheld, rank) for rank in unheld]
            moves += [(self._deliver, *ends) for ends, queue in self._links.items() if queue]
            moves += [(self._sketch, rank) for rank, audit in ready.items() if audit.needs_sketch]
            moves += [(self._check, rank) for rank, audit in ready.items() if audit.next_check() is not None]
            if not moves or any(audit.has_failed for audit in self.audits):
                return self
            move, *arguments = self.rng.choice(moves)
            move(*arguments)
            assert not (unheld and any(audit.seed for audit in self.audits)), "a reducer could still fit its mean"
        raise AssertionError("the audit never ends")

    def _hold(self, unheld, rank):
        unheld.remove(rank)
        self.audits[rank].on_held()

    def _deliver(self, sender, peer):
        self.audits[self.names.index(peer)].on_message(sender, self._links[sender, peer].popleft())

    def _sketch(self, rank):
        own = [[each + 100 * (rank in self.framers) for each in self.values[rank, shard]] for shard in self.shards]
        digests = {shard: digest(mean) for shard, mean in self.means.items()}
        self.audits[rank].on_sketched(packed(own), packed(self.means.values()), digests)

    def _check(self, rank):
        """A framer shows others another contribution than it gave the reducer."""
        shard = self.audits[rank].next_check()
        receipts = {each: digest(self.values[each, shard]) for each in self.trainers}
        shown = receipts | dict.fromkeys(self.framers - {rank, shard}, b"false")
        is_right = shown == receipts and (shard not in self.liars or rank in self.liars)
        self.audits[rank].on_checked(shard, is_right, digest(self.means[shard]), shown, receipts)

    @property
    def commits(self):
        return all(audit.has_passed for audit in self.audits)

    def named_by(self, rank):
        return {shard for shard, finding in self.audits[rank].findings.items() if finding.is_lie}
