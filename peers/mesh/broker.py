"""An assistant's side of pairs: it opens them, carries their tunnels, and has their ends punch a direct path."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from peers.limits import FIRST_HOMES, MAX_BROKERED, MAX_PAIRS
from peers.loop import Tasks
from peers.mesh import pair_messages as messages
from peers.mesh.relay import Forwarder
from peers.roles import Role
from peers.timeouts import (
    BUSY_REDIAL_SECONDS,
    FIRST_REPUNCH_SECONDS,
    HANDSHAKE_SECONDS,
    MAX_REPUNCH_SECONDS,
    PUNCH_SECONDS,
)
from peers.transport.link import Link
from peers.transport.network import Network

PAIRED = (Role.MEMBER, Role.OBSERVER)  # an observer asks only to test its router


@dataclass
class _Pair:
    number: int
    ends: tuple[Link, Link]
    paths: dict[Link, messages.Paths] = field(default_factory=dict)  # as each end has last said
    has_failed: bool = False  # at its last punch
    task: asyncio.Task[None] | None = None
    news: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def count(self) -> int:
        return min(each.count for each in self.paths.values()) if len(self.paths) == 2 else 0

    @property
    def wanted(self) -> int:
        return max([1, *(each.wanted for each in self.paths.values())]) if self.count else 1

    def other(self, link: Link) -> Link:
        return self.ends[link is self.ends[0]]


class Broker:
    """Every method runs on the event loop.

    :param is_trusted: says whether the members would take this peer's word for each other's addresses.
    """

    def __init__(
        self, links: Mapping[str, Link], network: Network, forwarder: Forwarder, is_trusted: Callable[[], bool]
    ) -> None:
        self._links = links
        self._network = network
        self._forwarder = forwarder
        self._is_trusted = is_trusted
        self._pairs: dict[int, _Pair] = {}
        self._of: dict[str, dict[str, _Pair]] = collections.defaultdict(dict)
        self._homes: dict[str, None] = {}
        self._cards: dict[tuple[int, Link], asyncio.Future[messages.Card]] = {}
        self._numbers = itertools.count()
        self._turns = asyncio.Semaphore(MAX_BROKERED)
        self._tasks = Tasks()

    def pair(self, one: str, other: str) -> bool:
        """Open a pair unless there is one, and return whether there is. Its ends hear of it before all that follows."""
        if other in self._of.get(one, ()):
            return True
        links = [self._links[each] for each in {one: None, other: None} if each in self._links]
        fit = [each for each in links if each.profile.role in PAIRED and len(self._of[each.peer]) < MAX_PAIRS]
        if len(fit) < 2 or not self._is_trusted():
            return False
        pair = self._of[one][other] = self._of[other][one] = _Pair(next(self._numbers), (fit[0], fit[1]))
        self._pairs[pair.number] = pair
        for link in pair.ends:
            _tell(link, messages.Opened(pair.number, pair.other(link).peer))
        pair.has_failed = not all(each.profile.punches for each in pair.ends)
        if not pair.has_failed:
            pair.task = self._tasks.spawn(self._keep_direct(pair))
        return True

    def direct_partners(self, peer: str) -> set[str]:
        return {other for other, pair in self._of.get(peer, {}).items() if pair.count}

    def failed_partners(self, peer: str) -> set[str]:
        return {other for other, pair in self._of.get(peer, {}).items() if pair.has_failed and not pair.count}

    async def close(self) -> None:
        await self._tasks.cancel()

    def on_linked(self, link: Link) -> None:
        if link.profile.role is Role.MEMBER and link.profile.punches and not link.profile.listens:
            for other in self._homes if len(self._homes) < FIRST_HOMES else ():
                self.pair(link.peer, other)
            self._homes[link.peer] = None

    def on_unlinked(self, link: Link) -> None:
        self._homes.pop(link.peer, None)
        for pair in list(self._of[link.peer].values()):
            self._close(pair, is_gone=True)
        del self._of[link.peer]

    def on_message(self, link: Link, packed: memoryview) -> None:
        match message := messages.decoded(messages.TO_BROKER_DECODER, packed):
            case messages.AskPair(peer) if self._forwarder.knows_of(link.peer, peer):
                self.pair(link.peer, peer)
            case messages.Closed(number) if pair := self._pair_of(link, number):
                self._close(pair, is_gone=False)
            case messages.Paths(number) if pair := self._pair_of(link, number):
                pair.paths[link] = message
                pair.news.set()
            case messages.Card(punch) if (awaited := self._cards.get((punch, link))) and not awaited.done():
                awaited.set_result(message)

    def on_frame(self, link: Link, body: memoryview) -> None:
        number, frame = messages.frame_in(body)
        if (pair := self._pair_of(link, number)) is None:
            return
        if self._forwarder.has_room(target := pair.other(link), len(frame)):
            # A copy, because a view would pin its whole packet.
            messages.send_frame(target, messages.OUT_OF_TUNNEL, number, bytes(frame))
        else:
            self._close(pair, is_gone=False)

    def _pair_of(self, link: Link, number: int) -> _Pair | None:
        pair = self._pairs.get(number)
        return pair if pair and link in pair.ends else None

    def _close(self, pair: _Pair, *, is_gone: bool) -> None:
        del self._pairs[pair.number]
        if pair.task:
            pair.task.cancel()
        for link in pair.ends:
            del self._of[link.peer][pair.other(link).peer]
            _tell(link, messages.Closed(pair.number, is_gone))

    async def _keep_direct(self, pair: _Pair) -> None:
        pause = FIRST_REPUNCH_SECONDS
        while True:
            await _until(pair.news, lambda: pair.count < pair.wanted)
            before = pair.count
            async with self._turns:
                await self._punch(pair)
            pair.has_failed = pair.count <= before
            if pair.has_failed:
                await asyncio.sleep(pause)
                pause = min(MAX_REPUNCH_SECONDS, 2 * pause)
            else:
                pause = FIRST_REPUNCH_SECONDS
                await asyncio.sleep(BUSY_REDIAL_SECONDS / 4)

    async def _punch(self, pair: _Pair) -> None:
        punch, before = next(self._numbers), pair.count
        with contextlib.ExitStack() as held, contextlib.suppress(TimeoutError):
            seen = {}
            for link in pair.ends:
                offer, seen[link] = held.enter_context(self._network.sighting())
                self._cards[punch, link] = asyncio.Future()
                held.callback(self._cards.pop, (punch, link))
                _tell(link, messages.Show(pair.number, punch, offer))
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                cards = {link: await self._cards[punch, link] for link in pair.ends}
            is_near = all(seen.values()) and len({each[0].host for each in seen.values()}) == 1
            for link in pair.ends:
                _tell(pair.other(link), messages.Meet(cards[link], next(iter(seen[link]), None), is_near))
            await _until(pair.news, lambda: pair.count > before, PUNCH_SECONDS + 1)


async def _until(news: asyncio.Event, holds: Callable[[], bool], seconds: float | None = None) -> None:
    async with asyncio.timeout(seconds):
        while not holds():
            news.clear()
            await news.wait()


def _tell(link: Link, message: messages.FromBroker) -> None:
    messages.send(link, messages.FROM_BROKER, message)
