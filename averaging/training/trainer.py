"""One attached peer. It joins a history, a session and a worker, and does what the history asks of the other two."""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from averaging.engine.futures import LoopFuture
from averaging.engine.rounds.result import RoundResult
from averaging.engine.session import Session, SessionOptions
from averaging.engine.state.donor import Sharing
from averaging.engine.state.image import Image, State
from averaging.limits import MAX_GROUP
from averaging.protocol import actions, flush
from averaging.protocol.actions import Action, Procedure
from averaging.protocol.fields import NEVER
from averaging.protocol.history import DownloadFailure, History, Progress, Rules
from averaging.protocol.positions import Position, RoundRecord
from averaging.settings import description_of
from averaging.strategies import Batch, Outcome, Strategy
from averaging.timeouts import DONOR_STALL_SECONDS, LEAST_STALL_SECONDS
from averaging.training import saved_state
from averaging.training.attempt import Attempt
from averaging.training.controller import Controller
from averaging.training.host import AttachedHost
from averaging.training.replica import Replica
from averaging.training.safepoints import Safepoints
from averaging.training.saved_state import Unsent
from averaging.training.source import steps_taken
from averaging.training.synchronous import SynchronousWorker
from averaging.training.worker import Worker
from peers import Node
from peers.libp2p import HivemindDHT
from peers.text import printable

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
    ) -> None:
        self.replica = replica
        self.last_round: RoundResult | None = None
        self.history = History(rules, self._first_progress(), time.monotonic())
        sizes = rules.min_peers, min(MAX_GROUP, rules.target_group_size or MAX_GROUP)
        self.session = Session(
            node,
            run,
            options,
            # Even a client shares, because its model may be the one that goes on.
            Sharing(self._capture, lambda: (self.history.progress.position.rounds, 0), allowed=True),
            group_sizes=None if strategy.needs_one_group else sizes,
            current_step=lambda: self.history.progress.steps,
            agreed=(("strategy", description_of(strategy)), ("optimizer", type(replica.optimizer).__name__)),
        )
        self.safepoints = Safepoints(self.session.lock, lambda: replica.shared_tensors().values())
        self._controller = Controller(self.history, self.session, self._perform)
        host = AttachedHost(replica, self.history, self._controller)
        self._worker = (SynchronousWorker if strategy.is_synchronous else Worker)(replica, strategy, host)
        self.history.rules = dataclasses.replace(
            rules,
            strategy=strategy.name,
            needs_one_group=strategy.needs_one_group,
            checks_drift=strategy.is_synchronous,
            final_rounds=self._worker.strategy.final_rounds(),
        )
        self._on_round = on_round
        self._unreported: RoundResult | None = None
        self._attempt: Attempt | None = None
        self._download: LoopFuture[State] | None = None
        self._weights_at_entry: bytes | None = None
        self._step_ended = 0.0
        self._pace = 0.0  # seconds of training for one step

    def enter(self) -> None:
        self.session.open(listener=self._controller)
        self._run(self.history.enter())
        has_loaded = self.history.has_met_others
        self._weights_at_entry = (self._first_progress() if has_loaded else self.history.progress).position.id
        self._step_ended = time.monotonic()

    def close(self) -> None:
        self.session.close()
        self._worker.close()

    # The user's calls

    def before_step(self, batch: Batch, *, is_local: bool) -> None:
        if self._notice_new_weights():
            batch = Batch()  # its gradients belong to weights that are gone
        self.safepoints.park()  # here the scheduler has caught up with the last step
        self.session.telemetry.count_samples(batch.samples)
        if not is_local:
            seconds = time.monotonic() - self._step_ended
            self._pace += (seconds - self._pace) * (PACE_SMOOTHING if self._pace else 1)
            with self._controller.history() as history:
                history.on_batch(self._pace * self._worker.strategy.interval())
        self._worker.begin_step(batch, is_local=is_local)
        if self._worker.strategy.is_synchronous and not is_local:
            try:
                self._run(self.history.synchronous_step())
            except BaseException:
                self._worker.cancel_step()
                raise
        self._worker.let_optimizer_step()
        self.safepoints.before_step()

    def after_step(self, *, is_local: bool) -> None:
        self._end_step(is_local=is_local)
        if not is_local:
            if not self._worker.strategy.is_synchronous:
                self._run(self.history.local_step(*self._worker.strategy.delays()))
            self._step_ended = time.monotonic()

    def flush(self, timeout: float | None) -> None:
        deadline = NEVER if timeout is None else time.monotonic() + timeout
        self._notice_new_weights()
        self._run(flush.flush(self.history, deadline))
        self._step_ended = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        strategy = self._worker.strategy
        # A round with a fixed delay cannot be applied early. It starts again when the state is loaded.
        if self.history.has_round and not (strategy.is_synchronous or strategy.delays()[0] or self.session.failure):
            self._run(self.history.settle(time.monotonic() + self.history.straggler_wait))
        unsent = Unsent(
            self._worker.unapplied, strategy.unsent_state(), self.history.has_round, self.session.compression
        )
        return saved_state.to_checkpoint(saved_state.export(self._worker, self.history.to_share()), unsent)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        try:
            state, unsent = saved_state.from_checkpoint(saved, self.session.compression)
            self._install(state, unsent)
        except ValueError as error:
            raise ValueError(f"This state cannot be loaded, and nothing changed: {error}") from error
        if unsent.is_in_round and not (self._worker.strategy.is_synchronous or self.session.failure):
            self._run(self.history.start_round(steps_ago=self.history.progress.steps_since_round))

    def _first_progress(self) -> Progress:
        """An optimizer that was restored from a checkpoint outranks an untrained one."""
        samples = float(steps_taken(self.replica.optimizer))
        return Progress(Position(samples, 0, self.replica.fingerprint(whole_model=True)))

    def _notice_new_weights(self) -> bool:
        """Weights that the user has loaded since `enter` start a history of their own. Return whether that lost."""
        self._controller.check_alive()
        at_entry, self._weights_at_entry = self._weights_at_entry, None
        if at_entry is None or (progress := self._first_progress()).position.id == at_entry:
            return False
        with self.session.lock, self._controller.history() as history:
            self._worker.strategy = self._worker.fresh_strategy()
            history.on_installed(progress)
        return self._run(self.history.catch_up())

    def _end_step(self, *, is_local: bool) -> None:
        self.replica.note_step()
        if self._worker.end_step(is_local=is_local):
            with self._controller.history() as history:
                history.on_step()
        self.safepoints.after_step()
        self._report_round()

    def _report_round(self) -> None:
        result, self._unreported = self._unreported, None
        if result is not None:
            self.last_round = result
            self._on_round(result)

    # The history's actions

    def _run(self, procedure: Procedure[T]) -> T:
        try:
            return self._controller.run(procedure)
        except KeyboardInterrupt:
            self._perform(actions.CancelRound())
            raise
        finally:
            self._perform(actions.DropDownload())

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
            case actions.StartDownload(donors):
                self._start_download(donors)
            case actions.InstallDownload(keeps_work):
                self._install_download(keeps_work)
            case actions.DropDownload() if self._download:
                self._download.cancel()
                self._download = None
        return None

    @property
    def _steps_for_the_user(self) -> bool:
        """In a flush, a synchronous strategy's rounds have no `optimizer.step()` around them but ours."""
        return self.history.is_flushing and self._worker.strategy.is_synchronous

    def _start_round(self, action: actions.StartRound) -> None:
        if self._steps_for_the_user:
            self._worker.begin_step(Batch(), is_local=False)
        try:
            attempt = self._attempt = Attempt(self.session, self._worker, action)
        except BaseException:
            self._drop_round()
            raise

        def report(end: Any) -> None:
            with self._controller.history() as history:
                if attempt is self._attempt:
                    history.on_round_ended(end)

        attempt.when_ended(report)

    def _apply_round(self, record: RoundRecord) -> None:
        attempt, self._attempt = self._attempt, None
        assert attempt is not None
        me = self.session.node.peer_id
        with self.session.lock:  # or a joiner could copy half of the change
            try:
                result, means = attempt.accept()
            except BaseException:
                self._drop_round()
                raise
            if self._worker.strategy.is_synchronous:
                self.safepoints.before_step()
            self._worker.apply(Outcome(means, record.samples, me in result.excluded), record, str(me))
            with self._controller.history() as history:
                history.on_applied(record)
            self.safepoints.touch()
        if record.samples or self.last_round is None or not self.history.is_flushing:
            self._unreported = result
        if self._steps_for_the_user:
            if record.samples:
                self.replica.optimizer.step()
            self._end_step(is_local=False)
        elif not self._worker.strategy.is_synchronous:
            self._report_round()

    def _drop_round(self) -> None:
        self._attempt = None
        self._worker.abort()
        if self._steps_for_the_user:
            self._worker.cancel_step()

    def _start_download(self, donors: tuple[str, ...]) -> None:
        objections: list[str] = []

        def validate(state: State) -> None:
            try:
                saved_state.validate(self._worker, state)
            except ValueError as error:
                objections.append(printable(error))
                raise

        def report(download: LoopFuture[State]) -> None:
            if download.cancelled():
                return
            end: Position | DownloadFailure
            if error := download.exception():
                end = DownloadFailure(objections[0], is_unfit=True) if objections else DownloadFailure(str(error))
            else:
                end = saved_state.progress_in(download.result()[0]).position
            with self._controller.history() as history:
                if download is self._download:
                    history.on_download_ended(end)

        timeout = self.history.rules.timeout
        stall = None if timeout is None else min(DONOR_STALL_SECONDS, max(LEAST_STALL_SECONDS, timeout))
        own_bytes = sum(tensor.nbytes for tensor in self.replica.shared_tensors().values())
        self._download = self.session.download(validate, own_bytes, stall_seconds=stall, donors=donors)
        self._download.add_done_callback(report)  # type: ignore[arg-type]

    def _install_download(self, keeps_work: bool) -> None:
        assert self._download is not None
        try:
            self._install(self._download.result(), None if keeps_work else Unsent(Batch(), None))
            logger.info("Loaded the swarm's state at step %d", self.history.progress.steps)
        except ValueError as error:
            with self._controller.history() as history:
                history.on_download_ended(DownloadFailure(printable(error), is_unfit=True))

    def _install(self, state: State, unsent: Unsent | None) -> None:
        with self.session.replacing_state(unsent.compression if unsent else self.session.compression):
            saved_state.install(self._worker, state, unsent)
            self._attempt = None
            self._weights_at_entry = None
            with self._controller.history() as history:
                history.on_installed(saved_state.progress_in(state[0]))
            self.safepoints.touch()

    def _capture(self) -> Image:
        """Runs on a background thread, for a joiner."""
        return self.safepoints.capture(lambda: saved_state.export(self._worker, self.history.to_share()))
