"""Stores a run's whole state now and then, and serves it when its trainers have left. It has no model code."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Collection

from msgspec.structs import replace

from averaging.background import in_thread
from averaging.limits import MAX_NOTE_REASON
from averaging.protocol.run.news import Gossip
from averaging.protocol.run.positions import Position, Status, best_of, donor_progress
from averaging.protocol.run.statuses import Statuses
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.messages import Taken
from averaging.protocol.wire.report_messages import Copy, Report, RunReport
from averaging.timeouts import KEEP_RETRY_SECONDS
from averaging.transfer.archive import Archive
from averaging.transfer.download import Downloader, DownloadRequest, NoStateError
from averaging.transfer.image import Contents, Image
from averaging.transfer.state import Replay, State
from averaging.transfer.stored import StoredImage
from peers.text import printable

logger = logging.getLogger(__name__)


class Keeper:
    """Every method runs on the event loop."""

    def __init__(self, archive: Archive, every: float) -> None:
        self._archive = archive
        self._every = every
        self._others = Statuses()
        self._news = asyncio.Event()
        self._begun: Image | None = None
        self._problem = ""

    @property
    def status(self) -> Status:
        best = self._archive.best
        return Status(best.position if best else Position(0.0, 0, b""), is_loading=best is None)

    def progress(self) -> tuple[int, int]:
        return donor_progress(self.status, is_keeper=True)

    def capture(self, after: Position | None) -> Image:
        """Any thread. A keeper has no log of rounds."""
        if (best := self._archive.best) is None:
            raise FileNotFoundError("The keeper has no copy yet")
        return Image.of(*Replay().contents()) if after else best

    def describe(self, report: Report) -> Report:
        if (best := self._archive.best) is None:
            return replace(report, copy=Copy(None, None, self._problem))
        copy = Copy(best.position.steps, max(0.0, time.time() - best.saved_at), self._problem)
        run = RunReport(best.position, order=best.progress.order, credit=best.progress.credit)
        return replace(report, copy=copy, run=run)

    async def run(self, downloader: Downloader, post: Callable[[Status], None]) -> None:
        last_try = -NEVER
        failures = 0
        is_copying = False  # as the others know it: two copies in a row count as one
        tried_end: Position | None = None
        failed: dict[str, Status] = {}
        while True:
            donors = self._donors(failed) or self._donors({})
            # The end of a run is worth a copy at once, while its trainers are still there.
            end = next((status.position for status in donors.values() if status.has_flushed), tried_end)
            retry = KEEP_RETRY_SECONDS * 2 ** min(failures - 1, 20) if failures else self._every
            pause = last_try + min(self._every, retry) - time.monotonic() if end == tried_end else 0.0
            if donors and pause <= 0:
                last_try = time.monotonic()
                tried_end = end
                is_copying = True
                copying = replace(self.status, is_copying=True)
                post(replace(copying, wants_seal=True))
                await self._copy(downloader, list(donors), functools.partial(post, copying))
                failures = failures + 1 if self._problem else 0
                failed = donors if self._problem else {}
                continue
            if is_copying:
                post(self.status)
            is_copying = False
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause if donors else None):
                    await self._news.wait()

    def _donors(self, passed_over: Collection[str]) -> dict[str, Status]:
        """Return those with the best state that is worth a copy."""
        offers = {
            peer: status
            for peer, status in self._others.offers().items()
            if peer not in passed_over and self._archive.would_keep(status.position)
        }
        best = best_of(status.position for status in offers.values()) if offers else None
        return {peer: status for peer, status in offers.items() if status.position == best}

    def on_news(self, news: Gossip | Taken) -> None:
        if not isinstance(news, Taken):
            self._others.on_news(news, time.monotonic())
            self._news.set()

    async def _copy(self, downloader: Downloader, donors: list[str], on_believed: Callable[[], None]) -> None:
        # What has not changed since the last copy, such as a frozen base, comes from that one.
        request = DownloadRequest(
            self._validate,
            donors=donors,
            allocate=self._archive.draft,
            is_witnessed=True,
            on_believed=on_believed,
            image=self._begun or self._archive.best,
        )
        self._begun = None
        try:
            await downloader.fetch(request)
            assert isinstance(request.image, StoredImage)
            await in_thread(functools.partial(self._archive.add, request.image), "keeper")
        except NoStateError as error:
            self._begun = request.image
            self._complain(printable(error))
        except Exception as error:  # whatever the disk does, the next copy may work
            with contextlib.suppress(OSError):
                self._archive.remove_drafts()
            self._complain(f"it could not be written: {printable(getattr(error, 'strerror', None) or repr(error))}")
        else:
            self._problem = ""
            logger.info("Kept step %d in %s", request.image.position.steps, request.image.path)

    def _complain(self, problem: str) -> None:
        problem = problem[:MAX_NOTE_REASON]
        if problem != self._problem:
            logger.warning("The keeper has no new copy, and its older ones are as they were: %s", problem)
        self._problem = problem

    def _validate(self, contents: Contents) -> None:
        if not self._archive.would_keep(State.read(contents).latest.position):
            raise ValueError("its state is no newer than the copy that is kept")
