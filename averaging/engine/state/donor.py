"""Serves snapshots of this peer's state."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from averaging.background import compute, in_thread
from averaging.engine.state.image import Image
from averaging.limits import MAX_REASON, MAX_SNAPSHOTS
from averaging.protocol import state_messages as messages
from averaging.protocol import wire
from averaging.timeouts import LEASE_SECONDS
from peers.loop import Tasks
from peers.roles import Role
from peers.roster import Roster

logger = logging.getLogger(__name__)


@dataclass
class Sharing:
    """What the averager tells its donor. Any thread may change it."""

    capture: Callable[[], Image]
    progress: Callable[[], tuple[int, int]]
    allowed: bool | None  # None is for a client: only while the run has an assistant
    priority: float = 0.0

    def is_on(self, roster: Roster | None) -> bool:
        return bool(roster and roster.peers(Role.ASSISTANT)) if self.allowed is None else self.allowed


@dataclass(eq=False)
class _Lease:
    download: bytes
    image: Image | None = None
    served: set[int] = field(default_factory=set)
    expiry: asyncio.TimerHandle | None = None


class Donor:
    def __init__(self, roster: Roster, sharing: Sharing) -> None:
        self._roster = roster
        self._sharing = sharing
        self._leases: dict[str, _Lease] = {}
        self._capturing: asyncio.Task[None] | None = None
        self._tasks = Tasks()

    def on_message(self, peer: str, message: messages.ToDonor) -> None:
        lease = self._leases.get(peer)
        if lease and lease.download != message.download:
            lease = None
        match message:
            case messages.LetGo():
                if lease:
                    self.release(peer)
            case _ if not self._sharing.is_on(self._roster):
                self._refuse(peer, message.download, "it does not share its state")
            case messages.AskRank():
                self._send(peer, messages.Rank(message.download, self._sharing.priority, self._sharing.progress()))
            case messages.AskSnapshot() if lease is None:
                self.release(peer)
                self._leases[peer] = _Lease(message.download)
                if self._capturing is None or self._capturing.done():
                    self._capturing = self._tasks.spawn(self._capture())
            case messages.AskPiece(_, index) if lease and lease.image and index < lease.image.pieces:
                if index not in lease.served:
                    lease.served.add(index)
                    self._renew(peer, lease)
                    header = wire.encode(messages.Piece(lease.download, index))
                    self._roster.send(peer, [header, lease.image.piece(index)], lease)
            case messages.AskPiece():
                self._refuse(peer, message.download, "it no longer holds that snapshot")

    def release(self, peer: str) -> None:
        if lease := self._leases.pop(peer, None):
            self._roster.discard(lease)
            if lease.expiry:
                lease.expiry.cancel()

    async def close(self) -> None:
        for peer in list(self._leases):
            self.release(peer)
        await self._tasks.cancel()

    async def _capture(self) -> None:
        try:
            image = await self._newest_image()
        except Exception as error:  # get_current_state is the user's code
            logger.warning("Could not take a snapshot of the state for a joining peer", exc_info=True)
            for peer, lease in list(self._leases.items()):
                if lease.image is None:
                    self._refuse(peer, lease.download, f"it could not take a snapshot ({type(error).__name__})")
                    self.release(peer)
            return
        for peer, lease in self._leases.items():
            if lease.image is None:
                lease.image = image
                self._renew(peer, lease)
                self._send(peer, messages.SnapshotTaken(lease.download, image.manifest))

    async def _newest_image(self) -> Image:
        held = list(dict.fromkeys(lease.image for lease in self._leases.values() if lease.image))
        if len(held) >= MAX_SNAPSHOTS:
            return held[-1]
        image = await in_thread(self._sharing.capture, "snapshot")
        await compute(image.seal, image.nbytes)
        return next((other for other in held if other.manifest == image.manifest), image)

    def _renew(self, peer: str, lease: _Lease) -> None:
        if lease.expiry:
            lease.expiry.cancel()
        lease.expiry = asyncio.get_running_loop().call_later(LEASE_SECONDS, self.release, peer)

    def _refuse(self, peer: str, download: bytes, reason: str) -> None:
        self._send(peer, messages.Refusal(download, reason[:MAX_REASON]))

    def _send(self, peer: str, message: messages.ToJoiner) -> None:
        self._roster.send(peer, [wire.encode(message)])
