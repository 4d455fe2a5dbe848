"""One round of an attached peer, from its start until it is known whether it counts."""

import concurrent.futures
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from averaging.collective import cards
from averaging.collective.cards import Card
from averaging.collective.member import Member
from averaging.collective.tally import Tally
from averaging.engine.futures import StepFuture
from averaging.engine.rounds.result import RoundResult
from averaging.errors import AveragingError
from averaging.protocol.messages import Offer, Plan, Seat
from averaging.tensors import trees

logger = logging.getLogger(__name__)

# A peer with no samples takes part with this weight, so that a round in which nobody has any still shows the cards.
TOKEN_WEIGHT = 1e-300
MAX_PATIENCE_SECONDS = 300.0
POLL_SECONDS = 0.1


@dataclass
class Outcome:
    result: RoundResult
    cards: dict[str, Card]

    @property
    def samples(self) -> float:
        return min(sum(self.result.weights.values()), 1e308)

    @property
    def is_final(self) -> bool:
        return all(card.is_flushing for card in self.cards.values())


def patience(member: Member) -> float:
    """Wait for a straggler twice as long as the slowest peer usually trains between rounds."""
    periods = [member.period, *(status.period for status, _ in member.statuses().values())]
    return max(member.least_patience, min(MAX_PATIENCE_SECONDS, 2 * max(periods)))


class Meeting:
    def __init__(self, member: Member, card: Card, tally: Tally, timeout: float | None) -> None:
        """Take the snapshot and start the round. A peer that is alone needs none."""
        self.had_drift = False
        self._member = member
        self._card = card
        self._tally = tally
        self._future: StepFuture | None = None
        self._least_group = member.least_group()
        if not member.is_alone:
            self._future = member.start_round(
                self._least_group,
                msgspec.msgpack.encode(card),
                card.weight or TOKEN_WEIGHT,
                scheduled_time=time.time() + patience(member),
                timeout=timeout,
                metrics=tally.metrics,
            )
        elif member.seniority < 2:
            member.check_tensors()

    def is_done(self) -> bool:
        return self._future is None or self._future.done()

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether the round has ended. It is cancelled if time runs out, or if a smaller group will now do."""
        future = self._future
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if future is None:
            return True
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                if time.monotonic() > deadline or self._member.least_group() < self._least_group:
                    break
        finally:
            was_cancelled = future.cancel()
        return not was_cancelled

    def conclude(self, on_counted: Callable[[Outcome], None]) -> Outcome | None:
        """Wait for the round and apply it. If the members were not in step, nobody does, and the laggards catch up.

        `on_counted` runs under the lock that keeps a joiner from copying half of the change.
        """
        member = self._member
        try:
            outcome = self._judge(self._future.peek()) if self._future else self._alone()
            if outcome:
                with member.lock:
                    if self._future:
                        self._future.result()
                    if outcome.samples:
                        start = max(card.position for card in outcome.cards.values())
                        result = outcome.result
                        digest = start.id if result.is_partial else bytes.fromhex(result.digest)[:16]
                        member.advance(outcome.samples, digest, start if self._future else None)
                    member.has_met_others |= len(outcome.cards) > 1
                    member.has_shared_a_round |= len(outcome.cards) > 1
                    on_counted(outcome)
                    member.safepoints.touch()
            return outcome
        finally:
            member.post(samples=0.0)

    def _judge(self, result: RoundResult) -> Outcome | None:
        member = self._member
        shown = {str(peer): card for peer, gather in result.items() if (card := cards.read(gather, Card))}
        if len(shown) < len(result):
            member.discard_results()
            raise AveragingError("A member of the round is not an attached optimizer, so the round did not count.")
        if not member.can_use(result):
            member.discard_results()
            logger.warning("The run has a peer too many for one group, so the round did not count")
            return None
        in_step = cards.in_step(shown, set(map(str, result.excluded)))
        if len(in_step) < len(shown):
            member.discard_results()
            self.had_drift = len({card.position for card in shown.values()}) == 1
            if str(member.peer_id) not in in_step:
                cause = "have drifted from" if self.had_drift else "are behind"
                logger.warning("This peer's weights %s the swarm's, so it loads the swarm's state", cause)
                member.catch_up(in_step)
            return None
        for peer in result:
            result[peer] = None
            most = result.weights[peer] if peer in result.excluded or peer in result.clipped else math.inf
            result.weights[peer] = min(most, shown[str(peer)].weight)
        return Outcome(result, shown)

    def _alone(self) -> Outcome:
        me = str(self._member.peer_id)
        metrics = tuple(self._tally.metrics.items())
        offer = Offer(weight=self._card.weight, gather=trees.pack(None), metrics=metrics)
        result = RoundResult(Plan(bytes(16), (Seat(me, bytes(16), offer, 1.0),)))
        self._member.telemetry.note_round(os.urandom(16), result)
        return Outcome(result, {me: self._card})
