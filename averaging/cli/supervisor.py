"""When `peermean launch` starts its trainers again, and when it ends them."""

import signal
import time

from averaging.cli.common import Stop
from averaging.cli.processes import Processes, ending
from averaging.cli.screen import Screen
from averaging.environment import RESTARTS_VARIABLE
from averaging.timeouts import RESTART_SECONDS


class Supervisor:
    def __init__(
        self, processes: Processes, environments: list[dict[str, str]], restarts: int, keep_going: bool, screen: Screen
    ) -> None:
        self._processes = processes
        self._environments = environments
        self._restarts = restarts
        self._keep_going = keep_going
        self._due = dict.fromkeys(range(len(environments)), 0.0)  # when each peer is to start
        self._crashes = [0] * len(environments)
        self._screen = screen

    def run(self, stop: Stop) -> int:
        """Return the exit status: that of the first trainer to fail for good, or that of the signal."""
        failure = 0
        try:
            while (self._processes.peers or self._due) and not stop and (self._keep_going or not failure):
                for peer in [peer for peer, when in self._due.items() if when <= time.monotonic()]:
                    del self._due[peer]
                    self._processes.start(
                        peer, self._environments[peer] | {RESTARTS_VARIABLE: str(self._crashes[peer])}
                    )
                for peer, status in self._processes.poll().items():
                    status = self._on_crash(peer, status)
                    failure = failure or status
        finally:
            self._processes.end(stop, signal.SIGINT if stop.signals[:1] == [signal.SIGINT] else signal.SIGTERM)
        return 128 + stop.signals[0] if stop else failure

    def _on_crash(self, peer: int, status: int) -> int:
        """Return the status if the trainer has failed for good, and otherwise 0."""
        how = ending(status)
        self._crashes[peer] += 1
        if self._crashes[peer] <= self._restarts:
            self._screen.print(f"Peer {peer} {how}. Restart {self._crashes[peer]} of {self._restarts}.")
            self._due[peer] = time.monotonic() + RESTART_SECONDS
            return 0
        sequel = "" if self._keep_going else " Stopping the others; see --restarts and --keep-going."
        self._screen.print(f"Peer {peer} {how}.{sequel}")
        return status if status > 0 else 128 - status
