"""A step's way from the user's thread, through the event loop, and back."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from averaging.background import compute, finished_before_exit
from averaging.engine.apply_queue import ApplyQueue, Entry
from averaging.engine.futures import LoopFuture, StepFuture
from averaging.engine.rounds.driver import Driver
from averaging.engine.rounds.result import RoundResult
from averaging.errors import AveragingError, NoGroupError
from averaging.protocol.events import Begin
from averaging.protocol.messages import AveragingMode
from averaging.tensors.average import Average
from averaging.tensors.slots import describe, digest_of, pack_flags
from averaging.tensors.snapshot import Snapshot
from averaging.timeouts import LOCK_WARNING_SECONDS, POLL_SECONDS
from peers import loop

logger = logging.getLogger(__name__)


class DataLock(Protocol):
    def acquire(self, blocking: bool = ..., timeout: float = ..., /) -> bool: ...

    def __enter__(self) -> Any: ...

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> Any: ...

    def release(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class _Order:
    future: StepFuture
    request: Begin  # without the parts that depend on the tensors
    deadline: float | None
    data_lock: DataLock | None
    blocking: bool


class Stepper:
    def __init__(self, queue: ApplyQueue, driver: Driver, on_round: Callable[[RoundResult], None]) -> None:
        self._queue = queue
        self._driver = driver
        self._on_round = on_round
        self._turn = asyncio.Lock()
        self._open: dict[Any, None] = {}
        self._failure: AveragingError | None = None

    def submit(
        self, request: Begin, data_lock: DataLock | None, *, blocking: bool, require_trigger: bool
    ) -> StepFuture:
        future = StepFuture(request.offer.weight)
        deadline = None if request.timeout is None else time.monotonic() + request.timeout
        order = _Order(future, request, deadline, data_lock, blocking)
        self.track(future)
        if require_trigger:
            future.trigger = functools.partial(self._start, order)
            self._expire(order, "allow_allreduce() was not called")
        else:
            self._start(order)
        return future

    def track(self, future: LoopFuture[Any]) -> None:
        """Have `future` fail when the averager or its node stops."""
        self._open[future] = None
        future.add_done_callback(lambda done: self._open.pop(done, None))
        if self._failure:
            future.cancel()
            raise AveragingError(*self._failure.args)

    def abandon_steps(self, reason: str) -> None:
        for future in list(self._open):
            if isinstance(future, StepFuture) and future.triggered:
                future.fail(AveragingError(reason))

    def stop(self, reason: str) -> None:
        self._failure = self._failure or AveragingError(reason)
        for future in list(self._open):
            future.fail(AveragingError(reason))

    def _start(self, order: _Order) -> None:
        lock = order.data_lock
        try:
            if lock is None:
                self._launch(order)
            elif _acquire(lock, order.request.timeout if order.blocking else 0):
                with contextlib.ExitStack() as held:
                    held.callback(lock.release)
                    self._launch(order)
            elif order.blocking:
                raise AveragingError("The step timed out before it began, because data_lock was not released.")
            else:  # the caller may be the one who holds it
                self._expire(order, "data_lock was not released")
                loop.BackgroundThread(functools.partial(self._launch_when_free, order, lock), "snapshot").start()
        except BaseException:
            order.future.cancel()
            raise

    def _launch_when_free(self, order: _Order, lock: DataLock) -> None:
        try:
            self._when_free(lock, functools.partial(self._launch, order), unless=order.future.done)
        except Exception as error:
            order.future.fail(error)

    def _expire(self, order: _Order, cause: str) -> None:
        def check() -> None:
            if order.future.work is None:
                order.future.fail(AveragingError(f"The step timed out before it began, because {cause}."))

        if order.deadline is not None:
            loop.event_loop().call_soon_threadsafe(loop.event_loop().call_at, order.deadline, check)

    def _launch(self, order: _Order) -> None:
        queue = self._queue
        offer = order.request.offer
        has_values = offer.mode is not AveragingMode.AUX
        with queue.lock, queue.bookkeeping:  # so that steps run in the order of their snapshots
            snapshot = queue.capture(has_values=has_values)
            schema = order.request.schema + describe(snapshot.slots)
            active = pack_flags([slot.active for slot in snapshot.slots])
            offer = msgspec.structs.replace(
                offer,
                weight=order.future.weight,
                active=active if has_values else bytes(len(active)),
                template=queue.source.template(),
            )
            request = dataclasses.replace(order.request, offer=offer, schema=schema, schema_digest=digest_of(schema))
            work = order.future.work = loop.submit(self._run(order, request, snapshot, time.monotonic()))
            work.add_done_callback(lambda _: queue.withdraw(snapshot))
        if order.future.done() or self._failure:
            work.cancel()

    async def _run(self, order: _Order, request: Begin, snapshot: Snapshot, started: float) -> None:
        try:
            async with contextlib.AsyncExitStack() as turn:
                try:
                    async with asyncio.timeout_at(order.deadline):
                        await turn.enter_async_context(self._turn)
                except TimeoutError:
                    raise NoGroupError("The step timed out behind an earlier step of this averager.") from None
                result, average = await self._driver.run(
                    await self._checked(order, request, snapshot), snapshot, started
                )
                await compute(functools.partial(self._record, order, result, average))
        except AveragingError as error:
            order.future.fail(error.with_traceback(None))  # whose frames would keep the snapshot alive
        except Exception as error:
            order.future.fail(error)

    async def _checked(self, order: _Order, request: Begin, snapshot: Snapshot) -> Begin:
        offer = request.offer
        if name := await compute(snapshot.first_non_finite, snapshot.buffer.nbytes + snapshot.pinned * (1 << 20)):
            logger.warning("%s holds NaN or infinity, so this peer contributes nothing and takes the average", name)
            offer = msgspec.structs.replace(offer, excluded=f"{name} holds NaN or infinity")
        timeout = None if order.deadline is None else max(0.0, order.deadline - time.monotonic())
        return dataclasses.replace(request, offer=offer, timeout=timeout)

    def _record(self, order: _Order, result: RoundResult, average: Average | None) -> None:
        with self._queue.bookkeeping:
            if not order.future.claim():
                return
            try:
                entry = self._queue.record(average) if average else Entry(None)
            except Exception as error:  # the future is ours now, so it must not be left waiting
                entry = Entry(None, error=AveragingError(f"The round committed, but this peer lost it: {error!r}"))
        order.future.work = None
        order.future.deliver = functools.partial(self._deliver, entry, order.data_lock)
        loop.BackgroundThread(functools.partial(self._resolve, order, result, entry), "result").start()

    def _resolve(self, order: _Order, result: RoundResult, entry: Entry) -> None:
        try:
            self._on_round(result)
            if order.data_lock is not None and not order.blocking:
                apply = functools.partial(self._queue.apply, entry)
                self._when_free(order.data_lock, apply, unless=lambda: entry.average is None)
        except Exception as error:
            order.future.set_exception(error)
        else:
            order.future.set_result(result)

    def _deliver(self, entry: Entry, data_lock: DataLock | None) -> None:
        if entry.average:
            with data_lock or contextlib.nullcontext():
                self._queue.apply(entry)
        if entry.error:
            raise entry.error

    def _when_free(self, lock: DataLock, work: Callable[[], None], unless: Callable[[], bool]) -> None:
        warn_at = time.monotonic() + LOCK_WARNING_SECONDS
        while not (unless() or self._failure):
            with contextlib.ExitStack() as held:
                for each in (lock, self._queue.lock):  # a user may take them in the other order, so never block
                    if not each.acquire(True, POLL_SECONDS):
                        break
                    held.callback(each.release)
                else:
                    with finished_before_exit():
                        return work()
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                logger.warning("A step is waiting for data_lock. Do not hold the lock while you wait for its result.")


def _acquire(lock: DataLock, timeout: float | None) -> bool:
    return lock.acquire() if timeout is None else lock.acquire(True, timeout)
