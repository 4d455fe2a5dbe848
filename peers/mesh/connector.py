"""Opens the links of one run: finds peers in the DHT, dials those that are wanted, and answers those that dial."""

import asyncio
import collections
import contextlib
import hashlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from peers import addresses
from peers.admission import handshake
from peers.admission.access import RunKey
from peers.admission.gatekeeper import Gatekeeper
from peers.admission.handshake import Busy, BusyError
from peers.discovery.directory import Directory, Listing
from peers.discovery.hints import LONG_AGO, Hints
from peers.discovery.reach import Reach
from peers.discovery.records import Records
from peers.errors import LinkError, NodeError, duplicate_identity
from peers.limits import CROWDED_LINKS, MAX_ADDRESSES, MAX_HANDSHAKES, MAX_HANDSHAKES_WITH_ONE_PEER
from peers.loop import Tasks
from peers.mesh import room
from peers.mesh.problems import Problems
from peers.mesh.turned_away import TurnedAway
from peers.roles import Profile, Role
from peers.timeouts import (
    DUPLICATE_SECONDS,
    FIRST_DIALS_SECONDS,
    FULL_SECONDS,
    HANDSHAKE_SECONDS,
    KNOCK_SECONDS,
    LINKING_POLL_SECONDS,
    LONELY_LOOKUP_SECONDS,
    LOOKUP_SECONDS,
    PUBLISH_SECONDS,
    RARE_LOOKUP_SECONDS,
    RETRACT_SECONDS,
    UNWANTED_SECONDS,
)
from peers.transport.cap import Cap, Capped
from peers.transport.link import Ends, Link
from peers.transport.network import Network, Stream

logger = logging.getLogger(__name__)

LINKS_A_SECOND = 2000  # that are checked, so that a large server does not spend its time on that


@dataclass(frozen=True)
class Terms:
    """On which a peer takes part in one run."""

    run: str
    profile: Profile
    key: RunKey | None = None
    cap: Cap | None = None
    folders: tuple[Path, ...] = ()  # where the organiser's decrees are kept, besides the user's own
    is_open: bool = False  # its owner wants no key, also where others can reach it


class Owner(Protocol):
    @property
    def links(self) -> Mapping[str, Link]: ...

    def neighbourhood(self, others: set[str]) -> Callable[[str], bool]: ...

    def adopt(self, link: Link) -> None: ...

    def fail(self, error: NodeError) -> None: ...


def protocol_of(run: str) -> str:
    return f"/peermean/run/{hashlib.sha256(run.encode()).hexdigest()[:32]}"


