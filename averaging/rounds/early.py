"""Chunks from members that got the plan before we did."""

from dataclasses import dataclass, field

from averaging.limits import MAX_EARLY_BYTES
from averaging.protocol.wire.audit_messages import AuditMessage
from averaging.protocol.wire.messages import Contribution, Mean

BYTES_PER_ENTRY = 1024  # so that empty chunks count too

Arrival = tuple[str, Contribution | Mean | AuditMessage, memoryview]


@dataclass
class _Held:
    round_id: bytes
    arrivals: list[Arrival] = field(default_factory=list)
    nbytes: int = 0
    overflowed: bool = False


class EarlyChunks:
    """Keeps each peer's chunks for the latest round that it named."""

    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}

    def add(self, peer: str, message: Contribution | Mean | AuditMessage, payload: memoryview) -> None:
        if peer not in self._held or self._held[peer].round_id != message.round_id:
            self._held[peer] = _Held(message.round_id)
        held = self._held[peer]
        cost = len(payload) + BYTES_PER_ENTRY
        if held.overflowed or sum(other.nbytes for other in self._held.values()) + cost > MAX_EARLY_BYTES:
            self._held[peer] = _Held(message.round_id, overflowed=True)
        else:
            held.nbytes += cost
            held.arrivals.append((peer, message, memoryview(bytes(payload))))  # a view would pin its whole packet

    def take(self, round_id: bytes) -> list[Arrival] | None:
        """Return the chunks of this round, or None if some had to be dropped."""
        ours = [held for held in self._held.values() if held.round_id == round_id]
        self.clear()
        return None if any(held.overflowed for held in ours) else [item for held in ours for item in held.arrivals]

    def forget(self, peer: str) -> None:
        self._held.pop(peer, None)

    def clear(self) -> None:
        self._held.clear()
