"""A peer in a process of its own."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from averaging.testing.fault_targets import FaultTarget
from averaging.testing.runners import Job, Runner
from averaging.timeouts import COMMAND_SECONDS, PEER_EXIT_SECONDS, STACK_SECONDS

_CHILD = (
    "import sys, signal; signal.signal(signal.SIGUSR1, signal.SIG_IGN); sys.path[:] = sys.argv[4:]; "
    "from averaging.testing.child import main; main(*map(int, sys.argv[1:4]))"
)


class PeerProcess(Runner, FaultTarget):
    """A peer in a process of its own, which ends when its parent does.

    :ivar pid: its process id.
    """

    def __init__(
        self, rank: int, job: Job, node_options: dict[str, Any], launcher: Sequence[str], on_started: Callable[[], None]
    ) -> None:
        Runner.__init__(self, rank, job)
        FaultTarget.__init__(self)
        self._name: str | None = None
        self._on_started = on_started
        self._is_frozen = False
        self._commands: list[tuple[Any, ...]] = []  # that it could not take yet
        self._commanding = threading.RLock()
        self._posting = threading.Lock()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        start = rank, job.size, node_options, cloudpickle.dumps((job.function, job.arguments))
        (talk, their_talk) = socket.socketpair()
        (control, their_control) = socket.socketpair()
        with their_talk, their_control:
            theirs = [their_talk.fileno(), their_control.fileno(), self._stacks.fileno()]
            # Not multiprocessing, which would run the caller's main module again and leave a tracker process.
            self._process = subprocess.Popen(
                [*launcher, sys.executable, "-c", _CHILD, *map(str, [*theirs, *sys.path])],
                stdin=subprocess.DEVNULL,
                pass_fds=theirs,
                process_group=0,  # if we die, the kernel hangs up on a frozen group of our session
            )
        self.pid = self._process.pid
        self._talk = Connection(talk.detach())
        self._control = Connection(control.detach())
        self._posting.acquire()  # until `start` has gone out, which must be first
        self._listener = threading.Thread(target=self._listen, args=[start], daemon=True)

    def start(self) -> None:
        """Let the process go on to its function. `LocalSwarm` calls this."""
        self._listener.start()

    @property
    def name(self) -> str | None:
        """Its peer id, once its node has started."""
        return self._name

    def kill(self) -> None:
        """End the process and its children with SIGKILL."""
        self.note_kill()
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()

    def freeze(self) -> None:
        """Stop the process with SIGSTOP. Its connections stay open, like those of a closed laptop."""
        with self._commanding:
            self._is_frozen = True
            self._process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        """Wake a frozen or stalled process."""
        with self._commanding:
            self._process.send_signal(signal.SIGCONT)
            self._is_frozen = False
            self._call_off()
            self.command("release")

    def command(self, method: str, *arguments: Any) -> None:
        """Change its network. `LocalSwarm` calls this."""
        with self._commanding, contextlib.suppress(EOFError, OSError):  # a dead peer has no network
            self._commands.append((method, *arguments))
            while self._commands and self._name and not self._is_frozen:
                self._control.send(self._commands.pop(0))
                if self._control.poll(COMMAND_SECONDS):
                    self._control.recv()

    def stack(self) -> str:
        """Return where each of its threads is now."""
        if self._is_frozen or not self._name:
            return "It is frozen.\n" if self._is_frozen else "It is still starting.\n"
        descriptor = self._stacks.fileno()
        deadline = time.monotonic() + STACK_SECONDS
        before = size = os.fstat(descriptor).st_size
        self._process.send_signal(signal.SIGUSR1)
        while time.monotonic() < deadline:
            time.sleep(0.05)
            earlier, size = size, os.fstat(descriptor).st_size
            if before < earlier == size:
                break
        return os.pread(descriptor, size - before, before).decode(errors="replace")

    def close(self) -> None:
        """Let a peer that has finished exit by itself, and kill any other."""
        if self.outcome.done() and not self._is_frozen:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(PEER_EXIT_SECONDS)
        self.kill()
        self._stacks.close()

    def _post(self, kind: str, value: object) -> None:
        with self._posting, contextlib.suppress(OSError):  # `result` says why it is gone
            self._talk.send_bytes(cloudpickle.dumps((kind, value)))

    def _on_message(self, kind: str, value: Any) -> None:
        if kind == "started":
            self._name = value
            self._on_started()
            self._post("release", True)
        elif kind == "stalled":
            self._on_stalled()
        else:
            super()._on_message(kind, value)

    def _listen(self, start: object) -> None:
        try:
            with contextlib.ExitStack() as first:
                first.callback(self._posting.release)
                self._talk.send(start)
            while True:
                self._on_message(*pickle.loads(self._talk.recv_bytes()))
        except (EOFError, ConnectionError):
            cause = f"Its process ended with status {self._process.wait()} before the function returned."
        except Exception:
            cause = traceback.format_exc()
        self._on_message("traceback", cause)
        self._call_off()
        with self._posting:
            self._talk.close()
        with self._commanding:
            self._control.close()
