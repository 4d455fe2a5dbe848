"""What a node runs on the event loop: its network, and a roster for each run."""

import asyncio
import atexit
import contextlib
import dataclasses
import itertools
import logging
import os
from typing import Annotated

import msgspec

from peers import addresses, loop
from peers.admission import made_keys
from peers.admission.access import KEY_VARIABLE, RunKey
from peers.discovery import reach
from peers.discovery.records import Records
from peers.errors import NodeError, ShutDownError, duplicate_identity
from peers.limits import MAX_ADDRESSES
from peers.mesh.connector import Terms
from peers.mesh.roster import Roster
from peers.roles import Role
from peers.timeouts import PUBLISH_SECONDS, STOP_SECONDS
from peers.transport.network import DirectOffer, Network

logger = logging.getLogger(__name__)

MINUTES_BETWEEN_DIAL_BACKS = 5

_running: dict["Host", int] = {}  # with the process that owns each, for a forked child must leave them alone


class _Holder(msgspec.Struct):
    """Where the holder of an identity can be asked whether it is still running."""

    hosts: Annotated[list[Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f.:]{2,45}\Z")]], msgspec.Meta(max_length=8)]
    profile: DirectOffer


class Host:
    def __init__(self, network: Network, *, has_lasting_identity: bool = False) -> None:
        self.network = network
        self.records = Records(network)
        self.reach = reach.Reach(network)
        self.rosters: dict[str, Roster] = {}
        self.failure: NodeError | None = None
        self.has_lasting_identity = has_lasting_identity
        self._made_key = ""  # for a swarm that this node has started, and that others can reach
        self._has_shown_key = False
        self._tasks = loop.Tasks()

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
            if not self.has_lasting_identity and self.network.answers_dial_backs:
                self.withdraw_key()
            loop.run(self._stop(), STOP_SECONDS)

    def show_key(self) -> str:
        """Return the key that was made for this swarm, if there is one. The caller tells the user."""
        self._has_shown_key = True
        return self._made_key

    def withdraw_key(self) -> None:
        if self._made_key:
            made_keys.forget(str(self.network.peer_id))
        self._made_key = ""

    def roster(self, terms: Terms) -> Roster:
        """Return a roster for a run, not yet open."""
        if self.failure:
            raise self.failure
        self.rosters = {name: roster for name, roster in self.rosters.items() if not roster.closed}
        if terms.run in self.rosters:
            raise ValueError(
                f"This node is already in the run {terms.run!r}. Give each averager of a run its own node."
            )
        if terms.cap:
            self.network.count_towards(terms.cap)
        self.rosters[terms.run] = Roster(self.network, self.records, self.reach, self._keyed(terms))
        return self.rosters[terms.run]

    def _keyed(self, terms: Terms) -> Terms:
        """Raises ValueError if other machines could join a run whose owner has not said that it is open."""
        if terms.key or terms.is_open or made_keys.is_opened():
            return terms
        founders = (str(addresses.peer_id_in(each)) for each in self.network.settings.initial_peers)
        if key := self._made_key or made_keys.found(founders):
            if self._made_key and not self._has_shown_key:
                logger.warning(
                    "Other machines can reach this peer. They join with %s=%s", KEY_VARIABLE, self.show_key()
                )
            return dataclasses.replace(terms, key=RunKey(key.encode(), terms.run))
        if self.network.is_exposed and terms.profile.role is not Role.OBSERVER:
            raise ValueError(made_keys.NO_KEY)
        return terms

    async def _start(self) -> None:
        await self.network.start(self._check_reach)
        if self.network.is_exposed and not self.network.settings.initial_peers:
            self._made_key = made_keys.made_for(str(self.network.peer_id))
        self.reach.on_change = self._on_reach_changed
        if self.network.answers_dial_backs and not self.network.settings.client_mode:
            await self.network.listen(reach.PROTOCOL, self.reach.serve)
        if self.has_lasting_identity:
            await self._refuse_duplicate_identity()
            await self._claim_identity()
        self._tasks.spawn(self._watch_daemon())
        self._tasks.spawn(self._stay_in_the_dht())

    async def _check_reach(self) -> bool:
        settings = self.network.settings
        is_in_doubt = settings.announce_maddrs or not all(map(addresses.is_loopback, settings.initial_peers))
        if is_in_doubt and settings.initial_peers and not settings.client_mode:
            helpers: dict[str, list[str]] = {}
            for address in settings.initial_peers:
                helpers.setdefault(str(addresses.peer_id_in(address)), []).append(address)
            await self.reach.check(helpers)
        return self.reach.is_reachable is not False

    def _on_reach_changed(self) -> None:
        for roster in self.rosters.values():
            roster.on_reach_changed()

    async def _stop(self) -> None:
        await self._tasks.cancel()
        await self._fail(ShutDownError("The node was shut down."))
        await self.network.stop()

    async def _watch_daemon(self) -> None:
        await self.network.wait_for_failure()
        await self._fail(NodeError("The node's libp2p daemon has died. Create a new node and a new averager."))

    async def _fail(self, error: NodeError) -> None:
        self.failure = self.failure or error
        rosters = [roster for roster in self.rosters.values() if not roster.closed]
        for roster in rosters:
            roster.fail(self.failure)
        await asyncio.gather(*(roster.close() for roster in rosters))

    async def _stay_in_the_dht(self) -> None:
        for minute in itertools.count(1):
            await asyncio.sleep(PUBLISH_SECONDS)
            if self.failure:
                return
            await self.network.rejoin()
            is_due = minute % MINUTES_BETWEEN_DIAL_BACKS == 0  # a laptop may have moved to another network
            if is_due or self.reach.is_unproven:
                await self._check_reach()
            if self.has_lasting_identity:
                await self._claim_identity()

    @property
    def _identity_key(self) -> str:
        return f"peermean-identity/{self.network.peer_id}"

    async def _claim_identity(self) -> None:
        if self.network.direct and (listener := self.network.direct.listener):
            with contextlib.suppress(OSError, EOFError):  # the next try may work
                holder = _Holder(addresses.ips_in(await self.network.addresses())[:MAX_ADDRESSES], listener)
                await self.records.publish(self._identity_key, msgspec.msgpack.encode(holder))

    async def _refuse_duplicate_identity(self) -> None:
        """libp2p cannot dial its own id, so we knock on the port for tensors of the identity's last holder."""
        try:
            record = (await self.records.fetch(self._identity_key))[str(self.network.peer_id)]
            holder = msgspec.msgpack.decode(record.value, type=_Holder)
        except Exception:  # no record, or one that nobody running made
            return
        if record.is_signed and (direct := self.network.direct):
            knocks = (direct.is_listening(host, holder.profile) for host in holder.hosts)
            if any(await asyncio.gather(*knocks)):
                raise duplicate_identity(self.network.peer_id)


@atexit.register
def _stop_all() -> None:
    for host in list(_running):
        host.stop()
