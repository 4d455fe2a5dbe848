"""Has downloads from this peer wait for the pauses between its rounds, where those pauses are long enough."""

import asyncio
import math
import time
from collections.abc import Collection

from averaging.protocol.wire.messages import Plan
from averaging.timeouts import HOLD_UP_SECONDS
from peers.mesh.roster import Roster

BUSY_SHARE = 0.7  # of the time in rounds, past which a download that gave way to them would not gain on the run


class Precedence:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._members: Collection[str] = ()  # of the latest plan
        self._began = self._planned = -math.inf
        self._seconds = math.inf  # from the last round's plan to its commit
        self._has_pauses = False
        self._timer: asyncio.TimerHandle | None = None

    def on_search(self) -> None:
        """The messages that make the group would wait behind the pieces too."""
        before, self._began = self._began, time.monotonic()
        self._has_pauses = self._seconds < BUSY_SHARE * (self._began - before)
        self._hold_for(HOLD_UP_SECONDS)

    def on_plan(self, plan: Plan) -> None:
        self._members, self._planned = plan.seat_ids, time.monotonic()
        self._hold_for(2 * self._seconds + HOLD_UP_SECONDS)

    def on_committed(self) -> None:
        self._seconds = time.monotonic() - self._planned

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._roster.favour(None)

    def _hold_for(self, seconds: float) -> None:
        """A round that takes longer waits for something else than this uplink."""
        self.end()
        if self._has_pauses:
            self._roster.favour(self._members)
            self._timer = asyncio.get_running_loop().call_later(seconds, self.end)
