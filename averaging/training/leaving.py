"""Sees to it that the last round's state outlives a peer and that a crash is known, however its script ends."""

import atexit
import contextlib
import os
import sys
import weakref

from averaging.errors import AveragingError
from averaging.protocol.run import flush
from averaging.protocol.run.history import History
from averaging.training.parts import Parts


class Leaving:
    def __init__(self, parts: Parts) -> None:
        self._session = parts.session
        self._historian = parts.historian

    def on_entered(self) -> None:
        _entered[self] = os.getpid()

    def note_cause(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit):
            self._session.crash = f"its script exited with {error.code}" if error.code else ""
        elif isinstance(error, Exception):
            self._session.crash = f"{type(error).__name__}: {error}".removesuffix(": ")

    def hand_over(self) -> None:
        """A second call does nothing, and nor does one in a forked child."""
        if _entered.pop(self, None) == os.getpid() and (roster := self._session.roster) and roster.keepers():
            with contextlib.suppress(AveragingError):
                self._historian.ask(History.begin_to_leave)
                self._session.wait_until_heard()  # so that two who leave together do not count on each other
                self._historian.run(flush.hand_over, lambda action: None)


_entered: weakref.WeakKeyDictionary[Leaving, int] = weakref.WeakKeyDictionary()  # with the id of its process


@atexit.register
def _hand_over_all() -> None:
    for each in list(_entered):
        if not hasattr(sys, "ps1"):  # at a prompt, the last error is not why the process ends
            each.note_cause(getattr(sys, "last_value", None))
        each.hand_over()
