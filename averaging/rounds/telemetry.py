"""What a peer has done lately, kept for observers. Any thread may write to it."""

import collections
import math
import os
import time

import msgspec

from averaging.limits import MAX_DEPARTURES, MAX_NOTE_REASON, MAX_NOTES
from averaging.protocol.wire.messages import AveragingMode, Plan
from averaging.protocol.wire.report_messages import Gone, Note, Report, Seated
from averaging.rounds import roll_call
from averaging.rounds.result import RoundResult
from averaging.timeouts import COUNT_SECONDS, RATE_SECONDS, WAITING_SECONDS

LARGEST = 1e18


class Telemetry:
    def __init__(self) -> None:
        self.link_rate: float | None = None
        self._gone: collections.deque[tuple[float, str, str]] = collections.deque(maxlen=MAX_DEPARTURES)
        self._rounds = self._failures = 0
        self._good: collections.deque[tuple[float, Note]] = collections.deque(maxlen=MAX_NOTES // 2)
        self._bad: collections.deque[tuple[float, Note]] = collections.deque(maxlen=MAX_NOTES // 2)
        self._members: tuple[Seated, ...] = ()
        self._total = 0.0
        self._pace: float | None = None
        self._trained = 0.0
        self._waited = 0.0
        self._totals: collections.deque[tuple[float, float]] = collections.deque(
            maxlen=int(RATE_SECONDS / COUNT_SECONDS)
        )

    def count_samples(self, samples: float) -> None:
        self._total += min(samples, LARGEST)
        if not self._totals or time.monotonic() - self._totals[-1][0] >= COUNT_SECONDS:
            self._totals.append((time.monotonic(), self._total))

    def count_time(self, pace: float, trained: float, waited: float) -> None:
        """`pace` is the usual seconds of training for a step. The others are those of the last one."""
        fading = math.exp(-(trained + waited) / WAITING_SECONDS)
        self._pace = pace
        self._trained = self._trained * fading + trained
        self._waited = self._waited * fading + waited

    def note_departure(self, peer: str, reason: str) -> None:
        self._gone.append((time.monotonic(), peer, reason[:MAX_NOTE_REASON]))

    def note_round(self, plan: Plan, result: RoundResult) -> None:
        loss = result.metrics.get("loss", math.nan)
        claims = [seat.offer.claim for seat in plan.seats if seat.offer.claim]
        has_samples = any(result.weights.values())
        step = max((each.steps if has_samples else each.position.steps for each in claims), default=None)
        has_bad_loss = not all(math.isfinite(dict(seat.offer.metrics).get("loss", 0.0)) for seat in plan.seats)
        has_bad_loss |= any(each.has_bad_loss for each in claims)
        shown = loss if abs(loss) <= 1e300 else None
        note = Note(plan.round_id, 0.0, result.seconds, len(result), shown, "", step, has_bad_loss)
        self._good.append((time.monotonic(), note))
        self._rounds += 1
        if has_samples:
            self._members = roll_call.members_of(plan, result, self._members)

    def note_failure(self, round_id: bytes | None, reason: str) -> None:
        self._bad.append(
            (time.monotonic(), Note(round_id or os.urandom(16), 0.0, 0.0, 0, None, reason[:MAX_NOTE_REASON]))
        )
        self._failures += 1

    def report(self) -> Report:
        """Return what the rounds show. The role adds the rest."""
        now = time.monotonic()
        notes = tuple(
            msgspec.structs.replace(note, age=now - when) for when, note in [*self._good.copy(), *self._bad.copy()]
        )
        waiting = self._waited / (self._waited + self._trained) if self._trained else None
        return Report(
            AveragingMode.AUX,
            None,
            self._samples_per_second(now),
            self.link_rate,
            self._rounds,
            self._failures,
            notes,
            pace=self._pace,
            waiting=waiting,
            gone=tuple(Gone(peer, now - when, reason) for when, peer, reason in self._gone.copy()),
            members=self._members,
        )

    def _samples_per_second(self, now: float) -> float | None:
        totals = list(self._totals.copy())
        if len(totals) < 2:
            return None
        (began, before) = next((each for each in totals[:-1] if now - each[0] < RATE_SECONDS), totals[-2])
        (ended, after) = totals[-1]
        overdue = max(0.0, now - ended - (ended - totals[-2][0]))  # so that the rate falls when a peer stops
        return min(LARGEST, (after - before) / (ended - began + overdue))
