"""Carries out one attempt's audit: it sketches, gives evidence, and reduces other members' shards again."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence

import blake3
import torch

from averaging.background import compute
from averaging.codecs.feedback import AUDIT_MARGIN, allowed_error
from averaging.limits import WINDOW_BYTES
from averaging.protocol.round.audit import Audit, Finding, Section
from averaging.protocol.round.bans import Blame
from averaging.protocol.round.division import AttemptError
from averaging.protocol.wire.audit_messages import AskEvidence, AuditMessage, Evidence
from averaging.protocol.wire.messages import AveragingMode
from averaging.rounds.aggregators import NonFiniteContributionError
from averaging.rounds.audit.sketching import MIXES, WIDTH, Projection, tolerance_for
from averaging.rounds.audit.transcript import by_seat, hash_of
from averaging.rounds.collective import Collective, Links, Workshop
from averaging.rounds.layout import Chunk
from averaging.timeouts import CONFIRM_SECONDS

ROUNDING_STEPS = 4  # that another machine's sum may differ by


class _Recheck:
    """A second reduction of one shard, chunk by chunk."""

    def __init__(self, reducer: int, indices: Sequence[int]) -> None:
        self.reducer = reducer
        self.unasked = collections.deque(indices)
        self.arrived: dict[int, dict[int | None, memoryview]] = {}  # by chunk and by seat. None is the mean.
        self.means = blake3.blake3()
        self.shown: list[dict[int, bytes]] = []  # a hash of each contribution, by chunk and by seat
        self.receipts: Mapping[int, bytes] = {}
        self.squared_error = 0.0
        self.squared_allowance = 0.0


class Auditor:
    """Every method runs on the event loop, but for those that it hands to the worker."""

    def __init__(
        self, me: str, workshop: Workshop, collective: Collective, reducers: Collection[int], links: Links
    ) -> None:
        """It checks the shards of `reducers`, in the version of the result that `collective` has just settled."""
        division, aggregator, transcript = workshop.division, workshop.aggregator, workshop.transcript
        plan, listings, send = division.plan, collective.sender.listings, links.send
        self.dropped = collective.roll.dropped
        self._me = me
        self._plan = plan
        self._peers = plan.peers
        self._voters = set(plan.voters)
        self._seat_id = plan.seat_ids[me]
        self._transcript = transcript
        self._aggregator = aggregator
        self._chunks = [
            dataclasses.replace(chunk.without(listings[index].missing), reducer=listings[index].reducer)
            for index, chunk in enumerate(transcript.layout.chunks)
        ]
        self._send = send
        self._is_stopped = False
        self._shards: dict[int, list[int]] = {each.reducer: [] for each in self._chunks if each.reducer in reducers}
        self._sections: dict[tuple[int, torch.dtype, int], list[int]] = {}
        for index, chunk in enumerate(self._chunks):
            if chunk.reducer in self._shards:
                self._shards[chunk.reducer].append(index)
                self._sections.setdefault((chunk.reducer, chunk.dtype, id(chunk.codec)), []).append(index)
        firsts = [self._chunks[indices[0]] for indices in self._sections.values()]
        kinds = {(chunk.dtype, id(chunk.codec)): chunk for chunk in firsts}
        tolerances = {kind: tolerance_for(chunk) for kind, chunk in kinds.items()}
        sections = [Section(chunk.reducer, tolerances[chunk.dtype, id(chunk.codec)]) for chunk in firsts]
        self.audit = Audit(me, plan, sections, os.urandom(16), not aggregator.is_linear, send, self.dropped)
        self._requests: dict[tuple[str, int], None] = {}
        self._served: set[tuple[str, int]] = set()
        self._recheck: _Recheck | None = None
        self._news = asyncio.Event()

    def on_message(self, peer: str, message: AuditMessage, data: memoryview) -> None:
        if isinstance(message, AskEvidence):
            is_audited = message.chunk < len(self._chunks) and self._chunks[message.chunk].reducer in self._shards
            if is_audited and peer in self._voters and (peer, message.chunk) not in self._served:
                self._requests[peer, message.chunk] = None
        elif isinstance(message, Evidence):
            self._on_evidence(self._plan.seat_ids[peer], message, data)
        else:
            self.audit.on_message(peer, message)
        self._news.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._news.set()

    async def run(self, stall_seconds: float, on_passed: Callable[[], None]) -> None:
        """Go on until it is stopped or cancelled, because other voters may still ask. Raises AttemptError."""
        audit = self.audit
        audit.on_held()
        has_passed = False
        while not audit.has_failed:
            if self._is_stopped:
                return
            self._news.clear()
            if audit.has_passed and not has_passed:
                has_passed = True
                on_passed()
            if audit.needs_sketch:
                audit.on_sketched(*await compute(self._sketch, self._transcript.layout.nbytes))
            elif not await self._give_evidence() | await self._check():
                patience = CONFIRM_SECONDS if audit.findings else None if has_passed else stall_seconds
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), patience)
                if not self._news.is_set():
                    break
        stalled = Finding(f"the audit stood still on {self._me} for {stall_seconds:.3g} s", self._awaited())
        findings = [*audit.findings.values()] or [stalled]
        raise AttemptError(", and ".join(each.reason for each in findings), findings[0].blame)

    def _awaited(self) -> Blame:
        if self._recheck:
            for index, arrived in self._recheck.arrived.items():
                chunk = self._chunks[index]
                for seat_id in self._owed(chunk) - arrived.keys():
                    return Blame(self._peers[chunk.reducer if seat_id is None else seat_id])
        return Blame(self._me, is_certain=False)

    def _sketch(self) -> tuple[bytes, bytes, dict[int, bytes]]:
        projection = Projection(self.audit.seed, self._chunks)
        ours, means = torch.zeros(2, len(self._sections), MIXES, WIDTH, dtype=torch.float64, device="cpu")
        if self._aggregator.is_linear:
            for row, indices in enumerate(self._sections.values()):
                for index in indices:
                    chunk = self._chunks[index]
                    mean = self._transcript.mean_values(index)
                    projection.add(means[row], index, mean)
                    if self._seat_id in chunk.scales:
                        own = chunk.values_in(self._transcript.contribution(index))
                        own = own * (mean != 0) if chunk.codec and chunk.codec.is_sparse else own
                        projection.add(ours[row], index, own, chunk.scales[self._seat_id])
        digests = {
            seat_id: blake3.blake3(b"".join(map(self._transcript.mean_hash, indices))).digest(16)
            for seat_id, indices in self._shards.items()
        }
        return projection.finish(ours), projection.finish(means), digests

    async def _give_evidence(self) -> bool:
        """Return whether any was asked for."""
        if not self._requests:
            return False
        peer, index = request = next(iter(self._requests))
        del self._requests[request]
        self._served.add(request)
        chunk = self._chunks[index]
        if self._seat_id in chunk.scales:
            parts = await compute(functools.partial(self._transcript.contribution, index), chunk.nbytes)
            self._deliver(peer, Evidence(self._plan.round_id, index, False, {}, len(self.dropped)), parts)
        if self._seat_id == chunk.reducer:
            shard = self._shards[self._seat_id]
            receipts = self._transcript.receipts(shard) if index == shard[-1] else {}
            evidence = Evidence(self._plan.round_id, index, True, receipts, len(self.dropped))
            self._deliver(peer, evidence, [self._transcript.mean(index)])
        return True

    def _deliver(self, peer: str, message: AuditMessage, parts: Sequence[memoryview] = ()) -> None:
        if peer == self._me:
            self.on_message(peer, message, memoryview(b"".join(parts)))
        else:
            self._send(peer, message, parts)

    def _on_evidence(self, seat_id: int, evidence: Evidence, data: memoryview) -> None:
        """What was not asked for is dropped."""
        if evidence.version != len(self.dropped):
            return
        if self._recheck is None or (arrived := self._recheck.arrived.get(evidence.chunk)) is None:
            return
        chunk = self._chunks[evidence.chunk]
        if len(data) == chunk.wire_bytes and (
            seat_id == chunk.reducer if evidence.is_mean else seat_id in chunk.scales
        ):
            arrived.setdefault(None if evidence.is_mean else seat_id, data)
            self._recheck.receipts = evidence.receipts if evidence.is_mean else self._recheck.receipts

    async def _check(self) -> bool:
        """Return whether a second reduction has moved on."""
        if self._recheck is None and (reducer := self.audit.next_check()) is not None:
            self._recheck = _Recheck(reducer, self._shards[reducer])
        if (recheck := self._recheck) is None:
            return False
        window = max(2, WINDOW_BYTES // (len(self._peers) * self._transcript.layout.chunk_bytes))
        while recheck.unasked and len(recheck.arrived) < window:
            index = recheck.unasked.popleft()
            recheck.arrived[index] = {}
            for seat_id in {recheck.reducer, *self._chunks[index].scales}:
                self._deliver(self._peers[seat_id], AskEvidence(self._plan.round_id, index))
        index, arrived = next(iter(recheck.arrived.items()))
        if arrived.keys() != self._owed(self._chunks[index]):
            return False
        await compute(functools.partial(self._compare, recheck, index), self._chunks[index].nbytes * len(arrived))
        del recheck.arrived[index]
        if not (recheck.arrived or recheck.unasked):
            self._recheck = None
            shown = by_seat(recheck.shown)
            is_right = recheck.squared_error <= recheck.squared_allowance
            self.audit.on_checked(recheck.reducer, is_right, recheck.means.digest(16), shown, recheck.receipts)
        return True

    def _compare(self, recheck: _Recheck, index: int) -> None:
        """Machines round differently, so the mean need only be as close to the true one as ours would be."""
        chunk = self._chunks[index]
        arrived = recheck.arrived[index]
        recheck.means.update(hash_of([arrived[None]]))
        recheck.shown.append({seat_id: hash_of([arrived[seat_id]]) for seat_id in chunk.scales})
        terms = {seat_id: chunk.values_in([arrived[seat_id]]) for seat_id in chunk.scales}
        try:
            total = self._aggregator.exact(chunk, terms)
        except NonFiniteContributionError as error:
            peer = self._peers[error.seat_id]
            raise AttemptError(f"{peer} has shown values that are not finite", Blame(peer)) from None
        sizes = sum((each.double().abs() * chunk.scales[seat_id] for seat_id, each in terms.items()), total.abs())
        limits = torch.finfo(chunk.dtype)
        allowance = ROUNDING_STEPS * limits.eps * (sizes + limits.tiny)
        unit = max(1.0, float(sizes.max()) / 1e150)  # so that no square overflows
        mean = chunk.values_in([arrived[None]])
        if chunk.codec:
            may_repay = chunk.has_feedback and self._plan.seats[chunk.reducer].offer.mode is AveragingMode.AUX
            allowance += allowed_error(chunk.codec, total.to(mean.dtype), AUDIT_MARGIN, may_repay=may_repay)
        recheck.squared_error += float(((mean - total) / unit).square().sum())
        recheck.squared_allowance += float((allowance / unit).square().sum())

    @staticmethod
    def _owed(chunk: Chunk) -> set[int | None]:
        return {None, *chunk.scales}
