"""An averager's place in a run: its roster, and who handles each message."""

import asyncio
from collections.abc import Callable, Collection

from averaging.averager.board import Board
from averaging.protocol import events, wire
from averaging.protocol.messages import Notice
from averaging.protocol.state_messages import ToDonor, ToJoiner
from averaging.rounds.driver import Driver, RoundSettings
from averaging.state.donor import Donor, Sharing
from averaging.state.download import STALL_SECONDS, Download, NoStateError, Vet
from averaging.state.image import State
from averaging.tensors.buffers import BufferPool
from peers.errors import LinkError, NodeError
from peers.roster import Roster
from peers.text import printable


class Membership:
    """Every method runs on the event loop."""

    def __init__(
        self,
        roster: Roster,
        pool: BufferPool,
        settings: RoundSettings,
        sharing: Sharing,
        on_node_failure: Callable[[NodeError], None],
    ) -> None:
        self.roster = roster
        self.driver = Driver(roster, pool, settings)
        self.board = Board(roster)
        self._donor = Donor(roster, sharing)
        self._download: Download | None = None
        self._download_turn = asyncio.Lock()  # a donor keeps one snapshot for each joiner
        self._stall_seconds = settings.next_chunk_timeout or STALL_SECONDS
        self._on_node_failure = on_node_failure

    async def close(self) -> None:
        await self._donor.close()
        await self.roster.close()
        self.driver.handle(events.Cancel())

    async def download(self, vet: Vet, max_bytes: int, timeout: float | None, donors: Collection[str] | None) -> State:
        """Raises NoStateError with each donor's reason."""
        download = Download(self.roster, vet, max_bytes, self._stall_seconds, timeout)
        try:
            async with asyncio.timeout(timeout), self._download_turn:
                if not self.roster.links:
                    await self.roster.refresh()
                self._download = download
                try:
                    return await download.run(
                        self.roster.links.keys() if donors is None else self.roster.links.keys() & donors
                    )
                finally:
                    self._download = None
        except TimeoutError:
            raise NoStateError(f"the timeout of {timeout:.3g} s ran out ({download.problems()})") from None

    def on_peer_up(self, peer: str) -> None:
        self.board.on_peer_up(peer)
        self.driver.handle(events.PeerUp(peer))

    def on_peer_down(self, peer: str, reason: str) -> None:
        self.driver.handle(events.PeerDown(peer, reason))
        self.board.on_peer_down(peer)
        self._donor.release(peer)
        if self._download:
            self._download.on_peer_down(peer, reason)

    def on_message(self, peer: str, message: memoryview) -> None:
        try:
            decoded, data = wire.decode(message)
        except wire.MalformedError as error:
            raise LinkError(f"it sent a malformed message: {printable(error)}") from error
        if isinstance(decoded, Notice):
            self.board.on_notice(peer, decoded)
        if isinstance(decoded, ToDonor):
            self._donor.on_message(peer, decoded)
        elif not isinstance(decoded, ToJoiner):
            self.driver.on_message(peer, decoded, data)
        elif self._download and self._download.id == decoded.download:
            self._download.on_message(peer, decoded, data)

    def on_node_failure(self, error: NodeError) -> None:
        self._on_node_failure(error)
