"""Sees to it that peers with one seed do not do the same work."""

from collections.abc import Mapping

import blake3
import torch

from averaging.protocol.run.positions import RoundRecord, Status
from averaging.replica import randomness
from averaging.replica.replica import Replica
from averaging.tensors.buffers import bytes_to_read
from averaging.training.safepoints import sample_of

SAME_ROUNDS = 3  # with the same gradients as another member, and then
SAME_STEPS = 500  # this many steps of them, before a peer gives up


class OwnData:
    """:ivar salt: what this process's random streams should be moved by. It is empty while they are its own."""

    def __init__(self, me: str) -> None:
        self.marks = randomness.stream_marks()
        self.salt = b""
        self._me = me
        self._gradient = b""
        self._same_rounds = 0
        self._same_since = 0
        self._twin = ""

    def on_joined(self, steps: int, others: Mapping[str, Status]) -> None:
        """Those who took the run's steps so far may have had our seed, and may be gone."""
        if steps and not self.salt and all(each.streams[:1] != self.marks[:1] for each in others.values()):
            self.salt = f"step {steps}".encode()

    def compare_seeds(self, others: Mapping[str, Status]) -> None:
        """Peers that share a process share its streams, and so draw other numbers anyway."""
        for status in others.values() if self.salt != self._me.encode() else ():
            alike = [ours == theirs for ours, theirs in zip(self.marks, status.streams, strict=False)]
            if any(alike[1:]) and not alike[0]:
                self.salt = self._me.encode()

    def on_round(self, record: RoundRecord) -> None:
        """The seed does not reach a loader that does not shuffle, or a generator of the script's own."""
        own = record.claims[self._me]
        rank = own.seniority, self._me
        twins = [
            peer
            for peer, each in record.claims.items()
            if each.gradient == own.gradient and (each.seniority, peer) > rank
        ]
        is_same = twins and own.gradient not in (b"", self._gradient)
        self._gradient = own.gradient
        self._same_rounds = self._same_rounds + 1 if is_same else 0
        self._same_since = self._same_since if self._same_rounds > 1 else own.steps
        is_lasting = self._same_rounds >= SAME_ROUNDS and own.steps - self._same_since >= SAME_STEPS
        self._twin = twins[0] if is_lasting else ""

    def check(self) -> None:
        if self._twin:
            raise ValueError(
                f"This peer has had the same gradients as {self._twin} for {SAME_STEPS} steps, so both read the same "
                "batches. Give the loader sampler=averager.sampler(len(data)), or give each peer its own data or seed."
            )


def gradient_mark(replica: Replica) -> bytes:
    gradients = (each.grad for each in reversed(replica.named_parameters().values()))
    last = next((each for each in gradients if type(each) is torch.Tensor and each.layout is torch.strided), None)
    return b"" if last is None else blake3.blake3(bytes_to_read(sample_of(last.resolve_conj()))).digest(8)
