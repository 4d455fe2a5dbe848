"""What a node runs on the event loop: the overlay, the gRPC listener and a roster for each run."""

import asyncio
import atexit
import contextlib
import logging
import os
from typing import Annotated

import msgspec

from peers import addresses, grpc_link, loop
from peers.errors import NodeError, duplicate_identity
from peers.hints import MAX_ADDRESSES
from peers.libp2p import Overlay
from peers.roster import PUBLISH_SECONDS, Roster

logger = logging.getLogger(__name__)

STOP_SECONDS = 15.0

_running: dict["Host", int] = {}  # with the process that owns each, for a forked child must leave them alone


class _Claim(msgspec.Struct):
    """Where the holder of an identity can be asked whether it is still running."""

    hosts: Annotated[list[Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f.:]{2,45}\Z")]], msgspec.Meta(max_length=8)]
    card: grpc_link.Invitation


class Host:
    def __init__(self, overlay: Overlay, *, direct: bool = True, has_lasting_identity: bool = False) -> None:
        self.overlay = overlay
        self.failure: NodeError | None = None
        self._direct, self._has_lasting_identity = direct and not grpc_link.obstacle(), has_lasting_identity
        self._listener: grpc_link.Listener | None = None
        self._rosters: dict[str, Roster] = {}
        self._tasks = loop.Tasks()
        if direct and not self._direct:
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

    def roster(self, run: str, *, listens: bool) -> Roster:
        """Return a roster for `run`, not yet open."""
        if self.failure:
            raise self.failure
        self._rosters = {name: roster for name, roster in self._rosters.items() if not roster.closed}
        if run in self._rosters:
            raise ValueError(f"This node is already in the run {run!r}. Give each averager of a run its own node.")
        self._rosters[run] = Roster(self.overlay, self._listener, run, listens=listens, direct=self._direct)
        return self._rosters[run]

    async def _start(self) -> None:
        await self.overlay.start()
        if self._direct and not self.overlay.client_mode:
            self._listener = grpc_link.Listener(_hosts_in(self.overlay.host_maddrs))
            await self._listener.start()
        if self._has_lasting_identity and self._direct:
            await self._refuse_duplicate_identity()
            await self._claim_identity()
        self._tasks.spawn(self._watch_daemon())
        self._tasks.spawn(self._stay_in_the_dht())

    async def _stop(self) -> None:
        await self._tasks.cancel()
        await self._fail(NodeError("The node was shut down."))
        try:
            if self._listener is not None:
                await self._listener.stop()
        finally:
            await self.overlay.stop()

    async def _watch_daemon(self) -> None:
        await self.overlay.wait_for_daemon_exit()
        await self._fail(NodeError("The node's libp2p daemon has died. Create a new node and a new averager."))

    async def _fail(self, error: NodeError) -> None:
        self.failure = self.failure or error
        rosters = [roster for roster in self._rosters.values() if not roster.closed]
        for roster in rosters:
            if roster.member is not None:
                roster.member.on_node_failure(self.failure)
        await asyncio.gather(*(roster.close() for roster in rosters))

    async def _stay_in_the_dht(self) -> None:
        while self.failure is None:
            await asyncio.sleep(PUBLISH_SECONDS)
            await self.overlay.rejoin()
            if self._has_lasting_identity:
                await self._claim_identity()

    @property
    def _identity_key(self) -> str:
        return f"peermean-identity/{self.overlay.peer_id}"

    async def _claim_identity(self) -> None:
        if self._listener is not None and self._listener.card is not None:
            with contextlib.suppress(OSError, EOFError):  # the next try may work
                hosts = _hosts_in([str(address) for address in await self.overlay.visible_maddrs()])
                claim = _Claim(hosts[:MAX_ADDRESSES], self._listener.card)
                await self.overlay.publish(self._identity_key, msgspec.msgpack.encode(claim))

    async def _refuse_duplicate_identity(self) -> None:
        """libp2p cannot dial its own id, so we knock on the gRPC port of the identity's last holder."""
        try:
            record = (await self.overlay.fetch(self._identity_key))[str(self.overlay.peer_id)]
            claim = msgspec.msgpack.decode(record.value, type=_Claim)
        except Exception:  # no claim, or one that nobody running made
            return
        if any(await asyncio.gather(*(grpc_link.answers(host, claim.card) for host in claim.hosts))):
            raise duplicate_identity(self.overlay.peer_id)


def _hosts_in(maddrs: list[str]) -> list[str]:
    return list(
        dict.fromkeys(host for address in maddrs if address[:3] == "/ip" and (host := addresses.host_of(address)))
    )


@atexit.register
def _stop_all() -> None:
    for host in list(_running):
        host.stop()
