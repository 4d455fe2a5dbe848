"""One attached peer. It takes the user's calls, and does what its history asks."""

import dataclasses
import logging
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace
from torch.utils.data import Sampler

from averaging.data.sampler import DataShares
from averaging.environment import LINE_VARIABLE
from averaging.errors import AveragingError, RunStoppedError
from averaging.limits import MAX_NAME
from averaging.protocol.run import actions, flush, news
from averaging.protocol.run.actions import Action, Procedure
from averaging.protocol.run.history import History
from averaging.protocol.run.positions import Position, RoundRecord
from averaging.protocol.run.progress import Rules
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.messages import Taken
from averaging.protocol.wire.report_messages import Report
from averaging.protocol.wire.state_messages import Testimony
from averaging.replica import param_groups
from averaging.replica.joint import members_of, name_of
from averaging.replica.replica import PARAMETERS_PART, Replica
from averaging.replica.script import Script
from averaging.replica.source import steps_taken
from averaging.roles.member import Owner, Session, SessionOptions
from averaging.rounds.result import RoundResult
from averaging.settings import description_of
from averaging.strategies import Batch, Strategy
from averaging.torch_glue.surroundings import Surroundings
from averaging.training import display, resuming, saved_state
from averaging.training.common import Common
from averaging.training.donation import Donation
from averaging.training.historian import Historian
from averaging.training.host import AttachedHost
from averaging.training.joining import Joining
from averaging.training.late_work import LateWork
from averaging.training.leaving import Leaving
from averaging.training.own_data import OwnData
from averaging.training.parts import Parts
from averaging.training.rounds import Rounds
from averaging.training.safepoints import Safepoints
from averaging.training.saved_state import Unsent
from averaging.training.solitude import Solitude
from averaging.training.synchronous import SynchronousWorker
from averaging.training.witness import Witness
from averaging.training.worker import Worker
from averaging.transfer.donor import StateSource
from averaging.transfer.state import Tail
from peers import Node, loop
from peers.transport.hivemind_parts import HivemindDHT, PeerID

logger = logging.getLogger(__name__)
T = TypeVar("T")

PACE_SMOOTHING = 0.3


class _Entry(NamedTuple):
    """How the replica was as it entered the run."""

    weights: bytes
    optimizer_steps: int
    installs: int
    groups: list[param_groups.Group]


