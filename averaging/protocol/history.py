"""One attached peer's place in its run: whether it is behind, and when it joins, loads, holds a round or sits out.

News comes in through the `on_` methods at any time. What the trainer wants is a procedure: a generator that yields
actions, and that the trainer resumes once it has done each. There is no I/O and no clock here, so the simulator runs
the same code as a real peer.
"""

from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from averaging.errors import (
    AveragingError,
    DismissedError,
    NoGroupError,
    NonFiniteError,
    SchemaMismatchError,
    TooManyPeersError,
)
from averaging.limits import MAX_CHECK_INTERVAL, MAX_DOWNLOADS, MAX_FAILED_ROUNDS, MAX_GROUP, STATUSES_A_SECOND
from averaging.protocol import actions
from averaging.protocol.actions import Procedure
from averaging.protocol.fields import NEVER, Count
from averaging.protocol.positions import Position, RoundRecord, Standing, Status
from averaging.protocol.statuses import Statuses
from averaging.timeouts import (
    FIRST_SIT_OUT_SECONDS,
    FIRST_STATUS_SECONDS,
    FLUSH_STRAGGLER_WAITS,
    MAX_SIT_OUT_SECONDS,
    STATUS_SECONDS,
)


@dataclass
class Rules:
    strategy: str = ""  # its name, for messages
    min_peers: int = 1
    target_group_size: int | None = None
    straggler_wait: float = 5.0  # the least
    timeout: float | None = None
    needs_one_group: bool = True
    checks_drift: bool = False  # the weights should be the same everywhere after every round
    final_rounds: int = 1  # that it takes to make the peers' models one


class Progress(Struct, frozen=True):
    """The part of a history that is saved, and that a joiner takes over."""

    position: Position
    steps: Count = 0  # of the optimizer
    steps_since_round: Count = 0  # since the last one began
    owes_round: bool = False  # one began at this position and has not been applied
    next_check: Count = 0  # the round in which weights are next compared
    check_interval: Count = 1


@dataclass(frozen=True)
class DownloadFailure:
    reason: str
    is_unfit: bool = False  # the state came, and does not suit this peer


@dataclass
class _Round:
    min_size: int
    end: RoundRecord | AveragingError | None = None
    is_over: bool = False  # with no `end`, it was cancelled


