"""Finds a moment between two optimizer steps to copy the state for a joiner."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from averaging.tensors.fence import Fence
from averaging.timeouts import NEXT_STEP_SECONDS, PARKING_SECONDS, POLL_SECONDS, SAFEPOINT_SECONDS
from averaging.transfer.donor import BusyError
from averaging.transfer.image import Image

S = TypeVar("S")
T = TypeVar("T")

SAMPLED_TENSORS = 3
SAMPLED_VALUES = 64


class _Visit:
    """One reader's wait for the trainer."""

    def __init__(self) -> None:
        self.is_parked = threading.Event()
        self.has_ended = threading.Event()


class Safepoints:
    """A trainer that is at work parks between two steps while another thread copies. An idle one is copied at once.

    The trainer never makes the copy itself, because a user's `get_current_state` may want a lock that it holds.

    :param has_ranks: what it queues on a GPU between two calls may wait for other ranks, so a copy must not.
    """

    def __init__(
        self,
        lock: threading.RLock,
        watched: Callable[[], Iterable[torch.Tensor]],
        trained: Callable[[], Sequence[torch.Tensor]] = tuple,
        *,
        has_ranks: bool = False,
    ) -> None:
        self._fence = Fence(watched())
        self._has_ranks = has_ranks
        self._is_exclusive = any(each.is_mps for each in watched())  # two threads at once would abort the process
        self._is_resting = False  # the trainer is in a call of ours, and touches no tensor
        self._copying = threading.Lock()
        self._lock = lock
        self._watched = watched
        self._visits: dict[_Visit, None] = {}
        # SAM moves the weights away and back between two steps, and so does a loop that evaluates an EMA copy.
        self._trained = trained
        self._settled: dict[torch.Tensor, torch.Tensor] = {}  # a sample of some, as a hook last saw it
        self._in_step = False  # it stays set after a step that raised, whose state may be torn
        self._steps = 0
        self._touches = 0
        self._last_step = 0.0
        self._step_seconds = 0.0

    def before_step(self) -> None:
        with self._lock:
            self._in_step = True

    def after_step(self) -> None:
        now = time.monotonic()
        self._step_seconds = now - self._last_step if self._steps else 0.0
        self._last_step = now
        self._steps = self._steps + 1
        self._settled = _sample(self._trained())
        self._fence.mark()
        self._in_step = False

    def touch(self) -> None:
        """Note a change outside a step. The caller holds the lock."""
        self._touches += 1
        self._settled = self._settled and _sample(self._trained())
        self._fence.mark()

    @contextlib.contextmanager
    def resting(self, is_resting: bool = True) -> Iterator[None]:
        """The trainer touches no tensor within the block. With False, it does, inside one such block."""
        before = self._rest(is_resting)
        try:
            yield
        finally:
            self._rest(before)

    def _rest(self, is_resting: bool) -> bool:
        with self._copying if self._is_exclusive else contextlib.nullcontext():
            before, self._is_resting = self._is_resting, is_resting
        return before

    def park(self) -> None:
        self._settled = _sample(self._trained())
        self._fence.mark()
        if visits := list(self._visits):
            deadline = time.monotonic() + PARKING_SECONDS
            with self.resting():
                for visit in visits:
                    visit.is_parked.set()
                for visit in visits:
                    visit.has_ended.wait(max(0.0, deadline - time.monotonic()))
            with self._lock:
                pass

    def capture(self, current_state: Callable[[], Any]) -> Image:
        """`current_state` returns the metadata and the tensors, and may return more."""
        return self.read(current_state, lambda state: Image.of(state[0], state[1]))

    def read(self, current_state: Callable[[], S], copy: Callable[[S], T]) -> T:
        """Raises BusyError."""
        deadline = time.monotonic() + SAFEPOINT_SECONDS
        wait = self._last_step + min(NEXT_STEP_SECONDS, 2 * self._step_seconds + POLL_SECONDS) - time.monotonic()
        self._visits[visit := _Visit()] = None
        try:
            while time.monotonic() < deadline:
                visit.is_parked.wait(max(0.0, wait))
                visit.is_parked.clear()
                with self._copying, self._fence.passed(with_later_work=not self._has_ranks):
                    may_copy = self._is_resting or not self._is_exclusive
                    if may_copy and (image := self._copy_if_still(current_state, copy)):
                        return image
                wait = POLL_SECONDS
            raise BusyError("it is in a step, or has other weights swapped in than those that it trains")
        finally:
            del self._visits[visit]
            visit.has_ended.set()

    def _copy_if_still(self, current_state: Callable[[], S], copy: Callable[[S], T]) -> T | None:
        before = self._mark()
        if self._in_step or not self._has_training_weights():
            return None
        try:
            state = current_state()
            with self._lock:
                image = copy(state) if self._mark() == before else None
                return image if self._mark() == before and self._has_training_weights() else None
        except Exception:
            if self._mark() == before:
                raise
            return None  # it tripped over a step that began meanwhile

    def _has_training_weights(self) -> bool:
        return all(_is_same(sample_of(each), values) for each, values in self._settled.items())

    def _mark(self) -> list[int]:
        return [self._in_step, self._steps, self._touches, *_versions(self._watched())]


def _versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _sample(parameters: Sequence[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    """Values, because a swap through `.data` leaves no version behind. They stay on the device, so nothing waits."""
    trained = [each for each in parameters if each.requires_grad and each.is_contiguous()]
    chosen = trained[:: -max(1, len(trained) // SAMPLED_TENSORS)]
    return {each: sample_of(each) for each in chosen}


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1)[:: max(1, tensor.numel() // SAMPLED_VALUES)].clone()


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return not is_alike or torch.equal(one.cpu().view(torch.uint8), other.cpu().view(torch.uint8))