class Trainer:
    """Its methods run on the training thread."""

    def __init__(
        self,
        replica: Replica,
        strategy: Strategy,
        rules: Rules,
        node: Node | HivemindDHT,
        run: str,
        options: SessionOptions,
        on_round: Callable[[RoundResult], None],
        trained_steps: int | None,
    ) -> None:
        self._own_data = OwnData(str(node.peer_id))
        self.replica = replica
        self.last_round: RoundResult | None = None
        self._run_name = run
        self._trained_steps = trained_steps
        self._timeout = rules.timeout
        topology = rules.topology.for_model(sum(each.nbytes for each in replica.parameters() if each.requires_grad))
        agreed = ("strategy", description_of(strategy)), ("optimizer", name_of(replica.optimizer))
        session = self.session = Session(node, run, options, topology, agreed=agreed)
        rules = dataclasses.replace(
            rules,
            strategy=strategy.name,
            needs_one_group=strategy.needs_one_group,
            steps_at_own_pace=strategy.steps_at_own_pace(),
            is_synchronous=strategy.is_synchronous,
            has_organiser=session.invitation is not None,
            is_volunteer=bool(session.invitation and session.invitation.certificate.name),
            settings=tuple((name, value[:MAX_NAME]) for name, value in session.round_settings),
            streams=self._own_data.marks,
        )
        self._may_declare = rules.declares_weights
        first = resuming.first_progress(replica, trained_steps, may_declare=self._may_declare)
        history = History(str(node.peer_id), rules, first, time.monotonic())
        self.historian = Historian(history, session, replica.check_ranks)
        replica.lock = session.lock
        self.safepoints = Safepoints(
            session.lock, replica.own_tensors, replica.own_parameters, has_ranks=replica.has_ranks
        )
        host = AttachedHost(replica, self.historian)
        script = Script(replica, insists=rules.has_organiser and not rules.is_volunteer)
        self._worker = (SynchronousWorker if strategy.is_synchronous else Worker)(replica, strategy, host, script)
        parts = Parts(session, self.historian, self._worker, self.safepoints, Common(self._worker))
        self._common = parts.common
        self._late_work = LateWork(parts)
        self._leaving = Leaving(parts)
        self.data = DataShares(self._lane, session.post_taken)
        donation = Donation(run, parts, self.data)
        witness = (
            Witness(parts, donation) if session.audits and not topology.in_groups else None
        )  # groups share no position
        self._state_source = StateSource(donation.capture, donation.progress, witness.testify if witness else Testimony)
        self._rounds = Rounds(parts, donation, witness, self._late_work, self._own_data)
        self._joining = Joining(parts, donation.log, self._late_work, self.data, run)
        self._solitude = Solitude()
        self._on_round = on_round
        self._unreported: RoundResult | None = None
        self._has_checked_state = False
        self._has_obeyed = False  # before this pass of the loop
        self._at_entry: _Entry | None = None  # until the first step
        self._step_ended = 0.0
        self._waited = 0.0  # seconds in rounds and downloads, since the last step began
        self._pace = 0.0  # seconds of training for one step

    def enter(self, resume: resuming.Resume | None) -> None:
        self.replica.schedule.follow(self.session.lock, drives=self.strategy.accumulates())
        saved_state.check_sendable(self._worker)
        was_in_round = resume is not None and self._load(resume)
        resumed = self.historian.view.progress
        self.session.open(Owner(self._state_source, self._describe, self._on_news, self._lend_vote))
        if line := os.environ.get(LINE_VARIABLE):
            self._line = loop.submit(display.keep_line(Path(line), self.session))
        self.data.announce()
        self._run(History.enter)
        self._worker.script.enforce()
        self.session.wait_until_heard()  # until then the others take this peer to be loading, and step without it
        if was_in_round and self.historian.view.progress is resumed:
            self._restart_round()
        view = self.historian.view
        self._own_data.compare_seeds(view.statuses)
        self._own_data.on_joined(
            view.progress.steps if view.progress.position != resumed.position else 0, view.statuses
        )
        weights = self.replica.fingerprint() if self._joining.installs else resumed.position.id
        self._at_entry = _Entry(
            weights,
            steps_taken(self.replica.optimizer),
            self._joining.installs,
            param_groups.options_of(self.replica.optimizer),
        )
        self._waited = 0.0
        self._step_ended = time.monotonic()
        self._leaving.on_entered()

    def close(self) -> None:
        try:
            with self.safepoints.resting():
                self._leaving.hand_over()
        finally:
            self.session.close()
            self._worker.close()

    # The user's calls

    def before_step(self, batch: Batch, clips: bytes, *, is_local: bool) -> bytes | None:
        """Return None to skip the optimizer's step, or else its seed, which may be empty."""
        self._own_data.check()
        self._worker.take_over()
        if self._at_entry:
            self._find_late_schedulers()
        if not is_local:
            self._worker.rates.check()
        if self._notice_new_weights():
            batch = Batch()  # its gradients belong to weights that are gone
        self.safepoints.park()  # here the scheduler has caught up with the last step
        has_obeyed, self._has_obeyed = self._has_obeyed, False
        if not (is_local or has_obeyed) and self._obey():
            self.flush(None)
            raise RunStoppedError(f"The organiser has stopped the run at step {self.steps}.")
        self._own_data.compare_seeds(self.historian.view.statuses)
        self.session.telemetry.count_samples(batch.samples)
        if not is_local:
            self.replica.schedule.before_step()
            seconds = time.monotonic() - self._step_ended
            self._pace += (seconds - self._pace) * (PACE_SMOOTHING if self._pace else 1)
            self.session.telemetry.count_time(self._pace, seconds, self._waited)
            self._waited = 0.0
            self.historian.post(news.BatchTrained(self._pace * self.strategy.interval()))
        self._worker.begin_step(batch, is_local=is_local, clips=clips)
        if self.session.is_bounded:
            self._common.begin()
        if self.strategy.is_synchronous and not is_local:
            try:
                self._run(History.synchronous_step)
            except BaseException:
                self._worker.cancel_step()
                raise
        self._worker.script.enforce()
        self.safepoints.before_step()
        if not is_local:
            self._worker.rates.apply(self.historian.view.progress.order.lr_scale)
        return self._worker.step_seed()

    def after_step(self, *, is_local: bool) -> None:
        self._worker.rates.undo()
        self.replica.note_step()
        self._end_step(self._worker.end_step(is_local=is_local))
        if not is_local:
            if not self.strategy.is_synchronous:
                delays = self.strategy.delays()
                self._run(lambda history: history.local_step(*delays))
                self._follow_the_fastest()
                self._worker.script.enforce()
            self._step_ended = time.monotonic()
        self._worker.hand_back(has_stepped=True)

    def may_go_on(self) -> bool:
        """Wait while the organiser has paused the run, and return False if it is stopped."""
        self._has_obeyed = True
        return not self._obey()

    def on_steps_read(self) -> None:
        self._worker.rates.on_steps_read()

    def flush(self, timeout: float | None) -> None:
        deadline = NEVER if timeout is None else time.monotonic() + timeout
        self._worker.take_over()
        self._notice_new_weights()
        self.safepoints.park()
        needed = self.strategy.final_rounds()
        self._run(lambda history: flush.flush(history, deadline, needed))
        self._follow_the_fastest()
        self._worker.hand_back()
        self._step_ended = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        strategy = self.strategy
        # A round with a fixed delay cannot be applied early. It starts again when the state is loaded.
        # So does one that other ranks would have to apply, because they may not be calling.
        must_wait = strategy.is_synchronous or strategy.delays()[0] or self.replica.has_ranks
        if self.historian.view.has_round and not (must_wait or self.session.failure):
            self._worker.take_over()
            self._run(lambda history: history.settle(time.monotonic() + history.pace.straggler_wait))
            self._worker.hand_back()
        unsent = Unsent(
            self._worker.unapplied,
            strategy.unsent_state(),
            self.historian.view.has_round,
            self.session.compression,
            self.data.state_dict(),
        )
        return saved_state.to_checkpoint(
            saved_state.export(self._worker, self.historian.view.progress, self._run_name), unsent
        )

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if self._load(saved):
            self._restart_round()

    def catch_up(self) -> bool:
        """Load the swarm's state if this peer is behind, and return whether it did."""
        if self._notice_new_weights():
            return True
        return not self.historian.view.has_round and self._run(lambda history: history.catch_up.run())

    def sampler(self, size: int, seed: int) -> Sampler[int]:
        return self.data.sampler(size, seed)

    @property
    def steps(self) -> int:
        return self.historian.view.progress.steps

    @property
    def salt(self) -> bytes:
        return self._own_data.salt

    @property
    def node(self) -> Node | HivemindDHT:
        return self.session.node

    @property
    def peer_id(self) -> PeerID:
        return self.session.node.peer_id

    @property
    def has_company(self) -> bool:
        return bool(self.historian.view.members)

    @property
    def strategy(self) -> Strategy:
        """This peer's own copy."""
        return self._worker.strategy

    @property
    def is_stepping_by_itself(self) -> bool:
        """Whether a call of `optimizer.step()` is ours, and not the user's."""
        return self._joining.is_replaying or self.historian.view.status.is_flushing

    # What other threads call

    def _on_news(self, heard: news.News | Taken) -> None:
        if isinstance(heard, Taken):
            self.data.on_taken(heard)
        else:
            self.historian.post(heard)

    def _lend_vote(self, position: Position) -> bool:
        return self.historian.ask(lambda history: history.lend_vote(position))

    def _describe(self, report: Report) -> Report:
        view = self.historian.view
        run = display.run_report(view, self.session.name, view.outage or self._solitude.reason)
        return replace(report, step=view.progress.steps, run=run)

    def _lane(self) -> tuple[int, int]:
        """Return this peer's place among the members that have not finished, and their number."""
        me, view = str(self.peer_id), self.historian.view
        finished = {peer for peer, status in view.statuses.items() if status.has_flushed}
        others = (view.members | self.session.distant_members()) - finished - {me}
        return sum(peer < me for peer in others), len(others) + 1

    # Between the user's calls

    def _obey(self) -> bool:
        """Return whether the run is stopped."""
        if not self.historian.view.is_halted:
            return False
        waited = self._waited
        is_stopped = self._run(History.obey)
        self._step_ended += self._waited - waited  # a pause is neither training nor waiting for a round
        self._waited = waited
        if is_stopped:
            logger.warning("The organiser has stopped the run at step %d.", self.steps)
        return is_stopped

    def _find_late_schedulers(self) -> None:
        """A script may make its scheduler after `attach`. What was loaded there is then loaded into that."""
        replica, schedule = self.replica, self.replica.schedule
        if schedule.schedulers or replica.has_ranks or "initial_lr" not in replica.optimizer.param_groups[0]:
            return
        with self.session.lock:
            loaded, groups = schedule.unclaimed, self._at_entry.groups if self._at_entry else []
            schedule.adopt(Surroundings(members_of(replica.optimizer)).schedulers(), self.session.lock)
            if loaded and schedule.schedulers:
                replica.install_tail(Tail(self.historian.view.progress, groups, dict(loaded), {}))
            elif not self._joining.installs:
                self._worker.script.note()

    def _load(self, saved: resuming.Resume) -> bool:
        """Return whether the state was saved in the middle of a round."""
        try:
            state, unsent = resuming.read(saved, self._worker, self._run_name, self.session.compression)
            position = state.progress.position
            if objection := self.historian.ask(lambda history: history.catch_up.objection(position, is_entering=True)):
                raise ValueError(objection)
            self._joining.install(state, unsent)
        except ValueError as error:
            raise ValueError(f"This state cannot be loaded, and nothing changed: {error}") from error
        self._late_work.begin(is_known=False)
        if unsent.data is not None:
            self.data.load(unsent.data)
        return unsent.is_in_round

    def _restart_round(self) -> None:
        if not (self.strategy.is_synchronous or self.session.failure):
            self._run(lambda history: history.start_round(steps_ago=history.known.progress.steps_since_round))

    def _notice_new_weights(self) -> bool:
        """Weights that the user has loaded since `enter` start a history of their own. Return whether that lost."""
        self.historian.check_alive()
        entry, self._at_entry = self._at_entry, None
        if entry is None or entry.installs != self._joining.installs:
            return False
        if self.replica.fingerprint()[:PARAMETERS_PART] == entry.weights[:PARAMETERS_PART]:
            return False
        # An optimizer's state that came from a donor says nothing about these weights.
        is_restored = steps_taken(self.replica.optimizer) != entry.optimizer_steps
        is_own = is_restored or not self.historian.view.has_met_others
        progress = resuming.first_progress(
            self.replica,
            self._trained_steps if is_own else self._trained_steps or 0,
            may_declare=self._may_declare,
            is_loaded=True,
        )
        with self.session.replacing_state():
            self._worker.strategy = self._worker.fresh_strategy()
            self._common.on_installed(progress)
            self._joining.move_to(progress)
        self._late_work.begin(is_known=False)
        return self._run(lambda history: history.catch_up.run())

    def _end_step(self, has_stepped: bool) -> None:
        if has_stepped:
            self.historian.post(news.Stepped())
        self.safepoints.after_step()
        if has_stepped and not self._has_checked_state:  # an optimizer makes its state in its first step
            self._has_checked_state = True
            saved_state.check_sendable(self._worker)
        self._report_round()

    def _follow_the_fastest(self) -> None:
        with self.session.lock:  # or a joiner could copy the count without the schedule
            if (
                skipped := self.historian.ask(lambda history: history.pace.follow_the_fastest())
            ) or self.strategy.steps_at_own_pace():
                self.replica.schedule.skip(skipped)
        if skipped:
            self._worker.rates.on_skipped(skipped)

    def _report_round(self) -> None:
        result, self._unreported = self._unreported, None
        if result is not None:
            self.last_round = result
            self._on_round(result)

    # The history's actions

    def _run(self, procedure: Callable[[History], Procedure[T]]) -> T:
        began = time.monotonic()
        try:
            with self.safepoints.resting():
                return self.historian.run(procedure, self.safepoints.resting(False)(self._perform))
        except KeyboardInterrupt:
            self._perform(actions.CancelRound())
            raise
        finally:
            self._waited += time.monotonic() - began
            self._joining.drop()
            if not self.historian.view.status.is_away:
                self._joining.forget()

    def _perform(self, action: Action) -> bool | None:
        match action:
            case actions.AskIfDue():
                return self.strategy.is_due()
            case actions.CheckAdmission() if refusal := self.session.refusal():
                raise AveragingError(
                    f"The run's server does not admit this peer: {refusal}. "
                    "The invitation or key may be of another organiser's. Ask the run's organiser for a new one."
                )
            case actions.StartRound():
                self._worker.script.enforce()
                self._rounds.start(action)
            case actions.ResizeRound(min_size) if self._worker.round:
                self._worker.round.resize(min_size)
            case actions.CancelRound() if self._worker.round:
                self._worker.round.cancel()
            case actions.ApplyRound(record):
                self._apply_round(record)
            case actions.DropRound(is_in_doubt):
                self._rounds.drop(is_in_doubt=is_in_doubt)
            case actions.EndSearch(donors):
                self.session.end_search(donors)
            case actions.StartDownload():
                self._joining.start(action, self._timeout)
            case actions.InstallDownload(keeps_work):
                self._joining.install_download(keeps_work)
            case actions.DropDownload():
                self._joining.drop()
        return None

    def _apply_round(self, record: RoundRecord) -> None:
        result = self._rounds.apply(record)
        view = self.historian.view
        is_flushing = view.status.is_flushing
        self._solitude.on_round(self._why_alone() if len(record.claims) == 1 and not is_flushing else "")
        if record.samples or self.last_round is None or not is_flushing:
            self._unreported = result
        if not self.strategy.is_synchronous:
            self._report_round()
        elif is_flushing:
            self._end_step(self._worker.end_idle_step(view.progress.order.lr_scale))

    def _why_alone(self) -> str:
        obstacles = self.session.obstacles()
        return obstacles[0] if obstacles else self.historian.ask(lambda history: history.known.others.why_absent())
