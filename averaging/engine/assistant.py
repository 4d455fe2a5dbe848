"""A peer with no model that reduces for a run, and relays between its members that cannot reach each other."""

import asyncio
import contextlib
import logging
import random
import time
from typing import Self

from averaging import arguments
from averaging.codecs.builtin import CODECS
from averaging.engine.membership import Membership
from averaging.engine.rounds.compression import Compression
from averaging.engine.rounds.driver import RoundSettings
from averaging.engine.rounds.specs import slots_from
from averaging.errors import AveragingError
from averaging.protocol import wire
from averaging.protocol.assist_messages import AskSpec, RoundSpec
from averaging.protocol.events import Begin
from averaging.protocol.messages import AveragingMode, MatchMessage, Offer
from averaging.tensors.buffers import BufferPool
from averaging.tensors.slots import digest_of, pack_flags
from averaging.tensors.snapshot import Snapshot
from averaging.timeouts import ASSIST_RETRY_SECONDS, SPEC_SECONDS
from peers import loop
from peers.access import AccessKey, key_for
from peers.errors import NodeError
from peers.node import Node, running_host
from peers.roles import Profile, Role
from peers.roster import Roster
from peers.text import printable
from peers.timeouts import STOP_SECONDS

logger = logging.getLogger(__name__)


class Assistant:
    def __init__(self, node: Node, run: str, access_key: AccessKey = None) -> None:
        if node.client_mode:
            raise NodeError(
                "An assisting node must accept connections, and a peer could not dial this one back. "
                "Listen with --host 0.0.0.0, and open the port in the firewall."
            )
        run = arguments.run_name(run, "The run's name")
        host = running_host(node)
        key = key_for(run, access_key)

        async def start() -> _Assisting:
            membership = _Assisting(host.roster(run, Profile(Role.ASSISTANT), key))
            await membership.roster.open(membership)
            membership.tasks.spawn(membership.serve())
            return membership

        self._membership = loop.run(start())

    def shutdown(self) -> None:
        loop.run(self._membership.close(), STOP_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


class _Assisting(Membership):
    def __init__(self, roster: Roster) -> None:
        super().__init__(roster)
        self.tasks = loop.Tasks()
        self._news = asyncio.Event()
        self._asked: tuple[str, asyncio.Future[RoundSpec]] | None = None

    async def close(self) -> None:
        await self.tasks.cancel()
        await super().close()

    async def serve(self) -> None:
        current: tuple[Begin, Snapshot] | None = None
        while not self.roster.closed:
            digest = self._most_wanted(current[0].schema_digest if current else None)
            try:
                if digest is None:
                    await self._wait_for_news()
                elif current is None or digest != current[0].schema_digest:
                    current = self._prepare(digest, await self._fetch_spec(digest))
                else:
                    await self._take_part(*current)
            except (AveragingError, ValueError, TimeoutError) as error:
                level = logging.INFO if isinstance(error, TimeoutError) else logging.WARNING
                logger.log(level, "Could not assist: %s", printable(error) or "no member described its tensors")
                current = None
                await asyncio.sleep(ASSIST_RETRY_SECONDS)

    def _dispatch(self, peer: str, message: wire.AnyMessage, data: memoryview) -> None:
        if isinstance(message, RoundSpec) and self._asked and self._asked[0] == peer and not self._asked[1].done():
            self._asked[1].set_result(message)
        elif not isinstance(message, AskSpec):
            super()._dispatch(peer, message, data)
        if isinstance(message, MatchMessage):
            self._news.set()

    def _most_wanted(self, current: bytes | None) -> bytes | None:
        demand = self.driver.demand()
        return max([current, *demand], key=lambda digest: len(demand.get(digest or b"", ())) if digest else -1)

    async def _fetch_spec(self, digest: bytes) -> RoundSpec:
        peer, answer = self._asked = random.SystemRandom().choice(self.driver.demand()[digest]), asyncio.Future()
        self.roster.send(peer, [wire.encode(AskSpec(digest))])
        async with asyncio.timeout(SPEC_SECONDS):
            while not answer.done():
                if peer not in self.driver.demand().get(digest, ()):
                    raise TimeoutError
                await asyncio.wait([answer], timeout=ASSIST_RETRY_SECONDS)
        return answer.result()

    def _prepare(self, digest: bytes, spec: RoundSpec) -> tuple[Begin, Snapshot]:
        if digest_of(spec.schema) != digest:
            raise ValueError("a member described other tensors than it announced")
        slots = slots_from(spec.tensors)
        if spec.codec and spec.codec not in CODECS:
            raise ValueError(f"the members use a codec of their own, {spec.codec}, and an assistant has no such code")
        compression = Compression(CODECS[spec.codec]) if spec.codec else None
        self.driver.settings = RoundSettings(compression=compression, clips=spec.clips, group_sizes=spec.sizes)
        offer = Offer(AveragingMode.AUX, 0.0, active=pack_flags([False] * len(slots)), is_assistant=True)
        return Begin(offer, spec.schema, digest, min_size=1), Snapshot(slots, BufferPool(), has_values=False)

    async def _take_part(self, request: Begin, snapshot: Snapshot) -> None:
        """Hold one round, unless the members turn to other tensors first."""
        step = asyncio.create_task(self.driver.run(request, snapshot, time.monotonic()))
        step.add_done_callback(lambda _: self._news.set())
        try:
            while not step.done():
                await self._wait_for_news()
                if self.driver.is_searching and self._most_wanted(request.schema_digest) != request.schema_digest:
                    return
        finally:
            step.cancel()
            await asyncio.wait([step])
            if not step.cancelled():
                step.result()

    async def _wait_for_news(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._news.wait()
        self._news.clear()
