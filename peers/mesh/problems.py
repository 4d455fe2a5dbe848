"""The latest reasons why there is no link to a peer, kept to explain a failed step."""

import logging
import math
import time
from collections.abc import Mapping

from peers.admission.handshake import Busy, BusyError, VersionError
from peers.limits import MAX_LINKS, SPARE_DESCRIPTORS
from peers.roles import Role
from peers.text import printable
from peers.timeouts import FULL_WARNING_SECONDS, VERSION_MEMORY_SECONDS

logger = logging.getLogger(__name__)

MAX_PROBLEMS = 16


class Problems:
    def __init__(self) -> None:
        self.latest: dict[str, str] = {}
        self.locked: dict[str, str] = {}  # listed under the run's name, but not with our access key
        self.listed: list[str] = []  # lately, and with our key
        self._other_versions: dict[str, float] = {}
        self._has_warned_of_keys = False
        self._was_full_at = -math.inf

    def note(self, peer: str, error: Exception | str) -> None:
        problem = str(error) or "it did not answer in time"
        if isinstance(error, VersionError):
            self._other_versions[peer] = time.monotonic()
        elif self._other_versions.get(peer, -math.inf) > time.monotonic() - VERSION_MEMORY_SECONDS:
            return  # it has left because of that, which is the reason worth giving
        if self.latest.get(peer) == problem:
            return
        is_lasting = isinstance(error, VersionError) or (isinstance(error, BusyError) and error.busy is Busy.FULL)
        logger.log(logging.WARNING if is_lasting else logging.DEBUG, "No link to %s: %s", peer, problem)
        self.latest.pop(peer, None)
        self.latest[peer] = problem
        if len(self.latest) > MAX_PROBLEMS:
            self.forget(next(iter(self.latest)))

    def note_locked(self, locked: Mapping[str, str], run: str, role: Role) -> None:
        """Outsiders can cause this, so it is only ever a warning."""
        self.locked = dict(list(locked.items())[:MAX_PROBLEMS])
        if locked and not self._has_warned_of_keys and role is not Role.OBSERVER:
            self._has_warned_of_keys = True
            reason = next(iter(locked.values()))
            logger.warning("Another peer uses the run name %s, and we cannot meet: %s.", printable(run), reason)

    def note_full(self, links: int) -> None:
        if time.monotonic() > self._was_full_at + FULL_WARNING_SECONDS:
            self._was_full_at = time.monotonic()
            logger.warning(
                "This peer is full with %d links, and turns newcomers away. Each link takes a file descriptor, "
                "so raise `ulimit -n` if it is below %d.",
                links,
                MAX_LINKS + 2 * SPARE_DESCRIPTORS,
            )

    def forget(self, peer: str) -> None:
        self.latest.pop(peer, None)
        self._other_versions.pop(peer, None)

    def other_versions(self) -> list[str]:
        """Return a reason for each peer that has lately been found to speak another protocol version."""
        lately = time.monotonic() - VERSION_MEMORY_SECONDS
        return [self.latest[peer] for peer, seen in self._other_versions.items() if seen > lately]

    def of_the_listed(self) -> dict[str, str]:
        """Return a sentence for each peer that is listed under the run's name, and could not be linked to."""
        problems = {peer: self.latest.get(peer) for peer in self.listed} | self.locked
        return {peer: f"there is no link to {peer}: {problem}" for peer, problem in problems.items() if problem}

    def sentences(self, most: int) -> list[str]:
        listed = list({**self.latest, **self.locked}.items())[-most:]
        return [f"There is no link to {peer}: {problem}." for peer, problem in listed]
