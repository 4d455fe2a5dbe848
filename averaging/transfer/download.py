"""Fetches the best state on offer, and its pieces from every peer that holds them."""

import asyncio
import collections
import contextlib
import functools
import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from averaging.background import compute, finished_before_exit, in_thread
from averaging.limits import MAX_DONOR_CHANGES, MAX_DONORS, MAX_LENDERS
from averaging.protocol.run.positions import Position
from averaging.protocol.run.seals import Verdict
from averaging.protocol.wire import encoding
from averaging.protocol.wire import state_messages as messages
from averaging.services import Service
from averaging.timeouts import (
    DONOR_STALL_SECONDS,
    HELD_PIECE_SECONDS,
    IN_FLIGHT_SECONDS,
    LEASE_SECONDS,
    PRIORITY_SECONDS,
    SLOW_PIECE_SECONDS,
)
from averaging.transfer.image import Contents, Image
from averaging.transfer.pieces import Shortfall, Stock
from averaging.transfer.report import DownloadReport
from averaging.transfer.seals import Inquiry
from peers.mesh.roster import Roster
from peers.roles import Departure, Role
from peers.text import printable

logger = logging.getLogger(__name__)

SPANS_IN_FLIGHT = 16  # from each donor at most
LEAST_IN_FLIGHT = 2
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
    is_light: bool = False  # do without the donor's own steps and moments, where the strategy can
    is_large: bool = False  # so it is worth opening pairs, and asking all the members for pieces
    own_tensors: Callable[[], Iterable[torch.Tensor]] = tuple  # what these hold is not downloaded
    allocate: Callable[[messages.Manifest, float], Image] = Image
    is_witnessed: bool = False  # the other members are asked whether the donor's state is the run's
    on_believed: Callable[[], None] = lambda: None  # after which they need not hash their states any more
    image: Image | None = None
    fetched_bytes: int = 0


