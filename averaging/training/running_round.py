"""One round of an attached peer, from its snapshot until it is accepted."""

import concurrent.futures
import os
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from averaging.errors import AveragingError
from averaging.protocol.round.events import Begin
from averaging.protocol.run.actions import StartRound
from averaging.protocol.run.orders import latest_of
from averaging.protocol.run.positions import MOST_SAMPLES, Claim, RoundRecord
from averaging.protocol.wire.messages import Offer, Plan, Seat
from averaging.roles.member import Session
from averaging.rounds import recording
from averaging.rounds.apply_queue import CommittedRound
from averaging.rounds.pending import PendingRound
from averaging.rounds.result import RoundResult
from averaging.tensors import trees
from averaging.tensors.slots import checked_slots
from averaging.tensors.snapshot import Storage
from averaging.training.worker import Worker

End = RoundRecord | AveragingError | None  # None if it was cancelled

MAX_TEMPLATES = 2  # any one will do, and they differ only in their step counts
_NO_GATHER = trees.pack(None)


class Attempt:
    def __init__(self, session: Session, worker: Worker, action: StartRound, groups: int) -> None:
        self._session = session
        self._tensors, batch = worker.contribute(groups)
        claim = _completed(action, worker, batch.samples)
        claim = msgspec.structs.replace(claim, name=session.name, has_bad_loss=batch.has_bad_loss)
        offer = Offer(weight=batch.samples, gather=_NO_GATHER, metrics=tuple(batch.metrics.items()), claim=claim)
        self._pending: PendingRound | None = None
        if action.is_alone and not worker.strategy.codec():
            if claim.seniority < 2:
                checked_slots(self._tensors)  # or it would first find out when another peer joins
            self._tensors.average_alone()
            self._plan = Plan(os.urandom(16), (Seat(str(session.node.peer_id), bytes(16), offer, 1.0),))
            self._result = RoundResult(self._plan, os.urandom(32))
            session.telemetry.note_round(self._plan, self._result)
            return
        request = Begin(
            offer,
            min_size=action.min_size,
            target_size=action.target_size,
            straggler_wait=0.0 if action.is_alone else action.straggler_wait,
            timeout=action.timeout,
            avoided=action.avoided,
            largest=action.largest,
        )
        self._pending = session.start(self._tensors, request, Storage(worker.replica.device, action.is_awaited))

    def when_ended(self, report: Callable[[End], None]) -> None:
        """`report` may be called at once, or later on any thread."""
        session = self._session
        if self._pending:
            self._pending.add_done_callback(lambda done: report(_end_of(session, done)))
        else:
            report(_record_of(session, self._plan, self._result))

    def cancel(self) -> None:
        if self._pending:
            self._pending.cancel()

    def recording(self) -> tuple[list[Any], list[bytes]]:
        """Return the committed means as a joiner gets them, and the members' state templates."""
        if self._pending is None:
            return recording.record_whole(self._tensors.held()), [self._tensors.template()]
        average = self._pending.result().average
        if average is None:
            raise self._pending.result().error or AveragingError("The round has already been applied.")
        return average.record(), list(dict.fromkeys(average.templates))[:MAX_TEMPLATES]

    def accept(self) -> tuple[RoundResult, dict[str, torch.Tensor]]:
        """Write the averages in place, and return the means of the strategy's own tensors."""
        if self._pending:
            self._session.accept(self._pending.result())
            self._result = self._pending.result().result
        return self._result, self._tensors.means


def _completed(action: StartRound, worker: Worker, samples: float) -> Claim:
    """Add what depends on the tensors. Hashing is slow, and a peer that is alone has nobody to compare with."""
    remainder = fingerprint = b""
    if action.claim.is_flushing and not action.is_alone:
        remainder = worker.replica.fingerprint_of_remainder()
    if action.checks_weights and not action.is_alone:
        fingerprint = worker.replica.checksum() + remainder * action.checks_remainder
    return worker.completed(
        msgspec.structs.replace(action.claim, samples=samples, fingerprint=fingerprint, remainder=remainder)
    )


def _end_of(session: Session, pending: concurrent.futures.Future[CommittedRound]) -> End:
    if pending.cancelled():
        return None
    if error := pending.exception():
        return error if isinstance(error, AveragingError) else AveragingError(f"The round failed: {error!r}")
    return _record_of(session, pending.result().plan, pending.result().result)


def _record_of(session: Session, plan: Plan, result: RoundResult) -> RoundRecord:
    claims = {seat.peer: seat.offer.claim for seat in plan.seats if seat.offer.claim}
    samples = min(sum(result.weights.values()), MOST_SAMPLES)
    counted = {seat.peer for seat in plan.seats if seat.offer.counted_weight}
    earned = tuple((each.name, each.new_samples) for peer, each in claims.items() if peer in counted)
    shown = {each.order for each in claims.values() if each.order}
    order = latest_of(each for each in shown if session.is_genuine(each))
    return RoundRecord(claims, samples, bytes.fromhex(result.digest), plan.is_partial, earned, order)
