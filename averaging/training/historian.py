"""The one owner of a peer's `History`. Other threads post news and read a frozen view."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from averaging.errors import AveragingError, RankError
from averaging.protocol.run import actions
from averaging.protocol.run.actions import Action, Procedure
from averaging.protocol.run.history import History, View
from averaging.protocol.run.news import News
from averaging.roles.member import Session
from averaging.timeouts import WAKE_SECONDS
from peers.loop import in_background
from peers.text import printable

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Historian:
    """It tells the other members whenever the history's status changes.

    :param check: raises if waiting is of no use any more.
    """

    def __init__(self, history: History, session: Session, check: Callable[[], None]) -> None:
        self._history = history
        self._session = session
        self._check = check
        self._view: View | None = None  # until the next change
        self._changed = threading.Condition()  # the event loop takes it too, so it is never held for long

    @property
    def view(self) -> View:
        with self._changed:
            self._view = self._view or self._history.view()
            return self._view

    def post(self, news: News) -> None:
        self.ask(lambda history: history.handle(news))

    def ask(self, question: Callable[[History], T]) -> T:
        """Return the history's answer to a question that depends on the time, or that it takes note of."""
        with self._changed:
            self._history.known.now = time.monotonic()
            try:
                return question(self._history)
            finally:
                self._on_changed()
                self._changed.notify_all()

    def run(self, start: Callable[[History], Procedure[T]], perform: Callable[[Action], bool | None]) -> T:
        """Run a procedure on the training thread. `perform` carries out the actions that touch tensors."""
        procedure = start(self._history)
        answer: Any = None
        try:
            while True:
                action = self._next_action(procedure, answer)
                if isinstance(action, actions.Warn):
                    logger.warning("%s", printable(action.text, 4000))
                    answer = None
                    continue
                try:
                    answer = perform(action)
                except RankError:
                    raise
                except AveragingError as error:  # the history knows which of these training survives
                    answer = error
        except StopIteration as end:
            value: T = end.value
            return value
        finally:
            self.ask(lambda _: procedure.close())

    def check_alive(self) -> None:
        if self._session.failure:
            raise AveragingError(f"This peer has left the run: {self._session.failure}")

    def _next_action(self, procedure: Procedure[Any], answer: Any) -> Action:
        with self._changed:  # from the decision to wait until the wait, so that no news slips in between
            while True:
                self.check_alive()
                now = self._history.known.now = time.monotonic()
                self._view = None
                action = procedure.throw(answer) if isinstance(answer, AveragingError) else procedure.send(answer)
                answer = None
                self._on_changed()
                if not isinstance(action, actions.Wait):
                    return action
                self._check()
                self._changed.wait(min(action.until - now, WAKE_SECONDS))

    def _on_changed(self) -> None:
        self._view = None
        if self._session.roster and (status := self._history.status_to_post(is_sign_of_life=not in_background())):
            self._session.post(status)
