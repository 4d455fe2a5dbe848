"""The processes that `peermean launch` starts: their logs, their restarts and their end."""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import threading
import time
from typing import IO, TextIO

from averaging.cli.common import Stop, say
from averaging.environment import RESTARTS_VARIABLE
from averaging.timeouts import INTERRUPT_SECONDS, POLL_SECONDS, RESTART_SECONDS

LONGEST_LINE = 1 << 16

# It waits on a pipe that only we hold, so it wakes if we are killed, and ends one trainer's process group.
_WATCHDOG = 'read -r _; kill -s TERM -- "-$1" && sleep "$2" && kill -s KILL -- "-$1"'

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Supervisor:
    def __init__(self, command: list[str], environments: list[dict[str, str]], restarts: int, keep_going: bool) -> None:
        self._command = command
        self._environments = environments
        self._restarts = restarts
        self._keep_going = keep_going
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._watchdogs: dict[int, subprocess.Popen[bytes]] = {}
        self._due = dict.fromkeys(range(len(environments)), 0.0)  # when each is to start
        self._crashes = [0] * len(environments)
        self._readers: list[threading.Thread] = []
        self._printing = threading.Lock()

    def run(self, stop: Stop) -> int:
        """Return the exit status: that of the first trainer to fail for good, or that of the signal."""
        failure = 0
        try:
            while (self._running or self._due) and not stop and (self._keep_going or not failure):
                for rank in [rank for rank, when in self._due.items() if when <= time.monotonic()]:
                    self._start(rank)
                time.sleep(POLL_SECONDS)
                for rank, status in self._reap().items():
                    status = self._on_exit(rank, status)
                    failure = failure or status
        finally:
            self._end_all(stop)
        return 128 + stop.signals[0] if stop else failure

    def _start(self, rank: int) -> None:
        del self._due[rank]
        process = self._running[rank] = subprocess.Popen(
            self._command,
            env={**self._environments[rank], RESTARTS_VARIABLE: str(self._crashes[rank])},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # so that its own children can be ended with it
        )
        self._watchdogs[rank] = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "peermean-watchdog", str(process.pid), f"{INTERRUPT_SECONDS:.0f}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._readers = [reader for reader in self._readers if reader.is_alive()]
        for source, target in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            self._readers.append(threading.Thread(target=self._copy_lines, args=[rank, source, target], daemon=True))
            self._readers[-1].start()

    def _reap(self) -> dict[int, int]:
        ended = {rank: process.returncode for rank, process in self._running.items() if process.poll() is not None}
        for rank in ended:
            self._kill(rank)
        return ended

    def _kill(self, rank: int) -> None:
        for process in (self._running.pop(rank), self._watchdogs.pop(rank, None)):
            if process:
                with process.stdin or contextlib.nullcontext():
                    _signal_group(process, signal.SIGKILL)
                    process.wait()

    def _on_exit(self, rank: int, status: int) -> int:
        """Return the status if the trainer has failed for good, and otherwise 0."""
        if status == 0:
            return 0
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self._crashes[rank] += 1
        if self._crashes[rank] <= self._restarts:
            say(f"Peer {rank} {how}. Restart {self._crashes[rank]} of {self._restarts}.")
            self._due[rank] = time.monotonic() + RESTART_SECONDS
            return 0
        say(f"Peer {rank} {how}.{'' if self._keep_going else ' Stopping the others; see --restarts and --keep-going.'}")
        return status if status > 0 else 128 - status

    def _end_all(self, stop: Stop) -> None:
        """Ask first. A second Ctrl-C does not wait."""
        for process in self._running.values():
            _signal_group(process, signal.SIGINT if stop.signals[:1] == [signal.SIGINT] else signal.SIGTERM)
        deadline = time.monotonic() + INTERRUPT_SECONDS
        while self._running and len(stop.signals) < 2 and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self._reap()
        for rank in list(self._running):
            self._kill(rank)
        deadline = time.monotonic() + 2
        for reader in self._readers:
            reader.join(max(0.0, deadline - time.monotonic()))

    def _copy_lines(self, rank: int, source: IO[bytes], target: TextIO) -> None:
        from peers.text import printable

        with io.TextIOWrapper(source, errors="replace") as text:  # which ends a line at a progress bar's \r too
            while line := text.readline(LONGEST_LINE):
                shown = printable(_COLOUR.sub("", line.rstrip("\n")).expandtabs(), 8 * LONGEST_LINE)
                with self._printing, contextlib.suppress(OSError, UnicodeError):  # a trainer must not block on its log
                    target.write(f"[{rank}] {shown}\n")
                    target.flush()


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
