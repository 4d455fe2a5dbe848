"""The peers of one run: found through the DHT and through each other, and kept on persistent links."""

import asyncio
import contextlib
import hashlib
import itertools
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Protocol

import msgspec

from peers import handshake
from peers.errors import LinkError, NodeError, duplicate_identity
from peers.grpc_link import Listener
from peers.hints import MAX_ADDRESSES, MAX_HINTS, AddressList, Hints, PeerName
from peers.libp2p import Overlay, Stream
from peers.link import SILENCE_SECONDS, Link, Transport
from peers.loop import Tasks
from peers.packets import Buffer
from peers.text import printable

logger = logging.getLogger(__name__)

MAX_LINKS = 512
MAX_HANDSHAKES = 64  # each way
MAX_PROBLEMS = 16
LOOKUP_SECONDS, LONELY_LOOKUP_SECONDS, PUBLISH_SECONDS = 15.0, 2.0, 60.0
FIRST_DIALS_SECONDS = 2.0

ALREADY_LINKED = "it already has a link to this peer id"
DUPLICATE_SECONDS = 1.5 * SILENCE_SECONDS  # by then a link to our own earlier life has timed out

_FOR_MEMBER, _FOR_ROSTER = b"m", b"r"
_Introductions = Annotated[dict[PeerName, AddressList], msgspec.Meta(max_length=MAX_HINTS)]


class Member(Protocol):
    """Whoever uses a roster. Every call comes on the event loop."""

    def on_peer_up(self, peer: str) -> None: ...

    def on_peer_down(self, peer: str, reason: str) -> None: ...

    def on_message(self, peer: str, message: memoryview) -> None:
        """Raise LinkError to refuse the message and drop the link."""

    def on_node_failure(self, error: NodeError) -> None: ...


