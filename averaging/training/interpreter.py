"""Runs the history's procedures, and carries out the actions that they ask for."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from averaging.errors import AveragingError
from averaging.protocol.run import actions, news
from averaging.protocol.run.actions import Action, Procedure
from averaging.protocol.run.history import History
from averaging.protocol.run.positions import RoundRecord
from averaging.rounds.result import RoundResult
from averaging.training import saved_state
from averaging.training.joining import Joining
from averaging.training.parts import Parts
from averaging.training.rounds import Rounds
from averaging.training.solitude import Solitude

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Interpreter:
    """Its methods run on the training thread."""

    def __init__(
        self,
        parts: Parts,
        rounds: Rounds,
        joining: Joining,
        timeout: float | None,
        on_round: Callable[[RoundResult], None],
    ) -> None:
        self.last_round: RoundResult | None = None
        self.solitude = Solitude()
        self.step_ended = 0.0
        self.waited = 0.0  # seconds in rounds and downloads, since the last step began
        self._session, self._historian, self._worker, self._safepoints, _ = parts
        self._rounds = rounds
        self._joining = joining
        self._timeout = timeout
        self._on_round = on_round
        self._unreported: RoundResult | None = None
        self._has_checked_state = False

    def run(self, procedure: Callable[[History], Procedure[T]]) -> T:
        began = time.monotonic()
        try:
            with self._safepoints.resting():
                return self._historian.run(procedure, self._safepoints.resting(False)(self._perform))
        except KeyboardInterrupt:
            self._perform(actions.CancelRound())
            raise
        finally:
            self.waited += time.monotonic() - began
            self._joining.drop()
            if not self._historian.view.status.is_away:
                self._joining.forget()

    def obey(self) -> bool:
        """Return whether the run is stopped."""
        if not self._historian.view.is_halted:
            return False
        waited = self.waited
        is_stopped = self.run(History.obey)
        self.step_ended += self.waited - waited  # a pause is neither training nor waiting for a round
        self.waited = waited
        if is_stopped:
            logger.warning("The organiser has stopped the run at step %d.", self._historian.view.progress.steps)
        return is_stopped

    def end_step(self, has_stepped: bool) -> None:
        if has_stepped:
            self._historian.post(news.Stepped())
        self._safepoints.after_step()
        if has_stepped and not self._has_checked_state:  # an optimizer makes its state in its first step
            self._has_checked_state = True
            saved_state.check_sendable(self._worker)
        self._report_round()

    def _report_round(self) -> None:
        result, self._unreported = self._unreported, None
        if result is not None:
            self.last_round = result
            self._on_round(result)

    def _perform(self, action: Action) -> bool | None:
        match action:
            case actions.AskIfDue():
                return self._worker.strategy.is_due()
            case actions.CheckAdmission() if refusal := self._session.refusal():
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
                self._session.end_search(donors)
            case actions.StartDownload():
                self._joining.start(action, self._timeout)
            case actions.InstallDownload(keeps_work):
                self._joining.install_download(keeps_work)
            case actions.DropDownload():
                self._joining.drop()
        return None

    def _apply_round(self, record: RoundRecord) -> None:
        result = self._rounds.apply(record)
        view = self._historian.view
        is_flushing = view.status.is_flushing
        self.solitude.on_round(self._why_alone() if len(record.claims) == 1 and not is_flushing else "")
        if record.samples or self.last_round is None or not is_flushing:
            self._unreported = result
        if not self._worker.strategy.is_synchronous:
            self._report_round()
        elif is_flushing:
            self.end_step(self._worker.end_idle_step(view.progress.order.lr_scale))

    def _why_alone(self) -> str:
        obstacles = self._session.obstacles()
        return obstacles[0] if obstacles else self._historian.ask(lambda history: history.known.others.why_absent())
