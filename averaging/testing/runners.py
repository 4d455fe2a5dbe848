"""Runs a peer's function on a thread or in a process, and collects what comes of it."""

import concurrent.futures
import contextlib
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from averaging.testing.peer import Peer
from peers import Node

EXIT_SECONDS = 20.0

_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from averaging.testing.child import main; main(int(sys.argv[1]))"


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
    barrier: threading.Barrier
    on_report: Callable[[int, Any], None] | None = None


class Runner:
    def __init__(self, rank: int, job: Job) -> None:
        self.rank, self._job = rank, job
        self.outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._reports: queue.SimpleQueue[tuple[bool, Any]] = queue.SimpleQueue()

    def result(self, timeout: float | None = None) -> Any:
        """Return what the function returned. Raises `PeerFailedError` with its traceback if it did not."""
        return self.outcome.result(timeout)

    def next_report(self, timeout: float | None = 60.0) -> Any:
        """Return the next value that the function gave to `Peer.report`."""
        try:
            is_report, value = self._reports.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError(f"Peer {self.rank} reported nothing within {timeout} s") from None
        if is_report:
            return value
        self._reports.put((False, None))
        self.result()
        raise EOFError(f"Peer {self.rank} has returned, and has no more reports")

    def _on_message(self, kind: str, value: Any, release: Callable[[bool], None]) -> None:
        if kind == "report" and self._job.on_report:
            self._job.on_report(self.rank, value)
        elif kind == "report":
            self._reports.put((True, value))
        elif kind == "barrier":
            try:
                self._job.barrier.wait()
                release(True)
            except threading.BrokenBarrierError:
                release(False)
        elif not self.outcome.done():
            if kind == "result":
                self.outcome.set_result(value)
            else:
                self.outcome.set_exception(PeerFailedError({self.rank: value}))
            self._reports.put((False, None))


class PeerThread(Runner):
    def __init__(self, rank: int, job: Job, node: Node) -> None:
        super().__init__(rank, job)
        self._released: queue.SimpleQueue[bool] = queue.SimpleQueue()
        threading.Thread(target=self._run, args=[node], name=f"peer-{rank}", daemon=True).start()

    def _run(self, node: Node) -> None:
        peer = Peer(self.rank, self._job.size, node, self._tell, self._released)
        try:
            self._tell("result", self._job.function(peer, *self._job.arguments))
        except BaseException:
            self._tell("traceback", traceback.format_exc())

    def _tell(self, kind: str, value: Any) -> None:
        self._on_message(kind, value, self._released.put)


class PeerProcess(Runner):
    """A peer in a process of its own, which ends when its parent does.

    :ivar pid: its process id.
    """

    def __init__(self, rank: int, job: Job, node_options: dict[str, Any]) -> None:
        super().__init__(rank, job)
        start = rank, job.size, node_options, cloudpickle.dumps((job.function, job.arguments))
        ours, theirs = socket.socketpair()
        with theirs:
            # Not multiprocessing, which would run the caller's main module again and leave a tracker process.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid
        listener = threading.Thread(target=self._listen, args=[Connection(ours.detach()), start], daemon=True)
        listener.start()

    def kill(self) -> None:
        """End the process with SIGKILL."""
        self._process.kill()
        self._process.wait()

    def freeze(self) -> None:
        """Stop the process with SIGSTOP. Its connections stay open, like those of a closed laptop."""
        self._process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        """Wake a frozen process."""
        self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        """Let a peer that has finished exit by itself, and kill any other."""
        if self.outcome.done():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)
        self.kill()

    def _listen(self, child: Connection, start: object) -> None:
        with child:
            try:
                child.send(start)
                while True:
                    kind, value = pickle.loads(child.recv_bytes())
                    self._on_message(kind, value, child.send)
            except (EOFError, ConnectionError):
                cause = f"Its process ended with status {self._process.wait()} before the function returned."
            except Exception:
                cause = traceback.format_exc()
            self._on_message("traceback", cause, child.send)
