"""Shows how far a download has come: as a bar on a terminal, and otherwise as log lines."""

import logging
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from averaging.timeouts import FIRST_PROGRESS_SECONDS, PROGRESS_SECONDS, REDRAW_BAR_SECONDS

logger = logging.getLogger(__name__)


class DownloadReport:
    def __init__(self) -> None:
        self._next = time.monotonic() + FIRST_PROGRESS_SECONDS
        self._bar: Progress | None = None

    def update(self, done: int, total: int, donors: int) -> None:
        if time.monotonic() < self._next:
            return
        if sys.stderr is not None and sys.stderr.isatty():
            self._next = time.monotonic() + REDRAW_BAR_SECONDS
            self._bar = self._bar or _started_bar()
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, refresh=True)
        else:
            self._next = time.monotonic() + PROGRESS_SECONDS
            # A warning, because Python shows nothing milder unless logging is set up.
            logger.warning(
                "Downloading state: %d%% of %.1f MB, from %d donor(s)", 100 * done / total, total / 1e6, donors
            )

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


def _started_bar() -> Progress:
    bar = Progress(
        "Downloading state",
        BarColumn(),
        DownloadColumn(),
        TransferSpeedColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,  # the streams are the user's
        redirect_stderr=False,
    )
    bar.add_task("")
    bar.start()
    return bar
