"""The processes of trainers: their start, their logs and their end."""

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
from pathlib import Path
from typing import IO, TextIO

from averaging.cli.common import Stop
from averaging.cli.screen import Screen
from averaging.environment import LINE_VARIABLE
from averaging.timeouts import INTERRUPT_SECONDS, POLL_SECONDS, WITNESS_SECONDS

LONGEST_LINE = 1 << 16

# It waits on a pipe that only we hold, so it wakes if we are killed, and ends one trainer's process group.
_WATCHDOG = 'read -r _; kill -s TERM -- "-$1" && sleep "$2" && kill -s KILL -- "-$1"'

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ERROR = re.compile(r"(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*|ERROR: .*)")  # as Python and pip write one

_Place = tuple[int, int]  # a peer, and one of its ranks


class Processes:
    """:param ranks: of each peer. With None it is one process, and gets none of torchrun's variables.
    :ivar last_error: the last line on stderr that names an error, or else the last one there.
    """

    def __init__(self, command: list[str], ranks: int | None, screen: Screen, folder: Path | None = None) -> None:
        self.last_error = ""
        self._has_named_error = False
        self._command = command
        self._ranks = ranks
        self._folder = folder
        self._running: dict[_Place, subprocess.Popen[bytes]] = {}
        self._watchdogs: dict[_Place, subprocess.Popen[bytes]] = {}
        self._failing: dict[int, tuple[int, float]] = {}  # its first bad status, and when its other ranks are killed
        self._readers: list[threading.Thread] = []
        self._screen = screen

    @property
    def peers(self) -> set[int]:
        """Those that run."""
        return {peer for peer, _ in self._running}

    def start(self, peer: int, environment: dict[str, str]) -> None:
        line = self._screen.file_of(peer)
        line.unlink(missing_ok=True)
        for rank, own in enumerate(_rank_variables(self._ranks) if self._ranks else [{}]):
            self._start_process((peer, rank), environment | {LINE_VARIABLE: str(line)} | own)

    def poll(self) -> dict[int, int]:
        """Wait a moment, and return the status of each peer that has just ended badly."""
        time.sleep(POLL_SECONDS)
        self._screen.refresh(min(self.peers, default=None))
        for (peer, _), status in self._reap().items():
            if status:  # its other ranks get a moment to say what they saw
                self._failing.setdefault(peer, (status, time.monotonic() + WITNESS_SECONDS))
        for peer, rank in list(self._running):
            if peer in self._failing and time.monotonic() >= self._failing[peer][1]:
                self._kill((peer, rank))
        return {peer: self._failing.pop(peer)[0] for peer in sorted(self._failing.keys() - self.peers)}

    def end(self, stop: Stop, number: int, seconds: float = INTERRUPT_SECONDS) -> None:
        """Ask first, with that signal. One more Ctrl-C does not wait."""
        self._screen.refresh(None)
        for process in self._running.values():
            _signal_group(process, number)
        deadline, signals = time.monotonic() + seconds, min(1, len(stop.signals))
        while self._running and len(stop.signals) <= signals and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self._reap()
        for place in list(self._running):
            self._kill(place)
        deadline = time.monotonic() + 2
        for reader in self._readers:
            reader.join(max(0.0, deadline - time.monotonic()))

    def _start_process(self, place: _Place, environment: dict[str, str]) -> None:
        process = self._running[place] = subprocess.Popen(
            self._command,
            env=environment,
            cwd=self._folder,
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

    def _copy_lines(self, label: str, source: IO[bytes], target: TextIO) -> None:
        from peers.text import printable

        with io.TextIOWrapper(source, errors="replace") as text:  # which ends a line at a progress bar's \r too
            while line := text.readline(LONGEST_LINE):
                shown = printable(_COLOUR.sub("", line.rstrip("\n")).expandtabs(), 8 * LONGEST_LINE)
                self._screen.print(f"[{label}] {shown}", target)
                if (
                    target is sys.stderr
                    and shown.strip()
                    and ((named := _ERROR.match(shown)) or not self._has_named_error)
                ):
                    self.last_error, self._has_named_error = named[1] if named else shown, bool(named)


def ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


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
