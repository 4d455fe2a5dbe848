"""An averager's place in a run: its roster, and who handles each message."""

import asyncio
from collections.abc import Callable

import msgspec

from averaging.limits import MAX_NOTE_REASON
from averaging.protocol.round import events
from averaging.protocol.wire import encoding
from averaging.protocol.wire.assist_messages import AskSpec
from averaging.protocol.wire.audit_messages import AuditMessage
from averaging.protocol.wire.messages import (
    AveragingMode,
    CommitMessage,
    Contribution,
    Hubs,
    MatchMessage,
    Mean,
    Notice,
    Taken,
)
from averaging.protocol.wire.report_messages import AskReport, Report
from averaging.protocol.wire.state_messages import AskSeal, ToDonor, ToJoiner
from averaging.roles.gossip import Gossip, StatusListener
from averaging.rounds.driver import Driver, RoundSettings
from averaging.rounds.neighbours import Neighbours
from averaging.rounds.telemetry import Telemetry
from averaging.tensors.buffers import BufferPool
from averaging.transfer.donor import Donor, Sharing
from averaging.transfer.download import Download, DownloadRequest, NoStateError
from averaging.transfer.image import Image, State
from peers.errors import LinkError, NodeError, ShutDownError
from peers.mesh.roster import Roster
from peers.roles import Departure, Role
from peers.text import printable
from peers.transport.link import Link

_ForRounds = MatchMessage | CommitMessage | Contribution | Mean | AuditMessage


