"""Whether a new recipe works, judged by what the volunteers' machines say. There is no I/O and no clock here."""

import collections
import math

from averaging.limits import FAULTS_TO_FAIL
from averaging.timeouts import TRIAL_SECONDS


class Trial:
    """A machine is known by its invitation's key."""

    def __init__(self) -> None:
        self.training: set[bytes] = set()  # now, and a round has taken their samples
        self._starters: set[bytes] = set()
        self._faults: collections.Counter[bytes] = collections.Counter()
        self._worked_at = math.inf
        self._failed_at = math.inf

    @property
    def has_worked(self) -> bool:
        return self._worked_at < math.inf

    def on_tried(self, machine: bytes, now: float, *, has_failed: bool) -> None:
        self._starters.add(machine)
        self._faults[machine] += has_failed
        if self._faults[machine] >= FAULTS_TO_FAIL:
            self._failed_at = min(self._failed_at, now)

    def on_training(self, machine: bytes, now: float) -> None:
        self._starters.add(machine)
        self.training.add(machine)
        self._worked_at = min(self._worked_at, now)

    def has_failed(self, now: float) -> bool:
        """One machine that is too small does not count against a recipe that another trains with."""
        failed = {each for each, count in self._faults.items() if count >= FAULTS_TO_FAIL}
        if not failed or self.training - failed:
            return False
        return 2 * len(failed) > len(self._starters) or (not self.has_worked and now > self._failed_at + TRIAL_SECONDS)

    def has_passed(self, now: float) -> bool:
        return now > self._worked_at + TRIAL_SECONDS
