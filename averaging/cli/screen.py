"""What `peermean launch` prints: its trainers' logs, and under them one live line."""

import contextlib
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import TextIO

from rich.cells import set_cell_size

from averaging.timeouts import LOGGED_LINE_SECONDS, REFRESH_SECONDS

ERASE = "\r\x1b[K"


class Screen:
    """Any thread may print. With several peers on the machine, the line is that of the first that runs."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._is_live = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._line = ""
        self._due = time.monotonic() + (0.0 if self._is_live else LOGGED_LINE_SECONDS)

    def file_of(self, peer: int) -> Path:
        """Return where that trainer keeps its line."""
        return self._folder / f"{peer}.line"

    def print(self, text: str, target: TextIO | None = None) -> None:
        with self._lock:
            _write(sys.stderr, ERASE if self._line else "")
            _write(target or sys.stderr, f"{text}\n")
            _write(sys.stderr, self._line)

    def refresh(self, peer: int | None) -> None:
        """Show that peer's line, if it is time to."""
        from peers.text import printable

        if time.monotonic() < self._due and peer is not None:
            return
        self._due = time.monotonic() + (REFRESH_SECONDS if self._is_live else LOGGED_LINE_SECONDS)
        line = ""
        with contextlib.suppress(OSError, UnicodeError):  # it has not attached yet
            line = "" if peer is None else printable(self.file_of(peer).read_text("utf-8"))
        if self._is_live:
            with self._lock:
                erase = ERASE if self._line or line else ""
                self._line = line and set_cell_size(line, shutil.get_terminal_size().columns - 1).rstrip()
                _write(sys.stderr, erase + self._line)
        elif line:
            self.print(f"[{peer}] {line}")


def _write(target: TextIO, text: str) -> None:
    with contextlib.suppress(OSError, UnicodeError):  # a trainer must not block on its log
        if text:
            target.write(text)
            target.flush()
