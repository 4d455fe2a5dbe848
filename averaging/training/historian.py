"""Runs a `History` for real: news comes in from any thread, and its procedures run on the training thread."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from averaging.errors import AveragingError, RankError
from averaging.protocol.run import actions
from averaging.protocol.run.actions import Action, Procedure
from averaging.protocol.run.history import History
from averaging.protocol.run.orders import Order
from averaging.protocol.run.positions import Status
from averaging.roles.member import Session
from averaging.timeouts import WAKE_SECONDS
from peers.loop import in_background
from peers.roles import Departure
from peers.text import printable

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Controller:
    def __init__(
        self, history: History, session: Session, perform: Callable[[Action], bool | None], check: Callable[[], None]
    ) -> None:
        """`perform` carries out the actions that touch tensors. `check` raises if waiting is of no use any more."""
        self._check = check
        self._history = history
        self._session = session
        self._perform = perform
        self._changed = threading.Condition()  # the event loop takes it too, so it is never held for long

    @contextlib.contextmanager
    def history(self) -> Iterator[History]:
        """Yield the history to change it. Any thread."""
        with self._changed:
            self._history.now = time.monotonic()
            try:
                yield self._history
            finally:
                self._post_status()
                self._changed.notify_all()

    def run(self, procedure: Procedure[T]) -> T:
        answer: Any = None
        try:
            while True:
                action = self._next_action(procedure, answer)
                if isinstance(action, actions.Warn):
                    logger.warning("%s", printable(action.text, 4000))
                    answer = None
                    continue
                try:
                    answer = self._perform(action)
                except RankError:
                    raise
                except AveragingError as error:  # the history knows which of these training survives
                    answer = error
        except StopIteration as end:
            value: T = end.value
            return value
        finally:
            with self.history():
                procedure.close()

    def check_alive(self) -> None:
        if self._session.failure:
            raise AveragingError(f"This peer has left the run: {self._session.failure}")

    def on_member_up(self, peer: str, is_keeper: bool) -> None:
        with self.history() as history:
            history.others.on_up(peer, is_keeper)

    def on_member_down(self, peer: str, departure: Departure) -> None:
        with self.history() as history:
            history.others.on_down(
                peer, history.now, has_left=departure is Departure.GOODBYE, is_silent=departure is Departure.SILENT
            )

    def on_status(self, peer: str, status: Status) -> None:
        with self.history() as history:
            history.others.on_status(peer, status, history.now)

    def on_order(self, order: Order) -> None:
        with self.history() as history:
            history.heard_order = order

    def _next_action(self, procedure: Procedure[Any], answer: Any) -> Action:
        with self._changed:  # from the decision to wait until the wait, so that no news slips in between
            while True:
                self.check_alive()
                self._history.now = time.monotonic()
                action = procedure.throw(answer) if isinstance(answer, AveragingError) else procedure.send(answer)
                answer = None
                self._post_status()
                if not isinstance(action, actions.Wait):
                    return action
                self._check()
                self._changed.wait(min(action.until - self._history.now, WAKE_SECONDS))

    def _post_status(self) -> None:
        if not self._session.membership:
            return
        if status := self._history.status_to_post(self._history.now, is_sign_of_life=not in_background()):
            self._session.post(status)
