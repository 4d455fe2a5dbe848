"""A future for work on the event loop, which a user's thread may cancel."""

import concurrent.futures
import threading
from typing import Any, TypeVar

from peers.loop import BackgroundThread

T = TypeVar("T")


class LoopFuture(concurrent.futures.Future[T]):
    """It can be cancelled until somebody claims the right to resolve it."""

    def __init__(self) -> None:
        super().__init__()
        self.work: concurrent.futures.Future[Any] | None = None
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

    def _stop_work(self) -> None:
        work, self.work = self.work, None  # it holds the snapshot
        if work:
            work.cancel()