class Membership:
    """Every method runs on the event loop."""

    def __init__(
        self,
        roster: Roster,
        pool: BufferPool | None = None,
        settings: RoundSettings | None = None,
        sharing: Sharing | None = None,
        telemetry: Telemetry | None = None,
        on_node_failure: Callable[[NodeError], None] = lambda error: None,
        listener: StatusListener | None = None,
    ) -> None:
        """The defaults suit a peer that has no tensors of its own."""
        settings = settings or RoundSettings()
        sharing = sharing or Sharing(lambda _: Image.of(None, []), lambda: (0, 0), allowed=False)
        self.roster = roster
        self._telemetry = telemetry or Telemetry(lambda: (AveragingMode.AUX, None))
        self.driver = Driver(roster, pool or BufferPool(), settings, self._telemetry)
        self._has_parted = False
        self.gossip = Gossip(roster, listener)
        self._donor = Donor(roster, sharing)
        self._download: Download | None = None
        self._download_turn = asyncio.Lock()  # a donor keeps one snapshot for each joiner
        self._on_node_failure = on_node_failure
        self._in_rounds: set[str] = set()  # neither observers nor relayed peers
        self.neighbours = Neighbours(roster, self.driver.handle)
        self.driver.on_committed = self.neighbours.on_committed

    async def close(self) -> None:
        self._say_farewell("")
        await self._donor.close()
        await self.roster.close()
        self.driver.handle(events.Cancel())

    async def download(self, request: DownloadRequest) -> State:
        """Raises NoStateError with each donor's reason."""
        download = Download(self.roster, request)
        limit = asyncio.timeout(request.timeout)
        try:
            async with limit, self._download_turn:
                if not self._donors():
                    await self.roster.refresh()
                self._download = download
                try:
                    return await download.run(
                        peer for peer in self._donors() if request.donors is None or peer in request.donors
                    )
                finally:
                    self._download = None
        except TimeoutError:
            if not limit.expired():  # a disk can time out too
                raise
            raise NoStateError(f"the timeout of {request.timeout:.3g} s ran out ({download.problems()})") from None

    def report(self, *, with_credit: bool = False) -> Report:
        downloaded = self._download.progress if self._download else None
        return msgspec.structs.replace(self.driver.report(with_credit=with_credit), downloaded=downloaded)

    def obstacles(self) -> list[str]:
        """Any thread."""
        roster = self.roster
        found = [f"the assistant cannot reduce for this run: {reason}" for reason in self.driver.declines()]
        found += roster.out_of_reach()
        if not (roster.is_reachable or self._in_rounds):
            found.append("nobody can connect to it, and the run has no assistant: start `peermean node --assist`")
        return found

    def _say_farewell(self, reason: str) -> None:
        """Observers would otherwise miss all that has happened since they last asked."""
        for peer in [] if self._has_parted else self.roster.peers(Role.OBSERVER):
            report = msgspec.structs.replace(self.report(with_credit=True), parting=reason[:MAX_NOTE_REASON])
            self.roster.send(peer, [encoding.encode(report)])
        self._has_parted = True

    def _donors(self) -> list[str]:
        return [*self.roster.peers(Role.MEMBER), *self.roster.keepers()]

    def neighbourhood(self, others: set[str]) -> Callable[[str], bool]:
        settings = self.driver.settings
        if settings.hubs:
            return self.neighbours.among_hubs(others, settings.hubs, listens=self.roster.is_reachable)
        return self.neighbours.on_the_grid(others, settings.group_sizes)

    def on_link_up(self, link: Link) -> None:
        if link.profile.role in (Role.MEMBER, Role.ASSISTANT):
            self._in_rounds.add(link.peer)
            self.neighbours.on_peer_up(link.peer)
            self.driver.handle(events.PeerUp(link.peer, link.profile.role is Role.ASSISTANT))

    def on_link_down(self, link: Link, reason: str) -> None:
        if link.peer in self._in_rounds:
            self._in_rounds.remove(link.peer)
            self._telemetry.note_departure(link.peer, reason)
            self.driver.handle(events.PeerDown(link.peer, reason))

    def on_peer_up(self, peer: str) -> None:
        if self.roster.profile_of(peer).role is not Role.OBSERVER:
            self.gossip.on_peer_up(peer)

    def on_rerouted(self, peer: str) -> None:
        self.gossip.greet(peer)
        self._donor.on_peer_down(peer)
        if self._download:
            self._download.on_peer_down(peer, "the way to it has changed")

    def on_peer_down(self, peer: str, reason: str, departure: Departure) -> None:
        self.gossip.on_peer_down(peer, departure)
        self._donor.on_peer_down(peer)
        if self._download:
            self._download.on_peer_down(peer, reason)

    def on_message(self, peer: str, message: memoryview) -> None:
        self._dispatch(peer, *_decode(message))

    def on_node_failure(self, error: NodeError) -> None:
        self._say_farewell("" if isinstance(error, ShutDownError) else str(error))
        self._on_node_failure(error)

    def _dispatch(self, peer: str, message: encoding.AnyMessage, data: memoryview) -> None:
        if isinstance(message, Notice):
            self.gossip.on_notice(peer, message)
        if isinstance(message, Taken):
            self.gossip.on_taken(message)
        elif isinstance(message, Hubs) and peer in self._in_rounds:
            self.neighbours.on_hubs(message)
        elif isinstance(message, ToDonor):
            self._donor.on_message(peer, message)
        elif isinstance(message, AskSeal):
            self._donor.on_question(peer, message)
        elif isinstance(message, ToJoiner):
            if self._download and self._download.id == message.download:
                self._download.on_message(peer, message, data)
        elif isinstance(message, AskReport):
            self.roster.send(peer, [encoding.encode(self.report(with_credit=message.wants_credit))])
        elif peer in self._in_rounds and isinstance(message, AskSpec):
            self.driver.describe_step(peer, message.schema_digest)
        elif peer in self._in_rounds and isinstance(message, _ForRounds):
            self.driver.on_message(peer, message, data)


def _decode(message: memoryview) -> tuple[encoding.AnyMessage, memoryview]:
    try:
        return encoding.decode(message)
    except encoding.MalformedError as error:
        raise LinkError(f"it sent a malformed message: {printable(error)}") from error
