"""Says why a peer's rounds have no other member, while it knows of others in its run."""

import logging
import math
import time

from averaging.limits import MAX_NOTE_REASON
from averaging.protocol.run.statuses import JOINING
from averaging.timeouts import WAITING_REPORT_SECONDS
from peers.text import printable

logger = logging.getLogger(__name__)


class Solitude:
    """The training thread tells it of each round, and any thread may read `reason`."""

    def __init__(self) -> None:
        self.reason = ""
        self._since = math.inf
        self._logged: set[str] = set()

    def on_round(self, reason: str) -> None:
        """`reason` is empty if the round had other members, or if the run has none."""
        self.reason = printable(reason, MAX_NOTE_REASON - 3)[:MAX_NOTE_REASON]
        self._since = min(self._since, time.monotonic()) if reason else math.inf
        topic = reason.partition(":")[0]  # the details may change from round to round
        is_usual = reason == JOINING and time.monotonic() < self._since + WAITING_REPORT_SECONDS
        if not reason:
            self._logged.clear()
        elif topic not in self._logged and not is_usual:
            self._logged.add(topic)
            logger.warning("This peer trains alone, because %s.", self.reason)
