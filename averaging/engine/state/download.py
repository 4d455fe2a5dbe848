"""Fetches the best state on offer, from every donor that holds the same snapshot."""

import asyncio
import collections
import contextlib
import functools
import logging
import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from averaging.background import compute
from averaging.engine.state.image import Image, State
from averaging.limits import MAX_DONOR_CHANGES, MAX_DONORS
from averaging.protocol import state_messages as messages
from averaging.protocol import wire
from averaging.timeouts import FIRST_PROGRESS_SECONDS, PROGRESS_SECONDS, RANK_SECONDS
from peers.roles import Role
from peers.roster import Roster
from peers.text import printable

logger = logging.getLogger(__name__)

PIECES_IN_FLIGHT = 16  # from each donor
RELAYED_PIECES_IN_FLIGHT = 4  # because they wait in the relay's memory

Validate = Callable[[State], None]  # raises ValueError if the state does not suit this peer


class NoStateError(Exception):
    pass


@dataclass
class _Donor:
    heard: float
    has_snapshot: bool = False
    asked: set[int] = field(default_factory=set)
    arrived: dict[int, memoryview] = field(default_factory=dict)
    manifest: messages.Manifest | None = None  # until it has been looked at


class Download:
    def __init__(
        self, roster: Roster, validate: Validate, max_bytes: int, stall_seconds: float, timeout: float | None
    ) -> None:
        self.id = os.urandom(16)
        self._roster = roster
        self._validate = validate
        self._max_bytes = max_bytes
        self._stall_seconds = stall_seconds
        self._hasty_seconds = min(
            stall_seconds, math.inf if timeout is None else timeout / 2
        )  # to leave time for another
        self._problems: dict[str, str] = {}
        self._unranked: set[str] = set()
        self._ranks: dict[str, tuple[float, tuple[int, int]]] = {}
        self._donors: dict[str, _Donor] = {}
        self._image: Image | None = None
        self._missing: set[int] = set()
        self._unasked: collections.deque[int] = collections.deque()
        self._news = asyncio.Event()
        self._next_report = time.monotonic() + FIRST_PROGRESS_SECONDS

    def on_message(self, peer: str, message: messages.ToJoiner, data: memoryview) -> None:
        donor = self._donors.get(peer)
        match message:
            case messages.Rank() if peer in self._unranked:
                self._unranked.remove(peer)
                self._ranks[peer] = message.priority, message.progress
            case messages.SnapshotTaken() if donor and not donor.has_snapshot:
                donor.manifest = message.manifest
                donor.heard = time.monotonic()
            case messages.Piece() if donor and message.index in donor.asked and message.index not in donor.arrived:
                donor.arrived[message.index] = data
                donor.heard = time.monotonic()
            case messages.Refusal():
                self.on_peer_down(peer, message.reason)
        self._news.set()

    def on_peer_down(self, peer: str, reason: str) -> None:
        if peer in self._unranked or peer in self._ranks:
            self._problems[peer] = printable(reason)
            self._unranked.discard(peer)
            self._ranks.pop(peer, None)
            self._dismiss(peer)
            self._news.set()

    def problems(self) -> str:
        listed = "; ".join(f"{peer}: {problem}" for peer, problem in list(self._problems.items())[:8])
        return listed or ("no donor finished" if self._roster.peers(Role.MEMBER) else "no other peer is in this run")

    async def run(self, candidates: Iterable[str]) -> State:
        try:
            await self._collect_ranks(candidates)
            for _ in range(MAX_DONOR_CHANGES):
                if not self._ranks:
                    break
                best = max(self._ranks.values())
                for peer in [peer for peer, rank in self._ranks.items() if rank == best][:MAX_DONORS]:
                    self._donors[peer] = _Donor(time.monotonic())
                    self._send(peer, messages.AskSnapshot(self.id))
                if state := await self._fetch():
                    return state
            raise NoStateError(self.problems())
        finally:
            for peer in list(self._donors):
                self._dismiss(peer)

    async def _collect_ranks(self, candidates: Iterable[str]) -> None:
        self._unranked = set(candidates)
        for peer in self._unranked:
            self._send(peer, messages.AskRank(self.id))
        deadline = time.monotonic() + self._stall_seconds
        while self._unranked and (left := deadline - time.monotonic()) > 0:
            await self._wait(left)
            if self._ranks:
                deadline = min(deadline, time.monotonic() + min(RANK_SECONDS, self._hasty_seconds))
        for peer in list(self._unranked):
            self.on_peer_down(peer, "it did not answer")

    async def _fetch(self) -> State | None:
        """Work with the present donors until the state is whole or none is left."""
        while self._donors:
            for peer, donor in list(self._donors.items()):
                await self._attend(peer, donor)
            holders = [peer for peer, donor in self._donors.items() if donor.has_snapshot]
            if self._image and holders and not self._missing:
                return await self._finish(self._image, holders)
            self._report(len(holders))
            if self._donors:
                await self._wait(min(1.0, self._hasty_seconds / 4))
        return None

    async def _attend(self, peer: str, donor: _Donor) -> None:
        try:
            if donor.manifest and peer in self._donors:
                self._on_manifest(peer, donor, donor.manifest)
            if self._image and donor.arrived and peer in self._donors:
                await self._store(self._image, donor)
            patience = self._hasty_seconds if self._ranks.keys() - self._donors.keys() else self._stall_seconds
            if time.monotonic() - donor.heard > patience:
                raise ValueError(f"it sent nothing for {patience:.3g} s")
        except ValueError as error:
            self.on_peer_down(peer, str(error))
        if donor.has_snapshot and peer in self._donors:
            self._ask_for_more(peer, donor)

    def _on_manifest(self, peer: str, donor: _Donor, manifest: messages.Manifest) -> None:
        donor.manifest = None
        if self._image is None or manifest != self._image.manifest:
            if any(other.has_snapshot for other in self._donors.values()):
                self._dismiss(peer)  # it keeps its rank, in case the others fail
                return
            image = Image(manifest, self._max_bytes)
            self._validate(image.preview())
            self._image = image
            self._missing = set(range(image.pieces))
            self._unasked = collections.deque(range(image.pieces))
        donor.has_snapshot = True

    async def _store(self, image: Image, donor: _Donor) -> None:
        pieces = dict(donor.arrived)
        wanted = {index: data for index, data in pieces.items() if index in self._missing}
        if not await compute(lambda: all(image.fill(index, data) for index, data in wanted.items())):
            raise ValueError("it sent data that does not match its digest")
        for index in pieces:
            self._missing.discard(index)
            donor.asked.remove(index)
            del donor.arrived[index]

    def _ask_for_more(self, peer: str, donor: _Donor) -> None:
        room = (PIECES_IN_FLIGHT if peer in self._roster.links else RELAYED_PIECES_IN_FLIGHT) - len(donor.asked)
        wanted = [self._unasked.popleft() for _ in range(min(room, len(self._unasked)))]
        if not wanted and not donor.asked:
            wanted = sorted(self._missing)[-room:]  # an idle donor races the others, so a stalled one costs nothing
        for index in wanted:
            donor.asked.add(index)
            self._send(peer, messages.AskPiece(self.id, index))

    async def _finish(self, image: Image, holders: list[str]) -> State | None:
        try:
            state = await compute(image.state)
            await compute(functools.partial(self._validate, state))
        except ValueError as error:
            for peer in holders:
                self.on_peer_down(peer, str(error))
            return None
        logger.info("Downloaded %.1f MB of state from %s", image.nbytes / 1e6, ", ".join(holders))
        return state

    def _report(self, donors: int) -> None:
        if self._image and self._missing and time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + PROGRESS_SECONDS
            done = 100 - 100 * len(self._missing) / self._image.pieces
            # A warning, because Python shows nothing milder unless logging is set up.
            logger.warning(
                "Downloading state: %d%% of %.1f MB, from %d donor(s)", done, self._image.nbytes / 1e6, donors
            )

    def _dismiss(self, peer: str) -> None:
        if donor := self._donors.pop(peer, None):
            self._unasked.extend(donor.asked & self._missing)
            self._send(peer, messages.LetGo(self.id))

    async def _wait(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._news.wait()
        self._news.clear()

    def _send(self, peer: str, message: messages.ToDonor) -> None:
        self._roster.send(peer, [wire.encode(message)])
