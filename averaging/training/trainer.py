"""One attached peer. It joins a history, a session and a worker, and does what the history asks of the other two."""

import contextlib
import dataclasses
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch.utils.data import Sampler

from averaging.data.sampler import DataShares
from averaging.environment import LINE_VARIABLE
from averaging.errors import RunStoppedError
from averaging.limits import MAX_GROUP, MAX_NAME
from averaging.protocol.round import topology
from averaging.protocol.run import actions, flush
from averaging.protocol.run.actions import Action, Procedure
from averaging.protocol.run.catch_up import FOREIGN
from averaging.protocol.run.history import History
from averaging.protocol.run.positions import RoundRecord, Status, donor_progress
from averaging.protocol.run.progress import Rules, progress_in
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.report_messages import Place
from averaging.replica.joint import name_of
from averaging.replica.replica import Part, Replica
from averaging.replica.source import steps_taken
from averaging.roles.member import Session, SessionOptions
from averaging.rounds.result import RoundResult
from averaging.settings import description_of
from averaging.strategies import Batch, Outcome, Strategy
from averaging.training import display, resuming, saved_state, solitude
from averaging.training.donation import Donation
from averaging.training.historian import Controller
from averaging.training.host import AttachedHost
from averaging.training.joining import Joining
from averaging.training.round_log import Entry
from averaging.training.running_round import Attempt, End
from averaging.training.safepoints import Safepoints
from averaging.training.saved_state import Unsent
from averaging.training.synchronous import SynchronousWorker
from averaging.training.witness import Witness
from averaging.training.worker import Worker
from averaging.transfer.donor import Sharing
from peers import Node, loop
from peers.transport.libp2p import HivemindDHT, PeerID

