"""A member's side of pairs. A pair is a link to another member, through a broker's tunnel until it has a direct path.

It lasts as long as both ends keep their links to the broker. Direct paths come and go under it, and lose nothing.
"""

import asyncio
import contextlib
import functools
import ipaddress
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from peers import addresses, descriptors
from peers.limits import MAX_PAIRS, MOST_PUNCHES, PUNCHES_A_SECOND, SPARE_DESCRIPTORS
from peers.loop import Tasks
from peers.mesh import pair_messages as messages
from peers.roles import Profile
from peers.timeouts import HANDSHAKE_SECONDS
from peers.transport.bundle import MAX_FRAME, Bundle
from peers.transport.cap import Cap, Capped
from peers.transport.identity import signer
from peers.transport.link import Ends, Link
from peers.transport.network import Endpoint, Hole, Network
from peers.transport.packets import Buffer
from peers.transport.paths import Path

logger = logging.getLogger(__name__)

PUBLIC_IPV6 = ipaddress.ip_network("2000::/3")


class _Tunnel(Path):
    def __init__(self, broker: Link, number: int) -> None:
        self._broker = broker
        self._number = number

    def send(self, header: bytes, body: Buffer) -> None:
        messages.send_frame(self._broker, messages.INTO_TUNNEL, self._number, header, body)


@dataclass(eq=False)
class _Pair:
    broker: Link
    number: int
    link: Link
    bundle: Bundle
    counted: tuple[int, int] = (0, 0)  # of its link's traffic


