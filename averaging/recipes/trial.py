"""Whether a new recipe works, judged by what the volunteers' machines say. There is no I/O and no clock here."""

import collections
import math
from collections.abc import Collection

from averaging.limits import FAULTS_TO_FAIL
from averaging.timeouts import TRIAL_SECONDS


class Trial:
    """A machine is known by its invitation's key.

    :param expected: the machines that ran the recipe before, and that may take minutes to get to this one.
    """

    def __init__(self, expected: Collection[bytes] = ()) -> None:
        self._machines = set(expected)
        self._faults: collections.Counter[bytes] = collections.Counter()
        self._heard_at: dict[bytes, float] = {}
        self._worked_at: dict[bytes, float] = {}  # when a round first took its samples

    def on_tried(self, machine: bytes, now: float, *, has_failed: bool) -> None:
        self._machines.add(machine)
        self._faults[machine] += has_failed
        if self._faults[machine] < FAULTS_TO_FAIL:
            self._heard_at[machine] = now

    def on_worked(self, machine: bytes, now: float) -> None:
        self._machines.add(machine)
        self._worked_at.setdefault(machine, now)

    def has_failed(self, now: float, present: Collection[bytes]) -> bool:
        """A machine that is too small does not count against a recipe while another is `present` in the run."""
        failed = self._failed
        if not failed or set(present) - failed:
            return False
        is_abandoned = not self._worked_at.keys() - failed and now > max(self._heard_at.values()) + TRIAL_SECONDS
        return 2 * len(failed) > len(self._machines) or is_abandoned

    def has_passed(self, now: float) -> bool:
        first = min((self._worked_at[each] for each in self._worked_at.keys() - self._failed), default=math.inf)
        return now > first + TRIAL_SECONDS

    @property
    def _failed(self) -> set[bytes]:
        return {each for each, count in self._faults.items() if count >= FAULTS_TO_FAIL}