class Roster:
    def __init__(self, overlay: Overlay, listener: Listener | None, run: str, *, listens: bool, direct: bool) -> None:
        self.me = str(overlay.peer_id)
        self.links: dict[str, Link] = {}
        self.problems: dict[str, str] = {}  # the latest reasons why there is no link to a peer
        self.closed = False
        self.member: Member | None = None
        self._overlay, self._listener = overlay, listener
        self._listens, self._direct = listens, direct
        self._key = f"peermean/{run}"
        self._protocol = f"/peermean/run/{hashlib.sha256(run.encode()).hexdigest()[:32]}"
        self._addresses: tuple[str, ...] = ()
        self._hints = Hints()
        self._dialing: dict[str, asyncio.Task[None]] = {}
        self._accepting: set[str] = set()
        self._other_versions: dict[str, float] = {}  # among `problems`
        self._taken_since: float | None = None  # when peers began to say that somebody else has our id
        self._handshakes = 0
        self._tasks = Tasks()

    async def open(self, member: Member) -> None:
        """Join the run, and return once the peers that are in it now have had time to answer."""
        self.member = member
        if self._listens:
            await self._overlay.listen(self._protocol, self._on_stream)
            await self._publish()
        await self.refresh()
        self._tasks.spawn(self._keep_looking())
        self._tasks.spawn(self._keep_dialing())

    async def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        await asyncio.gather(*(link.leave() for link in list(self.links.values())))
        await self._tasks.cancel()
        if self._listens:
            await self._overlay.stop_listening(self._protocol)

    async def refresh(self) -> None:
        """Read the DHT now, and give the peers in it a moment to answer."""
        await self._look_up()
        if self._dialing:
            await asyncio.wait(self._dialing.values(), timeout=FIRST_DIALS_SECONDS)

    def send(self, peer: str, parts: Sequence[Buffer], bulk_tag: object = None) -> None:
        """Queue a message. With no link to `peer` it is lost, as it would be on a link that then closed."""
        if link := self.links.get(peer):
            link.send([_FOR_MEMBER, *parts], bulk_tag)

    def discard(self, bulk_tag: object) -> None:
        for link in self.links.values():
            link.discard(bulk_tag)

    def expect(self, rates: Mapping[str, float], slack: float) -> None:
        """Tell the links how many bytes a second they are about to carry, where that is known."""
        for peer, link in self.links.items():
            link.expect(rates.get(peer), slack)

    def round_trip(self, peers: Iterable[str]) -> float:
        """Return the longest round trip to any of `peers`, as far as it is known."""
        return max((link.round_trip for peer in peers if (link := self.links.get(peer))), default=0.0)

    def traffic(self) -> tuple[int, int]:
        """Return the bulk bytes that have been uploaded and downloaded on the present links."""
        totals = [link.traffic for link in self.links.values()]
        return sum(up for up, _ in totals), sum(down for _, down in totals)

    def count_other_versions(self) -> int:
        """Return how many peers have lately been found to speak another protocol version."""
        return sum(time.monotonic() - seen < 2 * PUBLISH_SECONDS for seen in self._other_versions.values())

    async def _publish(self) -> None:
        try:
            visible = [str(address).partition("/p2p/")[0] for address in await self._overlay.visible_maddrs()]
            self._addresses = tuple(visible[:MAX_ADDRESSES])
            await self._overlay.publish(self._key, msgspec.msgpack.encode(self._addresses))
        except Exception as error:  # the links do not depend on the DHT, and the next try may work
            logger.debug("Could not publish to the DHT: %r", error)

    async def _look_up(self) -> None:
        try:
            records = await self._overlay.fetch(self._key)
        except Exception as error:  # anyone can write there, and hivemind decodes what they wrote
            logger.debug("Could not read the DHT: %r", error)
            return
        newest = sorted(records.items(), key=lambda item: -item[1].expiration)
        for peer, record in newest[:MAX_HINTS]:
            with contextlib.suppress(msgspec.DecodeError, ValueError):
                addresses = msgspec.msgpack.decode(record.value, type=AddressList)
                self._hints.add(msgspec.convert(peer, PeerName), addresses, record.expiration)
        self._dial_due()

    async def _keep_looking(self) -> None:
        delay, published = 0.25, time.monotonic()
        while True:
            await asyncio.sleep(delay)
            delay = min(2 * delay, LOOKUP_SECONDS if self.links else LONELY_LOOKUP_SECONDS)
            overdue = time.monotonic() - published > PUBLISH_SECONDS
            if overdue or not self.links:
                await self._overlay.rejoin()
                if self._listens:
                    await self._publish()
                published = time.monotonic()
            await self._look_up()

    async def _keep_dialing(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            self._dial_due()

    def _dial_due(self) -> None:
        for peer in self._hints.due(time.monotonic()):
            if self.closed or len(self._dialing) >= MAX_HANDSHAKES or len(self.links) >= MAX_LINKS:
                return
            if not (peer == self.me or peer in self.links or peer in self._dialing or peer in self._accepting):
                self._dialing[peer] = self._tasks.spawn(self._dial(peer))

    async def _dial(self, peer: str) -> None:
        try:
            stream = await self._overlay.open_stream(peer, self._hints.addresses(peer), self._protocol)
            await self._adopt(peer, await handshake.dial(stream, direct=self._direct))
        except (LinkError, TimeoutError) as error:
            if str(error).endswith(ALREADY_LINKED):
                self._on_identity_taken(peer)
            else:
                self._hints.on_failed(peer, time.monotonic())
            self._note_problem(peer, error)
        finally:
            del self._dialing[peer]

    def _on_identity_taken(self, peer: str) -> None:
        now = time.monotonic()
        self._taken_since = None if self.links else self._taken_since or now
        if self._taken_since and now - self._taken_since > DUPLICATE_SECONDS and self.member:
            self._hints.on_unlinked(peer, now, for_good=True)
            self.member.on_node_failure(duplicate_identity(self.me))
        else:
            self._hints.on_busy(peer, now)

    async def _on_stream(self, stream: Stream) -> None:
        if self.closed or self._handshakes >= MAX_HANDSHAKES:
            stream.writer.close()
        else:
            self._handshakes += 1
            self._tasks.spawn(self._accept(stream))

    async def _accept(self, stream: Stream) -> None:
        peer, refusal = stream.peer, self._refusal(stream.peer)
        if not refusal:
            self._accepting.add(peer)
        try:
            await self._adopt(peer, await handshake.accept(stream, self._listener, refusal))
        except (LinkError, TimeoutError) as error:
            if not refusal or isinstance(error, handshake.VersionError):
                self._note_problem(peer, error)
        finally:
            self._handshakes -= 1
            if not refusal:
                self._accepting.remove(peer)

    def _refusal(self, peer: str) -> str:
        # A link is never replaced: both ends must see the old one close before a new one opens.
        if peer in self.links or peer in self._accepting:
            return ALREADY_LINKED
        if peer in self._dialing and self.me < peer:
            return "it is dialing this peer itself"
        return f"it has reached its limit of {MAX_LINKS} links" if len(self.links) >= MAX_LINKS else ""

    def _note_problem(self, peer: str, error: Exception | str) -> None:
        problem = str(error) or "it did not answer in time"
        if isinstance(error, handshake.VersionError) and peer not in self.links:
            self._other_versions[peer] = time.monotonic()
        if peer in self.links or self.problems.get(peer) == problem:
            return
        level = logging.WARNING if isinstance(error, handshake.VersionError) else logging.DEBUG
        logger.log(level, "No link to %s: %s", peer, problem)
        self.problems.pop(peer, None)
        self.problems[peer] = problem
        if len(self.problems) > MAX_PROBLEMS:
            self._forget_problem(next(iter(self.problems)))

    def _forget_problem(self, peer: str) -> None:
        self.problems.pop(peer, None)
        self._other_versions.pop(peer, None)

    async def _adopt(self, peer: str, transport: Transport) -> None:
        if self.closed or self.member is None or peer in self.links:
            await transport.close()
            return
        link = self.links[peer] = Link(peer, transport)
        self._forget_problem(peer)
        self._taken_since = None
        self._tasks.spawn(self._serve(link, self.member))
        known = {other: addresses for other in self.links if (addresses := self._hints.addresses(other))}
        self._introduce([link], {**known, self.me: self._addresses} if self._addresses else known)
        logger.debug("Linked to %s over %s", peer, link.route)
        self.member.on_peer_up(peer)

    async def _serve(self, link: Link, member: Member) -> None:
        heard = itertools.count()

        def on_message(message: memoryview) -> None:
            is_first = next(heard) == 0
            if message[:1] == _FOR_MEMBER:
                member.on_message(link.peer, message[1:])
            elif message[:1] == _FOR_ROSTER:
                self._on_introductions(link, message[1:], pass_on=is_first)
            else:
                raise LinkError("it sent a message of an unknown kind")

        reason = "we left"
        try:
            reason = await link.run(on_message)
        finally:
            del self.links[link.peer]
            self._hints.on_unlinked(link.peer, time.monotonic(), for_good=link.peer_left)
            self._note_problem(link.peer, reason)
            if not self.closed:
                member.on_peer_down(link.peer, reason)

    def _on_introductions(self, link: Link, packed: memoryview, *, pass_on: bool) -> None:
        try:
            introduced = msgspec.msgpack.decode(packed, type=_Introductions)
        except (msgspec.DecodeError, ValueError) as error:
            raise LinkError(f"it sent a malformed list of peers: {printable(error)}") from error
        for peer, addresses in introduced.items():
            self._hints.add(peer, addresses)
        if pass_on and link.peer in introduced:
            # A newcomer can dial everyone but the clients, who must hear of it and dial it themselves.
            clients = [other for peer, other in self.links.items() if not self._hints.addresses(peer)]
            self._introduce(clients, {link.peer: introduced[link.peer]})
        self._dial_due()

    @staticmethod
    def _introduce(links: Iterable[Link], peers: dict[str, tuple[str, ...]]) -> None:
        for link in links:
            link.send([_FOR_ROSTER, msgspec.msgpack.encode(peers)])