class Pairs:
    """Every method runs on the event loop.

    :param on_down: gets the peer, and whether the broker has lost it.
    """

    def __init__(
        self,
        network: Network,
        cap: Cap | None,
        on_message: Callable[[str, memoryview], None],
        on_down: Callable[[str, bool], None],
    ) -> None:
        self.direct_traffic = 0, 0  # as of the last `count_traffic`
        self._network = network
        self._me = str(network.peer_id)
        self._cap = cap
        self._on_message = on_message
        self._on_down = on_down
        self._by_number: dict[tuple[Link, int], _Pair] = {}
        self._by_peer: dict[str, dict[str, _Pair]] = {}  # and then by broker
        self._meetings: dict[tuple[Link, int], asyncio.Future[messages.Meet]] = {}
        self._punched_until = 0.0
        self._tasks = Tasks()

    def link_to(self, peer: str, broker: str | None = None) -> Link | None:
        """Return the pair through that broker, or the oldest one."""
        pairs = self._by_peer.get(peer, {})
        pair = pairs.get(broker) if broker else next(iter(pairs.values()), None)
        return pair.link if pair else None

    def links(self) -> Iterator[Link]:
        return (each.link for each in self._by_number.values())

    def count_traffic(self) -> tuple[int, int]:
        """Return the bulk bytes up and down that have not crossed a link to a broker."""
        for pair in self._by_number.values():
            before, pair.counted = pair.counted, pair.link.traffic
            if pair.bundle.stripes:
                up, down = self.direct_traffic
                self.direct_traffic = up + pair.counted[0] - before[0], down + pair.counted[1] - before[1]
        return self.direct_traffic

    def ask(self, broker: Link, peer: str) -> None:
        if peer not in self._by_peer:
            _tell(broker, messages.AskPair(peer))

    async def close(self) -> None:
        await self._tasks.cancel()

    def on_unlinked(self, broker: Link) -> None:
        for pair in [each for each in self._by_number.values() if each.broker is broker]:
            self._end(pair, is_gone=False)

    def on_message(self, broker: Link, packed: memoryview) -> None:
        match message := messages.decoded(messages.FROM_BROKER_DECODER, packed):
            case messages.Opened(number, peer):
                self._open(broker, number, peer)
            case messages.Closed(number, is_gone) if pair := self._by_number.get((broker, number)):
                self._end(pair, is_gone=is_gone)
            case messages.Show(number, punch) if pair := self._by_number.get((broker, number)):
                if (broker, punch) not in self._meetings and (hole := self._next_hole(broker)):
                    self._meetings[broker, punch] = asyncio.Future()
                    self._tasks.spawn(self._punch(pair, hole, message))
                else:
                    _tell(broker, messages.Card(punch))
            case messages.Meet(card) if (awaited := self._meetings.get((broker, card.punch))) and not awaited.done():
                awaited.set_result(message)

    def on_frame(self, broker: Link, body: memoryview) -> None:
        number, frame = messages.frame_in(body)
        if pair := self._by_number.get((broker, number)):
            if len(frame) > MAX_FRAME:
                return pair.link.drop("it sent a frame that is too large")
            pair.bundle.on_frame(Path(), memoryview(bytes(frame)))  # a view would pin its whole packet

    def _open(self, broker: Link, number: int, peer: str) -> None:
        is_known = (broker, number) in self._by_number or self.link_to(peer, broker.peer)
        if is_known or peer == self._me or len(self._by_number) >= MAX_PAIRS:
            return _tell(broker, messages.Closed(number))
        bundle = Bundle(_Tunnel(broker, number))
        ends = Ends(peer, broker.address, Profile(listens=False), broker.own_profile, is_pair=True)
        link = self._network.link(Capped(bundle, self._cap) if self._cap else bundle, ends)
        pair = self._by_number[broker, number] = _Pair(broker, number, link, bundle)
        self._by_peer.setdefault(peer, {})[broker.peer] = pair
        bundle.on_change = functools.partial(self._on_change, pair)
        self._tasks.spawn(self._serve(pair))

    async def _serve(self, pair: _Pair) -> None:
        reason = await pair.link.run(functools.partial(self._on_message, pair.link.peer))
        if self._by_number.get((pair.broker, pair.number)) is pair:
            logger.debug("The pair with %s has ended: %s", pair.link.peer, reason)
            _tell(pair.broker, messages.Closed(pair.number))
            self._end(pair, is_gone=False)

    def _end(self, pair: _Pair, *, is_gone: bool) -> None:
        peer = pair.link.peer
        del self._by_number[pair.broker, pair.number], self._by_peer[peer][pair.broker.peer]
        if not self._by_peer[peer]:
            del self._by_peer[peer]
        pair.link.drop("its broker has closed it")
        self._on_down(peer, is_gone)

    def _on_change(self, pair: _Pair) -> None:
        bundle = pair.bundle
        if self._me < pair.link.peer:
            bundle.narrow_to(max(1, bundle.wanted))
        if not bundle.is_closed:
            _tell(pair.broker, messages.Paths(pair.number, bundle.stripes, bundle.wanted))

    def _next_hole(self, broker: Link) -> Hole | None:
        """A broker cannot make this peer dial without its consent, or fast."""
        now = time.monotonic()
        is_too_soon = self._punched_until > now + MOST_PUNCHES / PUNCHES_A_SECOND
        if is_too_soon or not broker.own_profile.punches or descriptors.free() < SPARE_DESCRIPTORS:
            return None
        self._punched_until = max(now, self._punched_until) + 1 / PUNCHES_A_SECOND
        return self._network.hole()

    async def _punch(self, pair: _Pair, hole: Hole, show: messages.Show) -> None:
        peer, identity = pair.link.peer, self._network.settings.identity
        assert identity is not None
        try:
            await hole.show(addresses.host_of(pair.broker.address) or "", show.offer)
            own = messages.Card(show.punch, hole.certificate, tuple(hole.endpoints), identity.public_key)
            _tell(pair.broker, msgspec.structs.replace(own, signature=identity.sign(own.statement)))
            meeting = await asyncio.wait_for(self._meetings[pair.broker, show.punch], HANDSHAKE_SECONDS)
            card = meeting.card
            if signer(card.public_key, card.signature, card.statement) == peer:
                pair.bundle.add(await hole.punch(_targets_in(meeting), card.certificate, leads=self._me < peer))
        except OSError as error:
            logger.debug("There is no direct path to %s: %r", peer, error)
        finally:
            del self._meetings[pair.broker, show.punch]
            hole.close()


def _targets_in(meeting: messages.Meet) -> list[Endpoint]:
    """Of the addresses that the member names itself, only those count that its broker could not have seen."""
    targets = []
    for endpoint in [*meeting.card.endpoints, *filter(None, [meeting.seen])]:
        with contextlib.suppress(ValueError):
            host = ipaddress.ip_address(endpoint.host)
            is_local = addresses.is_private(addresses.listen_address(*endpoint))
            is_beside = (
                is_local and meeting.is_near and not (host.is_loopback or host.is_unspecified or host.is_link_local)
            )
            if endpoint is meeting.seen or host in PUBLIC_IPV6 or is_beside:
                targets.append(endpoint)
    return list(dict.fromkeys(targets))


def _tell(broker: Link, message: messages.ToBroker) -> None:
    messages.send(broker, messages.TO_BROKER, message)
