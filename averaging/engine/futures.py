"""Futures whose last step, writing the user's tensors, waits for the user's thread."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from averaging import arguments
from averaging.engine.rounds.result import RoundResult
from peers.loop import BackgroundThread, in_background

T = TypeVar("T")


class LoopFuture(concurrent.futures.Future[T]):
    """It can be cancelled until somebody claims the right to resolve it."""

    def __init__(self) -> None:
        super().__init__()
        self.work: concurrent.futures.Future[None] | None = None
        self.deliver: Callable[[], None] | None = None  # called by every `result` on a user's thread
        self._claim = threading.Lock()

    def claim(self) -> bool:
        return self._claim.acquire(blocking=False) and self.set_running_or_notify_cancel()

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self.claim()  # which wakes concurrent.futures.wait
            self._stop_work()
        return cancelled

    def fail(self, error: BaseException) -> None:
        if self.claim():
            self._stop_work()
            # Callbacks run where a future is resolved, and they must not hold up the loop.
            BackgroundThread(lambda: self.set_exception(error), "result").start()

    def result(self, timeout: float | None = None) -> T:
        value = super().result(timeout)
        if self.deliver and not in_background():
            self.deliver()
        return value

    def peek(self) -> T:
        """Block for the value, without applying it. Ctrl-C cancels the work."""
        try:
            return super().result()
        finally:
            self.cancel()

    def wait(self) -> T:
        """Block for the result, as the call that made this future."""
        value = self.peek()
        if self.deliver:
            self.deliver()
        return value

    def __await__(self) -> Generator[Any, None, T]:
        yield from asyncio.wrap_future(self).__await__()
        return self.result()

    def _stop_work(self) -> None:
        work, self.work = self.work, None  # it holds the snapshot
        if work:
            work.cancel()


class StepFuture(LoopFuture[RoundResult]):
    """A step in the background. `result()` waits for the round and writes the average into the tensors."""

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.trigger: Callable[[], None] | None = None
        self._weight = weight

    @property
    def triggered(self) -> bool:
        """False while a step with `require_trigger=True` waits for `allow_allreduce`."""
        return self.trigger is None

    @property
    def weight(self) -> float:
        """This peer's weight. It can be changed until the step is triggered."""
        return self._weight

    @weight.setter
    def weight(self, weight: float) -> None:
        if self.triggered:
            raise RuntimeError("The weight is already on its way. To set it later, step with require_trigger=True.")
        self._weight = arguments.amount(weight, "weight")

    def allow_allreduce(self) -> None:
        """Take the snapshot and start the round, for a step with `require_trigger=True`."""
        trigger, self.trigger = self.trigger, None
        if trigger and not self.done():
            trigger()
