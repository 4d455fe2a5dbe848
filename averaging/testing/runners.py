"""Runs a peer's function, and collects what comes of it."""

import abc
import concurrent.futures
import ctypes
import functools
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from averaging.testing.barrier import Barrier
from averaging.testing.peer import Mailbox, Peer
from averaging.timeouts import PEER_FUNCTION_SECONDS
from peers import Node


class PeerFailedError(RuntimeError):
    """A peer's function raised, or its process died.

    :ivar tracebacks: the text for each rank that failed.
    """

    def __init__(self, tracebacks: dict[int, str]) -> None:
        super().__init__(tracebacks)
        self.tracebacks = tracebacks

    def __str__(self) -> str:
        return "\n".join(f"Peer {rank} failed:\n{text}" for rank, text in self.tracebacks.items())


@dataclass
class Job:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    size: int
    stacks: Callable[[], str]  # of every peer of the swarm
    on_report: Callable[[int, Any], None] | None = None
    barrier: Barrier = field(default_factory=lambda: Barrier(()))


class Runner(abc.ABC):
    """A peer's function at work.

    :ivar rank: the peer's number.
    :ivar outcome: a future of what the function returns.
    """

    def __init__(self, rank: int, job: Job) -> None:
        self.rank = rank
        self.job = job
        self.outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self.was_killed = False
        self._reports: queue.SimpleQueue[tuple[bool, Any]] = queue.SimpleQueue()

    def result(self, timeout: float | None = PEER_FUNCTION_SECONDS) -> Any:
        """Return what the function returned. Raises `PeerFailedError`, or `TimeoutError` with every peer's stack."""
        if not concurrent.futures.wait([self.outcome], timeout).done:
            raise TimeoutError(f"Peer {self.rank} did not return within {timeout} s.\n{self.job.stacks()}")
        return self.outcome.result()

    def next_report(self, timeout: float | None = PEER_FUNCTION_SECONDS) -> Any:
        """Return the next value that the function gave to `Peer.report`."""
        try:
            is_report, value = self._reports.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError(f"Peer {self.rank} reported nothing within {timeout} s.\n{self.job.stacks()}") from None
        if is_report:
            return value
        self._reports.put((False, None))
        self.result()
        raise EOFError(f"Peer {self.rank} has returned, and has no more reports")

    def send(self, value: object) -> None:
        """Hand a value to the function's `Peer.receive`."""
        self._post("letter", value)

    @abc.abstractmethod
    def stack(self) -> str:
        """Return where the function is now."""

    @abc.abstractmethod
    def close(self) -> None:
        """End the function if it is still running."""

    @abc.abstractmethod
    def _post(self, kind: str, value: object) -> None: ...

    def _on_message(self, kind: str, value: Any) -> None:
        if kind == "report" and self.job.on_report:
            self.job.on_report(self.rank, value)
        elif kind == "report":
            self._reports.put((True, value))
        elif kind == "barrier":
            self.job.barrier.arrive(self.rank, functools.partial(self._post, "release"))
        elif not self.outcome.done():
            if kind == "result":
                self.outcome.set_result(value)
            else:
                self.outcome.set_exception(PeerFailedError({self.rank: value}))
            self._reports.put((False, None))
            if kind == "result":
                self.job.barrier.leave(self.rank)

    def note_kill(self) -> None:
        """Count its end as intended. `LocalSwarm` calls this."""
        self.was_killed |= not self.outcome.done()
        self.job.barrier.leave(self.rank)


class PeerThread(Runner):
    def __init__(self, rank: int, job: Job, node: Node, *, was_killed: bool) -> None:
        super().__init__(rank, job)
        if was_killed:
            self.note_kill()
        self._mailbox = Mailbox()
        self._thread = threading.Thread(target=self._run, args=[node], name=f"peer-{rank}", daemon=True)
        self._thread.start()

    def stack(self) -> str:
        return stack_of(self._thread)

    def close(self) -> None:
        """A thread cannot be killed. This makes it raise as soon as it runs Python code again."""
        if not self.outcome.done():
            ident = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
            self._post("letter", None)

    def _run(self, node: Node) -> None:
        peer = Peer(self.rank, self.job.size, node, self._on_message, self._mailbox)
        try:
            self._on_message("result", self.job.function(peer, *self.job.arguments))
        except BaseException:
            self._on_message("traceback", traceback.format_exc())

    def _post(self, kind: str, value: object) -> None:
        self._mailbox.put(kind, value)


def stack_of(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return "".join(traceback.format_stack(frame)) if frame else "It has ended.\n"
