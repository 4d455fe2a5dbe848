"""The two ways to a real network: run a daemon and a DHT of our own, or borrow those of a user's `hivemind.DHT`."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import ClassVar

from peers import clock
from peers.addresses import peer_id_in
from peers.errors import LinkError, NodeError, duplicate_identity, no_answer
from peers.timeouts import BOOTSTRAP_SECONDS, DHT_SECONDS
from peers.transport import signed_entries
from peers.transport.cap import Cap
from peers.transport.daemon import Daemon
from peers.transport.dht_traffic import DhtTraffic
from peers.transport.hivemind_parts import (
    DAEMON_PROGRAM,
    DHTID,
    DHTNode,
    HivemindDHT,
    Multiaddr,
    dht_pb2,
    set_dht_clock,
)
from peers.transport.identity import Identity
from peers.transport.libp2p import Libp2pNetwork
from peers.transport.network import Settings


class OwnNetwork(Libp2pNetwork):
    """Runs a daemon, and a DHT node on our own loop, where `hivemind.DHT` would fork."""

    _daemon: Daemon | None = None

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._traffic = DhtTraffic(is_listed=settings.is_listed)

    def count_towards(self, cap: Cap) -> None:
        self._traffic.cap = cap

    async def start(self, is_reachable: Callable[[], Awaitable[bool]]) -> None:
        assert self.settings.identity is not None
        await self._start_sockets()
        with tempfile.NamedTemporaryFile(prefix="peermean-identity-") as key_file:
            key_file.write(self.settings.identity.stored)
            key_file.flush()
            self._daemon = Daemon(DAEMON_PROGRAM, self.settings, key_file.name)
            await self._daemon.wait_until_listening()
        await self._attach(Multiaddr(f"/unix{self._daemon.socket}"))
        self._dht = await DHTNode.create(
            p2p=self._p2p,
            # The default id comes from the global `random`, so peers that seed alike would share it.
            node_id=DHTID.generate(source=os.urandom(32)),
            # Others would waste time dialing a DHT node that they cannot reach.
            client_mode=self.settings.client_mode or not await is_reachable(),
            authorizer=self._traffic,
            # Every lookup asks for the latest, so copies would only cost memory and uploads.
            cache_locally=False,
            cache_nearest=0,
            cache_on_store=False,
        )
        signed_entries.guard(self._dht.protocol)
        if self.settings.initial_peers:
            await self._bootstrap()

    async def stop(self) -> None:
        if self._dht is not None and self._dht.cache_refresh_task is not None:
            self._dht.cache_refresh_task.cancel()
        try:
            await super().stop()
        finally:
            if self._daemon is not None:
                await self._daemon.stop()

    async def rejoin(self) -> None:
        known = self._dht.protocol.routing_table.peer_id_to_uid
        lost = [address for address in self.settings.initial_peers if peer_id_in(address) not in known]
        await asyncio.gather(*map(self._greet, lost), return_exceptions=True)

    async def _bootstrap(self) -> None:
        others = [address for address in self.settings.initial_peers if peer_id_in(address) != self.peer_id]
        if not others:
            raise duplicate_identity(self.peer_id)
        failures = dict.fromkeys(others, "no answer")

        async def keep_greeting(address: str) -> None:
            while True:
                try:
                    return await self._greet(address)
                except LinkError as error:
                    if "dial backoff" not in str(error):
                        failures[address] = str(error)
                await asyncio.sleep(0.25)

        tries = [asyncio.create_task(keep_greeting(address)) for address in others]
        try:
            answered, _ = await asyncio.wait(tries, timeout=BOOTSTRAP_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if answered:
                await asyncio.wait(tries, timeout=0.5)  # the others may be our only way to a second half of the swarm
        finally:
            for attempt in tries:
                attempt.cancel()
        if not answered:
            raise no_answer(failures)
        await self._dht.find_nearest_nodes([self._dht.node_id])

    async def _greet(self, address: str) -> None:
        peer = peer_id_in(address)
        await self.connect(str(peer), [address])
        # Validation would refuse a clock that is 3 s off.
        if await self._dht.protocol.call_ping(peer, validate=False) is None:
            raise LinkError("it accepts connections but does not serve the DHT: it is frozen, or in client mode")
        with contextlib.suppress(Exception):  # it has just answered, and the next greeting asks again
            answer = await self._dht.protocol.get_stub(peer).rpc_ping(dht_pb2.PingRequest(), timeout=DHT_SECONDS)
            clock.follow(answer.dht_time)
            set_dht_clock(clock.now)
        self._dht.blacklist.register_success(peer)
        await asyncio.sleep(0)  # the ping updates the routing table in a task of its own


class BorrowedNetwork(Libp2pNetwork):
    """A user's own `hivemind.DHT`. Its daemon cannot host a second DHT node, so we go through its process."""

    answers_dial_backs = False  # so its kind cannot prove each other, and its `client_mode` is taken at its word
    _dht_options: ClassVar = {"return_future": True}

    def __init__(self, dht: HivemindDHT) -> None:
        if not dht.is_alive():
            raise NodeError("The hivemind.DHT is not running. Create it with start=True.")
        dht.wait_until_ready()
        # A DHT on a daemon that the user started does not say where that daemon listens.
        hosts = dht.kwargs.get("host_maddrs") or dht.get_visible_maddrs()
        identity = None
        with contextlib.suppress(Exception):  # only a key that the user keeps in a file is within our reach
            identity = Identity(Path(dht.kwargs["identity_path"]).read_bytes())
        initial_peers = list(map(str, dht.initial_peers or ()))
        super().__init__(Settings(initial_peers, list(map(str, hosts)), identity, client_mode=dht.client_mode or None))
        self._dht = dht
        self._daemon_maddr = dht.run_coroutine(HivemindDHT._get_p2p_daemon_listen_maddr)

    async def start(self, is_reachable: Callable[[], Awaitable[bool]]) -> None:
        await self._start_sockets()
        await self._attach(self._daemon_maddr)
        await is_reachable()
