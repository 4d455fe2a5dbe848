"""Stores a run's whole state now and then, and serves it when its trainers have left. It has no model code."""

import asyncio
import contextlib
import errno
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Collection

from msgspec.structs import replace

from averaging.background import in_thread
from averaging.limits import MAX_DELETIONS, MAX_KEPT_COPIES, MAX_NOTE_REASON
from averaging.protocol.run.news import Gossip
from averaging.protocol.run.orders import NO_ORDER, Order
from averaging.protocol.run.positions import Position, Status, best_of, donor_progress
from averaging.protocol.run.statuses import Statuses
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.messages import Taken
from averaging.protocol.wire.report_messages import Copy, Report, RunReport
from averaging.protocol.wire.state_messages import Part
from averaging.roles.orders import check_generation
from averaging.roles.shadow import Shadow
from averaging.timeouts import KEEP_RETRY_SECONDS
from averaging.transfer.archive import Archive
from averaging.transfer.donor import LostError, Wanted
from averaging.transfer.download import Downloader, DownloadRequest, NoStateError
from averaging.transfer.image import Contents, Image
from averaging.transfer.state import Replay, State
from averaging.transfer.stored import StoredImage
from peers import loop
from peers.admission.invitations import Invitation
from peers.text import printable

logger = logging.getLogger(__name__)


