"""Fetches the best state on offer, from every donor that holds the same snapshot."""

import asyncio
import collections
import contextlib
import functools
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from averaging.background import compute, finished_before_exit, in_thread
from averaging.limits import MAX_DONOR_CHANGES, MAX_DONORS, MAX_PIECES_AT_ONCE
from averaging.protocol.run.positions import Position
from averaging.protocol.run.seals import Verdict
from averaging.protocol.wire import encoding
from averaging.protocol.wire import state_messages as messages
from averaging.services import Service
from averaging.timeouts import DONOR_STALL_SECONDS, LEASE_SECONDS, PRIORITY_SECONDS, SLOW_PIECE_SECONDS
from averaging.transfer.image import Contents, Image
from averaging.transfer.report import DownloadReport
from averaging.transfer.seals import Inquiry
from peers.mesh.roster import Roster
from peers.roles import Departure, Role
from peers.text import printable

logger = logging.getLogger(__name__)

SPANS_IN_FLIGHT = 16  # from each donor
RELAYED_SPANS_IN_FLIGHT = 4  # because they wait in the relay's memory

T = TypeVar("T")


class NoStateError(Exception):
    def __init__(self, reasons: str, is_busy: bool = False, distrusted: Collection[str] = ()) -> None:
        super().__init__(reasons)
        self.distrusted = tuple(distrusted)  # donors whose history the other members do not know
        self.is_busy = is_busy  # a donor will be able to serve later


@dataclass
class DownloadRequest(Generic[T]):
    """What to download. It keeps what has come, so a second download with the same request goes on from there."""

    read: Callable[[Contents], T]  # raises ValueError if the state does not suit this peer. It sees a preview first.
    max_bytes: float = math.inf
    timeout: float | None = None
    stall_seconds: float = DONOR_STALL_SECONDS
    donors: Collection[str] | None = None
    after: Position | None = None  # fetch the rounds since then, and not the whole state
    is_common: bool = False  # fetch it as the last round left it
    own_tensors: Callable[[], Iterable[torch.Tensor]] = tuple  # what these hold is not downloaded
    allocate: Callable[[messages.Manifest, float], Image] = Image
    is_witnessed: bool = False  # the other members are asked whether the donor's state is the run's
    on_believed: Callable[[], None] = lambda: None  # after which they need not hash their states any more
    image: Image | None = None
    fetched_bytes: int = 0


@dataclass
class _Donor:
    heard: float
    has_snapshot: bool = False
    asked: set[int] = field(default_factory=set)  # spans, by their first piece
    arrived: dict[int, memoryview] = field(default_factory=dict)
    manifest: messages.Manifest | None = None  # until it has been looked at


class Downloader(Service):
    """Runs one download at a time, because a donor keeps one snapshot for each joiner."""

    hears = messages.ToJoiner

    def __init__(self, roster: Roster) -> None:
        super().__init__(roster)
        self._download: Download[Any] | None = None
        self._turn = asyncio.Lock()

    @property
    def progress(self) -> float | None:
        return self._download.progress if self._download else None

    async def fetch(self, request: DownloadRequest[T]) -> T:
        """Raises NoStateError with each donor's reason."""
        download = Download(self.roster, request)
        try:
            async with asyncio.timeout(request.timeout) as limit, self._turn:
                if not self._donors():
                    await self.roster.refresh()
                self._download = download
                try:
                    return await download.run(
                        p for p in self._donors() if request.donors is None or p in request.donors
                    )
                finally:
                    self._download = None
        except TimeoutError:
            if not limit.expired():  # a disk can time out too
                raise
            raise NoStateError(f"the timeout of {request.timeout:.3g} s ran out ({download.problems()})") from None

    def on_message(self, peer: str, message: messages.ToJoiner, data: memoryview) -> None:
        if self._download and self._download.id == message.download:
            self._download.on_message(peer, message, data)

    def on_peer_down(self, peer: str, reason: str, departure: Departure) -> None:
        if self._download:
            self._download.on_peer_down(peer, reason)

    def on_rerouted(self, peer: str) -> None:
        self.on_peer_down(peer, "the way to it has changed", Departure.CLOSED)

    def _donors(self) -> list[str]:
        return [*self.roster.peers(Role.MEMBER), *self.roster.keepers()]