class History:
    def __init__(self, rules: Rules, progress: Progress, now: float) -> None:
        self.rules = rules
        self.progress = progress
        self.now = now  # the trainer sets it before it resumes a procedure
        self.others = Statuses()
        self.is_flushing = False
        self.insists_on_all = False  # a round must seat every peer that flushes or asks for one
        self.has_flushed = False
        self.has_met_others = False
        self.problem = ""  # why the last download failed
        self._round: _Round | None = None
        self._download: Position | DownloadFailure | None = None
        self._told: list[str] = []  # donors that a leader named, or that were here first
        self._has_drifted = False
        self._is_loading = True  # until `enter` ends, so two peers that enter at once cannot swap their models
        self._has_been_seated = False
        self._was_repaired = False
        self._seniority = 0
        self._samples = 0.0
        self._period = 0.0
        self._sits_out_until = -NEVER
        self._sit_out_seconds = FIRST_SIT_OUT_SECONDS
        self._posted: Status | None = None
        self._posted_at = -NEVER

    # What others and the trainer can know

    @property
    def status(self) -> Status:
        return Status(
            self.progress.position,
            self._samples,
            self._period,
            is_loading=self._is_loading,
            is_in_round=self._round is not None and not self._round.is_over,
            is_flushing=self.is_flushing,
            awaits_trainers=self.is_flushing
            and not all(self.others.latest[peer].is_flushing for peer in self.awaited()),
            has_flushed=self.has_flushed,
            has_stepped=self.progress.steps > 0,
        )

    @property
    def has_round(self) -> bool:
        """Whether a round has begun that is neither applied nor dropped."""
        return self._round is not None

    @property
    def is_alone(self) -> bool:
        return self._min_size() == 1 and not self.others.members

    @property
    def straggler_wait(self) -> float:
        return self.others.straggler_wait(self._period, self.rules.straggler_wait)

    def awaited(self) -> dict[str, float]:
        """Return the peers that have yet to flush, with the time at which each counts as stopped for good."""
        return self.others.yet_to_flush(
            self.now, max(self.straggler_wait, FLUSH_STRAGGLER_WAITS * self.rules.straggler_wait)
        )

    def status_to_post(self, now: float) -> Status | None:
        """Return our status if it has changed. The period alone is only posted now and then, as a sign of training."""
        status = self.status
        quiet = max(STATUS_SECONDS, len(self.others.members) / STATUSES_A_SECOND)
        if self._posted and now < self._posted_at + quiet and status == replace(self._posted, period=status.period):
            return None
        self._posted = status
        self._posted_at = now
        return status

    def to_share(self) -> Progress:
        """A joiner owes the round that we are in, because the others wait for it there."""
        return replace(self.progress, owes_round=self.progress.owes_round or self.has_round)

    def has_gathered(self, samples: float, target: float) -> bool:
        self._samples = samples
        return self.others.have_gathered(self.status, target, self.now - self.straggler_wait)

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
        self._round = None
        self.progress = _with_next_check(replace(self.progress, position=record.position), record)
        self.has_met_others |= len(record.standings) > 1
        self._has_been_seated |= len(record.standings) > 1
        self._was_repaired = False
        self._seniority += 1
        self._samples = 0.0

    def on_download_ended(self, end: Position | DownloadFailure) -> None:
        self._download = end

    def on_installed(self, progress: Progress) -> None:
        """The weights have been replaced: by a donor's, from a file, or by the user."""
        self.progress = progress
        self._round = None
        self._told = []
        self._has_drifted = False
        self._seniority = 0
        self._samples = 0.0

    # Procedures

    def enter(self) -> Procedure[None]:
        """Join the run, and take the model of whoever is already there."""
        deadline = self.now + FIRST_STATUS_SECONDS
        while self.others.members - self.others.latest.keys() and self.now < deadline:
            yield actions.Wait(deadline)
        if self.rules.needs_one_group and len(self.others.members) >= self._largest_group():
            raise TooManyPeersError(self.rules.strategy, self._largest_group())
        own = self.progress.position
        donors = self.others.donors()
        is_known = any(status.position == own and not status.is_loading for status in self.others.latest.values())
        is_late = self.rules.min_peers == 1 and any(status.has_stepped for status in donors.values())
        for peer, status in donors.items():
            if status.position.samples >= own.samples and (status.position.rounds or is_late or not is_known):
                self._told.append(peer)
        if not (yield from self.catch_up()) and self._donors():
            raise AveragingError(f"This peer cannot load the run's state: {self.problem}.")
        self._is_loading = False

    def synchronous_step(self) -> Procedure[None]:
        """The gradients are ready. If no round is applied, the step must not be taken."""
        if self._round or (yield from self.catch_up()) or (yield actions.AskIfDue()):
            yield from self.hold_round()

    def local_step(self, least_delay: int, most_delay: float) -> Procedure[None]:
        """A step has been taken. Rounds are applied between that many steps after their start."""
        try:
            age = self.progress.steps_since_round
            if self._round and age >= least_delay and (self._round.is_over or age >= most_delay):
                yield from self._finish_round(NEVER)
            if self._round:
                return
            yield from self.catch_up()
            if self._donors() or not (self.progress.owes_round or (yield actions.AskIfDue())):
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
                has_loaded = yield from self.catch_up(deadline)
                if self._donors() and has_loaded:
                    continue
                if self._donors():
                    return None
                yield from self.start_round(deadline, compares_all=compares_all)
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
        self, deadline: float = NEVER, *, compares_all: bool = False, steps_ago: int = 0
    ) -> Procedure[None]:
        position = self.progress.position
        is_check_due = self.rules.checks_drift and (self.is_flushing or position.rounds >= self.progress.next_check)
        standing = Standing(
            position,
            seniority=self._seniority,
            has_been_seated=self._has_been_seated,
            needs_one_group=self.rules.needs_one_group,
            is_flushing=self.is_flushing,
            was_repaired=self._was_repaired,
        )
        self._round = _Round(self._min_size())
        self._told = []  # they have left
        try:
            yield actions.StartRound(
                standing,
                self._round.min_size,
                None if self.is_flushing else self.rules.target_group_size,
                self.straggler_wait,
                self.rules.timeout if deadline == NEVER else max(0.0, deadline - self.now),
                frozenset(self.others.unfit),
                self.is_alone,
                checks_weights=is_check_due or compares_all,
                checks_remainder=compares_all,
            )
        except GeneratorExit:  # the trainer could not start it
            self._round = None
            raise
        self.progress = replace(self.progress, steps_since_round=steps_ago, owes_round=False)

    def catch_up(self, deadline: float = NEVER) -> Procedure[bool]:
        """Load the state of whoever is ahead, and return whether anything was loaded.

        The others hold their next round meanwhile. Otherwise a slow download would always be out of date.
        """
        if not self._donors() or (self.now < self._sits_out_until and not self.is_flushing):
            return False
        has_loaded = False
        last_try = min(deadline, self.now + (NEVER if self.rules.timeout is None else self.rules.timeout))
        self._is_loading = True
        try:
            for _ in range(MAX_DOWNLOADS):
                has_loaded |= yield from self._load(self._donors(), deadline)
                if not self._donors() or self.now >= last_try:
                    break
        finally:
            self._is_loading = False
        if has_loaded or not self._donors():
            self._sit_out_seconds = FIRST_SIT_OUT_SECONDS
            self._sits_out_until = -NEVER
        else:
            yield from self._sit_out()
        return has_loaded

    def _finish_round(self, deadline: float) -> Procedure[RoundRecord | None]:
        """Return None if the round was cancelled or had no seat for us. It is then still owed."""
        pending = self._round
        assert pending is not None
        while not pending.is_over and self.now < deadline:
            if pending.min_size == self._min_size():
                yield actions.Wait(deadline)
            else:
                pending.min_size = self._min_size()
                yield actions.ResizeRound(pending.min_size)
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

    def _on_dismissed(self, dismissal: DismissedError) -> Procedure[None]:
        if not dismissal.donors:
            raise TooManyPeersError(self.rules.strategy, self._largest_group())
        self._told = list(dismissal.donors)
        self._has_drifted = dismissal.has_drifted
        yield actions.Warn(f"{dismissal}, so it loads the swarm's state")

    def _load(self, donors: list[str], deadline: float) -> Procedure[bool]:
        self._download = None
        yield actions.StartDownload(tuple(donors))
        while self._download is None and self.now < deadline:
            yield actions.Wait(deadline)
        end = self._download or DownloadFailure("the timeout ran out")
        if isinstance(end, Position) and not self._is_progress(end):
            end = DownloadFailure("the donor has gone back to an earlier state")
            self._told = []
        if isinstance(end, Position):
            is_repair = self._has_drifted and end == self.progress.position
            yield actions.InstallDownload(keeps_work=is_repair)
            end = self._download or end
        yield actions.DropDownload()
        if isinstance(end, Position):
            self.has_met_others = True
            self._was_repaired = is_repair
            return True
        self.problem = end.reason
        if end.is_unfit and not self.has_met_others:
            raise SchemaMismatchError(f"This peer cannot take over the run's model: {end.reason}.")
        if end.is_unfit:  # a stranger with another model must not stop a working swarm
            self.others.unfit.update(self.others.members.intersection(donors))
            yield actions.Warn(f"This peer goes on without {', '.join(donors)}, because {end.reason}")
        return False

    def _is_progress(self, position: Position) -> bool:
        return position.samples >= self.progress.position.samples

    def _sit_out(self) -> Procedure[None]:
        """Rounds of our own would start a second history, which could later replace the run's."""
        seconds = self._sit_out_seconds
        self._sits_out_until = self.now + seconds
        self._sit_out_seconds = min(MAX_SIT_OUT_SECONDS, 2 * seconds)
        yield actions.Warn(
            f"This peer is behind the swarm and cannot load its state: {self.problem}. "
            f"It takes part in no round, and tries again in {seconds:.0f} s."
        )

    def _donors(self) -> list[str]:
        """Return whom to load from, which is nobody if this peer is in step."""
        told = [peer for peer in self._told if peer in self.others.members - self.others.unfit]
        return self.others.ahead_of(self.progress.position) or told

    def _min_size(self) -> int:
        """Return `min_peers`, except that a flush does not wait for peers that have left or finished."""
        insisted = min(MAX_GROUP, 1 + len(self.others.wanting_a_round())) if self.insists_on_all else 1
        if not (self.is_flushing and self.has_met_others):
            return max(insisted, self.rules.min_peers)
        finished = sum(status.has_flushed for status in self.others.latest.values())
        return max(insisted, min(self.rules.min_peers, 1 + len(self.others.members) - finished))

    def _largest_group(self) -> int:
        return min(MAX_GROUP, self.rules.target_group_size or MAX_GROUP)


def _tolerate(error: AveragingError) -> Procedure[None]:
    """Let training go on after a failed round, unless no later round could work."""
    if isinstance(error, SchemaMismatchError | NonFiniteError | TooManyPeersError):
        raise error
    yield actions.Warn(f"A round failed, and this peer keeps its work for the next one: {error}")


def _with_next_check(progress: Progress, record: RoundRecord) -> Progress:
    """Unlike hardware drifts at every step, so the checks thin out while they keep finding drift."""
    if progress.position.rounds <= progress.next_check:
        return progress
    if any(standing.was_repaired for standing in record.standings.values()):
        interval = min(MAX_CHECK_INTERVAL, 2 * progress.check_interval)
    else:
        interval = max(1, progress.check_interval // 2)
    return replace(progress, next_check=progress.position.rounds + interval - 1, check_interval=interval)
