"""The work that a peer has offered to a round whose end it did not see."""

from collections.abc import Sequence

import torch

from averaging.protocol.round.roll import in_bits
from averaging.rounds.layout import Chunk
from averaging.tensors.devices import HOST, moved
from averaging.tensors.slots import Kind, as_real
from averaging.training.common import Tensors
from averaging.training.running_round import RunningRound
from averaging.transfer.state import LoggedRound


class Doubt:
    """No sample may count twice, so all that work counts as taken unless the log of the round says otherwise.

    :param change: of the parameters since the last round, which is what the strategy has offered unless it can tell.
    :param earlier: the doubt about another round at the same position.
    """

    def __init__(
        self, running: RunningRound, samples: float, change: Tensors, common: Tensors | None, earlier: "Doubt | None"
    ) -> None:
        """With the `common` weights, the round's tensors are the parameters or their changes, under their names."""
        work = running.work
        assert work is not None and work.last_attempt is not None
        self.samples: float = max(samples, earlier.samples if earlier else 0.0)
        self.slots = work.snapshot.slots
        self._round_id, layout = work.last_attempt
        self._earlier: set[bytes] = {earlier._round_id, *earlier._earlier} if earlier else set()  # noqa: SLF001
        self._chunks = layout.chunks
        self._names = [running.tensors.name_of(slot) for slot in self.slots]
        self._is_exact = common is not None
        self._offered = change if common is None else {}
        for index, (name, slot) in enumerate(zip(self._names, self.slots, strict=True)):
            if common is not None and name in change and index in work.snapshot:
                values = next(moved([work.snapshot.values([(index, 0, slot.nbytes)])], HOST))
                offered = self._offered[name] = torch.empty_like(change[name], memory_format=torch.contiguous_format)
                as_real(offered).view(-1).copy_(values)
                offered.neg_() if slot.kind is Kind.CHANGE else offered.sub_(common[name].to(HOST))

    def taken(self, logged: LoggedRound | None, me: str) -> Sequence[Chunk]:
        """Return the chunks that count in the next round of the history, which is `logged` if that is known."""
        if logged is None or logged.round_id in self._earlier:
            return self._chunks
        if logged.round_id != self._round_id or me in logged.void:
            return []
        gaps = in_bits(logged.gaps.get(me, b"")) if self._is_exact else ()
        return [chunk for index, chunk in enumerate(self._chunks) if index not in gaps]

    def take_out(self, change: Tensors, taken: Sequence[Chunk]) -> float:
        """Subtract what those chunks hold from `change`, and return the samples that they stand for."""
        if len(taken) == len(self._chunks):
            for name in change.keys() & self._offered.keys():
                change[name].sub_(self._offered[name])
            return self.samples
        for chunk in taken:
            for index, start, stop in chunk.pieces:
                if (name := self._names[index]) in change and name in self._offered:
                    span = slice(start // chunk.dtype.itemsize, stop // chunk.dtype.itemsize)
                    as_real(change[name]).view(-1)[span] -= as_real(self._offered[name]).view(-1)[span]
        return self.samples * sum(each.shape[0] for each in taken) / sum(each.shape[0] for each in self._chunks)
