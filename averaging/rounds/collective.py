"""One attempt's all-reduce: each chunk goes to its reducer, and the mean comes back to everyone."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from averaging.background import compute
from averaging.protocol.round import events, manifest
from averaging.protocol.round.bans import Blame
from averaging.protocol.round.division import AttemptError, Division
from averaging.protocol.round.gathering import Closed, Reducer
from averaging.protocol.round.roll import Roll, as_bits, in_bits
from averaging.protocol.round.sending import Listing, Sender
from averaging.protocol.wire.messages import AveragingMode, Contribution, Mean, Message
from averaging.rounds.aggregators import Aggregator, NonFiniteContributionError
from averaging.rounds.audit.transcript import Transcript
from averaging.rounds.coder import Coder
from averaging.rounds.overheard import Overheard
from averaging.timeouts import LOOK_SECONDS, SUSPICION_SECONDS

BATCH_BYTES = 2 << 20  # encoded or reduced before any of it is sent
BUSY_BYTES = 32 << 10  # that wait to leave on a link which has enough to do

Parts = Sequence[memoryview]
Chunked = tuple[int, Contribution | Mean, memoryview]  # with its sender's seat
Mail = Chunked | Roll


class Links(Protocol):
    def send(self, peer: str, message: Message, data: Parts = ()) -> None: ...

    def backlog(self, peer: str) -> int:
        """Return the bytes of tensors that wait to leave for it."""

    def withdraw(self, peer: str, round_id: bytes) -> None:
        """Drop the contributions that wait to leave for it."""

    def hurry(self, peer: str) -> None:
        """Its uplink is full, so send to it without waiting for its acknowledgements."""


class Workshop(NamedTuple):
    """What turns an attempt's tensors into bytes, and its bytes into means."""

    division: Division
    coder: Coder
    aggregator: Aggregator
    transcript: Transcript
    overheard: Overheard | None = None