class Connector:
    def __init__(self, owner: Owner, network: Network, records: Records, reach: Reach, terms: Terms) -> None:
        run, profile = terms.run, terms.profile
        key = terms.key
        self.me = str(network.peer_id)
        self.gatekeeper = Gatekeeper(self.me, profile.role, key.invitation if key else None, terms.folders, run)
        self.exclusion = ""  # why this peer is out of the run
        self.hints = Hints()
        self.problems = Problems()
        self.turned_away = TurnedAway()
        self.addresses: tuple[str, ...] = ()  # our own
        self.is_prominent = True  # newcomers need to find this peer
        self._owner = owner
        self._network = network
        self._reach = reach
        self._run = run
        self._profile = profile
        self._key = key
        self._cap = terms.cap
        is_known = profile.role in (Role.ASSISTANT, Role.KEEPER) or not network.settings.initial_peers
        self._directory = Directory(records, self.me, run, key, is_known=is_known)
        self._protocol = protocol_of(run)
        self._dialing: dict[str, asyncio.Task[None]] = {}
        self._accepting: set[str] = set()
        self._answering: set[str] = set()  # our dial has reached them
        self._dialing_us: set[str] = set()  # they refused our dial, because theirs is on its way
        self._handshakes: collections.Counter[str] = collections.Counter()
        self._turns = asyncio.Semaphore(MAX_HANDSHAKES)
        self._wanted_at: dict[Link, float] = {}  # for the links that we opened
        self._taken_since: float | None = None  # when peers began to say that somebody else has our id
        self._full_since: float | None = None  # when a peer first had no room for this newcomer
        self._has_got_in = False
        self._is_closed = False
        self._tasks = Tasks()

    @property
    def listens(self) -> bool:
        """Whether others may count on reaching this peer. A member that nobody has dialed back is a client."""
        return self._may_be_reached and not (self._reach.is_unproven and self._profile.role is Role.MEMBER)

    @property
    def _may_be_reached(self) -> bool:
        return self._profile.listens and self._reach.is_reachable is not False

    @property
    def _punches(self) -> bool:
        settings = self._network.settings
        is_able = settings.direct and settings.identity is not None
        return is_able and self._profile.punches and not settings.client_mode

    async def open(self) -> None:
        if self._profile.listens:
            await self._network.listen(self._protocol, self._on_stream)
            self._note_listings(await self._directory.look_up(with_strangers=False))
            await self._publish(is_needed=self._profile.role is not Role.MEMBER)
        self._check_admission()
        self._tasks.spawn(self._keep_dialing())
        await self.refresh()
        if self.addresses and not (self._directory.has_entry or self._owner.links):  # the page is full of the dead
            await self._publish(is_needed=True)
            await self.refresh()
        if not self._owner.links and (self._profile.role is Role.MEMBER or self._profile.is_caller):
            await self._knock()
        self._tasks.spawn(self._keep_looking())

    async def _knock(self) -> None:
        """This peer can tell that its server would refuse it. It asks once anyway, so that the organiser knows."""
        for address in self._network.settings.initial_peers:
            peer = str(addresses.peer_id_in(address))
            if peer in self.problems.locked or (self.exclusion and peer in self.hints):
                with contextlib.suppress(LinkError, TimeoutError):
                    async with asyncio.timeout(KNOCK_SECONDS):
                        stream = await self._network.dial(peer, [address.partition("/p2p/")[0]], self._protocol)
                        await (await handshake.dial(stream, self._credentials(), None)).connection.close()
                return

    async def close(self) -> None:
        self._is_closed = True
        await self._tasks.cancel()
        if self._profile.listens:
            await self._network.stop_listening(self._protocol)
        if self._directory.has_entry:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RETRACT_SECONDS):
                    await self._directory.publish(())

    async def refresh(self) -> None:
        """Read the DHT now, and give the peers in it a moment to answer."""
        self._dialing_us.clear()
        await self._look_up()
        began = time.monotonic()
        while self._is_linking(time.monotonic() - began):
            await asyncio.sleep(LINKING_POLL_SECONDS)

    def _is_linking(self, seconds: float) -> bool:
        """A listed peer may be long dead, but one that has answered is worth a whole handshake."""
        is_lonely = self._profile.role is Role.MEMBER and not self._owner.links  # so it would start the run anew
        is_expected = self._dialing_us - self._owner.links.keys() or (
            is_lonely and (self._answering or self._accepting)
        )
        is_turned_away = is_lonely and (self._full_since is not None or self.gatekeeper.is_outnumbered(0))
        return bool(
            ((self._dialing or self._accepting) and seconds < FIRST_DIALS_SECONDS)
            or (is_expected and seconds < HANDSHAKE_SECONDS)
            or (is_lonely and is_turned_away and not (self.exclusion or self._is_closed))
        )

    def on_reach_changed(self) -> None:
        self._tasks.spawn(self._publish(is_needed=self._directory.has_entry))
        for link in self._owner.links.values():
            if link.own_profile.listens != self.listens:
                link.drop("we have learned whether others can reach us, and must say so")

    def dial_due(self) -> None:
        now = time.monotonic()
        links = self._owner.links
        listeners = {peer for peer, link in links.items() if link.profile.listens}
        is_wanted = self._owner.neighbourhood((self.hints.presumed_alive(now) | listeners) - {self.me})
        busy = {self.me, *links, *self._dialing, *self._accepting}
        if not (self._is_closed or self.exclusion):
            most = MAX_HANDSHAKES - len(self._dialing)
            due = self.hints.take_due(now, lambda peer: peer not in busy and is_wanted(peer), most)
            for peer in due[: max(0, self._room_for(Role.ASSISTANT))] if due else ():
                self._dialing[peer] = self._tasks.spawn(self._dial(peer))
        self._wanted_at = {
            link: now if is_wanted(link.peer) else when
            for link, when in self._wanted_at.items()
            if links.get(link.peer) is link
        }
        for link, when in self._wanted_at.items():
            if now - when > UNWANTED_SECONDS:
                link.drop("it is no longer a neighbour")

    async def _publish(self, *, is_needed: bool) -> None:
        """An entry that is not needed goes only onto a page with room, so a look-up stays small as the run grows."""
        try:
            visible = [address.partition("/p2p/")[0] for address in await self._network.addresses()]
        except Exception as error:  # the next try may work
            logger.debug("Could not ask the daemon for our addresses: %r", error)
            return
        usable = dict.fromkeys([*self._reach.proven, *visible] if self._may_be_reached else [])
        self.addresses = tuple(usable)[:MAX_ADDRESSES]
        if not is_needed and self._directory.is_crowded(only_recent=not self._owner.links):
            return
        if self.addresses or self._directory.has_entry:
            await self._directory.publish(self.addresses)
        if self.addresses:
            self._tasks.spawn(self._directory.name_the_run())

    async def _look_up(self) -> None:
        self._note_listings(await self._directory.look_up(with_strangers=not self._owner.links))
        await self._check_reach(time.monotonic())
        self.dial_due()

    def _note_listings(self, listings: list[Listing]) -> None:
        now = time.monotonic()
        self.problems.listed = [each.peer for each in listings if each.addresses and each.is_recent]
        for each in listings:
            if not each.obstacle:
                seen = now if each.is_recent else LONG_AGO
                record = each.record
                self.hints.add(each.peer, each.addresses, seen, is_own_word=record.is_signed, record=record.expiration)
        locked = [each for each in listings if each.obstacle and each.is_recent and each.peer != self.me]
        self.problems.note_locked({each.peer: each.obstacle for each in locked}, self._run, self._profile.role)

    async def _check_reach(self, now: float) -> None:
        """An initial peer that runs plain hivemind cannot dial back, so a peer of the run may have to."""
        if self._profile.listens and self._reach.is_reachable is None and self._network.settings.initial_peers:
            others = {peer: self.hints.addresses(peer) for peer in self.hints.presumed_alive(now) - {self.me}}
            remote = {peer: where for peer, where in others.items() if not all(map(addresses.is_loopback, where))}
            if remote and not all(map(addresses.is_loopback, self._network.settings.initial_peers)):
                await self._reach.check(remote)

    async def _keep_looking(self) -> None:
        pause = 0.25
        published = time.monotonic()
        while True:
            began = time.monotonic()
            while (left := began + min(pause, self._between_lookups()) - time.monotonic()) > 0:
                await asyncio.sleep(min(left, LONELY_LOOKUP_SECONDS))
            pause = min(2 * pause, self._between_lookups())
            is_due = time.monotonic() - published > PUBLISH_SECONDS or not self._owner.links
            if is_due:
                await self._network.rejoin()
            await self._look_up()
            if is_due:
                await self._publish(is_needed=self.is_prominent)
                published = time.monotonic()

    def _between_lookups(self) -> float:
        if not self._owner.links:
            return LONELY_LOOKUP_SECONDS
        return LOOKUP_SECONDS if self.is_prominent else RARE_LOOKUP_SECONDS

    async def _keep_dialing(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, max(0.25, len(self._owner.links) / LINKS_A_SECOND)))
            self._check_admission()
            self.dial_due()

    def _check_admission(self) -> None:
        links = self._owner.links
        for peer, reason in self.gatekeeper.evictions(links).items():
            certificate = self.gatekeeper.certificate_of(peer)
            self.turned_away.note(certificate.name if certificate else "", reason)
            links[peer].drop(reason)
        if not self.exclusion and (reason := self.gatekeeper.exclusion(self._company()) or self._fullness()):
            self.exclusion = reason
            self._owner.fail(NodeError(f"{reason}."))

    def _fullness(self) -> str:
        """A newcomer gives up, or it would start a run of its own. A member that has lost its link keeps asking."""
        if self._full_since is None or time.monotonic() - self._full_since < FULL_SECONDS:
            return ""
        return "the run is full: its peers have as many links as they can hold. Try again later, or tell its organiser"

    def _company(self) -> int:
        return sum(link.profile.role is not Role.OBSERVER for link in self._owner.links.values())

    def _credentials(self) -> handshake.Credentials:
        profile = replace(self._profile, listens=self.listens, punches=self._punches)
        return handshake.Credentials(
            self.me, profile, self._key, self.gatekeeper, len(self._owner.links) >= CROWDED_LINKS
        )

    async def _dial(self, peer: str) -> None:
        try:
            stream = await self._network.dial(peer, self.hints.addresses(peer), self._protocol)
            if self.me < peer and (peer in self._accepting or peer in self._owner.links):  # its dial came first
                self.hints.on_busy(peer, time.monotonic())
                return await stream.close()
            self._answering.add(peer)
            own = self._credentials()
            await self._adopt(stream, own.profile, await handshake.dial(stream, own, self._network.direct), True)
        except (LinkError, TimeoutError) as error:
            busy = error.busy if isinstance(error, BusyError) else None
            if busy is Busy.DIALING and len(self._dialing_us) < MAX_HANDSHAKES:
                self._dialing_us.add(peer)
            if busy is Busy.FULL and self._profile.role is Role.MEMBER and not self._has_got_in:
                self._full_since = self._full_since or time.monotonic()
            if busy is Busy.LINKED:
                self._on_identity_taken(peer)
            elif busy is Busy.FULL or self._note_rejection(peer, error):
                self.hints.on_busy(peer, time.monotonic())
            else:
                self.hints.on_failed(peer, time.monotonic())
            if peer not in self._owner.links:
                self.problems.note(peer, error)
        finally:
            del self._dialing[peer]
            self._answering.discard(peer)

    def _note_rejection(self, peer: str, error: Exception) -> bool:
        """Return whether this peer's place in the run is in question."""
        if not isinstance(error, handshake.RejectedError):
            return False
        self.gatekeeper.on_rejected(peer, error.badge, error.role, error.rejection)
        self._check_admission()
        return self.gatekeeper.is_outnumbered(self._company())

    def _on_identity_taken(self, peer: str) -> None:
        now = time.monotonic()
        self._taken_since = None if self._owner.links else self._taken_since or now
        if self._taken_since and now - self._taken_since > DUPLICATE_SECONDS:
            self.hints.on_unlinked(peer, now, for_good=True)
            self._owner.fail(duplicate_identity(self.me))
        else:
            self.hints.on_busy(peer, now)

    async def _on_stream(self, stream: Stream) -> None:
        has_room = room.has_room_to_answer(len(self._owner.links), self._handshakes.total())
        if self._is_closed or not has_room or self._handshakes[stream.peer] >= MAX_HANDSHAKES_WITH_ONE_PEER:
            await stream.close()
        else:
            self._handshakes[stream.peer] += 1
            self._tasks.spawn(self._accept_in_turn(stream))

    async def _accept_in_turn(self, stream: Stream) -> None:
        async with self._turns:
            await self._accept(stream)

    async def _accept(self, stream: Stream) -> None:
        peer = stream.peer
        busy = self._why_busy(stream.peer)
        own = self._credentials()
        if not busy:
            self._accepting.add(peer)
        try:
            meeting = await handshake.accept(
                stream, own, self._network.direct, lambda role: busy or self._if_full(role)
            )
            await self._adopt(stream, own.profile, meeting)
        except (LinkError, TimeoutError) as error:
            self._note_rejection(peer, error)
            self.turned_away.on_failed_handshake(error)
            is_outsider = self._key is not None and peer not in self.hints  # whose version must not stop our steps
            if (not (busy or isinstance(error, BusyError)) or isinstance(error, handshake.VersionError)) and not (
                is_outsider or peer in self._owner.links
            ):
                self.problems.note(peer, error)
        finally:
            self._handshakes[peer] -= 1
            if not self._handshakes[peer]:
                del self._handshakes[peer]
            if not busy:
                self._accepting.remove(peer)

    def _why_busy(self, peer: str) -> Busy | None:
        # A link is never replaced: both ends must see the old one close before a new one opens.
        if peer in self._owner.links or peer in self._accepting:
            return Busy.LINKED
        # A dial of ours that has not reached it may never do so, because of its router.
        return Busy.DIALING if peer in self._answering and self.me < peer else None

    def _if_full(self, role: Role) -> Busy | None:
        if self._room_for(role) >= 0:  # the one who asks is counted already
            return None
        self.problems.note_full(len(self._owner.links))
        return Busy.FULL

    def _room_for(self, role: Role) -> int:
        opening = len(self._accepting) + len(self._dialing)
        return room.room_for(role, len(self._owner.links), opening, self._handshakes.total())

    async def _adopt(self, stream: Stream, own: Profile, meeting: handshake.Meeting, dialed: bool = False) -> None:
        connection, profile, badge, is_crowded = meeting
        if self._is_closed or stream.peer in self._owner.links:
            await connection.close()
            return
        ends = Ends(stream.peer, stream.address, profile, own, is_crowded)
        link = self._network.link(Capped(connection, self._cap) if self._cap else connection, ends)
        self.gatekeeper.on_linked(link.peer, badge, profile.role)
        self.problems.forget(link.peer)
        self.hints.on_linked(link.peer, dialed=dialed)
        self._taken_since = None
        if profile.role in (Role.MEMBER, Role.ASSISTANT):
            self._full_since, self._has_got_in = None, True
        if dialed and own.role is not Role.OBSERVER:
            self._wanted_at[link] = time.monotonic()
        self._owner.adopt(link)
