"""Stores a run's whole state now and then, and serves it when its trainers have left. It has no model code."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Collection

from msgspec.structs import replace

from averaging.background import in_thread
from averaging.limits import MAX_NOTE_REASON
from averaging.protocol.run.positions import Position, Status, best_of, donor_progress
from averaging.protocol.run.progress import progress_of
from averaging.protocol.run.statuses import Statuses
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.report_messages import Copy, Place
from averaging.timeouts import KEEP_RETRY_SECONDS
from averaging.transfer.archive import Archive
from averaging.transfer.donor import Sharing
from averaging.transfer.download import DownloadRequest, NoStateError
from averaging.transfer.image import Image, State
from averaging.transfer.stored import StoredImage
from peers.roles import Departure
from peers.text import printable

logger = logging.getLogger(__name__)


class Keeper:
    """Every method runs on the event loop."""

    def __init__(self, archive: Archive, every: float) -> None:
        self.sharing = Sharing(self._capture, lambda: donor_progress(self.status, is_keeper=True), allowed=True)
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

    def newest_copy(self) -> Copy:
        best = self._archive.best
        if best is None:
            return Copy(None, None, self._problem)
        return Copy(best.position.steps, max(0.0, time.time() - best.saved_at), self._problem)

    def place(self) -> Place | None:
        best = self._archive.best
        return Place(best.position, order=best.progress.order, credit=best.progress.credit) if best else None

    async def run(
        self, download: Callable[[DownloadRequest], Awaitable[State]], post: Callable[[Status], None]
    ) -> None:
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
                await self._copy(download, list(donors), functools.partial(post, copying))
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

    def on_member_up(self, peer: str, is_keeper: bool) -> None:
        self._others.on_up(peer, is_keeper)

    def on_member_down(self, peer: str, departure: Departure) -> None:
        self._others.on_down(peer, time.monotonic(), has_left=True)

    def on_status(self, peer: str, status: Status) -> None:
        self._others.on_status(peer, status, time.monotonic())
        self._news.set()

    async def _copy(
        self,
        download: Callable[[DownloadRequest], Awaitable[State]],
        donors: list[str],
        on_believed: Callable[[], None],
    ) -> None:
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
            await download(request)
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

    def _validate(self, state: State) -> None:
        if not self._archive.would_keep(progress_of(state[0]).position):
            raise ValueError("its state is no newer than the copy that is kept")

    def _capture(self, query: bytes) -> Image:
        best = self._archive.best
        if best is None:
            raise FileNotFoundError("The keeper has no copy yet")
        return Image.of({"rounds": []}, []) if query else best
