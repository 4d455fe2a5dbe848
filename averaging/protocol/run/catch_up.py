"""How a peer that is behind gets level while the run goes on: a snapshot, and then the rounds since."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from averaging.errors import AveragingError, DismissedError, NoGroupError, SchemaMismatchError
from averaging.limits import MAX_DOWNLOADS, MAX_FRUITLESS_FETCHES
from averaging.protocol.run import actions
from averaging.protocol.run.actions import Procedure
from averaging.protocol.run.positions import Position, best_of
from averaging.protocol.run.progress import Progress
from averaging.protocol.wire.fields import NEVER
from averaging.timeouts import (
    APPROACH_SECONDS,
    DONOR_RETURN_SECONDS,
    FIRST_SIT_OUT_SECONDS,
    MAX_SIT_OUT_SECONDS,
    TOO_SLOW_SECONDS,
    WAITING_REPORT_SECONDS,
)

if TYPE_CHECKING:
    from averaging.protocol.run.history import History

FOREIGN = (
    "this state was saved under another run's name, and this run already has a model that is trained for {} steps. "
    "Load the right file, or give the new run a name of its own"
)


@dataclass(frozen=True)
class Fetched:
    """A snapshot, or some rounds from a donor's log."""

    position: Position | None  # where it leads, or None if the log does not reach back to us
    nbytes: int = 0
    is_head: bool = True  # the donor had nothing newer
    run_rate: float = 0.0  # bytes a second that its log grows by
    changing_bytes: int = 0  # of the state, which a new snapshot would have to bring again


@dataclass(frozen=True)
class DownloadFailure:
    reason: str
    is_unfit: bool = False  # the state came, and does not suit this peer
    is_early: bool = False  # it will suit once this peer has added a parameter group too
    is_busy: bool = False  # the donors have other weights swapped in, which will pass
    distrusted: tuple[str, ...] = ()  # donors whose history the other members do not know


@dataclass
class _Chase:
    """One try at getting level."""

    give_up_at: float = NEVER  # if the next fetch fails too
    has_loaded: bool = False
    failures: int = 0
    least_lag: float = NEVER  # in rounds
    fruitless: int = 0  # fetches since the lag last shrank
    link_rate: float = NEVER
    is_too_slow: bool = False


