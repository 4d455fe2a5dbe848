"""How a peer that is behind gets level while the run goes on: a snapshot, and then the rounds since."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from averaging.errors import AveragingError, DismissedError, NoGroupError, OriginError, SchemaMismatchError
from averaging.limits import MAX_DOWNLOADS, MAX_FRUITLESS_FETCHES
from averaging.protocol.run import actions, origins
from averaging.protocol.run.actions import Procedure
from averaging.protocol.run.contact import NO_ORGANISER
from averaging.protocol.run.news import DownloadEnded, DownloadFailure, Fetched
from averaging.protocol.run.positions import Position, best_of
from averaging.protocol.run.situation import Situation
from averaging.protocol.wire.fields import NEVER
from averaging.timeouts import (
    APPROACH_SECONDS,
    DONOR_RETURN_SECONDS,
    FIRST_SIT_OUT_SECONDS,
    MAX_SIT_OUT_SECONDS,
    TOO_SLOW_SECONDS,
    WAITING_REPORT_SECONDS,
)


class Loaded(enum.Enum):
    """What this peer's state last took from a donor, since its own last round."""

    NOTHING = enum.auto()  # or nothing that a donor's log can extend
    SNAPSHOT = enum.auto()
    ROUNDS = enum.auto()  # which bring no scheduler, so the tail must follow
    TAIL = enum.auto()  # after rounds


class Drift(enum.Enum):
    NONE = enum.auto()
    FOUND = enum.auto()  # by a leader
    REPAIRED = enum.auto()  # since this peer's last round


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
    is_outrun: bool = False  # a fetch was slow, so the run has probably moved on
    is_believed: bool = False  # the snapshot that is on its way


