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


class DataLock(contextlib.AbstractContextManager[Any], Protocol):
    def acquire(self, blocking: bool = ..., timeout: float = ..., /) -> bool: ...

    def release(self) -> None: ...


@dataclasses.dataclass
class Step:
    """One call of `step`. With `blocking`, the caller waits for its result."""

    session: Session
    source: Source
    on_round: Callable[[RoundResult], None]
    request: Begin
    data_lock: DataLock | None
    blocking: bool

    def submit(self, *, require_trigger: bool) -> StepFuture:
        self._future = StepFuture(self.request.offer.weight)
        self._deadline = None if self.request.timeout is None else time.monotonic() + self.request.timeout
        self.session.track(self._future)
        if require_trigger:
            self._future.trigger = self._start
            self._expire("allow_allreduce() was not called")
        else:
            self._start()
        return self._future

    def _start(self) -> None:
        lock = self.data_lock
        try:
            if lock is None:
                self._launch()
            elif _acquire(lock, self.request.timeout if self.blocking else 0):
                with contextlib.ExitStack() as held:
                    held.callback(lock.release)
                    self._launch()
            elif self.blocking:
                raise AveragingError("The step timed out before it began, because data_lock was not released.")
            else:  # the caller may be the one who holds it
                self._expire("data_lock was not released")
                loop.BackgroundThread(functools.partial(self._launch_when_free, lock), "snapshot").start()
        except BaseException:
            self._future.cancel()
            raise

    def _launch_when_free(self, lock: DataLock) -> None:
        try:
            self._when_free(lock, self._launch, unless=self._future.done)
        except Exception as error:
            self._future.fail(error)

    def _expire(self, cause: str) -> None:
        def check() -> None:
            if self._future.round is None:
                self._future.fail(AveragingError(f"The step timed out before it began, because {cause}."))

        if self._deadline is not None:
            loop.event_loop().call_soon_threadsafe(loop.event_loop().call_at, self._deadline, check)

    def _launch(self) -> None:
        future = self._future
        offer = msgspec.structs.replace(self.request.offer, weight=future.weight)
        timeout = None if self._deadline is None else max(0.0, self._deadline - time.monotonic())
        request = dataclasses.replace(self.request, offer=offer, timeout=timeout)
        pending = future.round = self.session.start(RoundRequest(self.source, request))
        if future.running() or future.done():  # it was given up during the snapshot
            pending.cancel()
        pending.add_done_callback(lambda _: self._on_ended(pending))

    def _on_ended(self, pending: PendingRound) -> None:
        future = self._future
        if pending.cancelled():
            future.round = None
            future.cancel()
        elif error := pending.exception():
            future.round = None
            future.fail(error)
        elif future.claim():
            future.round = None
            future.deliver = functools.partial(_deliver, self.session, pending.result(), self.data_lock)
            loop.BackgroundThread(functools.partial(self._resolve, pending.result()), "result").start()
        else:
            loop.BackgroundThread(functools.partial(self.session.discard, pending.result()), "result").start()

    def _resolve(self, committed: CommittedRound) -> None:
        def accept() -> None:
            with contextlib.suppress(AveragingError):  # `result` raises it
                self.session.accept(committed)

        try:
            self.on_round(committed.result)
            if self.data_lock is not None and not self.blocking:
                self._when_free(self.data_lock, accept, unless=lambda: committed.average is None)
        except Exception as error:
            self._future.set_exception(error)
        else:
            self._future.set_result(committed.result)

    def _when_free(self, lock: DataLock, work: Callable[[], None], unless: Callable[[], bool]) -> None:
        warn_at = time.monotonic() + LOCK_WARNING_SECONDS
        while not (unless() or self.session.failure):
            with contextlib.ExitStack() as held:
                for each in (lock, self.session.lock):  # a user may take them in the other order, so never block
                    if not each.acquire(True, POLL_SECONDS):
                        break
                    held.callback(each.release)
                else:
                    with finished_before_exit():
                        return work()
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                logger.warning("A step is waiting for data_lock. Do not hold the lock while you wait for its result.")


def _deliver(session: Session, committed: CommittedRound, data_lock: DataLock | None) -> None:
    """The future keeps this, so as a method it would make a cycle that holds the round's buffers."""
    with data_lock if data_lock and committed.average else contextlib.nullcontext():
        session.accept(committed)


def _acquire(lock: DataLock, timeout: float | None) -> bool:
    return lock.acquire() if timeout is None else lock.acquire(True, timeout)
