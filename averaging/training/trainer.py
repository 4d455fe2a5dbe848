"""One attached peer. It takes the user's calls, and does what its history asks."""

import dataclasses
import logging
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from msgspec.structs import replace
from torch.utils.data import Sampler

from averaging.data.sampler import DataShares
from averaging.environment import LINE_VARIABLE
from averaging.errors import RunStoppedError, RunUpgradedError
from averaging.limits import MAX_NAME
from averaging.protocol.run import flush, news
from averaging.protocol.run.actions import Procedure
from averaging.protocol.run.history import History
from averaging.protocol.run.positions import Position, best_of
from averaging.protocol.run.progress import Rules
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.messages import Taken
from averaging.protocol.wire.report_messages import Entered, Report
from averaging.protocol.wire.state_messages import Testimony
from averaging.replica.joint import name_of
from averaging.replica.replica import Replica
from averaging.replica.script import Script
from averaging.roles.member import Owner, Session, SessionOptions
from averaging.rounds.result import RoundResult
from averaging.settings import description_of
from averaging.strategies import Batch, Strategy
from averaging.training import display, resuming, saved_state
from averaging.training.common import Common
from averaging.training.donation import Donation
from averaging.training.handover import Handover
from averaging.training.historian import Historian
from averaging.training.host import AttachedHost
from averaging.training.interpreter import Interpreter
from averaging.training.joining import Joining
from averaging.training.late_work import LateWork
from averaging.training.leaving import Leaving
from averaging.training.own_data import OwnData
from averaging.training.parts import Parts
from averaging.training.rounds import Rounds
from averaging.training.safepoints import Safepoints
from averaging.training.saved_state import Unsent
from averaging.training.start import Start
from averaging.training.synchronous import SynchronousWorker
from averaging.training.witness import Witness
from averaging.training.worker import Worker
from averaging.transfer.donor import StateSource
from peers import Node, loop
from peers.transport.hivemind_parts import HivemindDHT, PeerID

logger = logging.getLogger(__name__)