logger = logging.getLogger(__name__)
T = TypeVar("T")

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
        self.replica = replica
        self.last_round: RoundResult | None = None
        self.history = History(rules, resuming.first_progress(replica, trained_steps), time.monotonic())
        self._run_name = run
        self._trained_steps = trained_steps
        rules = dataclasses.replace(rules, needs_one_group=strategy.needs_one_group)
        model_bytes = sum(each.nbytes for each in replica.parameters() if each.requires_grad)
        sizes = rules.min_peers, min(MAX_GROUP, rules.target_group_size or MAX_GROUP)
        self.session = Session(
            node,
            run,
            options,
            # Even a client shares, because its model may be the one that goes on.
            Sharing(lambda query: self._donation.capture(query), self._rank, allowed=True),
            group_sizes=None if rules.has_hubs else sizes,
            hubs=topology.count_for(model_bytes) * rules.has_hubs,
            current_step=lambda: self.history.progress.steps,
            agreed=(("strategy", description_of(strategy)), ("optimizer", name_of(replica.optimizer))),
        )
        replica.lock = self.session.lock
        self.safepoints = Safepoints(self.session.lock, replica.own_tensors, replica.own_parameters)
        self._controller = Controller(self.history, self.session, self._perform, replica.check_ranks)
        self.data = DataShares(self.seat, self.session.post_taken)
        self.session.on_taken = self.data.on_taken
        host = AttachedHost(replica, self.history, self._controller)
        self._worker = (SynchronousWorker if strategy.is_synchronous else Worker)(replica, strategy, host)
        self.history.rules = dataclasses.replace(
            rules,
            strategy=strategy.name,
            steps_at_own_pace=strategy.steps_at_own_pace(),
            is_synchronous=strategy.is_synchronous,
            final_rounds=self._worker.strategy.final_rounds(),
            settings=tuple((name, value[:MAX_NAME]) for name, value in self.session.round_settings),
        )
        self._on_round = on_round
        self._unreported: RoundResult | None = None
        self._attempt: Attempt | None = None
        self._joining = Joining(self.session, self._controller, self._worker, self.safepoints, self._on_installed)
        self._donation: Donation = Donation(
            run, self._worker, self.safepoints, self.session.lock, self._controller.history, lambda: self._attempt
        )
        self._witness: Witness | None = None
        if self.session.audits and rules.has_hubs:  # peers that average in groups share no position
            self._witness = Witness(self._donation, self.safepoints, self.session.lock, self._controller.history)
            self.session.sharing.testify = self._witness.testify
        self.session.on_order = self._controller.on_order
        self.session.telemetry.place = self._place
        self._solitude = solitude.Solitude()
        self._is_replaying = False
        self._has_checked_state = False
        self._optimizer_steps_at_entry = 0
        self._weights_at_entry: bytes | None = None
        self._step_ended = 0.0
        self._waited = 0.0  # seconds in rounds and downloads, since the last step began
        self._pace = 0.0  # seconds of training for one step

    def enter(self, resume: resuming.Resume | None) -> None:
        self.replica.schedule.follow(self.session.lock, drives=self._worker.strategy.accumulates())
        saved_state.check_sendable(self._worker)
        was_in_round = resume is not None and self._load(resume)
        resumed = self.history.progress
        self.session.open(listener=self._controller)
        if line := os.environ.get(LINE_VARIABLE):
            self._line = loop.submit(display.keep_line(Path(line), self.session))
        self.data.announce()
        self._run(self.history.enter())
        if was_in_round and self.history.progress is resumed:
            self._restart_round()
        is_as_given = resume is None and not self.history.has_met_others
        self._weights_at_entry = resumed.position.id if is_as_given else self.replica.fingerprint()
        self._optimizer_steps_at_entry = steps_taken(self.replica.optimizer)
        self._waited = 0.0
        self._step_ended = time.monotonic()

    def close(self) -> None:
        self.session.close()
        self._worker.close()

    # The user's calls

    def before_step(self, batch: Batch, *, is_local: bool) -> bytes | None:
        """Return None to skip the optimizer's step, or else its seed, which may be empty."""
        if self._notice_new_weights():
            batch = Batch()  # its gradients belong to weights that are gone
        self.safepoints.park()  # here the scheduler has caught up with the last step
        if self.history.is_halted and not is_local:
            self._obey()
        self.session.telemetry.count_samples(batch.samples)
        if not is_local:
            self.replica.schedule.before_step()
            seconds = time.monotonic() - self._step_ended
            self._pace += (seconds - self._pace) * (PACE_SMOOTHING if self._pace else 1)
            self.session.telemetry.count_time(self._pace, seconds, self._waited)
            self._waited = 0.0
            with self._controller.history() as history:
                history.on_batch(self._pace * self._worker.strategy.interval())
        self._worker.begin_step(batch, is_local=is_local)
        if self._worker.strategy.is_synchronous and not is_local:
            try:
                self._run(self.history.synchronous_step())
            except BaseException:
                self._worker.cancel_step()
                raise
        self.safepoints.before_step()
        if not is_local:
            self._worker.rates.apply(self.history.progress.order.lr_scale)
        return self._worker.step_seed()

    def after_step(self, *, is_local: bool) -> None:
        self._worker.rates.undo()
        self.replica.note_step()
        self._end_step(self._worker.end_step(is_local=is_local))
        if not is_local:
            if not self._worker.strategy.is_synchronous:
                self._run(self.history.local_step(*self._worker.strategy.delays()))
                self._follow_the_fastest()
            self._step_ended = time.monotonic()

    def flush(self, timeout: float | None) -> None:
        deadline = NEVER if timeout is None else time.monotonic() + timeout
        self._notice_new_weights()
        self.safepoints.park()
        self._run(flush.flush(self.history, deadline))
        self._follow_the_fastest()
        self._step_ended = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        strategy = self._worker.strategy
        # A round with a fixed delay cannot be applied early. It starts again when the state is loaded.
        # So does one that other ranks would have to apply, because they may not be calling.
        must_wait = strategy.is_synchronous or strategy.delays()[0] or self.replica.has_ranks
        if self.history.has_round and not (must_wait or self.session.failure):
            self._run(self.history.settle(time.monotonic() + self.history.straggler_wait))
        unsent = Unsent(
            self._worker.unapplied,
            strategy.unsent_state(),
            self.history.has_round,
            self.session.compression,
            self.data.state_dict(),
        )
        self.replica.refresh()
        return saved_state.to_checkpoint(
            saved_state.export(self._worker, self.history.progress, self._run_name), unsent
        )

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if self._load(saved):
            self._restart_round()

    def catch_up(self) -> bool:
        """Load the swarm's state if this peer is behind, and return whether it did."""
        if self._notice_new_weights():
            return True
        return not self.history.has_round and self._run(self.history.catch_up.run())

    def sampler(self, size: int, seed: int) -> Sampler[int]:
        return self.data.sampler(size, seed)

    @property
    def steps(self) -> int:
        return self.history.progress.steps

    @property
    def node(self) -> Node | HivemindDHT:
        return self.session.node

    @property
    def peer_id(self) -> PeerID:
        return self.session.node.peer_id

    @property
    def has_company(self) -> bool:
        return bool(self.history.others.members)

    @property
    def strategy(self) -> Strategy:
        """This peer's own copy."""
        return self._worker.strategy

    def others(self) -> list[Status]:
        """Return what the other members have last said. Any thread."""
        with self._controller.history() as history:
            return list(history.others.latest.values())

    def seat(self) -> tuple[int, int]:
        """Return this peer's rank among the members that have not finished, and their number. Any thread."""
        me = str(self.session.node.peer_id)
        with self._controller.history() as history:
            finished = {peer for peer, status in history.others.latest.items() if status.has_flushed}
            others = (history.others.members | self.session.distant_members()) - finished - {me}
        return sum(peer < me for peer in others), len(others) + 1

    @property
    def is_stepping_by_itself(self) -> bool:
        """Whether a call of `optimizer.step()` is ours, and not the user's."""
        return self.history.is_flushing or self._is_replaying

    def _obey(self) -> None:
        waited = self._waited
        is_stopped = self._run(self.history.obey())
        self._step_ended += self._waited - waited  # a pause is neither training nor waiting for a round
        self._waited = waited
        if is_stopped:
            self.flush(None)
            text = f"The organiser has stopped the run at step {self.steps}."
            logger.warning("%s", text)
            raise RunStoppedError(text)

    def _place(self) -> Place:
        with self._controller.history() as history:
            return display.place_of(history, self.session.name, self._solitude.reason)

    def _load(self, saved: resuming.Resume) -> bool:
        """Return whether the state was saved in the middle of a round."""
        self.replica.fetch(Part.SAVED)
        try:
            state, unsent = resuming.read(saved, self._worker, self._run_name, self.session.compression)
            with self._controller.history() as history:
                steps = history.catch_up.trained_steps_elsewhere()
            if steps is not None and progress_in(state[0]).position.is_foreign:
                raise ValueError(FOREIGN.format(steps))
            with self._replaying():
                self._joining.install(state, unsent)
        except ValueError as error:
            raise ValueError(f"This state cannot be loaded, and nothing changed: {error}") from error
        if unsent.data is not None:
            self.data.load(unsent.data)
        return unsent.is_in_round

    def _restart_round(self) -> None:
        if not (self._worker.strategy.is_synchronous or self.session.failure):
            self._run(self.history.start_round(steps_ago=self.history.progress.steps_since_round))

    def _notice_new_weights(self) -> bool:
        """Weights that the user has loaded since `enter` start a history of their own. Return whether that lost."""
        self._controller.check_alive()
        at_entry, self._weights_at_entry = self._weights_at_entry, None
        self.replica.fetch(Part(0) if at_entry is None else Part.KEPT)
        if at_entry is None or self.replica.fingerprint() == at_entry:
            return False
        # An optimizer's state that came from a donor says nothing about these weights.
        is_restored = steps_taken(self.replica.optimizer) != self._optimizer_steps_at_entry
        is_own = is_restored or not self.history.has_met_others
        progress = resuming.first_progress(
            self.replica, self._trained_steps if is_own else self._trained_steps or 0, is_loaded=True
        )
        with self.session.replacing_state():
            self._worker.strategy = self._worker.fresh_strategy()
            self._on_installed()
            with self._controller.history() as history:
                history.on_installed(progress)
        return self._run(self.history.catch_up.run())

    def _on_installed(self) -> None:
        self._attempt = None
        self._weights_at_entry = None
        self._donation.log.clear()

    @contextlib.contextmanager
    def _replaying(self) -> Iterator[None]:
        self._is_replaying = True
        try:
            yield
        finally:
            self._is_replaying = False

    def _end_step(self, has_stepped: bool) -> None:
        if has_stepped:
            with self._controller.history() as history:
                history.on_step()
        self.safepoints.after_step()
        if has_stepped and not self._has_checked_state:  # an optimizer makes its state in its first step
            self._has_checked_state = True
            self.replica.refresh()
            saved_state.check_sendable(self._worker)
        self._report_round()

    def _follow_the_fastest(self) -> None:
        if self.history.rules.steps_at_own_pace:
            with self.session.lock:  # or a joiner could copy the count without the schedule
                with self._controller.history() as history:
                    skipped = history.follow_the_fastest()
                self.replica.schedule.skip(skipped)

    def _report_round(self) -> None:
        result, self._unreported = self._unreported, None
        if result is not None:
            self.last_round = result
            self._on_round(result)

    # The history's actions

    def _run(self, procedure: Procedure[T]) -> T:
        began = time.monotonic()
        try:
            return self._controller.run(procedure)
        except KeyboardInterrupt:
            self._perform(actions.CancelRound())
            raise
        finally:
            self._waited += time.monotonic() - began
            self._joining.drop()
            if not self.history.catch_up.is_away:
                self._joining.forget()

    def _perform(self, action: Action) -> bool | None:
        match action:
            case actions.AskIfDue():
                return self._worker.strategy.is_due()
            case actions.StartRound():
                self._start_round(action)
            case actions.ResizeRound(min_size):
                self.session.resize(min_size)
            case actions.CancelRound() if self._attempt:
                self._attempt.cancel()
            case actions.ApplyRound(record):
                self._apply_round(record)
            case actions.DropRound():
                self._drop_round()
            case actions.EndSearch(donors):
                self.session.end_search(donors)
            case actions.StartDownload():
                self._joining.start(action, self.history.rules.timeout)
            case actions.InstallDownload(keeps_work):
                with self._replaying():
                    self._joining.install_download(keeps_work)
            case actions.DropDownload():
                self._joining.drop()
        return None

    def _rank(self) -> tuple[int, int]:
        with self._controller.history() as history:
            return donor_progress(history.status)

    def _wants_log(self) -> bool:
        with self._controller.history() as history:
            return history.others.want_log(history.now) or (self._witness is not None and history.others.want_seal)

    def _start_round(self, action: actions.StartRound) -> None:
        self.session.keep_coded_means(self._wants_log() or self.session.audits)  # witnesses must all log one form
        if self.history.is_flushing:
            self.replica.fetch(Part.REMAINDER)
            self._worker.begin_idle_step()
        try:
            attempt = self._attempt = Attempt(self.session, self._worker, action, self.history.progress.groups)
        except BaseException:
            self._drop_round()
            raise

        started = weakref.ref(attempt)  # or its own callback would keep its tensors alive

        def report(end: End) -> None:
            with self._controller.history() as history:
                if self._attempt is not None and started() is self._attempt:
                    history.on_round_ended(end)

        attempt.when_ended(report)

    def _apply_round(self, record: RoundRecord) -> None:
        me = self.session.node.peer_id
        is_synchronous = self._worker.strategy.is_synchronous
        with self.session.lock:  # or a joiner could copy half of the change
            attempt, self._attempt = self._attempt, None
            assert attempt is not None
            try:
                self._worker.fetch_for_round()
                entry = self._witnessed(attempt, record)
                result, means = attempt.accept()
            except BaseException:
                self._drop_round()
                raise
            if is_synchronous:
                self.safepoints.before_step()
            self._worker.apply(Outcome(means, record.samples, me in result.excluded))
            self._worker.agree_on_step(record, str(me))
            if entry or len(record.claims) > 1:
                self._worker.seed_step(record.position.id)
            if entry:
                self._donation.keep(entry)
            else:
                self._donation.log.clear()
            with self._controller.history() as history:
                history.on_applied(record)
            self.safepoints.touch()
        with self._controller.history() as history:
            is_alone = len(record.claims) == 1 and not history.is_flushing
            reason = solitude.reason_for(history.others, self.session.obstacles()) if is_alone else ""
        self._solitude.on_round(reason)
        if record.samples or self.last_round is None or not self.history.is_flushing:
            self._unreported = result
        if not is_synchronous:
            self._report_round()
        elif self.history.is_flushing:
            self._end_step(self._worker.end_idle_step(self.history.progress.order.lr_scale))

    def _witnessed(self, attempt: Attempt, record: RoundRecord) -> Entry | None:
        """Return the round's entry for the log, if anybody wants one."""
        before = self.history.progress
        entry = self._donation.entry_for(attempt, before, record) if self._wants_log() else None
        if self._witness:
            with self._controller.history() as history:
                is_wanted = history.others.want_seal
            self._witness.before_round(before.position, record.position, entry, seals_state=is_wanted)
        return entry

    def _drop_round(self) -> None:
        self._attempt = None
        self._worker.abort()
        if self.history.is_flushing:
            self._worker.cancel_step()
