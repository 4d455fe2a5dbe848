"""A round's way from a snapshot on the caller's thread, through the event loop, to the apply queue."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time
from dataclasses import dataclass

import msgspec

from averaging.background import compute
from averaging.errors import AveragingError, NoGroupError
from averaging.futures import LoopFuture
from averaging.protocol.round.events import Begin, Overtaken, Resize, Stranded
from averaging.protocol.wire.messages import AveragingMode
from averaging.rounds.apply_queue import ApplyQueue, CommittedRound
from averaging.rounds.attempt import Work
from averaging.rounds.carry import Carry
from averaging.rounds.driver import Driver
from averaging.rounds.telemetry import Telemetry
from averaging.tensors.slots import Source, describe, digest_of, pack_flags
from averaging.tensors.snapshot import ON_HOST, Snapshot, Storage
from peers import loop

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RoundRequest:
    """`begin` gives the weight, the position and the sizes. What depends on the tensors is added from `source`."""

    source: Source
    begin: Begin
    storage: Storage = ON_HOST
    records: bool = False  # keep the means as they travelled, for joiners


class PendingRound(LoopFuture[CommittedRound]):
    """Its callbacks run on our own threads, so they must be quick and must not call a user's code."""

    def __init__(self, request: RoundRequest) -> None:
        super().__init__()
        self.request = request
        self.contents: Work | None = None  # of an attached peer, which must know what a missed round may have taken
        self.least = request.begin.topology.least  # members. A flush lowers it as peers leave.
        self.deadline = None if request.begin.timeout is None else time.monotonic() + request.begin.timeout


class RoundStarter:
    def __init__(self, queue: ApplyQueue, driver: Driver, telemetry: Telemetry) -> None:
        self._queue = queue
        self._driver = driver
        self._telemetry = telemetry
        self._turn = asyncio.Lock()
        self._carry: Carry | None = None

    def start(self, pending: PendingRound) -> None:
        queue = self._queue
        source, request = pending.request.source, pending.request.begin
        has_values = request.offer.mode is not AveragingMode.AUX
        with queue.lock, queue.bookkeeping:  # so that rounds run in the order of their snapshots
            snapshot = queue.capture(source, pending.request.storage, has_values=has_values)
            schema = request.schema + describe(snapshot.slots)
            active = pack_flags([slot.active and has_values for slot in snapshot.slots])
            offer = msgspec.structs.replace(request.offer, active=active, template=source.template())
            request = dataclasses.replace(request, offer=offer, schema=schema, schema_digest=digest_of(schema))
            work = pending.work = loop.submit(self._run(pending, request, snapshot, time.monotonic()))
            work.add_done_callback(lambda _: queue.withdraw(snapshot))
            if pending.running() or pending.done():  # the session stopped during the snapshot
                work.cancel()

    def resize(self, pending: PendingRound, min_size: int) -> None:
        pending.least = min_size
        loop.event_loop().call_soon_threadsafe(self._driver.handle, Resize(min_size))

    def end_search(self, why: Overtaken | Stranded) -> None:
        loop.event_loop().call_soon_threadsafe(self._driver.handle, why)

    async def _run(self, pending: PendingRound, request: Begin, snapshot: Snapshot, started: float) -> None:
        try:
            async with contextlib.AsyncExitStack() as turn:
                try:
                    async with asyncio.timeout_at(pending.deadline):
                        await turn.enter_async_context(self._turn)
                except TimeoutError:
                    raise NoGroupError("The step timed out behind an earlier step of this averager.") from None
                committed = await self._hold(pending, request, snapshot, started)
                await compute(functools.partial(self._resolve, pending, committed))
        except AveragingError as error:
            pending.fail(error.with_traceback(None))  # whose frames would keep the snapshot alive
        except Exception as error:
            pending.fail(error)

    async def _hold(self, pending: PendingRound, request: Begin, snapshot: Snapshot, started: float) -> CommittedRound:
        offer = request.offer
        if name := await compute(snapshot.first_non_finite, snapshot.nbytes):
            logger.warning("%s holds NaN or infinity, so this peer contributes nothing and takes the average", name)
            offer = msgspec.structs.replace(offer, excluded=f"{name} holds NaN or infinity")
        given = offer.weight
        if self._carry:
            weight = await compute(functools.partial(self._carry.weight_for, given, snapshot), snapshot.nbytes)
            offer = msgspec.structs.replace(offer, weight=weight)
        timeout = None if pending.deadline is None else max(0.0, pending.deadline - time.monotonic())
        topology = dataclasses.replace(request.topology, least=pending.least)
        request = dataclasses.replace(request, offer=offer, topology=topology, timeout=timeout)
        work = Work(snapshot, self._queue.pool, pending.request.records)
        pending.contents = work if offer.claim else None
        attempt, result = await self._driver.run(request, work, started)
        if snapshot.has_values and offer.claim is None:  # an attached peer counts every step instead
            self._telemetry.count_samples(given)
        average = attempt.average(bytes.fromhex(result.digest))
        self._carry = None
        if average and attempt.plan.is_partial:
            carry = functools.partial(Carry.out_of, attempt.plan, attempt.weights, result.tally.void, given, average)
            self._carry = await compute(carry, average.buffer.nbytes)
        return CommittedRound(attempt.plan, result, pending.request.source, average)

    def _resolve(self, pending: PendingRound, committed: CommittedRound) -> None:
        with self._queue.bookkeeping:
            if not pending.claim():
                return
            try:
                self._queue.add(committed)
            except Exception as error:  # the future is ours now, so it must not be left waiting
                committed.average = None
                committed.error = AveragingError(f"The round committed, but this peer lost it: {error!r}")
        pending.work = pending.contents = None
        pending.set_result(committed)
