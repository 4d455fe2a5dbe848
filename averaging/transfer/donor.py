"""Serves snapshots of this peer's state."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from averaging.background import finished_before_exit, in_thread
from averaging.limits import MAX_REASON, MAX_REPLAYS, MAX_SNAPSHOTS
from averaging.protocol.run.positions import Position
from averaging.protocol.wire import encoding
from averaging.protocol.wire import state_messages as messages
from averaging.protocol.wire.fields import MOST_COUNT
from averaging.services import Service
from averaging.timeouts import LEASE_SECONDS
from averaging.transfer.image import Image
from averaging.transfer.seals import sealed
from peers.loop import Tasks
from peers.mesh.roster import Roster
from peers.roles import Departure, Role

logger = logging.getLogger(__name__)


class BusyError(Exception):
    """The state cannot be copied now, but it can later. The message goes to the joiner."""


class LostError(Exception):
    """The state cannot be given any more. The message goes to the joiner."""


class Wanted(NamedTuple):
    after: Position | None = None  # the rounds since then, and not the whole state
    is_common: bool = False  # the state as the last round left it
    is_light: bool = False  # without what is only the donor's own, where a joiner can do without that


@dataclass(frozen=True)
class StateSource:
    """Whoever has the state. `capture`, `testify` and `lend` run on threads of their own, and may block."""

    capture: Callable[[Wanted], Image]
    progress: Callable[[], tuple[int, ...]]
    testify: Callable[[messages.AskSeal], messages.Testimony] = messages.Testimony
    lend: Callable[[messages.Part], Image | None] = lambda part: None  # None if it has no tensors to lend


@dataclass
class Sharing:
    """What the user allows. Any thread may change it."""

    allowed: bool | None  # None is for a client: only while the run has an assistant
    priority: float = 0.0

    def is_on(self, roster: Roster | None) -> bool:
        return bool(roster and roster.peers(Role.ASSISTANT)) if self.allowed is None else self.allowed


@dataclass(eq=False)
class _Lease:
    download: bytes
    wanted: Wanted
    part: messages.Part | None = None
    image: Image | None = None
    digest: bytes = b""
    served: set[int] = field(default_factory=set)
    expiry: asyncio.TimerHandle | None = None


class Donor(Service):
    hears = messages.ToDonor | messages.AskSeal

    def __init__(self, roster: Roster, source: StateSource, sharing: Sharing) -> None:
        super().__init__(roster)
        self._source = source
        self._sharing = sharing
        self._leases: dict[str, _Lease] = {}
        self._broken: tuple[str, _Lease] | None = None  # the last lease whose link broke, kept for its return
        self._capturing: asyncio.Task[None] | None = None
        self._lending: set[str] = set()
        self._questions: dict[str, messages.AskSeal] = {}  # each asker's latest, until it is answered
        self._tasks = Tasks()

    def on_message(self, peer: str, message: messages.ToDonor | messages.AskSeal, data: memoryview) -> None:
        lease = self._leases.get(peer)
        if lease and lease.download != message.download:
            lease = None
        match message:
            case messages.AskSeal():
                self._on_question(peer, message)
            case messages.LetGo():
                if lease:
                    self._release(peer)
            case _ if not self._sharing.is_on(self.roster):
                self.send(peer, messages.Refusal(message.download, "it does not share its state"))
            case messages.AskPriority() if lease:  # it is still busy with the manifest
                self._renew(peer, lease)
            case messages.AskPriority():
                is_half_done = self._broken is not None and self._broken[0] == peer  # so it should come back to us
                progress = (MOST_COUNT, 0) if is_half_done else self._source.progress()
                self.send(peer, messages.Priority(message.download, self._sharing.priority, progress))
            case messages.AskSnapshot() if lease is None:
                self._on_ask(peer, message)
            case messages.AskPiece(_, first, count) if lease and lease.image:
                self._serve(peer, lease, lease.image, range(first, first + count))
            case messages.AskPiece():
                self.send(peer, messages.Refusal(message.download, "it no longer holds that snapshot"))

    def _on_question(self, peer: str, question: messages.AskSeal) -> None:
        if peer not in self._questions:
            self._tasks.spawn(self._answer(peer))
        self._questions[peer] = question

    async def _answer(self, peer: str) -> None:
        answered = None
        while (question := self._questions[peer]) is not answered:
            testimony = messages.Testimony(question)
            with contextlib.suppress(Exception):  # a state that cannot be read is no evidence
                testimony = await in_thread(functools.partial(self._source.testify, question), "witness")
            self.send(peer, sealed(self.roster, testimony))
            answered = question
        del self._questions[peer]

    def on_peer_down(self, peer: str, reason: str, departure: Departure) -> None:
        self.on_rerouted(peer)

    def on_rerouted(self, peer: str) -> None:
        if (lease := self._release(peer)) and lease.image and not (lease.wanted.after or lease.part):
            self._broken = peer, lease
            asyncio.get_running_loop().call_later(LEASE_SECONDS, self._forget_broken, lease.download)

    async def close(self) -> None:
        for peer in list(self._leases):
            self._release(peer)
        self._broken = None
        await self._tasks.cancel()

    def _on_ask(self, peer: str, message: messages.AskSnapshot) -> None:
        self._release(peer)
        wanted = Wanted(message.after, message.is_common, message.is_light)
        lease = self._leases[peer] = _Lease(message.download, wanted, message.part)
        if message.part is None:
            self._give_whole(peer, lease, message.begun)
        elif peer not in self._lending:
            self._lending.add(peer)
            self._tasks.spawn(self._lend(peer, lease, message.part, message.begun))
        else:
            self.send(peer, messages.Refusal(message.download, "it is still at work on the last request", is_busy=True))

    async def _lend(self, peer: str, lease: _Lease, part: messages.Part, begun: bytes) -> None:
        def hashed_loan() -> Image | None:
            with finished_before_exit():
                if (image := self._source.lend(part)) and not image.manifest.hashes:
                    image.hash_pieces()
            return image

        try:
            image = await in_thread(hashed_loan, "snapshot")
        finally:
            self._lending.remove(peer)
        if self._leases.get(peer) is not lease:
            return
        if image:
            self._grant(peer, lease, image)
        elif part.or_whole:
            lease.part = None
            self._give_whole(peer, lease, begun)
        else:
            self.send(peer, messages.Refusal(lease.download, "it has nothing to lend"))
            self._release(peer)

    def _give_whole(self, peer: str, lease: _Lease, begun: bytes) -> None:
        broken = self._broken
        if broken and (broken[0] == peer or (not lease.wanted.after and len(self._held()) + 1 >= MAX_SNAPSHOTS)):
            self._broken = None
        if broken and broken[1].image and (broken[0], broken[1].digest) == (peer, begun):
            self._grant(peer, lease, broken[1].image)
        elif self._capturing is None or self._capturing.done():
            self._capturing = self._tasks.spawn(self._capture_all())

    def _serve(self, peer: str, lease: _Lease, image: Image, span: range) -> None:
        if (
            span.stop > len(image.pieces)
            or sum(image.pieces[each].nbytes for each in span) > messages.STATE_CHUNK_BYTES
        ):
            self.send(peer, messages.Refusal(lease.download, "it has no such pieces"))
        elif lease.served.isdisjoint(span):
            lease.served.update(span)
            self._renew(peer, lease)
            data = image.piece(span.start) if len(span) == 1 else b"".join(map(image.piece, span))
            self.roster.send_directly(peer, [encoding.encode(messages.Piece(lease.download, span.start)), data], lease)

    async def _capture_all(self) -> None:
        """One at a time, and once for all the joiners that ask the same."""
        while waiting := [lease for lease in self._wholes().values() if lease.image is None]:
            wanted = waiting[0].wanted
            try:
                await self._capture(wanted)
            except (BusyError, LostError) as error:
                self._refuse_all(wanted, str(error), is_busy=isinstance(error, BusyError))
            except Exception as error:  # get_current_state is the user's code
                logger.warning("Could not take a snapshot of the state for a joining peer", exc_info=True)
                self._refuse_all(wanted, f"it could not take a snapshot ({type(error).__name__})", is_busy=False)

    async def _capture(self, wanted: Wanted) -> None:
        held, after = self._held(), wanted.after
        alike = [lease.image for lease in self._wholes().values() if lease.image and lease.wanted == wanted]
        if (
            after
            and len({lease.image for lease in self._leases.values() if lease.wanted.after and lease.image})
            >= MAX_REPLAYS
        ):
            raise BusyError("it is serving as many joiners as it can")
        if after or len(held) < MAX_SNAPSHOTS or not alike:
            fresh = await in_thread(functools.partial(self._hashed_capture, wanted), "snapshot")
            image = next((other for other in held if other.manifest == fresh.manifest), fresh)
        else:
            image = alike[-1]
        for peer, lease in self._wholes().items():
            if lease.image is None and lease.wanted == wanted:
                self._grant(peer, lease, image)

    def _hashed_capture(self, wanted: Wanted) -> Image:
        image = self._source.capture(wanted)
        if not image.manifest.hashes:
            with finished_before_exit():
                image.hash_pieces()
        return image

    def _wholes(self) -> dict[str, _Lease]:
        return {peer: lease for peer, lease in self._leases.items() if lease.part is None}

    def _held(self) -> list[Image]:
        return list(
            dict.fromkeys(lease.image for lease in self._wholes().values() if lease.image and not lease.wanted.after)
        )

    def _grant(self, peer: str, lease: _Lease, image: Image) -> None:
        lease.image = image
        lease.digest = image.digest
        self._renew(peer, lease)
        self.send(peer, messages.SnapshotTaken(lease.download, image.manifest, lease.part is None))

    def _refuse_all(self, wanted: Wanted, reason: str, *, is_busy: bool) -> None:
        for peer, lease in self._wholes().items():
            if lease.image is None and lease.wanted == wanted:
                self.send(peer, messages.Refusal(lease.download, reason[:MAX_REASON], is_busy))
                self._release(peer)

    def _renew(self, peer: str, lease: _Lease) -> None:
        if lease.expiry:
            lease.expiry.cancel()
        lease.expiry = asyncio.get_running_loop().call_later(LEASE_SECONDS, self._release, peer)

    def _release(self, peer: str) -> _Lease | None:
        if lease := self._leases.pop(peer, None):
            self.roster.discard(lease)
            if lease.expiry:
                lease.expiry.cancel()
        return lease

    def _forget_broken(self, download: bytes) -> None:
        if self._broken and self._broken[1].download == download:
            self._broken = None