class CatchUp:
    """The part of a `History` that loads others' state."""

    def __init__(self, known: Situation) -> None:
        self.is_away = True  # so no round waits for this peer
        self.has_loaded = False  # ever
        self.is_late = False  # the others have trained on during a download, since this peer's last round
        self.drift = Drift.NONE
        self.problem = ""  # why the last download failed
        self._known = known
        self._others = known.others
        self._has_entered = False
        self._chase: _Chase | None = None
        self._loaded = Loaded.NOTHING
        self._downloads = 0
        self._download: Fetched | DownloadFailure | None = None
        self._told: list[str] = []  # donors that a leader named, or that were here first
        self._sat_down_at = -NEVER
        self._sits_out_until = -NEVER
        self._sit_out_seconds = FIRST_SIT_OUT_SECONDS

    @property
    def is_loading(self) -> bool:
        """It holds until `enter` ends, so two peers that enter at once cannot swap their models."""
        return self._chase is not None or not self._has_entered

    @property
    def is_chasing(self) -> bool:
        return self._chase is not None and self._chase.is_outrun

    @property
    def has_replayed(self) -> bool:
        return self._loaded in (Loaded.ROUNDS, Loaded.TAIL)

    @property
    def has_met_others(self) -> bool:
        return self.has_loaded or self._known.has_been_seated

    @property
    def wants_log(self) -> bool:
        return self._chase is not None or self._loaded is not Loaded.NOTHING

    @property
    def wants_seal(self) -> bool:
        return self._chase is not None and self._loaded is Loaded.NOTHING and not self._chase.is_believed

    def donors(self) -> list[str]:
        """Return whom to load from, which is nobody if this peer is in step."""
        present = (self._others.members | self._others.keepers.keys()) - self._others.unfit
        return self._others.ahead_of(self._own) or [peer for peer in self._told if peer in present]

    def on_download_ended(self, news: DownloadEnded) -> None:
        if news.number == self._downloads:
            self._download = news.end

    def on_believed(self) -> None:
        if self._chase:
            self._chase.is_believed = True

    def on_dismissed(self, dismissal: DismissedError) -> None:
        self._told = list(dismissal.donors)
        if dismissal.has_drifted:
            self.drift = Drift.FOUND
            self._loaded = Loaded.NOTHING
        elif self.drift is Drift.FOUND:
            self.drift = Drift.NONE

    def on_doubt(self) -> None:
        """If that round has committed, the others' log has it, and it extends this peer's own state."""
        if self.drift is not Drift.FOUND and self._loaded is Loaded.NOTHING and self._own.rounds:
            self._loaded = Loaded.SNAPSHOT

    def on_round_started(self) -> None:
        self._told = []  # they have left
        self.is_away = False

    def on_applied(self) -> None:
        self.is_late = False
        self.drift = Drift.NONE
        self._loaded = Loaded.NOTHING

    def on_installed(self) -> None:
        self._told = []
        self.drift = Drift.NONE if self.drift is Drift.FOUND else self.drift
        self._loaded = Loaded.NOTHING

    def wait_for_the_organiser(self) -> Procedure[None]:
        """Only the organiser's side starts its run. A volunteer may join one that is under way through any member."""

        def has_met() -> bool:
            return self._known.contact.sees_organiser or any(
                each.position.rounds for each in self._others.offers().values()
            )

        if self._known.rules.is_volunteer:
            yield from self._wait_until(has_met, f"This peer cannot join the run yet, because {NO_ORGANISER}.")

    def enter(self) -> Procedure[None]:
        known = self._known
        if not (known.rules.may_start_run or (self._own.is_trained and not self._own.is_foreign)):
            text = "No peer or keeper has this run's state, and with start_run=False this peer does not start it."
            yield from self._wait_until(lambda: bool(self._others.offers()), text)
        if objection := self.objection(self._own, is_entering=True):
            raise OriginError(f"This peer cannot join: {objection}.")
        is_chosen = self._own.is_trained or self._own.is_loaded
        donors = self._others.donors(self._own) if is_chosen else self._others.donors()
        is_known = any(status.position == self._own for status in self._others.offers().values())
        is_late = known.rules.topology.least == 1 and any(status.has_stepped for status in donors.values())
        self._told = [peer for peer, status in donors.items() if status.position.rounds or is_late or not is_known]
        if known.rules.is_handed_over and not self._others.ahead_of(self._own):
            self._told = []  # everyone restarts at once, and each has its own optimizer's state
        is_needed = not known.rules.may_start_run or any(donors[peer].position.is_trained for peer in self._told)
        is_needed &= bool(self._told)
        if not (yield from self.run()) and (self.donors() or (is_needed and not is_chosen)):
            raise AveragingError(f"This peer cannot load the run's state: {self.problem}.")
        self._has_entered = True
        self.is_away = bool(self.donors())

    def run(self, deadline: float = NEVER) -> Procedure[bool]:
        """Get level with whoever is ahead, or else sit out for a while. Return whether anything was loaded."""
        yield from self._pass_over_unlike_peers()
        self._others.trust_those_at(self._own)
        donors = self.donors()
        self.is_away &= bool(donors)
        if not donors or self._is_sitting_out(donors):
            return False
        if objection := self.objection(self._own, is_entering=False):
            raise OriginError(f"This peer cannot join: {objection}.")
        chase = self._chase = _Chase(self._time_limit())
        try:
            while (yield from self._fetch_next(chase, deadline)) and self._known.now < deadline:
                pass
        finally:
            self._chase = None
            self.is_late |= chase.is_outrun
            self.is_away = bool(self.donors())
        if self.is_away:
            yield from self._sit_out(TOO_SLOW_SECONDS if chase.is_too_slow else 0.0)
        else:
            self._sit_out_seconds = FIRST_SIT_OUT_SECONDS
            self._sits_out_until = -NEVER
        return chase.has_loaded

    def objection(self, own: Position, *, is_entering: bool) -> str:
        offered = (status.position for status in self._others.offers().values())
        return origins.objection(own, offered, is_entering=is_entering, is_volunteer=self._known.rules.is_volunteer)

    @property
    def _own(self) -> Position:
        return self._known.progress.position

    def _pass_over_unlike_peers(self) -> Procedure[None]:
        """They began at the same moment or out of sight, so neither side was refused. The one behind is, now."""
        rules, latest = self._known.rules, self._others.latest
        unlike = self._others.unlike(rules.settings)
        rivals = [latest[peer].position for peer in unlike if not latest[peer].is_loading]
        is_outweighed = len(unlike) == len(latest) and any(each.steps > self._own.steps for each in rivals)
        if is_outweighed and (rules.is_volunteer or not rules.has_organiser):
            raise SchemaMismatchError(f"This peer cannot stay in the run: {next(iter(unlike.values()))}.")
        for peer, difference in unlike.items():
            status = self._others.latest.get(peer)
            if status and not status.is_loading and peer not in self._others.unfit:
                self._others.unfit.add(peer)
                yield actions.Warn(f"This peer goes on without another: {difference}. Give both the same.")

    def _time_limit(self) -> float:
        timeout = self._known.rules.timeout
        return NEVER if timeout is None else self._known.now + timeout

    def _wait_until(self, is_there: Callable[[], bool], text: str) -> Procedure[None]:
        known = self._known
        deadline = self._time_limit()
        report_at = known.now + WAITING_REPORT_SECONDS
        while not is_there():
            yield actions.CheckAdmission()
            if known.now >= deadline:
                raise NoGroupError(f"{text} Check the run's name and the initial peers, or allow a longer timeout.")
            if known.now >= report_at:
                report_at = NEVER
                yield actions.Warn(f"{text} It waits for one.")
            elif not is_there():
                yield actions.Wait(min(deadline, report_at))

    def _fetch_next(self, chase: _Chase, deadline: float) -> Procedure[bool]:
        """Return whether to go on."""
        donors = self.donors()
        if not donors and self._loaded is Loaded.ROUNDS:
            self.is_away = False
            donors = [
                peer
                for peer, status in self._others.latest.items()
                if status.position == self._own and not status.is_loading
            ]
        if not donors:
            return False
        began = self._known.now
        end = yield from self._fetch(chase, donors, deadline)
        if isinstance(end, DownloadFailure):
            return (yield from self._on_failure(chase, end, donors, deadline))
        chase.is_outrun |= end.position is None or self._known.now - began > APPROACH_SECONDS
        if end.position is None:
            self._loaded = Loaded.NOTHING
            chase.failures += 1
            chase.least_lag = NEVER
            self.problem = "the run moved on faster than this peer could load it"
            is_hopeless = end.run_rate > chase.link_rate and end.changing_bytes > chase.link_rate * APPROACH_SECONDS
            is_hopeless &= chase.failures > 1  # a donor that is alone stands still once it knows
            return not self._is_too_slow(chase, end, is_hopeless) and chase.failures < MAX_DOWNLOADS
        seconds = self._known.now - began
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
        known = self._known
        self.problem = failure.reason
        self.is_away = True
        if distrusted := self._others.distrust(failure.distrusted):
            yield actions.Warn(f"This peer goes on without {', '.join(distrusted)}: {failure.reason}")
            return True
        if failure.is_early and (self.has_met_others or known.progress.steps):
            return False
        if failure.is_unfit and not self.has_met_others:
            raise SchemaMismatchError(f"This peer cannot take over the run's model: {failure.reason}.")
        if (
            failure.is_unfit and self._loaded is Loaded.NOTHING
        ):  # a stranger with another model must not stop a working swarm
            self._others.unfit.update(self._others.offers().keys() & set(donors))
            yield actions.Warn(f"This peer goes on without {', '.join(donors)}, because {failure.reason}")
        elif failure.is_unfit:  # the rounds do not fit, and a new snapshot may
            self._loaded = Loaded.NOTHING
            self._told = donors
        if failure.is_busy:
            yield actions.Warn(f"This peer waits to load the run's state: {failure.reason}")
            again_at = min(deadline, known.now + APPROACH_SECONDS)
            while known.now < again_at:
                yield actions.Wait(again_at)
        # To go on now would start a second history, so a donor whose link broke gets some time to return.
        until = min(deadline, chase.give_up_at, known.now + DONOR_RETURN_SECONDS)
        while self._others.vanished & set(donors) and not self._others.offers() and known.now < until:
            yield actions.Wait(until)
        chase.failures += not failure.is_busy
        return chase.failures < MAX_DOWNLOADS and known.now < chase.give_up_at

    def _fetch(self, chase: _Chase, donors: list[str], deadline: float) -> Procedure[Fetched | DownloadFailure]:
        known = self._known
        is_replay = self._loaded is not Loaded.NOTHING
        # Rounds wait for a laggard only while its download may be a short one.
        away_at = NEVER if is_replay or self.is_away else known.now + APPROACH_SECONDS
        self._download = None
        self._downloads += 1
        yield actions.StartDownload(self._downloads, tuple(donors), self._own if is_replay else None)
        while self._download is None and known.now < deadline:
            self.is_away |= known.now >= away_at
            yield actions.Wait(deadline if self.is_away else min(deadline, away_at))
        end: Fetched | DownloadFailure = self._download or DownloadFailure("the timeout ran out")
        if isinstance(end, Fetched) and end.position:
            end = yield from self._install(end, end.position, is_replay)
        chase.is_believed = False
        yield actions.DropDownload()
        return end

    def _install(self, fetched: Fetched, position: Position, is_replay: bool) -> Procedure[Fetched | DownloadFailure]:
        before = self._known.progress
        if not self._is_progress(position):
            self._told = []
            return DownloadFailure("the donor has gone back to an earlier state")
        had_drifted, had_replayed = self.drift is Drift.FOUND, self.has_replayed
        yield actions.InstallDownload(keeps_work=had_drifted and position == before.position)
        if isinstance(self._download, DownloadFailure):
            self._loaded = Loaded.ROUNDS if is_replay else Loaded.NOTHING  # some of them may have been applied
            return self._download
        self.has_loaded = True
        self.drift = Drift.REPAIRED if had_drifted else self.drift
        if is_replay and position != before.position:
            self._loaded = Loaded.ROUNDS
        else:
            self._loaded = Loaded.TAIL if is_replay and had_replayed else Loaded.SNAPSHOT
        if warning := origins.replacement(before, position):
            yield actions.Warn(warning)
        return fetched

    def _is_progress(self, position: Position) -> bool:
        own = self._own
        if not (own.is_trained or own.is_loaded):
            return True
        return best_of([own, position]) == position or position.has_the_work_of(own)

    def _is_sitting_out(self, donors: list[str]) -> bool:
        """A run that is ending stands still, so any link can catch it."""
        is_ending = any(peer in donors and status.is_flushing for peer, status in self._others.latest.items())
        until = self._sat_down_at + FIRST_SIT_OUT_SECONDS if is_ending else self._sits_out_until
        return self._known.now < min(until, self._sits_out_until) and not self._known.is_flushing

    def _sit_out(self, least_seconds: float) -> Procedure[None]:
        """Rounds of our own would start a second history, which could later replace the run's."""
        seconds = max(least_seconds, self._sit_out_seconds)
        self._loaded = Loaded.NOTHING
        self._sat_down_at = self._known.now
        self._sits_out_until = self._known.now + seconds
        self._sit_out_seconds = min(MAX_SIT_OUT_SECONDS, 2 * seconds)
        yield actions.Warn(
            f"This peer is behind the swarm and cannot load its state: {self.problem}. "
            f"It sits out of the rounds, and tries again in {seconds:.0f} s."
        )
