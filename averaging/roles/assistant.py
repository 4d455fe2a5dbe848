"""A peer with no model that reduces for a run, and relays between its members that cannot reach each other."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import time

from msgspec.structs import replace

from averaging.codecs.base import Codec
from averaging.codecs.sparse import codec_described_as
from averaging.errors import AveragingError
from averaging.limits import MAX_DEBTS_IN_MEMORY, MAX_REASON
from averaging.protocol.round.events import Begin
from averaging.protocol.round.topology import ANY_SIZE
from averaging.protocol.wire.assist_messages import AskSpec, RoundSpec
from averaging.protocol.wire.messages import SETTING, AveragingMode, Decline, MatchMessage, Offer
from averaging.roles.homes import Homes
from averaging.roles.notary import Notary
from averaging.roles.shadow import Shadow
from averaging.rounds.aggregators import aggregator_named
from averaging.rounds.attempt import RoundSettings, Work
from averaging.rounds.compression import Compression
from averaging.rounds.driver import Driver
from averaging.rounds.records import record_of
from averaging.rounds.specs import slots_from
from averaging.services import Service
from averaging.tensors import on_disk
from averaging.tensors.buffers import BufferPool
from averaging.tensors.slots import Kind, Slot, digest_of, pack_flags
from averaging.tensors.snapshot import Snapshot
from averaging.timeouts import ASSIST_RETRY_SECONDS, SPEC_SECONDS
from peers.roles import Role
from peers.text import printable

logger = logging.getLogger(__name__)


class Assistant(Service):
    """It comes after its driver in the list of services, so that it wakes to what the driver has just heard."""

    hears = RoundSpec | MatchMessage

    def __init__(self, driver: Driver, notary: Notary, homes: Homes, shadow: Shadow | None) -> None:
        super().__init__(driver.roster)
        self._driver = driver
        self._notary = notary
        self._homes = homes
        self._shadow = shadow
        self._news = asyncio.Event()
        self._asked: tuple[str, asyncio.Future[RoundSpec]] | None = None
        self._prepared = b""  # the digest of the tensors that `_compression` is for
        self._compression: Compression | None = None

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
                if digest and isinstance(error, ValueError):
                    self._decline(digest, printable(error))
                current = None
                await asyncio.sleep(ASSIST_RETRY_SECONDS)

    def on_message(self, peer: str, message: RoundSpec | MatchMessage, data: memoryview) -> None:
        if not isinstance(message, RoundSpec):
            self._news.set()
        elif self._asked and self._asked[0] == peer and not self._asked[1].done():
            self._asked[1].set_result(message)

    def _decline(self, digest: bytes, reason: str) -> None:
        for peer in self._driver.participant.demand().get(digest, ()):
            self.send(peer, Decline(digest, reason[:MAX_REASON]))

    def _most_wanted(self, current: bytes | None) -> bytes | None:
        demand = self._driver.participant.demand()
        return max([current, *demand], key=lambda digest: len(demand.get(digest or b"", ())) if digest else -1)

    async def _fetch_spec(self, digest: bytes) -> RoundSpec:
        peer, answer = self._asked = secrets.choice(self._driver.participant.demand()[digest]), asyncio.Future()
        self.send(peer, AskSpec(digest))
        async with asyncio.timeout(SPEC_SECONDS):
            while not answer.done():
                if peer not in self._driver.participant.demand().get(digest, ()):
                    raise TimeoutError
                await asyncio.wait([answer], timeout=ASSIST_RETRY_SECONDS)
        return answer.result()

    def _prepare(self, digest: bytes, spec: RoundSpec) -> tuple[Begin, Snapshot]:
        if digest_of(spec.schema) != digest:
            raise ValueError("a member described other tensors than it announced")
        slots = slots_from(spec.tensors)
        codec = codec_described_as(spec.codec)
        if spec.codec and not codec:
            raise ValueError(f"the members use a codec of their own, {spec.codec}, and an assistant has no such code")
        if digest != self._prepared:  # otherwise it keeps its debts
            self._prepared, self._compression = digest, _compression_for(codec, slots) if codec else None
        compression = self._compression
        self._driver.settings = RoundSettings(ANY_SIZE, compression, aggregator_named(spec.aggregator), spec.audits)
        offer = Offer(AveragingMode.AUX, 0.0, active=pack_flags([False] * len(slots)), is_assistant=True)
        return Begin(offer, ANY_SIZE, spec.schema, digest, divide=self._homes.divide), Snapshot(
            slots, BufferPool(), has_values=False
        )

    async def _take_part(self, request: Begin, snapshot: Snapshot) -> None:
        """Hold one round, unless the members turn to other tensors first."""
        if self._shadow and self._shadow.wants_rounds and any(slot.kind is Kind.CHANGE for slot in snapshot.slots):
            request = dataclasses.replace(request, offer=replace(request.offer, wants_means=True))
        step = asyncio.create_task(self._driver.run(request, Work(snapshot, BufferPool()), time.monotonic()))
        step.add_done_callback(lambda _: self._news.set())
        try:
            while not step.done():
                await self._wait_for_news()
                if (
                    self._driver.participant.is_searching
                    and self._most_wanted(request.schema_digest) != request.schema_digest
                ):
                    return
        finally:
            step.cancel()
            await asyncio.wait([step])
            if not step.cancelled():
                attempt, result = step.result()
                self._homes.on_round(attempt.plan, attempt.layout.wire_bytes, time.monotonic() - attempt.began)
                self._notary.on_committed(
                    record := record_of(attempt.plan, result), len(self.roster.peers(Role.MEMBER))
                )
                if self._shadow and record.claims and (changes := attempt.overheard()) is not None:
                    names = [name for name, _ in request.schema if not name.startswith(SETTING)]
                    self._shadow.on_round(record, {name: changes[i] for i, name in enumerate(names) if i in changes})

    async def _wait_for_news(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._news.wait()
        self._news.clear()


def _compression_for(codec: Codec, slots: list[Slot]) -> Compression:
    # A round's new debts wait beside the old ones until it commits.
    needed = 2 * sum(slot.nbytes for slot in slots if not slot.is_spare)
    if needed <= MAX_DEBTS_IN_MEMORY:
        return Compression(codec)
    if needed > on_disk.free_bytes():
        raise ValueError(
            f"it needs {needed / 1e9:.1f} GB free in its cache folder, for what {codec.name} rounds away. "
            "Make room there, or set XDG_CACHE_HOME"
        )
    return Compression(codec, has_debts_on_disk=True)