class Download(Generic[T]):
    def __init__(self, roster: Roster, request: DownloadRequest[T]) -> None:
        self.id = os.urandom(16)
        self._roster = roster
        self._request = request
        half_of_timeout = (
            math.inf if request.timeout is None else request.timeout / 2
        )  # to leave time for another donor
        self._hasty_seconds = min(request.stall_seconds, half_of_timeout)
        self._problems: dict[str, str] = {}
        self._is_anyone_busy = False
        self._unheard: set[str] = set()
        self._priorities: dict[str, tuple[float, tuple[int, ...]]] = {}
        self._donors: dict[str, _Donor] = {}
        self._image: Image | None = None
        self._missing: dict[int, range] = {}
        self._unasked: collections.deque[int] = collections.deque()
        self._done_bytes = 0
        self._news = asyncio.Event()
        self._report = DownloadReport()
        self._inquiry = Inquiry(roster, self.id)
        self._distrusted: list[str] = []

    @property
    def progress(self) -> float | None:
        """The part of a whole state that has come."""
        is_whole = self._image and self._image.nbytes and not self._request.after
        return min(1.0, self._done_bytes / self._image.nbytes) if self._image and is_whole else None

    def on_message(self, peer: str, message: messages.ToJoiner, data: memoryview) -> None:
        donor = self._donors.get(peer)
        match message:
            case messages.Priority() if peer in self._unheard:
                self._unheard.remove(peer)
                self._priorities[peer] = message.priority, message.progress
            case messages.SnapshotTaken() if donor and not donor.has_snapshot:
                donor.manifest = message.manifest
                donor.heard = time.monotonic()
            case messages.Piece() if donor and message.index in donor.asked and message.index not in donor.arrived:
                donor.arrived[message.index] = data
                donor.heard = time.monotonic()
            case messages.Seal():
                self._inquiry.on_seal(peer, message)
            case messages.Refusal():
                self._is_anyone_busy |= message.is_busy
                self.on_peer_down(peer, message.reason)
        self._news.set()

    def on_peer_down(self, peer: str, reason: str) -> None:
        self._inquiry.on_peer_down(peer)
        if peer in self._unheard or peer in self._priorities:
            self._problems[peer] = printable(reason)
            self._unheard.discard(peer)
            self._priorities.pop(peer, None)
            self._dismiss(peer)
            self._news.set()

    def problems(self) -> str:
        listed = "; ".join(f"{peer}: {problem}" for peer, problem in list(self._problems.items())[:8])
        return listed or ("no donor finished" if self._roster.peers(Role.MEMBER) else "no other peer is in this run")

    async def run(self, candidates: Iterable[str]) -> T:
        try:
            await self._collect_priorities(candidates)
            for _ in range(MAX_DONOR_CHANGES):
                if not self._priorities:
                    break
                self._ask_for_snapshots()
                if found := await self._fetch():
                    return found[0]
            raise NoStateError(self.problems(), self._is_anyone_busy, self._distrusted)
        finally:
            self._report.close()
            for peer in list(self._donors):
                self._dismiss(peer)

    async def _collect_priorities(self, candidates: Iterable[str]) -> None:
        self._unheard = set(candidates)
        for peer in self._unheard:
            self._send(peer, messages.AskPriority(self.id))
        deadline = time.monotonic() + self._request.stall_seconds
        while self._unheard and (left := deadline - time.monotonic()) > 0:
            await self._wait(left)
            if self._priorities:
                deadline = min(deadline, time.monotonic() + min(PRIORITY_SECONDS, self._hasty_seconds))
        for peer in list(self._unheard):
            self.on_peer_down(peer, "it did not answer")

    def _ask_for_snapshots(self) -> None:
        best = max(self._priorities.values())
        begun = self._request.image.digest if self._request.image else b""
        for peer in [peer for peer, priority in self._priorities.items() if priority == best][:MAX_DONORS]:
            self._donors[peer] = _Donor(time.monotonic())
            self._send(peer, messages.AskSnapshot(self.id, self._request.after, begun, self._request.is_common))

    async def _fetch(self) -> tuple[T] | None:
        """Work with the present donors until the state is whole or none is left."""
        while self._donors:
            for peer, donor in list(self._donors.items()):
                await self._attend(peer, donor)
            holders = [peer for peer, donor in self._donors.items() if donor.has_snapshot]
            if self._image and holders and not self._missing:
                return await self._finish(self._image, holders)
            if self._image and self._missing:
                self._report.update(self._done_bytes, self._image.nbytes, len(holders))
            if self._donors:
                await self._wait(min(1.0, self._hasty_seconds / 4))
        return None

    async def _attend(self, peer: str, donor: _Donor) -> None:
        try:
            if donor.manifest and peer in self._donors:
                await self._on_manifest(peer, donor, donor.manifest)
            if self._image and donor.arrived and peer in self._donors:
                await self._store(self._image, donor)
            patience = (
                self._hasty_seconds if self._priorities.keys() - self._donors.keys() else self._request.stall_seconds
            )
            if patience == DONOR_STALL_SECONDS and donor.asked:  # a piece arrives whole, and the link may be thin
                patience += SLOW_PIECE_SECONDS
            if time.monotonic() - donor.heard > patience and not (donor.manifest or donor.arrived):
                raise ValueError(f"it sent nothing for {patience:.3g} s")
        except ValueError as error:
            self.on_peer_down(peer, str(error))
        if donor.has_snapshot and peer in self._donors:
            self._ask_for_more(peer, donor)

    async def _on_manifest(self, peer: str, donor: _Donor, manifest: messages.Manifest) -> None:
        donor.manifest = None
        if self._image is None or manifest != self._image.manifest:
            if any(other.has_snapshot for other in self._donors.values()):
                self._dismiss(peer)  # it keeps its priority, in case the others fail
                return
            await self._check_with_witnesses(peer, manifest)
            self._request.on_believed()
            prepare = finished_before_exit()(functools.partial(_prepared, self._request, manifest))
            # Hashing our own tensors takes long, and would hold up the worker that every round needs.
            image = self._image = self._request.image = await self._holding_lease(peer, in_thread(prepare, "download"))
            self._missing = _spans(image)
            self._unasked = collections.deque(self._missing)
            self._done_bytes = image.nbytes - sum(image.pieces[index].nbytes for index in image.missing)
            donor.heard = time.monotonic()
        donor.has_snapshot = True

    async def _check_with_witnesses(self, peer: str, manifest: messages.Manifest) -> None:
        request = self._request
        if not request.is_witnessed or (request.image and request.image.manifest == manifest):
            return
        image = await compute(lambda: Image(manifest, request.max_bytes))
        verdict = await self._inquiry.verdict(peer, image, request.after)
        self._is_anyone_busy |= verdict is Verdict.UNCONFIRMED
        if verdict is Verdict.INVENTED:
            self._distrusted.append(peer)
        if verdict is Verdict.FALSE:
            logger.warning("The state of %s is refused: %s", peer, verdict.value)
        if verdict is not Verdict.BELIEVED:
            raise ValueError(verdict.value)

    async def _holding_lease(self, peer: str, work: Coroutine[Any, Any, Image]) -> Image:
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=LEASE_SECONDS / 4))[0]:
                self._send(peer, messages.AskPriority(self.id))
            return task.result()
        finally:
            task.cancel()

    async def _store(self, image: Image, donor: _Donor) -> None:
        arrived = dict(donor.arrived)
        wanted = {self._missing[first]: data for first, data in arrived.items() if first in self._missing}
        if not await compute(lambda: all(_fill(image, span, data) for span, data in wanted.items())):
            raise ValueError("it sent data that does not match its digest")
        self._done_bytes += sum(map(len, wanted.values()))
        self._request.fetched_bytes += sum(map(len, arrived.values()))
        for first in arrived:
            self._missing.pop(first, None)
            donor.asked.remove(first)
            del donor.arrived[first]

    def _ask_for_more(self, peer: str, donor: _Donor) -> None:
        room = (SPANS_IN_FLIGHT if peer in self._roster.links else RELAYED_SPANS_IN_FLIGHT) - len(donor.asked)
        wanted = [self._unasked.popleft() for _ in range(min(room, len(self._unasked)))]
        if not wanted and not donor.asked and self._is_worth_a_race():
            wanted = sorted(self._missing)[-room:]
        for first in wanted:
            if span := self._missing.get(first):
                donor.asked.add(first)
                self._send(peer, messages.AskPiece(self.id, first, len(span)))
        if not donor.asked:
            donor.heard = time.monotonic()

    def _is_worth_a_race(self) -> bool:
        """An idle donor races one that has stalled. To race a healthy one would only share our own link."""
        waits = [time.monotonic() - donor.heard for donor in self._donors.values() if donor.asked]
        return max(waits, default=math.inf) > PRIORITY_SECONDS

    async def _finish(self, image: Image, holders: list[str]) -> tuple[T] | None:
        try:
            state = await compute(lambda: self._request.read(image.contents()))
        except ValueError as error:
            for peer in holders:
                self.on_peer_down(peer, str(error))
            return None
        logger.info("Downloaded %.1f MB of state from %s", self._request.fetched_bytes / 1e6, ", ".join(holders))
        return (state,)

    def _dismiss(self, peer: str) -> None:
        if donor := self._donors.pop(peer, None):
            self._unasked.extend(donor.asked & self._missing.keys())
            self._send(peer, messages.LetGo(self.id))

    async def _wait(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._news.wait()
        self._news.clear()

    def _send(self, peer: str, message: messages.ToDonor) -> None:
        self._roster.send(peer, [encoding.encode(message)])


def _prepared(request: DownloadRequest[Any], manifest: messages.Manifest) -> Image:
    if request.image and request.image.manifest == manifest:
        return request.image
    request.read(Image(manifest, request.max_bytes).preview())
    image = request.allocate(manifest, request.max_bytes)
    image.reuse([request.image] if request.image else [], request.own_tensors())
    return image


def _spans(image: Image) -> dict[int, range]:
    """Small pieces that follow each other travel in one message."""
    spans: list[range] = []
    nbytes = 0
    for index in sorted(image.missing):
        nbytes += image.pieces[index].nbytes
        has_room = spans and len(spans[-1]) < MAX_PIECES_AT_ONCE and nbytes <= messages.STATE_CHUNK_BYTES
        if has_room and spans[-1].stop == index:
            spans[-1] = range(spans[-1].start, index + 1)
        else:
            spans.append(range(index, index + 1))
            nbytes = image.pieces[index].nbytes
    return {span.start: span for span in spans}


def _fill(image: Image, span: range, data: memoryview) -> bool:
    base = image.pieces[span.start].offset
    pieces = {index: image.pieces[index] for index in span}
    return all(image.fill(index, data[each.offset - base :][: each.nbytes]) for index, each in pieces.items())
