"""What all strategies share: counting samples, holding a round, and ending a run."""

import abc
import dataclasses
import logging
import time
from typing import Any

from averaging.collective.cards import Card, Status
from averaging.collective.meeting import Meeting, Outcome, patience
from averaging.collective.member import POLL_SECONDS, Member, TooManyPeersError
from averaging.collective.tally import Tally
from averaging.engine.rounds.result import RoundResult
from averaging.errors import AveragingError, NoGroupError, NonFiniteError, SchemaMismatchError

logger = logging.getLogger(__name__)

MAX_TRIES = 20  # rounds in a row that fail or do not count
FLUSH_PATIENCE = 24  # times min_matchmaking_time, for a peer that neither trains nor flushes: it may be evaluating
REPORT_SECONDS = 10.0
FINAL_MIXES = 8


class Strategy(abc.ABC):
    """A strategy's settings. One object may serve several optimizers."""

    @abc.abstractmethod
    def _start(self, member: Member, timeout: float | None) -> "Running": ...


class Running(abc.ABC):
    """A strategy at work on one optimizer. Every method runs on the training thread."""

    final_rounds = 1  # that it takes to make the peers' models one
    needs_one_group = True

    def __init__(self, strategy: Strategy, member: Member, timeout: float | None) -> None:
        self.member = member
        self.replica = member.replica
        self.timeout = timeout
        self.last_round: RoundResult | None = None
        self.tally = Tally()  # what no round has taken yet
        self.is_flushing = self._compares_all = False
        self._strategy = strategy

    def settings(self) -> str:
        return repr(self._strategy)

    @abc.abstractmethod
    def before_step(self, batch: Tally, seconds: float) -> None:
        """The gradients of `batch` are ready. `seconds` is how long this peer usually takes for one."""

    @abc.abstractmethod
    def after_step(self) -> None: ...

    @abc.abstractmethod
    def before_local_step(self, batch: Tally) -> None:
        """A step under `no_sync` begins."""

    def after_local_step(self) -> None:  # noqa: B027
        """It has ended."""

    def close(self) -> None:  # noqa: B027
        """Undo any change to the optimizer."""

    @abc.abstractmethod
    def export(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def validate(self, state: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def install(self, state: dict[str, Any]) -> None:
        """Take over another peer's state, which voids the work that no round has taken."""

    def export_unsent(self) -> dict[str, Any]:
        """Return what a checkpoint needs beyond `export`."""
        return {"tally": dataclasses.asdict(self.tally)}

    def install_unsent(self, state: dict[str, Any]) -> None:
        self.tally = Tally(**state["tally"])

    def settle(self) -> None:  # noqa: B027
        """Bring a round that is under way to a point that a checkpoint can hold."""

    def _end_background_round(self, timeout: float | None) -> None:  # noqa: B027
        """Wait for a round that is under way, and apply it."""

    def _flush_round(self) -> Outcome:
        return self._round_that_counts()

    @abc.abstractmethod
    def _meet(self) -> Meeting: ...

    @abc.abstractmethod
    def _on_counted(self, outcome: Outcome) -> None: ...

    def flush(self, timeout: float | None) -> None:
        """Take part in rounds, without training, until every other peer flushes too."""
        usual_timeout = self.timeout
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        self.is_flushing = True
        is_done = False
        try:
            self.member.post(is_flushing=True, has_flushed=False)
            self._end_background_round(timeout)
            finals = repeats = mixes = 0
            while not is_done:
                self._wait_to_be_needed(deadline)
                self.timeout = usual_timeout if timeout is None else max(0.0, deadline - time.monotonic())
                outcome = self._flush_round()
                if outcome.result.is_partial:
                    mixes += all(status.is_flushing for status in self._awaited().values())
                    is_done = self._has_mixed_enough(mixes)
                    continue
                finals, repeats = (finals + 1, repeats + 1) if outcome.is_final else (0, 0)
                if self._awaited().keys() - outcome.cards.keys():
                    finals = 0
                if repeats > MAX_TRIES * self.final_rounds:
                    raise AveragingError("flush() could not get all live peers into one round. The log says why.")
                # What rounds do not average can still differ. One more round then compares it all, and repairs it.
                is_one_model = self._compares_all or len({card.remainder for card in outcome.cards.values()}) == 1
                self._compares_all = finals >= self.final_rounds
                is_done = self._compares_all and is_one_model
        finally:
            self.is_flushing = False
            self._compares_all = False
            self.timeout = usual_timeout
            self.member.post(is_flushing=False, has_flushed=is_done)

    def _has_mixed_enough(self, mixes: int) -> bool:
        if mixes >= FINAL_MIXES:
            logger.warning("The swarm is too large for one group, so flush() leaves its models close but not identical")
        return mixes >= FINAL_MIXES

    def _awaited(self) -> dict[str, Status]:
        """Return the peers that have yet to flush, apart from those that seem to have stopped for good."""
        longest = max(patience(self.member), FLUSH_PATIENCE * self.member.least_patience)
        statuses = self.member.statuses().items()
        return {peer: status for peer, (status, age) in statuses if not status.has_flushed and age < longest}

    def _wait_to_be_needed(self, deadline: float) -> None:
        report_at = time.monotonic() + REPORT_SECONDS
        while time.monotonic() < deadline:
            training = {peer: status for peer, status in self._awaited().items() if not status.is_flushing}
            if not training or any(status.is_meeting for status in training.values()):
                return
            if time.monotonic() > report_at:
                report_at = float("inf")
                logger.warning("flush() is waiting for peers that have not called it: %s", ", ".join(training))
            time.sleep(POLL_SECONDS)
        raise NoGroupError("flush() timed out, because other peers are still training. Every peer must call it.")

    def _card(self, **details: Any) -> Card:
        if self.is_flushing and not self.member.is_alone:
            details["remainder"] = self.replica.fingerprint_of_remainder()
        if self._compares_all:
            details["fingerprint"] = self.replica.fingerprint() + details.get("remainder", b"")
        return Card(
            self.member.position, self.tally.samples, self.is_flushing, seniority=self.member.seniority, **details
        )

    def _conclude(self, meeting: Meeting) -> Outcome | None:
        outcome = meeting.conclude(self._on_counted)
        if outcome and (outcome.samples or self.last_round is None or not self.is_flushing):
            self.last_round = outcome.result
            self.member.on_counted(outcome.result)
        return outcome

    def _round_that_counts(self) -> Outcome:
        """Hold rounds until one counts, and wait for them."""
        for _ in range(MAX_TRIES):
            self.member.catch_up()
            try:
                meeting = self._meet()
                if meeting.wait() and (outcome := self._conclude(meeting)):
                    return outcome
            except (NoGroupError, NonFiniteError):
                raise
            except AveragingError as error:
                if not self.member.is_alive() or self.timeout is not None:
                    raise
                logger.warning("%s", error)
        raise AveragingError(f"None of {MAX_TRIES} rounds in a row counted. The log gives the reasons.")

    def _tolerate(self, error: AveragingError) -> None:
        """Let training go on after a failed round, unless no later round could work."""
        if isinstance(error, SchemaMismatchError | NonFiniteError | TooManyPeersError) or not self.member.is_alive():
            raise error
        logger.warning("A round failed, and this peer keeps its work for the next one: %s", error)


def counts_in(state: dict[str, Any], *names: str) -> None:
    if not all(type(state.get(name)) is int and abs(state[name]) < 1 << 40 for name in names):
        raise ValueError("the state of its strategy is malformed")