@dataclass
class _Donor:
    heard: float
    may_be_whole: bool
    stock: Stock | None = None
    arrived: dict[int, memoryview] = field(default_factory=dict)
    offer: messages.SnapshotTaken | None = None  # until it has been looked at
    arrivals: collections.deque[float] = field(default_factory=lambda: collections.deque(maxlen=SPANS_IN_FLIGHT))
    link_bytes: int = 0  # that had come on its link, at the last look
    trickled: float = -math.inf  # when that last grew

    @property
    def asked(self) -> dict[int, range]:
        return self.stock.asked if self.stock else {}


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

    def on_pair_down(self, peer: str, is_gone: bool) -> None:
        if self._download:
            self._download.on_pair_down(peer)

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
        self._shortfall: Shortfall | None = None
        self._owner: str | None = None  # the donor whose manifest it is, since the donors were last chosen
        self._news = asyncio.Event()
        self._report = DownloadReport()
        self._inquiry = Inquiry(roster, self.id)
        self._distrusted: list[str] = []
        self._sources: dict[str, None] = {}

    @property
    def progress(self) -> float | None:
        """The part of a whole state that has come."""
        shortfall = self._shortfall
        is_whole = shortfall and shortfall.image.nbytes and not self._request.after
        return min(1.0, shortfall.done_bytes / shortfall.image.nbytes) if shortfall and is_whole else None

    def on_message(self, peer: str, message: messages.ToJoiner, data: memoryview) -> None:
        donor = self._donors.get(peer)
        match message:
            case messages.Priority() if peer in self._unheard:
                self._unheard.remove(peer)
                self._priorities[peer] = message.priority, message.progress
            case messages.SnapshotTaken() if donor and not donor.stock:
                donor.offer = message
                donor.heard = time.monotonic()
            case messages.Piece() if donor and message.index in donor.asked and message.index not in donor.arrived:
                donor.arrived[message.index] = data
                donor.heard = time.monotonic()
                donor.arrivals.append(donor.heard)
            case messages.Seal():
                self._inquiry.on_seal(peer, message)
            case messages.Refusal() if donor and not donor.may_be_whole:
                self._dismiss(peer)  # it keeps its priority, in case the others fail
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

    def on_pair_down(self, peer: str) -> None:
        if peer in self._donors and self._donors[peer].asked:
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
                for peer in list(self._donors):
                    self._dismiss(peer)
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
        ranked = sorted(self._priorities, key=lambda peer: (self._priorities[peer] != best, self._place_of(peer)))
        wholes = [peer for peer in ranked if self._priorities[peer] == best][:MAX_DONORS]
        request, parts = self._request, {}
        if request.is_large and not request.after:
            keepers = [peer for peer in self._roster.keepers() if peer not in self._problems]
            lenders = list(dict.fromkeys([*wholes, *keepers, *ranked]))[1 : MAX_LENDERS + 1]
            parts = {peer: messages.Part(place, len(lenders), peer in wholes) for place, peer in enumerate(lenders)}
        self._owner = None
        for peer in dict.fromkeys([*wholes, *parts]):
            if request.is_large:
                self._roster.ask_for_pair(peer)
            self._donors[peer] = _Donor(time.monotonic(), peer in wholes)
            wanted = request.after, begun, request.is_common, request.is_light, parts.get(peer)
            self._send(peer, messages.AskSnapshot(self.id, *wanted))

    def _place_of(self, peer: str) -> bytes:
        """Each joiner puts the donors in an order of its own, so that many joiners spread over them."""
        return hashlib.sha256((self._roster.me + peer).encode()).digest()

    async def _fetch(self) -> tuple[T] | None:
        """Work with the present donors until the state is whole, or none of them has more to give."""
        while self._donors:
            for peer, donor in list(self._donors.items()):
                await self._attend(peer, donor)
            if self._owner and (shortfall := self._shortfall):
                if not shortfall.missing:
                    return await self._finish(shortfall.image, self._owner)
                self._ask_for_more(shortfall)
                sources = sum(bool(donor.asked) for donor in self._donors.values())
                self._report.update(shortfall.done_bytes, shortfall.image.nbytes, sources)
            awaited = [each for each in self._donors.values() if not each.stock and (self._owner or each.may_be_whole)]
            if not (awaited or any(donor.asked for donor in self._donors.values())):
                break
            await self._wait(min(1.0, self._hasty_seconds / 4))
        return None

    async def _attend(self, peer: str, donor: _Donor) -> None:
        try:
            if donor.offer and peer in self._donors:
                await self._on_offer(peer, donor, donor.offer)
            if self._shortfall and donor.stock and donor.arrived and peer in self._donors:
                await self._store(self._shortfall, donor.stock, donor)
                self._sources[peer] = None
            self._check_pace(peer, donor)
        except ValueError as error:
            self.on_peer_down(peer, str(error))

    def _check_pace(self, peer: str, donor: _Donor) -> None:
        """Raises ValueError if it has stalled."""
        now = time.monotonic()
        if donor.offer or donor.arrived or (donor.stock and not donor.asked):
            return
        if donor.asked and (link := self._roster.link_or_pair(peer)) and link.traffic[1] != donor.link_bytes:
            donor.link_bytes, donor.trickled = link.traffic[1], now
        has_others = self._priorities.keys() - {each for each, other in self._donors.items() if other.may_be_whole}
        patience = self._hasty_seconds if has_others else self._request.stall_seconds
        if patience == DONOR_STALL_SECONDS and donor.asked:  # a relayed piece arrives whole, and the link may be thin
            patience += SLOW_PIECE_SECONDS
        if now - max(donor.heard, min(donor.trickled, donor.heard + HELD_PIECE_SECONDS)) > patience:
            raise ValueError(f"it sent nothing for {patience:.3g} s")

    async def _on_offer(self, peer: str, donor: _Donor, offer: messages.SnapshotTaken) -> None:
        donor.offer, manifest = None, offer.manifest
        if offer.is_whole and donor.may_be_whole and self._owner is None:
            await self._check_with_witnesses(peer, manifest)
            self._request.on_believed()
            prepare = finished_before_exit()(functools.partial(_prepared, self._request, manifest))
            # Hashing our own tensors takes long, and would hold up the worker that every round needs.
            self._request.image = await self._holding_leases(in_thread(prepare, "download"))
            self._shortfall, self._owner = Shortfall(self._request.image), peer
        listed = await compute(lambda: Image(manifest, self._request.max_bytes))
        donor.stock = Stock(listed, from_the_end=offer.is_whole)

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

    async def _holding_leases(self, work: Coroutine[Any, Any, Image]) -> Image:
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=LEASE_SECONDS / 4))[0]:
                for peer in self._donors:
                    self._send(peer, messages.AskPriority(self.id))
            return task.result()
        finally:
            task.cancel()

    async def _store(self, shortfall: Shortfall, stock: Stock, donor: _Donor) -> None:
        arrived = {stock.asked[first]: data for first, data in donor.arrived.items()}
        if not await compute(lambda: all(shortfall.fill(stock, span, data) for span, data in arrived.items())):
            raise ValueError("it sent data that does not match its digest")
        self._request.fetched_bytes += sum(map(len, arrived.values()))
        for span in arrived:
            shortfall.on_filled(stock, span)
            del donor.arrived[span.start]

    def _ask_for_more(self, shortfall: Shortfall) -> None:
        now = time.monotonic()
        for peer, donor in self._donors.items():
            if (stock := donor.stock) is None:
                continue
            if not stock.asked:
                donor.heard = now
            races = not stock.asked and self._is_worth_a_race()
            if races:
                stock.rewind()
            most = SPANS_IN_FLIGHT if self._roster.link_or_pair(peer) else RELAYED_SPANS_IN_FLIGHT
            lately = sum(each > now - IN_FLIGHT_SECONDS for each in donor.arrivals)
            while len(stock.asked) < min(most, max(LEAST_IN_FLIGHT, lately)) and (
                span := shortfall.ask(stock, races=races)
            ):
                self._roster.send_directly(peer, [encoding.encode(messages.AskPiece(self.id, span.start, len(span)))])

    def _is_worth_a_race(self) -> bool:
        """An idle donor races one that has stalled. To race a healthy one would only share our own link."""
        waits = [time.monotonic() - max(each.heard, each.trickled) for each in self._donors.values() if each.asked]
        return max(waits, default=0.0) > PRIORITY_SECONDS

    async def _finish(self, image: Image, owner: str) -> tuple[T] | None:
        try:
            state = await compute(lambda: self._request.read(image.contents()))
        except ValueError as error:
            alike = [
                peer
                for peer, each in self._donors.items()
                if each.stock and each.stock.image.manifest == image.manifest
            ]
            for peer in dict.fromkeys([owner, *alike]):
                self.on_peer_down(peer, str(error))
            return None
        logger.info(
            "Downloaded %.1f MB of state from %s",
            self._request.fetched_bytes / 1e6,
            ", ".join({owner: None} | self._sources),
        )
        return (state,)

    def _dismiss(self, peer: str) -> None:
        if donor := self._donors.pop(peer, None):
            self._send(peer, messages.LetGo(self.id))
            if self._shortfall and donor.stock and donor.asked:
                self._shortfall.on_donor_lost(donor.stock)
                for stock in filter(None, (each.stock for each in self._donors.values())):
                    stock.rewind()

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
