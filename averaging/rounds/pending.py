"""A round's way from a snapshot on the caller's thread, through the event loop, to the apply queue."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time

import msgspec

from averaging.background import compute
from averaging.errors import AveragingError, NoGroupError
from averaging.futures import LoopFuture
from averaging.protocol.round.events import Begin, Overtaken, Resize
from averaging.protocol.wire.messages import AveragingMode
from averaging.rounds.apply_queue import ApplyQueue, CommittedRound
from averaging.rounds.driver import Driver
from averaging.tensors.slots import Source, describe, digest_of, pack_flags
from averaging.tensors.snapshot import Snapshot, Storage
from peers import loop

logger = logging.getLogger(__name__)


class PendingRound(LoopFuture[CommittedRound]):
    """Its callbacks run on our own threads, so they must be quick and must not call a user's code."""

    def __init__(self, source: Source, timeout: float | None) -> None:
        super().__init__()
        self.source = source
        self.deadline = None if timeout is None else time.monotonic() + timeout


class RoundStarter:
    def __init__(self, queue: ApplyQueue, driver: Driver) -> None:
        self._queue = queue
        self._driver = driver
        self._turn = asyncio.Lock()

    def start(self, pending: PendingRound, request: Begin, storage: Storage) -> None:
        """`request` lacks the parts that depend on the tensors."""
        queue = self._queue
        self._driver.resized_to = None
        has_values = request.offer.mode is not AveragingMode.AUX
        with queue.lock, queue.bookkeeping:  # so that rounds run in the order of their snapshots
            snapshot = queue.capture(pending.source, storage, has_values=has_values)
            schema = request.schema + describe(snapshot.slots)
            active = pack_flags([slot.active and has_values for slot in snapshot.slots])
            offer = msgspec.structs.replace(request.offer, active=active, template=pending.source.template())
            request = dataclasses.replace(request, offer=offer, schema=schema, schema_digest=digest_of(schema))
            work = pending.work = loop.submit(self._run(pending, request, snapshot, time.monotonic()))
            work.add_done_callback(lambda _: queue.withdraw(snapshot))
            if pending.running() or pending.done():  # the session stopped during the snapshot
                work.cancel()

    def resize(self, min_size: int) -> None:
        self._driver.resized_to = min_size
        loop.event_loop().call_soon_threadsafe(self._driver.handle, Resize(min_size))

    def end_search(self, donors: tuple[str, ...]) -> None:
        loop.event_loop().call_soon_threadsafe(self._driver.handle, Overtaken(donors))

    async def _run(self, pending: PendingRound, request: Begin, snapshot: Snapshot, started: float) -> None:
        try:
            async with contextlib.AsyncExitStack() as turn:
                try:
                    async with asyncio.timeout_at(pending.deadline):
                        await turn.enter_async_context(self._turn)
                except TimeoutError:
                    raise NoGroupError("The step timed out behind an earlier step of this averager.") from None
                request = await _checked(request, snapshot, pending.deadline)
                plan, result, average = await self._driver.run(request, snapshot, started)
                committed = CommittedRound(plan, result, pending.source, average)
                await compute(functools.partial(self._resolve, pending, committed))
        except AveragingError as error:
            pending.fail(error.with_traceback(None))  # whose frames would keep the snapshot alive
        except Exception as error:
            pending.fail(error)

    def _resolve(self, pending: PendingRound, committed: CommittedRound) -> None:
        with self._queue.bookkeeping:
            if not pending.claim():
                return
            try:
                self._queue.add(committed)
            except Exception as error:  # the future is ours now, so it must not be left waiting
                committed.average = None
                committed.error = AveragingError(f"The round committed, but this peer lost it: {error!r}")
        pending.work = None
        pending.set_result(committed)


async def _checked(request: Begin, snapshot: Snapshot, deadline: float | None) -> Begin:
    offer = request.offer
    if name := await compute(snapshot.first_non_finite, snapshot.nbytes):
        logger.warning("%s holds NaN or infinity, so this peer contributes nothing and takes the average", name)
        offer = msgspec.structs.replace(offer, excluded=f"{name} holds NaN or infinity")
    timeout = None if deadline is None else max(0.0, deadline - time.monotonic())
    return dataclasses.replace(request, offer=offer, timeout=timeout)
