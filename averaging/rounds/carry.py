"""The weight that a peer takes from one small group to the next, so that mixing keeps the swarm's weighted mean."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import blake3

from averaging.protocol.wire.messages import AveragingMode, Plan
from averaging.tensors.average import Average
from averaging.tensors.snapshot import Snapshot


@dataclass(frozen=True)
class Carry:
    """A group's average stands for the whole group, so each member takes an equal part of its weight.

    That holds only while the tensors are still that average. After any training they are a new contribution.
    """

    given: float
    weight: float
    indices: list[int]
    digest: bytes

    @classmethod
    def out_of(
        cls, plan: Plan, weights: Iterable[float], void: Collection[str], given: float, average: Average
    ) -> "Carry":
        members = [pair for pair in zip(plan.seats, weights, strict=True) if pair[0].peer not in void]
        trainers = sum(seat.offer.mode is not AveragingMode.AUX for seat, _ in members)
        slots = average.snapshot.slots
        parts = (average.buffer.bytes[at : at + slots[index].nbytes] for index, at in average.offsets.items())
        real = [weight for seat, weight in members if not seat.offer.is_idle]
        return cls(given, sum(weight / trainers for weight in real), list(average.offsets), _digest(parts))

    def weight_for(self, given: float, snapshot: Snapshot) -> float:
        if given not in (self.given, 1.0) or not all(index in snapshot for index in self.indices):
            return given
        parts = snapshot.read((index, 0, snapshot.slots[index].nbytes) for index in self.indices)
        return self.weight if _digest(parts) == self.digest else given


def _digest(parts: Iterable[memoryview]) -> bytes:
    hasher = blake3.blake3()
    for part in parts:
        hasher.update(part)
    return hasher.digest()