PACE_SMOOTHING = 0.3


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
        self._run_name = run
        self._handover = Handover()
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
            settings=tuple((name, value[:MAX_NAME]) for name, value in (agreed[0], *session.round_settings)),
            streams=self._own_data.marks,
            recipe=self._handover.recipe,
            is_handed_over=self._handover.left is not None,
        )
        first = resuming.first_progress(replica, trained_steps, may_declare=rules.declares_weights)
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
        late_work = LateWork(parts)
        self._leaving = Leaving(parts)
        self.data = DataShares(self._lane, session.post_taken)
        donation = Donation(run, parts, self.data)
        witness = (
            Witness(parts, donation) if session.audits and not topology.in_groups else None
        )  # groups share no position
        testify = witness.testify if witness else Testimony
        self._state_source = StateSource(donation.capture, donation.progress, testify, donation.lend)
        rounds = Rounds(parts, donation, witness, late_work, self._own_data)
        joining = self._joining = Joining(parts, donation.log, late_work, self.data, run, rules)
        self._start = Start(
            parts, joining, late_work, self.data, run, trained_steps, may_declare=rules.declares_weights
        )
        self._interpreter = Interpreter(parts, rounds, joining, rules.timeout, on_round)
        self._handed_over: Position | None = None  # where the last recipe has left this peer
        self._entered: tuple[int, float] | None = None  # the step, and the time
        self._has_obeyed = False  # before this pass of the loop
        self._pace = 0.0  # seconds of training for one step

    def enter(self, resume: resuming.Resume | None) -> None:
        self.replica.schedule.follow(self.session.lock, drives=self.strategy.accumulates())
        saved_state.check_sendable(self._worker)
        was_in_round = resume is not None and self._start.load(resume)
        resumed = self.historian.view.progress
        self._handed_over = resumed.position if self._handover.left else None
        if self._handed_over and not self._worker.script.knows_its_settings:
            logger.warning("This script has restored its optimizer before attach, so it cannot change the run's rate.")
        self.session.open(Owner(self._state_source, self._describe, self._on_news, self._lend_vote))
        if line := os.environ.get(LINE_VARIABLE):
            self._line = loop.submit(display.keep_line(Path(line), self.session))
        self.data.announce()
        self._interpreter.run(History.enter)
        self._worker.script.enforce()
        self.session.wait_until_heard()  # until then the others take this peer to be loading, and step without it
        if was_in_round and self.historian.view.progress is resumed:
            self._restart_round()
        view = self.historian.view
        self._own_data.compare_seeds(view.statuses)
        self._own_data.on_joined(
            view.progress.steps if view.progress.position != resumed.position else 0, view.statuses
        )
        self._start.on_entered(resumed.position)
        self._interpreter.waited = 0.0
        self._interpreter.step_ended = time.monotonic()
        self._entered = self.steps, time.monotonic()
        self._leaving.on_entered()

    def close(self) -> None:
        self._leaving.note_cause(sys.exception())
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
        self._start.find_late_schedulers()
        if not is_local:
            self._worker.rates.check()
        if self._notice_new_weights():
            batch = Batch()  # its gradients belong to weights that are gone
        self.safepoints.park()  # here the scheduler has caught up with the last step
        has_obeyed, self._has_obeyed = self._has_obeyed, False
        if not (is_local or has_obeyed) and self._interpreter.obey():
            self.flush(None)
            raise RunStoppedError(f"The organiser has stopped the run at step {self.steps}.")
        if not is_local and self.historian.view.newer_recipe:
            self._leave_for_new_recipe()
        self._own_data.compare_seeds(self.historian.view.statuses)
        self.session.telemetry.count_samples(batch.samples)
        if not is_local:
            self.replica.schedule.before_step()
            seconds = time.monotonic() - self._interpreter.step_ended
            self._pace += (seconds - self._pace) * (PACE_SMOOTHING if self._pace else 1)
            self.session.telemetry.count_time(self._pace, seconds, self._interpreter.waited)
            self._interpreter.waited = 0.0
            self.historian.post(news.BatchTrained(self._pace * self.strategy.interval()))
        self._worker.begin_step(batch, is_local=is_local, clips=clips)
        if self.session.is_bounded:
            self._common.begin()
        if self.strategy.is_synchronous and not is_local:
            try:
                self._interpreter.run(History.synchronous_step)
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
        self._handover.note_step()
        self._interpreter.end_step(self._worker.end_step(is_local=is_local))
        if not is_local:
            if not self.strategy.is_synchronous:
                delays = self.strategy.delays()
                self._interpreter.run(lambda history: history.local_step(*delays))
                self._follow_the_fastest()
                self._worker.script.enforce()
            self._interpreter.step_ended = time.monotonic()
        self._worker.hand_back(has_stepped=True)

    def may_go_on(self) -> bool:
        """Wait while the organiser has paused the run, and return False if it is stopped."""
        self._has_obeyed = True
        is_stopped = self._interpreter.obey()
        if self.historian.view.newer_recipe:
            self._leave_for_new_recipe()
        return not is_stopped

    def on_steps_read(self) -> None:
        self._worker.rates.on_steps_read()

    def flush(self, timeout: float | None) -> None:
        deadline = NEVER if timeout is None else time.monotonic() + timeout
        self._run_flush(lambda history: flush.flush(history, deadline, self.strategy.final_rounds()))

    def _leave_for_new_recipe(self) -> NoReturn:
        if not self.historian.view.status.is_leaving:  # or the script has caught the error, and steps again
            self._run_flush(lambda history: flush.end_recipe(history, self.strategy.final_rounds()))
            if self.historian.view.progress.position.rounds:
                self._handover.leave(self.state_dict)
            self.historian.ask(History.begin_to_leave)
        text = f"The run moves to recipe {self.historian.view.newer_recipe} at step {self.steps}."
        logger.warning("%s", text if self._handover.recipe else f"{text} Start its script to go on.")
        raise RunUpgradedError(text)

    def _run_flush(self, procedure: Callable[[History], Procedure[None]]) -> None:
        self._worker.take_over()
        self._notice_new_weights()
        self.safepoints.park()
        self._interpreter.run(procedure)
        self._follow_the_fastest()
        self._worker.hand_back()
        self._interpreter.step_ended = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        strategy = self.strategy
        # A round with a fixed delay cannot be applied early. It starts again when the state is loaded.
        # So does one that other ranks would have to apply, because they may not be calling.
        must_wait = strategy.is_synchronous or strategy.delays()[0] or self.replica.has_ranks
        if self.historian.view.has_round and not (must_wait or self.session.failure):
            self._worker.take_over()
            self._interpreter.run(lambda history: history.settle(time.monotonic() + history.pace.straggler_wait))
            self._worker.hand_back()
        unsent = Unsent(
            self._worker.unapplied,
            strategy.unsent_state(),
            self.historian.view.has_round,
            self.session.compression,
            self.data.state_dict(),
            self.session.arrears,
        )
        return saved_state.to_checkpoint(
            saved_state.export(self._worker, self.historian.view.progress, self._run_name), unsent
        )

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        was_in_round = self._start.load(saved)
        if not self._return_to_handover() and was_in_round:
            self._restart_round()

    def catch_up(self) -> bool:
        """Load the swarm's state if this peer is behind, and return whether it did."""
        if self._notice_new_weights():
            return True
        return not self.historian.view.has_round and self._interpreter.run(lambda history: history.catch_up.run())

    def sampler(self, size: int, seed: int) -> Sampler[int]:
        return self.data.sampler(size, seed)

    @property
    def last_round(self) -> RoundResult | None:
        return self._interpreter.last_round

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
        run = display.run_report(view, self.session.name, view.outage or self._interpreter.solitude.reason)
        age = time.monotonic() - self._entered[1] if self._entered else 0.0
        run = replace(run, recipe=self._handover.recipe, entry=self._entered and Entered(self._entered[0], age))
        return replace(report, step=view.progress.steps, run=run)

    def _lane(self) -> tuple[int, int]:
        """Return this peer's place among the members that have not finished, and their number."""
        me, view = str(self.peer_id), self.historian.view
        finished = {peer for peer, status in view.statuses.items() if status.has_flushed}
        others = (view.members | self.session.distant_members()) - finished - {me}
        return sum(peer < me for peer in others), len(others) + 1

    # Between the user's calls

    def _restart_round(self) -> None:
        if not (self.strategy.is_synchronous or self.session.failure):
            self._interpreter.run(
                lambda history: history.start_round(steps_ago=history.known.progress.steps_since_round)
            )

    def _notice_new_weights(self) -> bool:
        """Return whether weights that the script has loaded have given way to the run's."""
        if not self._start.notice_new_weights():
            return False
        has_returned = self._return_to_handover()
        return self._interpreter.run(lambda history: history.catch_up.run()) or has_returned

    def _return_to_handover(self) -> bool:
        """A script may load its own last checkpoint, and in an upgrade nobody else may have the rounds since."""
        view, handed_over, path = self.historian.view, self._handed_over, self._handover.left
        own = view.progress.position
        if not (handed_over and path) or view.status.has_contributed or best_of([handed_over, own]) == own:
            return False
        logger.warning(
            "What the script has loaded is older than the state that the last recipe has left, which goes on."
        )
        self._start.load(resuming.opened(path, self._run_name))
        return True

    def _follow_the_fastest(self) -> None:
        with self.session.lock:  # or a joiner could copy the count without the schedule
            if (
                skipped := self.historian.ask(lambda history: history.pace.follow_the_fastest())
            ) or self.strategy.steps_at_own_pace():
                self.replica.schedule.skip(skipped)
        if skipped:
            self._worker.rates.on_skipped(skipped)
