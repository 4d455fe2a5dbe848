"""Gives up on frozen members sooner than their links would, so that they cost a round less than its length."""

import asyncio
from collections.abc import Collection

from averaging.timeouts import LEAST_SILENCE_SECONDS, WAKE_SECONDS
from peers.mesh.roster import Roster
from peers.roles import Role


class FrostWatch:
    """It runs on a peer that leads or reduces, during its steps."""

    def __init__(self, roster: Roster, linked: Collection[str]) -> None:
        self.usual_seconds: float | None = None  # of the last round
        self._roster = roster
        self._linked = linked
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if self.usual_seconds is None:
            return
        patience = max(LEAST_SILENCE_SECONDS, self.usual_seconds / 2)
        links = [link for peer in self._linked if (link := self._roster.links.get(peer))]
        silent = [link for link in links if link.silent_seconds > patience]
        if 2 * len(silent) <= len(links):  # otherwise it is more likely this peer that is cut off
            for link in silent:
                if link.profile.role is Role.MEMBER:
                    link.give_up()
        self._timer = asyncio.get_running_loop().call_later(WAKE_SECONDS / 2, self.start)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
