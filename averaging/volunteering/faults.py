"""How long to pause before the next try, and when to give up."""

from averaging.limits import MAX_FAULTS
from averaging.timeouts import FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS, TRIAL_SECONDS


class Faults:
    def __init__(self) -> None:
        self.in_a_row = 0
        self._pauses = 0

    def on_fault(self, lasted: float) -> None:
        """One that comes after a good while of training does not repeat the earlier ones."""
        if lasted >= TRIAL_SECONDS:
            self.forget()
        self.in_a_row += 1

    def forget(self) -> None:
        self.in_a_row = self._pauses = 0

    @property
    def is_hopeless(self) -> bool:
        return self.in_a_row >= MAX_FAULTS

    def next_pause(self) -> float:
        self._pauses += 1
        return min(MAX_PAUSE_SECONDS, FIRST_PAUSE_SECONDS * 2.0 ** min(self._pauses - 1, 20))