class Collective:
    """It carries out what a `Sender` and a `Reducer` decide."""

    def __init__(
        self, me: str, workshop: Workshop, lead_seconds: float, links: Links, tell: Callable[[events.Event], None]
    ) -> None:
        self.roll = Roll()  # as far as the mail has been read
        self._division, self._coder, self._aggregator, self._transcript, self._overheard = workshop
        self._plan = plan = self._division.plan
        self._chunks = self._coder.layout.chunks
        self._links = links
        self._tell = tell
        self._seat_id = plan.seat_ids[me]
        self._is_trainer = plan.seats[self._seat_id].offer.mode is not AveragingMode.AUX
        least_seconds = self._coder.layout.least_seconds
        lead = lead_seconds / least_seconds if least_seconds else 1.0
        self.sender = Sender(
            self._seat_id, self._division, lead, lambda each: links.backlog(plan.peers[each]) > BUSY_BYTES
        )
        self._reducer: Reducer[Parts] = Reducer(self._seat_id, self._division, time.monotonic())
        self._batch = max(1, BATCH_BYTES // self._coder.layout.chunk_bytes)
        self._cut_off_by: set[int] = set()
        self._hurried: set[int] = set()
        self._looked = 0.0, False  # when, and whether the others' links were idle
        self._is_settled = False  # and no amendment has come since
        self._inbox: list[Mail] = []
        self._has_mail = asyncio.Event()

    def on_mail(self, mail: Mail) -> None:
        self._is_settled &= not (isinstance(mail, Roll) and mail.dropped != self.roll.dropped)
        if isinstance(mail, Roll) or not self._is_settled:
            self._inbox.append(mail)
            self._has_mail.set()

    async def settle(self, stall_seconds: float) -> bytes:
        """Return the digest of the result, which is empty on an auxiliary peer. Call it again if seats are dropped."""
        last_progress = time.monotonic()
        while self._inbox or not self.sender.is_done:
            has_sent = await self._contribute()
            means = self._sort_mail()
            closed = self._reducer.close(self._batch)
            if has_sent or means or closed:
                await self._process(means, closed)
                last_progress = time.monotonic()
            elif not (self.sender.is_done or await self._contribute()):
                await self._wait_for_mail(last_progress, stall_seconds)
        self._is_settled = True
        listings, hashes = self.sender.listings, self._coder.hashes
        return manifest.digest_of(self._division, self.roll.dropped, listings, hashes) if self._is_trainer else b""

    async def _wait_for_mail(self, since: float, stall_seconds: float) -> None:
        suspect = None
        while True:
            began = time.monotonic()
            is_looking = self._reducer.could_cut_off
            is_held_up = is_looking and self._are_the_others_idle(began)
            alarm = since + (
                stall_seconds if began >= since + SUSPICION_SECONDS else min(SUSPICION_SECONDS, stall_seconds)
            )
            has_mail = await self._has_mail_by(
                min(alarm, began + LOOK_SECONDS) if is_looking or self.sender.has_thin_lane else alarm
            )
            now = time.monotonic()
            if is_held_up:  # a longer pause was this process's own
                self._reducer.on_held_up(min(now - began, 2 * LOOK_SECONDS))
            if now >= since + stall_seconds and not has_mail:
                reason = f"{self._plan.peers[self._seat_id]} could finish no chunk for {stall_seconds:.3g} s"
                raise AttemptError(reason, self._awaited())
            if has_mail or self.sender.has_thin_lane or (is_looking and not self._reducer.lacking):
                break
            if now >= since + SUSPICION_SECONDS and not suspect and (suspect := self._awaited()) and suspect.is_certain:
                self._tell(events.Stalled(self._plan.round_id, suspect))
        if suspect:
            self._tell(events.Stalled(self._plan.round_id, None))

    def _are_the_others_idle(self, now: float) -> bool:
        """Otherwise it is this peer's own uplink that sets the pace."""
        if now >= self._looked[0] + LOOK_SECONDS:
            self._looked = (
                now,
                2 * sum(not self._links.backlog(peer) for peer in self._plan.peers) > len(self._plan.peers),
            )
        return self._looked[1]

    async def _has_mail_by(self, deadline: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._has_mail.wait()
        return self._has_mail.is_set()

    def _awaited(self) -> Blame | None:
        """A sender may itself be waiting for another reducer, so only a lone absentee is suspect."""
        behind = list(self._reducer.lacking or self.sender.awaited())
        return Blame(self._plan.peers[behind[0]], bool(self._reducer.lacking)) if len(behind) == 1 else None

    async def _contribute(self) -> bool:
        """Send the next few chunks that the windows allow, and return whether there were any."""
        if not (due := self.sender.due(self._batch)):
            return False
        to_encode = sum(self._chunks[index].nbytes for index, _ in due if self._coder.needs_work(index))
        parts = await compute(lambda: [self._coder.contribution(index) for index, _ in due], to_encode)
        for (index, reducer), values in zip(due, parts, strict=True):
            self._transcript.on_contributed(index, values)
            if reducer == self._seat_id:
                self._reducer.on_contribution(reducer, index, values, time.monotonic())
            else:
                message = Contribution(self._plan.round_id, index, as_bits(self.roll.dropped))
                self._links.send(self._plan.peers[reducer], message, values)
        return True

    def _sort_mail(self) -> dict[int, tuple[Listing, memoryview]]:
        """File the contributions that have arrived, and return the means."""
        inbox, self._inbox = self._inbox, []
        self._has_mail.clear()
        means = {}
        for mail in inbox:
            if isinstance(mail, Roll):
                self._on_roll(mail)
                continue
            seat_id, message, payload = mail
            index = message.chunk
            is_bare = isinstance(message, Mean) and not self._plan.gets_means(self._seat_id)
            if index >= len(self._chunks) or len(payload) != (0 if is_bare else self._chunks[index].wire_bytes):
                raise self._division.caught(seat_id, "sent a chunk that does not fit the plan")
            if isinstance(message, Contribution):
                self._reducer.on_contribution(seat_id, index, [payload], time.monotonic())
                continue
            listing = Listing(seat_id, in_bits(message.missing), message.clipped)
            if self.sender.on_mean(index, listing):
                means[index] = listing, payload
            if self._seat_id in listing.missing:
                self._on_cut_off(seat_id)
        return means

    def _on_roll(self, roll: Roll) -> None:
        self.roll = roll
        self.sender.on_roll(roll)
        if lacking := self._reducer.on_roll(roll):
            self._tell(events.Lacking(self._plan.round_id, lacking))

    def _on_cut_off(self, reducer: int) -> None:
        """What waits in the link would come too late."""
        if reducer not in self._cut_off_by and self._seat_id not in self._division.thin:
            self._cut_off_by.add(reducer)
            self._links.withdraw(self._plan.peers[reducer], self._plan.round_id)
            self.sender.on_withdrawn(reducer)

    async def _process(self, means: dict[int, tuple[Listing, memoryview]], closed: list[Closed[Parts]]) -> None:
        work = functools.partial(self._store_and_reduce, means, closed)
        nbytes = sum(self._chunks[index].nbytes for index in [*means, *(each.chunk for each in closed)])
        for index, (listing, mean) in (await compute(work, nbytes)).items():
            self.sender.on_mean(index, listing)
            self._hurry(listing.missing)
            message = Mean(
                self._plan.round_id, index, listing.clipped, as_bits(listing.missing), as_bits(self.roll.dropped)
            )
            for seat_id, seat in enumerate(self._plan.seats):
                if seat_id != self._seat_id and seat_id not in self.roll.out:
                    self._links.send(seat.peer, message, [mean] if self._plan.gets_means(seat_id) else ())

    def _hurry(self, seat_ids: frozenset[int]) -> None:
        for seat in (self._plan.seats[each] for each in seat_ids - self._hurried):
            if not seat.offer.max_rate:  # a cap works by acknowledging late
                self._links.hurry(seat.peer)
        self._hurried |= seat_ids

    def _store_and_reduce(
        self, means: dict[int, tuple[Listing, memoryview]], closed: list[Closed[Parts]]
    ) -> dict[int, tuple[Listing, memoryview]]:
        for index, (listing, mean) in means.items():
            if self._overheard and mean:
                self._overheard.on_mean(index, mean)
            if self._is_trainer:
                if not self._coder.store(index, mean, listing.missing):
                    raise self._division.caught(listing.reducer, "sent a mean that is not finite")
                self._transcript.on_mean(index, mean, {})
        return {each.chunk: self._reduce(each) for each in closed}

    def _reduce(self, closed: Closed[Parts]) -> tuple[Listing, memoryview]:
        index, contributions, missing = closed
        clipped: list[int] = []

        def fill(out: torch.Tensor) -> None:
            clipped.extend(self._aggregator.aggregate(self._chunks[index].without(missing), contributions, out))

        try:
            mean = self._coder.mean(index, fill, missing)
        except NonFiniteContributionError as error:
            raise self._division.caught(error.seat_id, "sent values that are not finite") from None
        self._transcript.on_mean(index, mean, contributions)
        if self._overheard:
            self._overheard.on_mean(index, mean)
        # The round may be applied here, which changes the buffer, while this still waits for a slow member.
        may_be_late = self._division.allows_gaps and self._is_trainer and self._plan.trainers > 2
        return Listing(self._seat_id, missing, tuple(clipped)), memoryview(bytes(mean)) if may_be_late else mean