class Keeper:
    """Every method runs on the event loop."""

    def __init__(self, archive: Archive, every: float, invitation: Invitation | None) -> None:
        self._invitation = invitation
        self.shadow = Shadow()
        self._order = NO_ORDER
        self._archive = archive
        self._every = every
        self._others = Statuses()
        self._news = asyncio.Event()
        self._begun: Image | None = None
        self._problem = ""
        self._deletions = 0  # since the last copy
        self._failed_generation = 0
        self._offered = Position(0.0, 0, b"")

    @property
    def status(self) -> Status:
        """If all its copies have rotted, it still claims the last, so that nobody starts the run afresh."""
        self._offered = best.position if (best := self._archive.best) else self._offered
        return Status(self._offered, is_loading=not self._offered.id)

    def credited(self) -> list[str]:
        return list(best.progress.credit) if (best := self._archive.best) else []

    def progress(self) -> tuple[int, ...]:
        return donor_progress(self.status, is_keeper=True)

    def capture(self, wanted: Wanted) -> Image:
        """Any thread. A keeper has no log of rounds."""
        if wanted.after:
            return Image.of(*Replay().contents())
        best = self._archive.best_whole()
        loop.event_loop().call_soon_threadsafe(self._news.set)  # its status may have changed
        if best is None:
            raise LostError(f"the keeper has no copy that it can read. {self._unreadable}")
        return best

    def lend(self, part: Part) -> Image | None:
        """Any thread. A keeper that may be the donor gives its whole copy instead."""
        return None if part.or_whole else self.shadow.lend(part) or self._archive.best

    @property
    def _unreadable(self) -> str:
        return "; ".join(f"{path.name}: {why}" for path, why in self._archive.unreadable.items())[:MAX_NOTE_REASON]

    def describe(self, report: Report) -> Report:
        line = tuple((each.position.steps, each.position.label) for each in self._archive.line[-MAX_KEPT_COPIES:])
        copy = Copy(None, None, self._problem, self._every, self._unreadable, line, self._failed_generation)
        if (best := self._archive.best) is None:
            return replace(report, copy=copy)
        copy = replace(copy, step=best.position.steps, age=max(0.0, time.time() - best.saved_at))
        run = RunReport(
            best.position, order=best.progress.order, credit=best.progress.credit, clipped=best.progress.clipped
        )
        return replace(report, copy=copy, run=run)

    async def run(self, downloader: Downloader, post: Callable[[Status], None]) -> None:
        last_try = -NEVER
        failures = 0
        posted = self.status  # two copies in a row count as one
        tried: tuple[Position | None, Order] = None, NO_ORDER
        failed: dict[str, Status] = {}
        while True:
            source = self._archive.copy_for(self._order) if self._order.generation else None
            donors = self._donors(failed) or self._donors({})
            wanted = self._end_of(donors) or tried[0], self._order if source else tried[1]
            retry = KEEP_RETRY_SECONDS * 2 ** min(failures - 1, 20) if failures else self._every
            pause = last_try + min(self._every, retry) - time.monotonic() if wanted == tried else 0.0
            if (source or donors) and pause <= 0:
                last_try, tried = time.monotonic(), wanted
                posted = replace(self.status, is_copying=True)
                post(replace(posted, wants_seal=bool(donors)))
                if source:
                    order = self._order
                    await self._store(functools.partial(self._roll_back, source, order), source)
                    self._failed_generation = order.generation if self._problem else 0
                if donors and (self._problem or not source):  # a rollback that fails must not stop the backups
                    believe = functools.partial(post, posted)
                    is_light = len(self._others.offers()) > 1 and self._end_of(donors) is None
                    await self._store(
                        functools.partial(self._copy, downloader, list(donors), believe, is_light), source
                    )
                failures = failures + 1 if self._problem else 0
                failed = donors if self._problem else {}
                continue
            if posted != self.status:
                post(posted := self.status)
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause if source or donors else None):
                    await self._news.wait()

    def _end_of(self, donors: dict[str, Status]) -> Position | None:
        """Return their position if it is worth a copy at once, because they have finished or are all leaving."""
        holders = [each for each in donors.values() if each.was_seated]
        is_end = any(each.has_flushed for each in donors.values()) or (
            holders and all(each.is_leaving for each in holders)
        )
        return next(iter(donors.values())).position if is_end else None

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

    def on_order(self, order: Order) -> None:
        self._order = order
        self._news.set()

    async def _store(self, write: Callable[[], Awaitable[None]], spared: StoredImage | None) -> None:
        """Whatever the disk does, the next try may work."""
        for _ in range(MAX_DELETIONS + 1):
            try:
                await write()
            except NoStateError as error:
                return self._complain(printable(error))
            except Exception as error:
                with contextlib.suppress(OSError):
                    self._archive.remove_drafts()
                    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                    if is_full and self._deletions < MAX_DELETIONS and self._archive.make_room(spared):
                        self._deletions += 1
                        continue
                return self._complain(
                    f"it could not be written: {printable(getattr(error, 'strerror', None) or error)}"
                )
            self._problem = ""
            self._deletions = 0
            return None

    async def _roll_back(self, source: StoredImage, order: Order) -> None:
        await in_thread(functools.partial(self._archive.roll_back, source, order), "keeper")
        logger.warning("The run is rolled back to step %d. The later copies stay in the folder.", order.step)

    async def _copy(
        self, downloader: Downloader, donors: list[str], on_believed: Callable[[], None], is_light: bool
    ) -> None:
        """A run's last copy is not light, nor is that of a lone trainer, so that it can go on just as it was."""
        offered: list[State] = []

        def read(contents: Contents) -> None:
            self._validate(state := State.read(contents))
            offered[:] = [state]

        # What has not changed since the last copy, such as a frozen base, comes from that one.
        request = DownloadRequest(
            read,
            donors=donors,
            is_common=True,
            is_light=is_light,
            is_large=True,
            own_tensors=lambda: self.shadow.tensors_for(offered[0]),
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
            logger.info("Kept step %d in %s", request.image.position.steps, request.image.path)
            await in_thread(functools.partial(self.shadow.on_copy, request.image), "keeper")
        except NoStateError:
            self._begun = request.image
            raise
        finally:
            request.image = None  # a draft takes up its room for as long as it is open

    def _complain(self, problem: str) -> None:
        problem = problem[:MAX_NOTE_REASON]
        if problem != self._problem:
            logger.warning("The keeper has no new copy, and its older ones are as they were: %s", problem)
        self._problem = problem

    def _validate(self, state: State) -> None:
        check_generation(latest := state.latest, self._invitation)
        if not self._archive.would_keep(latest.position):
            raise ValueError("its state is no newer than the copy that is kept")
