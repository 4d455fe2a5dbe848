"""One attached peer's place in its run: whether it is behind, and when it joins, loads, holds a round or sits out.

News comes in through the `on_` methods at any time. What the trainer wants is a procedure: a generator that yields
actions, and that the trainer resumes once it has done each. There is no I/O and no clock here, so the simulator runs
the same code as a real peer.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from averaging.errors import (
    AveragingError,
    DismissedError,
    NoGroupError,
    NonFiniteError,
    SchemaMismatchError,
    TooManyPeersError,
)
from averaging.limits import MAX_FAILED_ROUNDS, MAX_MEMBERS, MAX_SKIPPED_STEPS, STATUSES_A_SECOND
from averaging.protocol.run import actions
from averaging.protocol.run.actions import Procedure
from averaging.protocol.run.catch_up import CatchUp
from averaging.protocol.run.orders import NO_ORDER, Order
from averaging.protocol.run.positions import Claim, RoundRecord, Status
from averaging.protocol.run.progress import Progress, Rules
from averaging.protocol.run.statuses import Statuses
from averaging.protocol.wire.fields import NEVER
from averaging.timeouts import (
    FIRST_STATUS_SECONDS,
    FLUSH_STRAGGLER_WAITS,
    STATUS_SECONDS,
)


@dataclass
class _Round:
    min_size: int
    is_awaited: bool
    end: RoundRecord | AveragingError | None = None
    is_over: bool = False  # with no `end`, it was cancelled


class History:
    def __init__(self, rules: Rules, progress: Progress, now: float) -> None:
        self.rules = rules
        self.progress = progress
        self.now = now  # the trainer sets it before it resumes a procedure
        self.others = Statuses()
        self.catch_up = CatchUp(self)
        self.is_flushing = False
        self.insists_on_all = False  # a round must seat every peer that flushes or asks for one
        self.has_flushed = False
        self.has_met_others = False
        self.heard_order = NO_ORDER  # the organiser's latest, which may be for another history
        self._carried_serial = 0  # of the last order that a round has carried
        self._round: _Round | None = None
        self._has_been_seated = False
        self._seniority = 0
        self._samples = 0.0
        self._period = 0.0
        self._is_due = False
        self._training_since = now
        self._posted: Status | None = None
        self._posted_at = -NEVER

    # What others and the trainer can know

    @property
    def status(self) -> Status:
        return Status(
            self.to_share().position,
            self._samples,
            self._period,
            is_loading=self.catch_up.is_loading,
            is_away=self.catch_up.is_away,
            wants_log=self.catch_up.wants_log,
            is_in_round=self._round is not None and not self._round.is_over,
            is_flushing=self.is_flushing,
            awaits_trainers=self.is_flushing
            and not all(self.others.latest[peer].is_flushing for peer in self.awaited()),
            has_flushed=self.has_flushed,
            has_stepped=self.progress.steps > 0,
            settings=self.rules.settings,
            is_due=self._is_due and self._round is None,
            steps=self._all_steps * self.rules.steps_at_own_pace,
            wants_seal=self.catch_up.wants_seal,
        )

    @property
    def is_halted(self) -> bool:
        """Whether the organiser has paused or stopped the run. A flush still holds its rounds."""
        return self.progress.order.state != "running" and not self.is_flushing

    @property
    def _new_order(self) -> Order | None:
        order = self.heard_order
        is_ours = order.lineage == self.progress.position.lineage.hex()
        return order if is_ours and order.serial > self._carried_serial else None

    @property
    def has_round(self) -> bool:
        """Whether a round has begun that is neither applied nor dropped."""
        return self._round is not None

    @property
    def is_alone(self) -> bool:
        return self._min_size() == 1 and not self.others.present

    @property
    def straggler_wait(self) -> float:
        return self.others.straggler_wait(self._period, self.rules.straggler_wait)

    def awaited(self) -> dict[str, float]:
        """Return the peers that have yet to flush, with the time at which each counts as stopped for good."""
        return self.others.yet_to_flush(
            self.now, max(self.straggler_wait, FLUSH_STRAGGLER_WAITS * self.rules.straggler_wait)
        )

    def status_to_post(self, now: float, *, is_sign_of_life: bool = True) -> Status | None:
        """Return our status if it has changed. A trainer that is at work also repeats it now and then."""
        status = self.status
        quiet = max(STATUS_SECONDS, len(self.others.members) / STATUSES_A_SECOND)
        is_due = is_sign_of_life and now >= self._posted_at + quiet
        if self._posted and not is_due and status == replace(self._posted, period=status.period, steps=status.steps):
            return None
        self._posted = status
        self._posted_at = now
        return status

    @property
    def committed(self) -> RoundRecord | None:
        """A round that counts, and that the trainer has yet to apply. A synchronous one is applied at once."""
        if self.rules.is_synchronous:
            return None
        return self._round.end if self._round and isinstance(self._round.end, RoundRecord) else None

    def to_share(self) -> Progress:
        """A joiner replays a round that has committed. It owes one that has not, because the others wait there."""
        if record := self.committed:
            return self.progress.after(record)
        return replace(self.progress, owes_round=self.progress.owes_round or self.has_round)

    def has_gathered(self, samples: float, target: float) -> bool:
        self._samples = samples
        return self._is_time(
            samples + sum(each.samples for each in self.others.level_with(self.progress.position)) >= target
        )

    def has_trained_for(self, seconds: float) -> bool:
        return self._is_time(self.now - self._training_since >= seconds)

    def follow_the_fastest(self) -> int:
        """Count the steps that another peer has taken beyond ours, and return how many that are."""
        if not self.rules.steps_at_own_pace:
            return 0
        position = self.progress.position
        fastest = max([position.steps, *(each.steps for each in self.others.level_with(position))])
        skipped = max(0, min(MAX_SKIPPED_STEPS, fastest - self._all_steps))
        self.progress = replace(self.progress, steps=self.progress.steps + skipped)
        return skipped

    @property
    def _all_steps(self) -> int:
        return self.progress.prior_steps + self.progress.steps

    def _is_time(self, is_due: bool) -> bool:
        self._is_due = is_due
        is_called = is_due or self.others.are_calling(self.progress.position)
        return is_called and self.others.are_ready(self.status, self.now - self.straggler_wait)

    # News

    def on_batch(self, period: float) -> None:
        self._period = period
        self.has_flushed = False

    def on_step(self) -> None:
        before = self.progress
        self.progress = replace(before, steps=before.steps + 1, steps_since_round=before.steps_since_round + 1)

    def on_round_ended(self, end: RoundRecord | AveragingError | None) -> None:
        """None means that it was cancelled."""
        if self._round:
            self._round.end = end
            self._round.is_over = True

    def on_applied(self, record: RoundRecord) -> None:
        if self._round and self._round.is_awaited:
            self._training_since = self.now
        self._round = None
        self.progress = self.progress.after(record)
        self._carried_serial = max(self._carried_serial, record.order.serial)
        self.catch_up.on_applied()
        if len(record.claims) > len(self.others.lost):
            self.others.lost.clear()
        self.has_met_others |= len(record.claims) > 1
        self._has_been_seated |= len(record.claims) > 1
        self._seniority += 1
        self._samples = 0.0

    def on_installed(self, progress: Progress) -> None:
        """The weights have been replaced: by a donor's, from a file, or by the user."""
        self.catch_up.on_installed()
        self.progress = progress
        self._carried_serial = progress.order.serial
        self._round = None
        self._seniority = 0
        self._samples = 0.0
        self._is_due = False
        self._training_since = self.now

    # Procedures

    def enter(self) -> Procedure[None]:
        """Join the run, and take the model of whoever is already there."""
        deadline = self.now + FIRST_STATUS_SECONDS
        while not self.others.have_all_spoken and self.now < deadline:
            yield actions.Wait(deadline)
        if self.rules.needs_one_group and len(self.others.members) >= self._largest_group():
            raise TooManyPeersError(self.rules.strategy, self._largest_group())
        if (unlike := self.others.unlike(self.rules.settings)) and len(unlike) == len(self.others.latest):
            raise SchemaMismatchError(f"This peer cannot join the run: {next(iter(unlike.values()))}.")
        yield from self.catch_up.enter()
        self._training_since = self.now

    def obey(self) -> Procedure[bool]:
        """Wait while the run is paused, and return whether it is stopped.

        All peers halt after the same round, so the order that ends the halt needs no round to reach them at one step.
        """
        has_said = False
        while self.is_halted:
            if (order := self._new_order) and order.serial > self.progress.order.serial:
                self.progress = replace(self.progress, order=order)
            elif self.progress.order.state == "stopped":
                return True
            elif has_said:
                yield actions.Wait(NEVER)
            else:
                has_said = True
                yield actions.Warn(f"The organiser has paused the run at step {self.progress.steps}.")
            self._training_since = self.now
        return False

    def synchronous_step(self) -> Procedure[None]:
        """The gradients are ready. If no round is applied, the step must not be taken."""
        if self._round or (yield from self.catch_up.run()) or (yield actions.AskIfDue()):
            yield from self.hold_round()

    def local_step(self, least_delay: int, most_delay: float) -> Procedure[None]:
        """A step has been taken. Rounds are applied between that many steps after their start."""
        most_delay = least_delay if self._new_order else most_delay  # so that an order meets all at one step
        try:
            age = self.progress.steps_since_round
            if self._round and age >= least_delay and (self._round.is_over or age >= most_delay):
                yield from self._finish_round(NEVER)
            if self._round:
                return (yield from self._end_search_if_behind())
            yield from self.catch_up.run()
            if self.catch_up.donors() or self.is_halted:
                return
            if not (self.progress.owes_round or (yield actions.AskIfDue())):
                return
            if most_delay == 0 or (least_delay == 0 and self.is_alone):
                yield from self.hold_round()
            else:
                yield from self.start_round()
        except AveragingError as error:
            yield from _tolerate(error)

    def settle(self, deadline: float) -> Procedure[None]:
        """Apply the round that is under way, or else give it up at the deadline."""
        try:
            if self._round:
                yield from self._finish_round(deadline)
        except AveragingError as error:
            yield from _tolerate(error)

    def hold_round(self, deadline: float = NEVER, *, compares_all: bool = False) -> Procedure[RoundRecord | None]:
        """Catch up and take part in a round, again until one is applied. Return None if this peer sits out."""
        for _ in range(MAX_FAILED_ROUNDS):
            if not self._round:
                has_loaded = yield from self.catch_up.run(deadline)
                if self.catch_up.donors() and has_loaded and self.is_flushing:
                    continue  # the run is about to stand still
                if self.catch_up.donors() or self.is_halted:
                    return None
                yield from self.start_round(deadline, compares_all=compares_all, is_awaited=True)
            try:
                if record := (yield from self._finish_round(NEVER)):
                    return record
            except (NoGroupError, NonFiniteError):
                raise
            except AveragingError as error:
                if deadline < NEVER or self.rules.timeout is not None:
                    raise
                yield actions.Warn(str(error))
        raise AveragingError(f"None of {MAX_FAILED_ROUNDS} rounds in a row could be applied. The log says why.")

    def start_round(
        self, deadline: float = NEVER, *, compares_all: bool = False, steps_ago: int = 0, is_awaited: bool = False
    ) -> Procedure[None]:
        position = self.progress.position
        # Unlike hardware replays to other bits, and would be sent back at once, again and again.
        is_check_due = self.is_flushing or (
            position.rounds >= self.progress.next_check and not self.catch_up.has_replayed
        )
        claim = Claim(
            position,
            steps=self._all_steps + self.rules.is_synchronous,
            seniority=self._seniority,
            has_been_seated=self._has_been_seated,
            needs_one_group=self.rules.needs_one_group,
            is_flushing=self.is_flushing,
            was_repaired=self.catch_up.was_repaired,
            order=self._new_order,
        )
        self._round = _Round(self._min_size(), is_awaited)
        self._is_due = False
        self._training_since = self.now
        self.catch_up.on_round_started()
        try:
            yield actions.StartRound(
                claim,
                self._round.min_size,
                None if self.is_flushing else self.rules.target_group_size,
                self.straggler_wait,
                self.rules.timeout if deadline == NEVER else max(0.0, deadline - self.now),
                frozenset(self.others.unfit),
                self.is_alone,
                checks_weights=(is_check_due and self.rules.is_synchronous) or compares_all,
                checks_remainder=compares_all,
                is_awaited=is_awaited,
                largest=self.rules.largest_group,
            )
        except BaseException:  # the trainer could not start it
            self._round = None
            raise
        self.progress = replace(self.progress, steps_since_round=steps_ago, owes_round=False)

    def _finish_round(self, deadline: float) -> Procedure[RoundRecord | None]:
        """Return None if the round was cancelled or had no seat for us. It is then still owed."""
        pending = self._round
        assert pending is not None
        while not pending.is_over and self.now < deadline:
            yield from self._end_search_if_behind()
            while pending.min_size != self._min_size():
                pending.min_size = self._min_size()
                yield actions.ResizeRound(pending.min_size)
            if not pending.is_over:
                yield actions.Wait(deadline)
        if not pending.is_over:
            yield actions.CancelRound()
        while not pending.is_over:
            yield actions.Wait(NEVER)
        try:
            if isinstance(pending.end, RoundRecord):
                yield actions.ApplyRound(pending.end)
                return pending.end
        finally:
            self._round = None
        self._samples = 0.0
        yield actions.DropRound()
        if isinstance(pending.end, DismissedError):
            yield from self._on_dismissed(pending.end)
        elif pending.end:
            raise pending.end
        self.progress = replace(self.progress, owes_round=True)
        return None

    def _end_search_if_behind(self) -> Procedure[None]:
        if self._round and not self._round.is_over and (ahead := self.others.ahead_of(self.progress.position)):
            yield actions.EndSearch(tuple(ahead))

    def _on_dismissed(self, dismissal: DismissedError) -> Procedure[None]:
        if not dismissal.donors:
            raise TooManyPeersError(self.rules.strategy, self._largest_group())
        self.catch_up.on_dismissed(dismissal)
        yield actions.Warn(f"{dismissal}, so it loads the swarm's state")

    def _min_size(self) -> int:
        """Return `min_peers`, except that a flush does not wait for peers that have left or finished."""
        insisted = min(self.rules.largest_group, 1 + len(self.others.wanting_a_round())) if self.insists_on_all else 1
        if not (self.is_flushing and self.has_met_others):
            return max(insisted, self.rules.min_peers)
        finished = sum(status.has_flushed for status in self.others.latest.values())
        return max(insisted, min(self.rules.min_peers, 1 + len(self.others.present) - finished))

    def _largest_group(self) -> int:
        return min(MAX_MEMBERS, self.rules.target_group_size or MAX_MEMBERS)


def _tolerate(error: AveragingError) -> Procedure[None]:
    """Let training go on after a failed round, unless no later round could work."""
    if isinstance(error, SchemaMismatchError | NonFiniteError | TooManyPeersError):
        raise error
    yield actions.Warn(f"A round failed, and this peer keeps its work for the next one: {error}")
