"""The processes that `peermean launch` starts: their logs, their restarts and their end."""

import contextlib
import io
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import IO, TextIO

from averaging.cli.common import Stop
from averaging.cli.screen import Screen
from averaging.environment import LINE_VARIABLE, RESTARTS_VARIABLE
from averaging.timeouts import INTERRUPT_SECONDS, POLL_SECONDS, RESTART_SECONDS, WITNESS_SECONDS

LONGEST_LINE = 1 << 16

# It waits on a pipe that only we hold, so it wakes if we are killed, and ends one trainer's process group.
_WATCHDOG = 'read -r _; kill -s TERM -- "-$1" && sleep "$2" && kill -s KILL -- "-$1"'

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


_Place = tuple[int, int]  # a peer, and one of its ranks


class Supervisor:
    """:param ranks: of each peer. With None it is one process, and gets none of torchrun's variables."""

    def __init__(
        self,
        command: list[str],
        environments: list[dict[str, str]],
        ranks: int | None,
        restarts: int,
        keep_going: bool,
        screen: Screen,
    ) -> None:
        self._command = command
        self._environments = environments
        self._ranks = ranks
        self._restarts = restarts
        self._keep_going = keep_going
        self._running: dict[_Place, subprocess.Popen[bytes]] = {}
        self._watchdogs: dict[_Place, subprocess.Popen[bytes]] = {}
        self._due = dict.fromkeys(range(len(environments)), 0.0)  # when each peer is to start
        self._failing: dict[int, tuple[int, float]] = {}  # its first bad status, and when its other ranks are killed
        self._crashes = [0] * len(environments)
        self._readers: list[threading.Thread] = []
        self._screen = screen

    def run(self, stop: Stop) -> int:
        """Return the exit status: that of the first trainer to fail for good, or that of the signal."""
        failure = 0
        try:
            while (self._running or self._due) and not stop and (self._keep_going or not failure):
                for peer in [peer for peer, when in self._due.items() if when <= time.monotonic()]:
                    self._start(peer)
                time.sleep(POLL_SECONDS)
                self._screen.refresh(min((peer for peer, _ in self._running), default=None))
                for peer, status in self._failed_peers().items():
                    status = self._on_crash(peer, status)
                    failure = failure or status
        finally:
            self._screen.refresh(None)
            self._end_all(stop)
        return 128 + stop.signals[0] if stop else failure

    def _start(self, peer: int) -> None:
        del self._due[peer]
        line = self._screen.file_of(peer)
        line.unlink(missing_ok=True)
        environment = {
            **self._environments[peer],
            RESTARTS_VARIABLE: str(self._crashes[peer]),
            LINE_VARIABLE: str(line),
        }
        for rank, own in enumerate(_rank_variables(self._ranks) if self._ranks else [{}]):
            self._start_process((peer, rank), environment | own)

    def _start_process(self, place: _Place, environment: dict[str, str]) -> None:
        process = self._running[place] = subprocess.Popen(
            self._command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # so that its own children can be ended with it
        )
        self._watchdogs[place] = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "peermean-watchdog", str(process.pid), f"{INTERRUPT_SECONDS:.0f}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        label = ".".join(map(str, place if self._ranks else place[:1]))
        self._readers = [reader for reader in self._readers if reader.is_alive()]
        for source, target in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            self._readers.append(threading.Thread(target=self._copy_lines, args=[label, source, target], daemon=True))
            self._readers[-1].start()

    def _failed_peers(self) -> dict[int, int]:
        """Return the status of each that has just ended badly. Its other ranks get a moment to say what they saw."""
        for (peer, _), status in self._reap().items():
            if status:
                self._failing.setdefault(peer, (status, time.monotonic() + WITNESS_SECONDS))
        for peer, rank in list(self._running):
            if peer in self._failing and time.monotonic() >= self._failing[peer][1]:
                self._kill((peer, rank))
        ended = self._failing.keys() - {peer for peer, _ in self._running}
        return {peer: self._failing.pop(peer)[0] for peer in sorted(ended)}

    def _reap(self) -> dict[_Place, int]:
        ended = {place: process.returncode for place, process in self._running.items() if process.poll() is not None}
        for place in ended:
            self._kill(place)
        return ended

    def _kill(self, place: _Place) -> None:
        for process in (self._running.pop(place), self._watchdogs.pop(place, None)):
            if process:
                with process.stdin or contextlib.nullcontext():
                    _signal_group(process, signal.SIGKILL)
                    process.wait()

    def _on_crash(self, peer: int, status: int) -> int:
        """Return the status if the trainer has failed for good, and otherwise 0."""
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self._crashes[peer] += 1
        if self._crashes[peer] <= self._restarts:
            self._screen.print(f"Peer {peer} {how}. Restart {self._crashes[peer]} of {self._restarts}.")
            self._due[peer] = time.monotonic() + RESTART_SECONDS
            return 0
        sequel = "" if self._keep_going else " Stopping the others; see --restarts and --keep-going."
        self._screen.print(f"Peer {peer} {how}.{sequel}")
        return status if status > 0 else 128 - status

    def _end_all(self, stop: Stop) -> None:
        """Ask first. A second Ctrl-C does not wait."""
        for process in self._running.values():
            _signal_group(process, signal.SIGINT if stop.signals[:1] == [signal.SIGINT] else signal.SIGTERM)
        deadline = time.monotonic() + INTERRUPT_SECONDS
        while self._running and len(stop.signals) < 2 and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self._reap()
        for place in list(self._running):
            self._kill(place)
        deadline = time.monotonic() + 2
        for reader in self._readers:
            reader.join(max(0.0, deadline - time.monotonic()))

    def _copy_lines(self, label: str, source: IO[bytes], target: TextIO) -> None:
        from peers.text import printable

        with io.TextIOWrapper(source, errors="replace") as text:  # which ends a line at a progress bar's \r too
            while line := text.readline(LONGEST_LINE):
                shown = printable(_COLOUR.sub("", line.rstrip("\n")).expandtabs(), 8 * LONGEST_LINE)
                self._screen.print(f"[{label}] {shown}", target)


def _rank_variables(ranks: int) -> list[dict[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"),
    }
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
