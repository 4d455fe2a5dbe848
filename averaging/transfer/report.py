"""Shows how far a download has come: as a bar on a terminal, and otherwise as log lines."""

import contextlib
import logging
import sys
import time

from averaging.timeouts import FIRST_PROGRESS_SECONDS, PROGRESS_SECONDS, REDRAW_BAR_SECONDS

logger = logging.getLogger(__name__)

BAR_WIDTH = 20


class DownloadReport:
    """It draws its own bar, because importing Rich draws from the user's `random`, and tqdm fixes the start method."""

    def __init__(self) -> None:
        self._next = time.monotonic() + FIRST_PROGRESS_SECONDS
        self._has_drawn = False

    def update(self, done: int, total: int, donors: int) -> None:
        if time.monotonic() < self._next:
            return
        text = f"{100 * done // total}% of {total / 1e6:.1f} MB, from {donors} donor(s)"
        if sys.stderr is not None and sys.stderr.isatty():
            self._next = time.monotonic() + REDRAW_BAR_SECONDS
            self._has_drawn = True
            _draw(f"Downloading state [{'#' * (BAR_WIDTH * done // total):{BAR_WIDTH}}] {text}")
        else:
            self._next = time.monotonic() + PROGRESS_SECONDS
            logger.warning("Downloading state: %s", text)  # Python shows nothing milder unless logging is set up

    def close(self) -> None:
        if self._has_drawn:
            _draw("")


def _draw(line: str) -> None:
    with contextlib.suppress(OSError):  # a terminal that has gone is no reason to stop
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
