"""One attached peer's place in its run: whether it is behind, and when it joins, loads, holds a round or sits out.

News comes in through `handle` at any time, and `view` gives what follows from it. What the trainer wants is a
procedure: a generator that yields actions, and that the trainer resumes once it has done each. There is no I/O and no
clock here.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from averaging.errors import (
    AveragingError,
    DismissedError,
    MissedRoundError,
    NoGroupError,
    NonFiniteError,
    OriginError,
    RoundInDoubtError,
    SchemaMismatchError,
    StrandedError,
    TooManyPeersError,
)
from averaging.limits import MAX_FAILED_ROUNDS, STATUSES_A_SECOND
from averaging.protocol.round.topology import Topology
from averaging.protocol.run import actions, news
from averaging.protocol.run.actions import Procedure
from averaging.protocol.run.catch_up import CatchUp, Drift
from averaging.protocol.run.contact import Contact
from averaging.protocol.run.orders import NO_ORDER, Order
from averaging.protocol.run.outage import Outage
from averaging.protocol.run.pace import Pace
from averaging.protocol.run.positions import Claim, Position, RoundRecord, Status, best_of
from averaging.protocol.run.progress import Progress, Rules
from averaging.protocol.run.situation import Situation
from averaging.protocol.run.upgrade import Upgrade
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.messages import Vote
from averaging.protocol.wire.report_messages import Activity
from averaging.timeouts import (
    FIRST_STATUS_SECONDS,
    FLUSH_STRAGGLER_WAITS,
    STATUS_SECONDS,
)

HOW_TO_CHANGE = "To change that for the run, publish a new recipe, or stop all its trainers first."


@dataclass
class _Round:
    number: int
    min_size: int
    is_awaited: bool
    end: RoundRecord | AveragingError | None = None
    is_over: bool = False  # with no `end`, it was cancelled


@dataclass(frozen=True)
class View:
    """A history at one moment, for any thread to read."""

    progress: Progress  # of the weights
    shared: Progress  # of the run, with a round that has committed and waits to be applied
    committed: RoundRecord | None  # that round
    status: Status
    activity: Activity
    has_round: bool
    is_halted: bool
    has_met_others: bool
    straggler_wait: float
    members: frozenset[str]  # the others
    statuses: Mapping[str, Status]  # of those that have spoken
    is_seal_wanted: bool
    outage: str  # why it can hold no round
    newer_recipe: int  # that it must leave the run for, or 0


class History:
    def __init__(self, me: str, rules: Rules, progress: Progress, now: float) -> None:
        self.known = Situation(rules, progress, now, Contact(me, rules))
        self.outage = Outage(self.known)
        self.pace = Pace(self.known)
        self.catch_up = CatchUp(self.known)
        self.upgrade = Upgrade(self.known)
        self._is_leaving = False
        self._has_contributed = False
        self.insists_on_all = False  # a round must seat every peer that flushes or asks for one
        self.has_flushed = False
        self._heard_order = NO_ORDER  # the organiser's latest, which may be for another history
        self._carried_serial = 0  # of the last order that a round has carried
        self._round: _Round | None = None
        self._rounds_started = 0
        self._seniority = 0
        self._lent_at: Position | None = None  # where this peer has lent its vote
        self._doubted_at: Position | None = None  # where it was in a round that may have committed without it
        self._had_keeper = False
        self._posted: Status | None = None
        self._posted_at = -NEVER

    # What others and the trainer can know

    def view(self) -> View:
        others = self.known.others
        return View(
            self.known.progress,
            self.to_share(),
            self.committed,
            self.status,
            self._activity(),
            self.has_round,
            self.is_halted,
            self.catch_up.has_met_others,
            self.pace.straggler_wait,
            frozenset(others.members),
            dict(others.latest),
            others.want_seal,
            self.outage.problem if self.outage.is_on else "",
            self.upgrade.published if self.upgrade.is_due else 0,
        )

    def _activity(self) -> Activity:
        state = self.known.progress.order.state
        if self.catch_up.is_loading:
            return "joining"
        if self.upgrade.is_due:
            return "upgrading"
        if state != "running":
            return state
        if self.outage.is_on and not self.has_flushed:
            return "cut off"
        if self.known.is_flushing or self.has_flushed:
            return "finished" if self.has_flushed else "finishing"
        return "behind" if self.catch_up.is_away else "training"

    @property
    def status(self) -> Status:
        return Status(
            self.to_share().position,
            self.pace.samples,
            self.pace.period,
            is_loading=self.catch_up.is_loading,
            is_away=self.catch_up.is_away,
            wants_log=self.catch_up.wants_log,
            is_in_round=self._is_in_round,
            is_flushing=self.known.is_flushing,
            awaits_trainers=self.known.is_flushing
            and not all(self.known.others.latest[peer].is_flushing for peer in self.awaited()),
            has_flushed=self.has_flushed,
            has_stepped=self.known.progress.steps > 0,
            settings=self.known.rules.settings,
            is_due=self.pace.is_due and self._round is None,
            steps=self.pace.all_steps * self.known.rules.steps_at_own_pace,
            wants_seal=self.catch_up.wants_seal,
            is_chasing=self.catch_up.is_chasing,
            is_leaving=self._is_leaving,
            was_seated=self._seniority > 0 or self.known.rules.is_synchronous,
            streams=self.known.rules.streams,
            recipe=self.upgrade.recipe,
            is_from_recipe=self.known.rules.recipe > 0,
            has_contributed=self._has_contributed,
        )

    @property
    def _is_in_round(self) -> bool:
        """It holds until the status shows where a committed round has led."""
        pending = self._round
        return bool(pending and (not pending.is_over or (isinstance(pending.end, RoundRecord) and not self.committed)))

    @property
    def is_halted(self) -> bool:
        """Whether the organiser has paused or stopped the run. A flush still holds its rounds."""
        return self.known.progress.order.state != "running" and not self.known.is_flushing

    @property
    def _new_order(self) -> Order | None:
        order = self._heard_order
        is_ours = order.lineage == self.known.progress.position.lineage.hex()
        return order if is_ours and order.serial > self._carried_serial else None

    @property
    def has_round(self) -> bool:
        """Whether a round has begun that is neither applied nor dropped."""
        return self._round is not None

    @property
    def is_alone(self) -> bool:
        """Whether its rounds need no network."""
        known = self.known
        return (
            self._min_size() == 1
            and not known.others.present
            and not self.has_lent_vote
            and known.contact.decides_alone(known.electorate)
        )

    @property
    def has_lent_vote(self) -> bool:
        """So a round may have been held without this peer."""
        return self._lent_at is not None and not self.known.progress.position.is_after(self._lent_at)

    @property
    def may_have_missed_rounds(self) -> bool:
        """Others may have had a quorum without this peer, so a history that it does not know may be true."""
        return self.has_lent_vote or self.known.progress.position in (self.outage.met_at, self._doubted_at)

    @property
    def is_needed_for_rounds(self) -> bool:
        """Whether this peer, or else an assistant that can be asked, has a vote on the next round."""
        electorate = self.known.progress.electorate
        return electorate.has_assistant or self.known.contact.me in (electorate.voters or ())

    def begin_to_leave(self) -> None:
        self._is_leaving = True

    def lend_vote(self, position: Position) -> bool:
        """Return whether a leader may have this peer's vote for a round at `position`, which it will not sit in."""
        own = self.to_share().position
        if self._is_in_round or not position.keeps_up_with(best_of([own, position])):
            return False
        self._lent_at = position
        return True

    def awaited(self) -> dict[str, float]:
        """Return the peers that have yet to flush, with the time at which each counts as stopped for good."""
        return self.known.others.yet_to_flush(
            self.known.now, max(self.pace.straggler_wait, FLUSH_STRAGGLER_WAITS * self.known.rules.straggler_wait)
        )

    def status_to_post(self, *, is_sign_of_life: bool) -> Status | None:
        """Return our status if it has changed. A trainer that is at work also repeats it now and then."""
        status, now = self.status, self.known.now
        rules = self.known.rules
        least = STATUS_SECONDS if rules.steps_at_own_pace else max(STATUS_SECONDS, rules.straggler_wait / 2)
        quiet = max(least, len(self.known.others.members) ** 2 / STATUSES_A_SECOND)
        is_due = is_sign_of_life and now >= self._posted_at + quiet
        if self._posted and not is_due and status == replace(self._posted, period=status.period, steps=status.steps):
            return None
        self._posted = status
        self._posted_at = now
        return status

    @property
    def committed(self) -> RoundRecord | None:
        """A round that counts, and that the trainer has yet to apply. A synchronous one is applied at once."""
        if self.known.rules.is_synchronous:
            return None
        return self._round.end if self._round and isinstance(self._round.end, RoundRecord) else None

    def to_share(self) -> Progress:
        """A joiner replays a round that has committed. It owes one that has not, because the others wait there."""
        progress = self.known.progress
        if record := self.committed:
            progress = progress.after(record)
        else:
            progress = replace(progress, owes_round=progress.owes_round or self.has_round)
        return replace(progress, electorate=self.known.contact.remaining(progress.electorate))

    # News

    def handle(self, event: news.News) -> None:
        for each in self.upgrade.sifted(event):
            self._handle(each)

    def _handle(self, event: news.News) -> None:
        match event:
            case news.Published(recipe):
                self.upgrade.on_published(recipe)
            case news.MemberUp() | news.MemberDown() | news.StatusHeard():
                self.known.others.on_news(event, self.known.now)
                self._had_keeper |= bool(self.known.others.keepers)
                self.known.contact.on_news(event)
            case news.Linked() | news.Unlinked() | news.Gone():
                self.known.contact.on_news(event)
            case Order():
                self._heard_order = event
            case news.BatchTrained(period):
                self.pace.period = period
                self.has_flushed = False
            case news.Stepped():
                before = self.known.progress
                self.known.progress = replace(
                    before, steps=before.steps + 1, steps_since_round=before.steps_since_round + 1
                )
            case news.RoundEnded(number, end) if self._round and self._round.number == number:
                self._round.end = end
                self._round.is_over = True
            case news.RoundApplied(record):
                self._on_applied(record)
            case news.DonorBelieved():
                self.catch_up.on_believed()
            case news.DownloadEnded():
                self.catch_up.on_download_ended(event)
            case news.StateInstalled(progress):
                self._on_installed(progress)
        if not isinstance(event, news.BatchTrained):
            self.outage.update()

    def _on_applied(self, record: RoundRecord) -> None:
        if self._round and self._round.is_awaited:
            self.pace.restart_clock()
        self._round = None
        self.known.progress = self.known.progress.after(record)
        self._carried_serial = max(self._carried_serial, record.order.serial)
        was_late = self.catch_up.is_late
        self.catch_up.on_applied()
        if len(record.claims) > len(self.known.others.lost):
            self.known.others.lost.clear()
        self.known.has_been_seated |= len(record.claims) > 1
        self._has_contributed |= bool((own := record.claims.get(self.known.contact.me)) and own.samples)
        self._seniority += 1
        self._lent_at = None
        self.pace.on_moved(record, was_late=was_late)

    def _on_installed(self, progress: Progress) -> None:
        self.catch_up.on_installed()
        before, contact = self.known.progress, self.known.contact
        is_same_run = progress.position.lineage[:8] == before.position.lineage[:8]
        contact.earlier_voters = (before.electorate.voters or contact.earlier_voters) if is_same_run else ()
        self.known.progress = progress
        self._carried_serial = progress.order.serial
        self._round = None
        self._seniority = 0
        self.pace.on_moved(None)
        self.pace.on_round_started()

    # Procedures

    def enter(self) -> Procedure[None]:
        """Join the run, and take the model of whoever is already there."""
        yield from self.catch_up.wait_for_the_organiser()
        deadline = self.known.now + FIRST_STATUS_SECONDS
        while not self.known.others.have_all_spoken and self.known.now < deadline:
            yield actions.Wait(deadline)
        if self.known.rules.needs_one_group and len(self.known.others.members) >= self.known.rules.topology.most:
            raise TooManyPeersError(self.known.rules.strategy, self.known.rules.topology.most)
        yield from self.upgrade.enter()
        if difference := self.known.others.unlike_all(self.known.rules.settings):
            raise SchemaMismatchError(f"This peer cannot join the run: {difference}. {HOW_TO_CHANGE}")
        yield from self.catch_up.enter()
        self.pace.restart_clock()

    def obey(self) -> Procedure[bool]:
        """Wait while the run is paused, and return whether it is stopped.

        All peers halt after the same round, so the order that ends the halt needs no round to reach them at one step.
        """
        has_said = False
        while self.is_halted and not self.upgrade.is_due:
            if (order := self._new_order) and order.serial > self.known.progress.order.serial:
                self.known.progress = replace(self.known.progress, order=order)
            elif self.known.progress.order.state == "stopped":
                return True
            elif has_said:
                yield actions.Wait(NEVER)
            else:
                has_said = True
                yield actions.Warn(f"The organiser has paused the run at step {self.known.progress.steps}.")
            self.pace.restart_clock()
        return False

    def synchronous_step(self) -> Procedure[None]:
        """The gradients are ready. If no round is applied, the step must not be taken."""
        if self._round or (yield from self.catch_up.run()) or (yield actions.AskIfDue()):
            yield from self.hold_round()

    def local_step(self, least_delay: int, most_delay: float) -> Procedure[None]:
        """A step has been taken. Rounds are applied between that many steps after their start."""
        most_delay = least_delay if self._new_order else most_delay  # so that an order meets all at one step
        try:
            age = self.known.progress.steps_since_round
            if self._round and age >= least_delay and (self._round.is_over or age >= most_delay):
                yield from self._finish_round(NEVER)
            if self._round:
                return (yield from self._end_search_if_futile())
            yield from self.catch_up.run()
            if self.catch_up.donors() or self.is_halted:
                return
            # The others would have to wait for the steps that a download has cost this peer, so it skips those.
            is_called = self.catch_up.is_late and self.known.others.are_calling(self.known.progress.position)
            if not (self.known.progress.owes_round or is_called or (yield actions.AskIfDue())):
                return
            if self.outage.bars_rounds or self.known.now < self.pace.holds_back_until():
                self.pace.note_due()
                self.known.progress = replace(self.known.progress, owes_round=True)
                yield from self.outage.say_so()
            elif most_delay == 0 or (least_delay == 0 and self.is_alone):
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
                has_missed_one = self._doubted_at == self.known.progress.position
                has_loaded = yield from self.catch_up.run(deadline)
                is_training = not (self.known.rules.is_synchronous or self.known.is_flushing)
                if has_missed_one and has_loaded and is_training and not self.known.progress.owes_round:
                    return None  # the others are in their next period
                if self.catch_up.donors() and has_loaded and self.known.is_flushing:
                    continue  # the run is about to stand still
                if self.catch_up.donors() or self.is_halted or (self.outage.can_train_on and self.outage.bars_rounds):
                    return None
                if (yield from self.outage.wait_for_a_voter(deadline)):
                    continue
                while self.known.rules.is_synchronous and self.known.now < (
                    until := min(deadline, self.pace.holds_back_until())
                ):
                    yield actions.Wait(until)
                yield from self.start_round(deadline, compares_all=compares_all, is_awaited=True)
            try:
                if record := (yield from self._finish_round(NEVER)):
                    return record
            except (NoGroupError, NonFiniteError):
                raise
            except AveragingError as error:
                if deadline < NEVER or self.known.rules.timeout is not None:
                    raise
                yield actions.Warn(str(error))
        raise AveragingError(f"None of {MAX_FAILED_ROUNDS} rounds in a row could be applied. The log says why.")

    def start_round(
        self, deadline: float = NEVER, *, compares_all: bool = False, steps_ago: int = 0, is_awaited: bool = False
    ) -> Procedure[None]:
        position = self.known.progress.position
        # Unlike hardware replays to other bits, and would be sent back at once, again and again.
        is_check_due = self.known.is_flushing or (
            position.rounds >= self.known.progress.next_check and not self.catch_up.has_replayed
        )
        claim = Claim(
            position,
            steps=self.pace.all_steps + self.known.rules.is_synchronous,
            seniority=self._seniority,
            has_been_seated=self.known.has_been_seated,
            needs_one_group=self.known.rules.needs_one_group,
            is_flushing=self.known.is_flushing,
            was_repaired=self.catch_up.drift is Drift.REPAIRED,
            order=self._new_order,
            periods=self.pace.note_due(),
        )
        self._rounds_started += 1
        self._round = _Round(self._rounds_started, self._min_size(), is_awaited)
        self.pace.on_round_started()
        self.catch_up.on_round_started()
        try:
            yield actions.StartRound(
                self._round.number,
                claim,
                dataclasses.replace(self._topology, least=self._round.min_size),
                self.pace.straggler_wait,
                self.known.rules.timeout if deadline == NEVER else max(0.0, deadline - self.known.now),
                frozenset([*self.known.others.unfit, *self.upgrade.strangers]),
                self.is_alone,
                checks_weights=(is_check_due and self.known.rules.is_synchronous) or compares_all,
                checks_remainder=compares_all,
                is_awaited=is_awaited,
                vote=self._vote(),
                last_resort=self.outage.last_resort,
            )
        except BaseException:  # the trainer could not start it
            self._round = None
            raise
        self.known.progress = replace(self.known.progress, steps_since_round=steps_ago, owes_round=False)

    def _vote(self) -> Vote:
        electorate = self.known.electorate
        is_presumed = self.known.progress.electorate.voters is None
        needs_host = self.known.contact.needs_host(electorate)
        return Vote(electorate.voters, is_presumed, needs_host=needs_host, needs_assistant=electorate.has_assistant)

    def _finish_round(self, deadline: float) -> Procedure[RoundRecord | None]:
        """Return None if the round was cancelled or had no seat for us. It is then still owed."""
        pending = self._round
        assert pending is not None
        while not pending.is_over and self.known.now < deadline:
            yield from self._end_search_if_futile()
            while pending.min_size != self._min_size():
                pending.min_size = self._min_size()
                yield actions.ResizeRound(pending.min_size)
            if not pending.is_over:
                begins_at = self.outage.begins_at
                yield actions.Wait(min(deadline, begins_at) if begins_at > self.known.now else deadline)
        if not pending.is_over:
            yield actions.CancelRound()
        while not pending.is_over:
            yield actions.Wait(NEVER)
        try:
            if isinstance(pending.end, RoundRecord):
                yield actions.ApplyRound(pending.end)
                yield from self._remark_on(pending.end)
                return pending.end
        finally:
            self._round = None
        self.pace.samples = 0.0
        if is_in_doubt := pending.end is None or isinstance(pending.end, RoundInDoubtError):
            self._doubted_at = self.known.progress.position
            self.catch_up.on_doubt()
        yield actions.DropRound(is_in_doubt)
        if isinstance(pending.end, DismissedError):
            yield from self._on_dismissed(pending.end)
        elif isinstance(pending.end, MissedRoundError):
            yield actions.Warn(f"{pending.end} It catches up.")
        elif pending.end and not isinstance(pending.end, StrandedError):
            raise pending.end
        self.known.progress = replace(self.known.progress, owes_round=True)
        return None

    def _remark_on(self, record: RoundRecord) -> Procedure[None]:
        if record.outranks:
            yield actions.Warn(
                f"The run has gone on from step {record.position.steps} without peers that are out of reach. "
                "If they hold later rounds, one side's state will be set aside when they return."
            )
        if self._had_keeper and not self.known.others.keepers:
            self._had_keeper = False
            yield actions.Warn("This peer has lost the run's keeper, so the run may not be backed up any more.")

    def _end_search_if_futile(self) -> Procedure[None]:
        if not self._round or self._round.is_over:
            return
        if ahead := self.known.others.ahead_of(self.known.progress.position):
            yield actions.EndSearch(tuple(ahead))
        elif self.outage.is_on:
            yield from self.outage.say_so()
            if self.outage.can_train_on:
                yield actions.EndSearch(())

    def _on_dismissed(self, dismissal: DismissedError) -> Procedure[None]:
        if not dismissal.donors:
            raise TooManyPeersError(self.known.rules.strategy, self.known.rules.topology.most)
        self.catch_up.on_dismissed(dismissal)
        yield actions.Warn(f"{dismissal}, so it loads the swarm's state")

    @property
    def _topology(self) -> Topology:
        return self.known.rules.topology.whole() if self.known.is_flushing else self.known.rules.topology

    def _min_size(self) -> int:
        """Return `min_peers`, except that a flush does not wait for peers that have left or finished."""
        topology = self._topology
        insisted = min(topology.largest, 1 + len(self.known.others.wanting_a_round())) if self.insists_on_all else 1
        if not (self.upgrade.is_due or (self.known.is_flushing and self.catch_up.has_met_others)):
            return max(insisted, topology.least)
        finished = sum(status.has_flushed for status in self.known.others.latest.values())
        return max(insisted, min(topology.least, 1 + len(self.known.others.present) - finished))


def _tolerate(error: AveragingError) -> Procedure[None]:
    """Let training go on after a failed round, unless no later round could work."""
    if isinstance(error, SchemaMismatchError | NonFiniteError | OriginError | TooManyPeersError):
        raise error
    yield actions.Warn(f"A round failed, and this peer keeps its work for the next one: {error}")
