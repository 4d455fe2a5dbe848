"""Has a flush deliver what a slow member still owes, although it has trained nothing since its last round."""

import blake3
from msgspec.structs import replace

from averaging.protocol.run.positions import Claim
from averaging.rounds.result import RoundResult
from averaging.training.parts import Parts


class LastArrears:
    """They travel in a round where nobody has weight, so they count as one member's among all, as they would have."""

    def __init__(self, parts: Parts) -> None:
        self._session = parts.session
        self._worker = parts.worker
        self._samples = 1.0  # that its last round left out. With none, the round would change no position.
        self._rounds = 0  # in a row that have taken some of them

    def completed(self, claim: Claim) -> Claim:
        if claim.samples or not (claim.remainder and self._session.arrears.tensors):
            return claim
        unlike_any = blake3.blake3(self._session.node.peer_id.to_bytes()).digest(len(claim.remainder))
        return replace(claim, samples=self._samples, periods=0.0, remainder=unlike_any)  # so the flush goes on

    def on_round(self, result: RoundResult, samples: float) -> None:
        me = self._session.node.peer_id
        if samples:
            self._samples = samples * (1 - result.delivered.get(me, 1.0)) or self._samples
            self._rounds = 0
        else:
            self._rounds = self._rounds + 1 if result.weights.get(me) else 0
        if self._rounds >= self._worker.strategy.final_rounds():  # what is left is of tensors that no round carries
            self._session.arrears.tensors = {}
