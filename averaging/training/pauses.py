"""Finds a moment between two optimizer steps to copy the state for a joiner."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Iterable

import torch

from averaging.state.image import Image

LONGEST_WAIT_FOR_A_STEP = 5.0
GIVE_UP_SECONDS = 60.0
POLL_SECONDS = 0.05


class Pauses:
    """A trainer that is at work makes the copy itself, just after a step. For an idle one the caller makes it."""

    def __init__(self, lock: threading.RLock, copy: Callable[[], Image], watched: Callable[[], Iterable[torch.Tensor]]):
        self._lock, self._copy, self._watched = lock, copy, watched
        self._request: concurrent.futures.Future[Image] | None = None
        self._in_step = False  # it stays set after a step that raised, whose state may be torn
        self._last_step, self._step_seconds = time.monotonic(), 0.0

    def before_step(self) -> None:
        with self._lock:
            self._in_step = True

    def after_step(self) -> None:
        now = time.monotonic()
        self._last_step, self._step_seconds = now, now - self._last_step
        with self._lock:
            self._in_step = False
            request, self._request = self._request, None
            if request:
                try:
                    request.set_result(self._copy())
                except Exception as error:  # a joiner's trouble must not stop the training
                    request.set_exception(error)

    def capture(self) -> Image:
        request = self._request = concurrent.futures.Future()
        deadline = time.monotonic() + GIVE_UP_SECONDS
        next_step = self._last_step + min(LONGEST_WAIT_FOR_A_STEP, 2 * self._step_seconds + POLL_SECONDS)
        wait = next_step - time.monotonic()
        try:
            while not concurrent.futures.wait([request], max(0.0, wait)).done:
                if image := self._copy_if_still():
                    return image
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the trainer did not pause between two steps within {GIVE_UP_SECONDS:.0f} s")
                wait = POLL_SECONDS
            return request.result()
        finally:
            self._request = None

    def _copy_if_still(self) -> Image | None:
        with self._lock:
            if self._in_step:
                return None
            before = self._versions()
            image = self._copy()
            return image if self._versions() == before else None

    def _versions(self) -> list[int]:
        return [tensor._version for tensor in self._watched() if not tensor.is_inference()]
