"""A step that goes on in the background once it lets its caller go."""

import concurrent.futures
import threading
from collections.abc import Callable

from averaging.background import finished_before_exit


class DelayedStep:
    def __init__(self) -> None:
        self._outcome: concurrent.futures.Future[None] | None = None
        self._may_go = threading.Event()
        self._was_released = False

    @property
    def is_running(self) -> bool:
        return self._outcome is not None and not self._outcome.done()

    def start(self, step: Callable[[], None]) -> bool:
        """Return True when `step` calls `release`, or False when it has ended without."""
        self._was_released = False
        outcome = self._outcome = concurrent.futures.Future()
        may_go = self._may_go = threading.Event()

        def run() -> None:
            try:
                with finished_before_exit():
                    step()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)
            may_go.set()

        threading.Thread(target=run, name="peermean-step", daemon=True).start()
        may_go.wait()
        return self._was_released

    def release(self) -> None:
        self._was_released = True
        self._may_go.set()

    def finish(self, timeout: float | None = None) -> bool:
        """Raise what the step raised. Return whether one has ended since the last call."""
        outcome = self._outcome
        if outcome is None or not concurrent.futures.wait([outcome], timeout).done:
            return False
        self._outcome = None
        outcome.result()
        return True
