"""What a node runs on the event loop: the overlay, the gRPC listener and a roster for each run."""

import asyncio
import atexit
import contextlib
import itertools
import logging
import os
from dataclasses import dataclass
from typing import Annotated

import msgspec

from peers import addresses, loop
from peers.discovery import reach
from peers.discovery.records import Records
from peers.errors import NodeError, ShutDownError, duplicate_identity
from peers.limits import MAX_ADDRESSES
from peers.mesh.connector import Site, Terms
from peers.mesh.roster import Roster
from peers.roles import Profile
from peers.tap import Tap
from peers.timeouts import PUBLISH_SECONDS, STOP_SECONDS
from peers.transport import grpc_link
from peers.transport.identity import Identity
from peers.transport.libp2p import Overlay
from peers.transport.overlays import peer_id_in

logger = logging.getLogger(__name__)

MINUTES_BETWEEN_DIAL_BACKS = 5

_running: dict["Host", int] = {}  # with the process that owns each, for a forked child must leave them alone


class _Claim(msgspec.Struct):
    """Where the holder of an identity can be asked whether it is still running."""

    hosts: Annotated[list[Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f.:]{2,45}\Z")]], msgspec.Meta(max_length=8)]
    profile: grpc_link.Invitation


@dataclass(frozen=True)
class Options:
    direct: bool = True
    grpc_port: int = 0
    has_lasting_identity: bool = False
    announces: bool = False
    insists_on_listening: bool = False  # whatever a dial-back finds


class Host:
    def __init__(self, overlay: Overlay, identity: Identity | None, options: Options) -> None:
        self.overlay = overlay
        self._options = options
        self.failure: NodeError | None = None
        direct = options.direct and not grpc_link.obstacle()
        self.site = Site(
            overlay, Records(overlay, identity), reach.Reach(overlay, options.insists_on_listening), Tap(), direct
        )
        self._rosters: dict[str, Roster] = {}
        self._tasks = loop.Tasks()
        if options.direct and not direct:
            logger.warning("Tensors take the slower libp2p route: %s", grpc_link.obstacle())

    @property
    def is_running(self) -> bool:
        return _running.get(self) == os.getpid()

    def start(self) -> None:
        _running[self] = os.getpid()
        try:
            loop.run(self._start())
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if self.is_running and _running.pop(self, None) is not None:
            loop.run(self._stop(), STOP_SECONDS)

    def roster(self, run: str, profile: Profile, terms: Terms) -> Roster:
        """Return a roster for `run`, not yet open."""
        if self.failure:
            raise self.failure
        self._rosters = {name: roster for name, roster in self._rosters.items() if not roster.closed}
        if run in self._rosters:
            raise ValueError(f"This node is already in the run {run!r}. Give each averager of a run its own node.")
        self._rosters[run] = Roster(self.site, run, profile, terms)
        return self._rosters[run]

    async def _start(self) -> None:
        site = self.site
        if site.direct and not self.overlay.client_mode:
            site.listener = grpc_link.Listener(_hosts_in(self.overlay.host_maddrs), self._options.grpc_port)
            await site.listener.start()
            site.reach.grpc_port = site.listener.profile.port if site.listener.profile else None
        await self.overlay.start(self._check_reach)
        site.reach.on_change = self._on_reach_changed
        if not self.overlay.client_mode and self.overlay.answers_dial_backs:
            await self.overlay.listen(reach.PROTOCOL, site.reach.serve)
        if self._options.has_lasting_identity and site.direct:
            await self._refuse_duplicate_identity()
            await self._claim_identity()
        self._tasks.spawn(self._watch_daemon())
        self._tasks.spawn(self._stay_in_the_dht())

    async def _check_reach(self) -> bool:
        initial_peers = self.overlay.initial_peers
        is_in_doubt = self._options.announces or not all(map(addresses.is_loopback, initial_peers))
        if is_in_doubt and not self.overlay.client_mode:
            helpers: dict[str, list[str]] = {}
            for address in initial_peers:
                helpers.setdefault(str(peer_id_in(address)), []).append(address)
            await self.site.reach.check(helpers)
        return self.site.reach.is_reachable is not False

    def _on_reach_changed(self) -> None:
        for roster in self._rosters.values():
            roster.on_reach_changed()

    async def _stop(self) -> None:
        await self._tasks.cancel()
        await self._fail(ShutDownError("The node was shut down."))
        try:
            if self.site.listener is not None:
                await self.site.listener.stop()
        finally:
            await self.overlay.stop()

    async def _watch_daemon(self) -> None:
        await self.overlay.wait_for_daemon_exit()
        await self._fail(NodeError("The node's libp2p daemon has died. Create a new node and a new averager."))

    async def _fail(self, error: NodeError) -> None:
        self.failure = self.failure or error
        rosters = [roster for roster in self._rosters.values() if not roster.closed]
        for roster in rosters:
            roster.fail(self.failure)
        await asyncio.gather(*(roster.close() for roster in rosters))

    async def _stay_in_the_dht(self) -> None:
        for minute in itertools.count(1):
            await asyncio.sleep(PUBLISH_SECONDS)
            if self.failure:
                return
            await self.overlay.rejoin()
            is_due = minute % MINUTES_BETWEEN_DIAL_BACKS == 0  # a laptop may have moved to another network
            if is_due or self.site.reach.is_unproven:
                await self._check_reach()
            if self._options.has_lasting_identity:
                await self._claim_identity()

    @property
    def _identity_key(self) -> str:
        return f"peermean-identity/{self.overlay.peer_id}"

    async def _claim_identity(self) -> None:
        if self.site.listener is not None and self.site.listener.profile is not None:
            with contextlib.suppress(OSError, EOFError):  # the next try may work
                hosts = _hosts_in([str(address) for address in await self.overlay.visible_maddrs()])
                claim = _Claim(hosts[:MAX_ADDRESSES], self.site.listener.profile)
                await self.site.records.publish(self._identity_key, msgspec.msgpack.encode(claim))

    async def _refuse_duplicate_identity(self) -> None:
        """libp2p cannot dial its own id, so we knock on the gRPC port of the identity's last holder."""
        try:
            record = (await self.site.records.fetch(self._identity_key))[str(self.overlay.peer_id)]
            claim = msgspec.msgpack.decode(record.value, type=_Claim)
        except Exception:  # no claim, or one that nobody running made
            return
        if record.is_signed and any(
            await asyncio.gather(*(grpc_link.answers(host, claim.profile) for host in claim.hosts))
        ):
            raise duplicate_identity(self.overlay.peer_id)


def _hosts_in(maddrs: list[str]) -> list[str]:
    return list(
        dict.fromkeys(host for address in maddrs if address[:3] == "/ip" and (host := addresses.host_of(address)))
    )


@atexit.register
def _stop_all() -> None:
    for host in list(_running):
        host.stop()
