"""The futures that users hold. Their last step, writing the user's tensors, waits for the user's thread."""

import asyncio
import concurrent.futures
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from averaging import arguments
from averaging.futures import LoopFuture
from averaging.rounds.pending import PendingRound
from averaging.rounds.result import RoundResult
from peers.loop import in_background

T = TypeVar("T")


class UserFuture(LoopFuture[T]):
    def __init__(self) -> None:
        super().__init__()
        self.deliver: Callable[[], None] | None = None  # called by every `result` on a user's thread

    def result(self, timeout: float | None = None) -> T:
        value = super().result(timeout)
        if self.deliver and not in_background():
            self.deliver()
        return value

    def wait(self) -> T:
        """Block for the result, as the call that made this future. Ctrl-C cancels the work."""
        try:
            value: T = concurrent.futures.Future.result(self)
        finally:
            self.cancel()
        if self.deliver:
            self.deliver()
        return value

    def __await__(self) -> Generator[Any, None, T]:
        yield from asyncio.wrap_future(self).__await__()
        return self.result()


class StepFuture(UserFuture[RoundResult]):
    """A step in the background. `result()` waits for the round and writes the average into the tensors."""

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.trigger: Callable[[], None] | None = None
        self.round: PendingRound | None = None  # while it runs, it alone decides how this future ends
        self._weight = weight

    def cancel(self) -> bool:
        return ((pending := self.round) is None or pending.cancel()) and super().cancel()

    def fail(self, error: BaseException) -> None:
        if pending := self.round:
            pending.fail(error)
        else:
            super().fail(error)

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
