"""What hivemind's `step` adds to a round: a trigger, the user's `data_lock`, and a future that applies the result."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from averaging.background import finished_before_exit
from averaging.compat.futures import StepFuture
from averaging.errors import AveragingError
from averaging.protocol.round.events import Begin
from averaging.roles.member import Session
from averaging.rounds.apply_queue import CommittedRound
from averaging.rounds.pending import PendingRound, RoundRequest
from averaging.rounds.result import RoundResult
from averaging.tensors.slots import Source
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
    request: Begin
    deadline: float | None
    data_lock: DataLock | None
    blocking: bool


class Stepper:
    def __init__(self, session: Session, source: Source, on_round: Callable[[RoundResult], None]) -> None:
        self._session = session
        self._source = source
        self._on_round = on_round

    def submit(
        self, request: Begin, data_lock: DataLock | None, *, blocking: bool, require_trigger: bool
    ) -> StepFuture:
        future = StepFuture(request.offer.weight)
        deadline = None if request.timeout is None else time.monotonic() + request.timeout
        order = _Order(future, request, deadline, data_lock, blocking)
        self._session.track(future)
        if require_trigger:
            future.trigger = functools.partial(self._start, order)
            self._expire(order, "allow_allreduce() was not called")
        else:
            self._start(order)
        return future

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
            if order.future.round is None:
                order.future.fail(AveragingError(f"The step timed out before it began, because {cause}."))

        if order.deadline is not None:
            loop.event_loop().call_soon_threadsafe(loop.event_loop().call_at, order.deadline, check)

    def _launch(self, order: _Order) -> None:
        future = order.future
        offer = msgspec.structs.replace(order.request.offer, weight=future.weight)
        timeout = None if order.deadline is None else max(0.0, order.deadline - time.monotonic())
        request = dataclasses.replace(order.request, offer=offer, timeout=timeout)
        pending = future.round = self._session.start(RoundRequest(self._source, request))
        if future.running() or future.done():  # it was given up during the snapshot
            pending.cancel()
        pending.add_done_callback(lambda _: self._on_ended(order, pending))

    def _on_ended(self, order: _Order, pending: PendingRound) -> None:
        future = order.future
        if pending.cancelled():
            future.round = None
            future.cancel()
        elif error := pending.exception():
            future.round = None
            future.fail(error)
        elif future.claim():
            future.round = None
            future.deliver = functools.partial(self._deliver, pending.result(), order.data_lock)
            loop.BackgroundThread(functools.partial(self._resolve, order, pending.result()), "result").start()
        else:
            loop.BackgroundThread(functools.partial(self._session.discard, pending.result()), "result").start()

    def _resolve(self, order: _Order, committed: CommittedRound) -> None:
        def accept() -> None:
            with contextlib.suppress(AveragingError):  # `result` raises it
                self._session.accept(committed)

        try:
            self._on_round(committed.result)
            if order.data_lock is not None and not order.blocking:
                self._when_free(order.data_lock, accept, unless=lambda: committed.average is None)
        except Exception as error:
            order.future.set_exception(error)
        else:
            order.future.set_result(committed.result)

    def _deliver(self, committed: CommittedRound, data_lock: DataLock | None) -> None:
        with data_lock if data_lock and committed.average else contextlib.nullcontext():
            self._session.accept(committed)

    def _when_free(self, lock: DataLock, work: Callable[[], None], unless: Callable[[], bool]) -> None:
        warn_at = time.monotonic() + LOCK_WARNING_SECONDS
        while not (unless() or self._session.failure):
            with contextlib.ExitStack() as held:
                for each in (lock, self._session.lock):  # a user may take them in the other order, so never block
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
