"""Starts, applies and drops the rounds of an attached peer, as its history asks."""

from msgspec.structs import replace

from averaging.protocol.round.events import Begin
from averaging.protocol.run import actions, news
from averaging.protocol.run.positions import Claim, RoundRecord
from averaging.protocol.wire.messages import Offer
from averaging.replica import param_groups
from averaging.rounds.pending import RoundRequest
from averaging.rounds.result import RoundResult
from averaging.strategies import Batch, Outcome
from averaging.tensors import trees
from averaging.tensors.slots import checked_slots
from averaging.tensors.snapshot import Storage
from averaging.training.donation import Donation
from averaging.training.last_arrears import LastArrears
from averaging.training.late_work import LateWork
from averaging.training.own_data import OwnData, gradient_mark
from averaging.training.parts import Parts
from averaging.training.round_log import Entry
from averaging.training.running_round import RunningRound
from averaging.training.sizes import Sizes
from averaging.training.witness import Witness

_NO_GATHER = trees.pack(None)


class Rounds:
    """Its methods run on the training thread."""

    def __init__(
        self, parts: Parts, donation: Donation, witness: Witness | None, late_work: LateWork, own_data: OwnData
    ) -> None:
        self._session, self._historian, self._worker, self._safepoints, self._common = parts
        self._late_work = late_work
        self._donation = donation
        self._witness = witness
        self._own_data = own_data
        self._last_arrears = LastArrears(parts)
        self._sizes = Sizes(parts.worker.replica)

    def start(self, action: actions.StartRound) -> None:
        worker, historian = self._worker, self._historian
        if action.claim.is_flushing:
            worker.begin_idle_step()
        try:
            tensors, batch = worker.contribute(historian.view.progress.groups)
            claim = self._completed(action, batch)
            self._common.on_round_started()
            offer = Offer(weight=batch.samples, gather=_NO_GATHER, metrics=tuple(batch.metrics.items()), claim=claim)
            if worker.strategy.allows_gaps and not (worker.strategy.is_synchronous or tensors.is_rewritten):
                offer = replace(offer, allows_gaps=True)
            wait = 0.0 if action.is_alone else action.straggler_wait
            begin = Begin(
                offer,
                action.topology,
                straggler_wait=wait,
                timeout=action.timeout,
                avoided=action.avoided,
                vote=action.vote,
                last_resort=action.last_resort,
            )
            records = self._session.audits or self._is_log_wanted()  # witnesses must all log one form
            request = RoundRequest(tensors, begin, Storage(worker.replica.device, action.is_awaited), records)
            is_alone = action.is_alone and not worker.strategy.codec()
            if is_alone and claim.seniority < 2:
                checked_slots(tensors)  # or it would first find out when another peer joins
            worker.round = RunningRound(self._session, tensors, request, is_alone=is_alone)
        except BaseException:
            self.drop()
            raise
        worker.round.when_ended(lambda end: historian.post(news.RoundEnded(action.number, end)))

    def apply(self, record: RoundRecord) -> RoundResult:
        me = self._session.node.peer_id
        worker = self._worker
        with self._session.lock:  # or a joiner could copy half of the change
            running, worker.round = worker.round, None
            assert running is not None
            try:
                worker.lend_for_round()
                entry = self._witnessed(running, record)
                if not worker.strategy.is_synchronous:
                    self._common.on_round(running.means())
                result, changes = running.accept()
            except BaseException:
                self.drop()
                raise
            if worker.strategy.is_synchronous:
                self._safepoints.before_step()
            seed = record.position.id if entry or len(record.claims) > 1 else b""
            clips = record.claims[record.guide].clips
            self._last_arrears.on_round(result, worker.sent.samples)
            is_excluded = me in result.excluded
            outcome = Outcome(changes, record.samples, is_excluded, record.periods, record.peers, record.is_final)
            worker.apply(running.tensors, outcome, seed, clips)
            self._own_data.on_round(record)
            self._late_work.begin()
            worker.agree_on_step(record, str(me))
            self._donation.keep(entry)
            self._historian.post(news.RoundApplied(record))
            self._safepoints.touch()
        return result

    def drop(self, *, is_in_doubt: bool = False) -> None:
        running, self._worker.round = self._worker.round, None
        if is_in_doubt and running:
            self._late_work.on_doubt(running)
        self._worker.abort()
        if self._historian.view.status.is_flushing:
            self._worker.cancel_step()

    def _completed(self, action: actions.StartRound, batch: Batch) -> Claim:
        """Add what depends on the tensors. Hashing is slow, and a peer that is alone has nobody to compare with."""
        replica = self._worker.replica
        remainder = fingerprint = b""
        if action.claim.is_flushing and not action.is_alone:
            remainder = replica.fingerprint_of_remainder()
        if action.checks_weights and not action.is_alone:
            fingerprint = replica.checksum() + (remainder if action.checks_remainder else b"")
        claim = replace(action.claim, samples=batch.samples, fingerprint=fingerprint, remainder=remainder)
        claim = replace(
            claim,
            name=self._session.name,
            has_bad_loss=batch.has_bad_loss,
            batches=batch.steps,
            unrecorded=batch.unrecorded,
            rate=param_groups.highest_rate(replica.optimizer),
            gradient=self._gradient_mark() if batch.samples and not action.is_alone else b"",
            badge=self._session.organisers_badge,
        )
        if self._session.is_bounded and not action.is_alone:
            claim = self._sizes.stated(claim, None if self._worker.strategy.is_synchronous else self._common.tensors())
        return self._worker.completed(self._last_arrears.completed(claim))

    def _gradient_mark(self) -> bytes:
        worker = self._worker
        return worker.first_gradient if self._common.has_anchors else gradient_mark(worker.replica)

    def _is_log_wanted(self) -> bool:
        is_for_a_joiner = self._historian.ask(lambda history: history.known.others.want_log(history.known.now))
        return is_for_a_joiner or (self._witness is not None and self._historian.view.is_seal_wanted)

    def _witnessed(self, running: RunningRound, record: RoundRecord) -> Entry | None:
        """Return the round's entry for the log, if anybody wants one."""
        view = self._historian.view
        entry = running.entry(view.progress, record) if self._is_log_wanted() else None
        if self._witness:
            self._witness.before_round(view.progress.position, record.position, entry, seals_state=view.is_seal_wanted)
        return entry
