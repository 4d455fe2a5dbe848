"""Stores a run's whole state now and then, and serves it when its trainers have left. It has no model code."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from averaging.background import in_thread
from averaging.engine.state.archive import Archive
from averaging.engine.state.donor import Sharing
from averaging.engine.state.download import NoStateError, Wish
from averaging.engine.state.image import Image, State
from averaging.engine.state.stored import StoredImage
from averaging.limits import MAX_NOTE_REASON
from averaging.protocol.positions import Position, Status
from averaging.protocol.progress import position_of
from averaging.protocol.report_messages import Copy
from averaging.protocol.statuses import Statuses
from averaging.timeouts import KEEP_RETRY_SECONDS
from peers.roles import Departure
from peers.text import printable

logger = logging.getLogger(__name__)


class Keeper:
    """Every method runs on the event loop."""

    def __init__(self, archive: Archive, every: float) -> None:
        # Trainers come first as donors, because only they have a log of the rounds to come.
        self.sharing = Sharing(self._capture, lambda: (0, 0), allowed=True, priority=-1.0)
        self._archive = archive
        self._every = every
        self._others = Statuses()
        self._news = asyncio.Event()
        self._begun: Image | None = None
        self._problem = ""

    @property
    def status(self) -> Status:
        best = self._archive.best
        return Status(best.position if best else Position(0.0, 0, b""), is_loading=best is None, is_away=True)

    def newest_copy(self) -> Copy:
        best = self._archive.best
        if best is None:
            return Copy(None, None, self._problem)
        return Copy(best.position.steps, max(0.0, time.time() - best.saved_at), self._problem)

    async def run(self, download: Callable[[Wish], Awaitable[State]], post: Callable[[Status], None]) -> None:
        last_try = float("-inf")
        failures = 0
        while True:
            donors = {
                peer: each for peer, each in self._others.donors().items() if self._archive.would_keep(each.position)
            }
            # The end of a run is worth a copy at once, while its trainers are still there.
            is_over = any(status.has_flushed for status in donors.values())
            retry = KEEP_RETRY_SECONDS * 2 ** min(failures - 1, 20) if failures else 0.0 if is_over else self._every
            pause = last_try + min(self._every, retry) - time.monotonic()
            if donors and pause <= 0:
                last_try = time.monotonic()
                post(replace(self.status, is_copying=True))
                await self._copy(download, list(donors))
                failures = failures + 1 if self._problem else 0
                post(self.status)
                continue
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause if donors else None):
                    await self._news.wait()

    def on_member_up(self, peer: str, is_keeper: bool) -> None:
        self._others.on_up(peer, is_keeper)

    def on_member_down(self, peer: str, departure: Departure) -> None:
        self._others.on_down(peer, time.monotonic(), has_left=True)

    def on_status(self, peer: str, status: Status) -> None:
        self._others.on_status(peer, status, time.monotonic())
        self._news.set()

    async def _copy(self, download: Callable[[Wish], Awaitable[State]], donors: list[str]) -> None:
        # What has not changed since the last copy, such as a frozen base, comes from that one.
        wish = Wish(
            self._validate, donors=donors, allocate=self._archive.draft, image=self._begun or self._archive.best
        )
        self._begun = None
        try:
            await download(wish)
            assert isinstance(wish.image, StoredImage)
            await in_thread(functools.partial(self._archive.add, wish.image), "keeper")
        except NoStateError as error:
            self._begun = wish.image
            self._complain(printable(error))
        except OSError as error:
            self._archive.remove_drafts()
            self._complain(f"it could not be written: {error.strerror or error}")
        else:
            self._problem = ""
            logger.info("Kept step %d in %s", wish.image.position.steps, wish.image.path)

    def _complain(self, problem: str) -> None:
        problem = problem[:MAX_NOTE_REASON]
        if problem != self._problem:
            logger.warning("The keeper has no new copy, and its older ones are as they were: %s", problem)
        self._problem = problem

    def _validate(self, state: State) -> None:
        if not self._archive.would_keep(position_of(state[0])):
            raise ValueError("its state is no newer than the copy that is kept")

    def _capture(self, query: bytes) -> Image:
        best = self._archive.best
        if best is None:
            raise FileNotFoundError("The keeper has no copy yet")
        return Image.of({"rounds": []}, []) if query else best