class CatchUp:
    """The part of a `History` that loads others' state."""

    def __init__(self, history: "History") -> None:
        self.is_loading = True  # until `enter` ends, so two peers that enter at once cannot swap their models
        self.is_away = True
        self.was_repaired = False  # after drift, since its last round
        self.has_replayed = False  # since its last round
        self.problem = ""  # why the last download failed
        self._history = history
        self._others = history.others
        self._download: Fetched | DownloadFailure | None = None
        self._told: list[str] = []  # donors that a leader named, or that were here first
        self._has_drifted = False
        self._is_chasing = False
        self._is_believed = False  # the snapshot that is on its way
        self._is_trailing = False  # our state is a donor's, with no round of our own since, so a log can extend it
        self._lacks_tail = False  # a replay brings no scheduler
        self._sat_down_at = -NEVER
        self._sits_out_until = -NEVER
        self._sit_out_seconds = FIRST_SIT_OUT_SECONDS

    @property
    def wants_log(self) -> bool:
        return self._is_chasing or self._is_trailing

    @property
    def wants_seal(self) -> bool:
        return self._is_chasing and not (self._is_trailing or self._is_believed)

    def donors(self) -> list[str]:
        """Return whom to load from, which is nobody if this peer is in step."""
        known = (self._others.members | self._others.keepers.keys()) - self._others.unfit
        return self._others.ahead_of(self._own) or [peer for peer in self._told if peer in known]

    def on_download_ended(self, end: Fetched | DownloadFailure) -> None:
        self._download = end

    def on_believed(self) -> None:
        self._is_believed = True

    def on_dismissed(self, dismissal: DismissedError) -> None:
        self._told = list(dismissal.donors)
        self._has_drifted = dismissal.has_drifted
        self._is_trailing &= not dismissal.has_drifted

    def on_round_started(self) -> None:
        self._told = []  # they have left
        self.is_away = False

    def on_applied(self) -> None:
        self.was_repaired = False
        self.has_replayed = False
        self._is_trailing = False
        self._lacks_tail = False

    def on_installed(self) -> None:
        self._told = []
        self._has_drifted = False
        self._is_trailing = False
        self._lacks_tail = False

    def enter(self) -> Procedure[None]:
        history = self._history
        if not (history.rules.may_start_run or (self._own.is_trained and not self._own.is_foreign)):
            yield from self._wait_for_a_donor()
        is_chosen = self._own.is_trained or self._own.is_loaded
        donors = self._others.donors(self._own) if is_chosen else self._others.donors()
        is_known = any(status.position == self._own for status in self._others.offers().values())
        is_late = history.rules.min_peers == 1 and any(status.has_stepped for status in donors.values())
        self._told = [peer for peer, status in donors.items() if status.position.rounds or is_late or not is_known]
        is_needed = not history.rules.may_start_run or any(donors[peer].position.is_trained for peer in self._told)
        is_needed &= bool(self._told)
        if not (yield from self.run()) and (self.donors() or (is_needed and not is_chosen)):
            raise AveragingError(f"This peer cannot load the run's state: {self.problem}.")
        self.is_loading = False
        self.is_away = bool(self.donors())

    def run(self, deadline: float = NEVER) -> Procedure[bool]:
        """Get level with whoever is ahead, or else sit out for a while. Return whether anything was loaded."""
        yield from self._pass_over_unlike_peers()
        self._others.trust_those_at(self._own)
        donors = self.donors()
        self.is_away &= bool(donors)
        if not donors or self._is_sitting_out(donors):
            return False
        if self._own.is_foreign and (steps := self.trained_steps_elsewhere()) is not None:
            raise AveragingError(f"This peer cannot join: {FOREIGN.format(steps)}.")
        chase = _Chase(self._time_limit())
        self.is_loading = True
        self._is_chasing = True
        try:
            while (yield from self._fetch_next(chase, deadline)) and self._history.now < deadline:
                pass
        finally:
            self.is_loading = False
            self._is_chasing = False
            self.is_away = bool(self.donors())
        if self.is_away:
            yield from self._sit_out(TOO_SLOW_SECONDS if chase.is_too_slow else 0.0)
        else:
            self._sit_out_seconds = FIRST_SIT_OUT_SECONDS
            self._sits_out_until = -NEVER
        return chase.has_loaded

    def trained_steps_elsewhere(self) -> int | None:
        """Return the steps of the best trained model that the run has on other peers, if it has one."""
        positions = [status.position for status in self._others.offers().values()]
        return max((each.steps for each in positions if each.is_trained and not each.is_foreign), default=None)

    @property
    def _own(self) -> Position:
        return self._history.progress.position

    def _pass_over_unlike_peers(self) -> Procedure[None]:
        """They began at the same moment or out of sight, so neither side was refused."""
        for peer, difference in self._others.unlike(self._history.rules.settings).items():
            status = self._others.latest.get(peer)
            if status and not status.is_loading and peer not in self._others.unfit:
                self._others.unfit.add(peer)
                yield actions.Warn(f"This peer trains apart from another: {difference}. Give both the same.")

    def _time_limit(self) -> float:
        timeout = self._history.rules.timeout
        return NEVER if timeout is None else self._history.now + timeout

    def _wait_for_a_donor(self) -> Procedure[None]:
        history = self._history
        deadline = self._time_limit()
        report_at = history.now + WAITING_REPORT_SECONDS
        text = "No peer or keeper has this run's state, and with start_run=False this peer does not start it."
        while not self._others.offers():
            if history.now >= deadline:
                raise NoGroupError(f"{text} Check the run's name and the initial peers, or allow a longer timeout.")
            if history.now >= report_at:
                report_at = NEVER
                yield actions.Warn(f"{text} It waits for one.")
            else:
                yield actions.Wait(min(deadline, report_at))

    def _fetch_next(self, chase: _Chase, deadline: float) -> Procedure[bool]:
        """Return whether to go on."""
        donors = self.donors()
        if not donors and self._lacks_tail:
            self.is_away = False
            donors = [
                peer
                for peer, status in self._others.latest.items()
                if status.position == self._own and not status.is_loading
            ]
        if not donors:
            return False
        began = self._history.now
        end = yield from self._fetch(donors, deadline)
        if isinstance(end, DownloadFailure):
            return (yield from self._on_failure(chase, end, donors, deadline))
        if end.position is None:
            self._is_trailing = False
            chase.failures += 1
            chase.least_lag = NEVER
            self.problem = "the run moved on faster than this peer could load it"
            is_hopeless = end.run_rate > chase.link_rate and end.changing_bytes > chase.link_rate * APPROACH_SECONDS
            return not self._is_too_slow(chase, end, is_hopeless) and chase.failures < MAX_DOWNLOADS
        seconds = self._history.now - began
        self.is_away = not (end.is_head and seconds <= APPROACH_SECONDS)
        lag = max((status.position.rounds for status in self._others.donors().values()), default=0) - self._own.rounds
        chase.has_loaded = True
        chase.give_up_at = self._time_limit()
        chase.link_rate = end.nbytes / seconds if seconds else NEVER
        chase.fruitless = 0 if lag < chase.least_lag else chase.fruitless + 1
        chase.least_lag = min(lag, chase.least_lag)
        is_hopeless = self.is_away and chase.fruitless >= MAX_DOWNLOADS and end.run_rate > chase.link_rate
        return not self._is_too_slow(chase, end, is_hopeless or chase.fruitless >= MAX_FRUITLESS_FETCHES)

    def _is_too_slow(self, chase: _Chase, end: Fetched, is_hopeless: bool) -> bool:
        if is_hopeless:
            chase.is_too_slow = True
            self.problem = (
                f"to gain on the run it needs more than {end.run_rate * 8e-6:.3g} Mbit/s, "
                f"and it got {chase.link_rate * 8e-6:.3g} Mbit/s"
            )
        return is_hopeless

    def _on_failure(
        self, chase: _Chase, failure: DownloadFailure, donors: list[str], deadline: float
    ) -> Procedure[bool]:
        history = self._history
        self.problem = failure.reason
        self.is_away = True
        if distrusted := self._others.distrust(failure.distrusted):
            yield actions.Warn(f"This peer goes on without {', '.join(distrusted)}: {failure.reason}")
            return True
        if failure.is_early and (history.has_met_others or history.progress.steps):
            return False
        if failure.is_unfit and not history.has_met_others:
            raise SchemaMismatchError(f"This peer cannot take over the run's model: {failure.reason}.")
        if failure.is_unfit and not self._is_trailing:  # a stranger with another model must not stop a working swarm
            self._others.unfit.update(self._others.offers().keys() & set(donors))
            yield actions.Warn(f"This peer goes on without {', '.join(donors)}, because {failure.reason}")
        self._is_trailing &= not failure.is_unfit
        if failure.is_busy:
            yield actions.Warn(f"This peer waits to load the run's state: {failure.reason}")
            again_at = min(deadline, history.now + APPROACH_SECONDS)
            while history.now < again_at:
                yield actions.Wait(again_at)
        # To go on now would start a second history, so a donor whose link broke gets some time to return.
        until = min(deadline, chase.give_up_at, history.now + DONOR_RETURN_SECONDS)
        while self._others.vanished & set(donors) and not self._others.offers() and history.now < until:
            yield actions.Wait(until)
        chase.failures += not failure.is_busy
        return chase.failures < MAX_DOWNLOADS and history.now < chase.give_up_at

    def _fetch(self, donors: list[str], deadline: float) -> Procedure[Fetched | DownloadFailure]:
        history = self._history
        is_replay = self._is_trailing
        # Rounds wait for a laggard only while its download may be a short one.
        away_at = NEVER if is_replay or self.is_away else history.now + APPROACH_SECONDS
        self._download = None
        yield actions.StartDownload(tuple(donors), self._own if is_replay else None)
        while self._download is None and history.now < deadline:
            self.is_away |= history.now >= away_at
            yield actions.Wait(deadline if self.is_away else min(deadline, away_at))
        end: Fetched | DownloadFailure = self._download or DownloadFailure("the timeout ran out")
        if isinstance(end, Fetched) and end.position:
            end = yield from self._install(end, end.position, is_replay)
        self._is_believed = False
        yield actions.DropDownload()
        return end

    def _install(self, fetched: Fetched, position: Position, is_replay: bool) -> Procedure[Fetched | DownloadFailure]:
        before = self._history.progress
        if not self._is_progress(position):
            self._told = []
            return DownloadFailure("the donor has gone back to an earlier state")
        had_drifted = self._has_drifted
        yield actions.InstallDownload(keeps_work=had_drifted and position == before.position)
        if isinstance(self._download, DownloadFailure):
            self._is_trailing = is_replay  # even if some of its rounds were applied
            return self._download
        self._history.has_met_others = True
        self.was_repaired |= had_drifted
        self._is_trailing = True
        self._lacks_tail = is_replay and position != before.position
        self.has_replayed = is_replay and (self.has_replayed or self._lacks_tail)
        if warning := _replacement(before, position):
            yield actions.Warn(warning)
        return fetched

    def _is_progress(self, position: Position) -> bool:
        own = self._own
        if not (own.is_trained or own.is_loaded):
            return True
        return best_of([own, position]) == position or (position.lineage, position.samples) == (
            own.lineage,
            own.samples,
        )

    def _is_sitting_out(self, donors: list[str]) -> bool:
        """A run that is ending stands still, so any link can catch it."""
        is_ending = any(peer in donors and status.is_flushing for peer, status in self._others.latest.items())
        until = self._sat_down_at + FIRST_SIT_OUT_SECONDS if is_ending else self._sits_out_until
        return self._history.now < min(until, self._sits_out_until) and not self._history.is_flushing

    def _sit_out(self, least_seconds: float) -> Procedure[None]:
        """Rounds of our own would start a second history, which could later replace the run's."""
        seconds = max(least_seconds, self._sit_out_seconds)
        self._is_trailing = False
        self._sat_down_at = self._history.now
        self._sits_out_until = self._history.now + seconds
        self._sit_out_seconds = min(MAX_SIT_OUT_SECONDS, 2 * seconds)
        yield actions.Warn(
            f"This peer is behind the swarm and cannot load its state: {self.problem}. "
            f"It sits out of the rounds, and tries again in {seconds:.0f} s."
        )


def _replacement(before: Progress, position: Position) -> str:
    """Return a warning if weights that somebody cared about have given way to another history's."""
    own = before.position
    steps = max(own.steps, before.steps)
    if position.descends_from(own) or not (steps or own.samples or own.is_loaded):
        return ""
    return (
        f"This peer's weights, trained for {steps} steps, were replaced by those of another origin, trained for "
        f"{position.steps} steps. To keep them instead, stop the other peers or choose another run name, and start "
        "from your checkpoint with resume= or trained_steps=. Volunteers should pass start_run=False."
    )
