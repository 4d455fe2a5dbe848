"""Four tempting simplifications of the commit rule. Each breaks the promise, and the simulator must notice."""

from unittest import mock

from averaging.protocol import participant
from averaging.protocol.commit import Commit
from tests.simulation.judge import ViolationError
from tests.simulation.world import World


class ApplyOnceAllAreReady(Commit):
    def _accept(self, ballot, commit):
        super()._accept(ballot, commit)
        if ballot == 0:
            self._decide(True, "")


class AbortOnTimeoutAfterReady(Commit):
    def on_tick(self, now):
        if self.decision is None and now >= self._next_ballot:
            self._decide(False, "timeout")
        super().on_tick(now)


class AcceptBallotZeroAfterPromise(Commit):
    def _may_accept(self, ballot):
        return ballot == 0 or super()._may_accept(ballot)


class AnyHalfIsAQuorum(Commit):
    def _is_quorum(self, voters):
        return 2 * len(voters) >= len(self.plan.voters)


SHORTCUTS = [ApplyOnceAllAreReady, AbortOnTimeoutAfterReady, AcceptBallotZeroAfterPromise, AnyHalfIsAQuorum]


def first_violation(rule, seeds):
    with mock.patch.object(participant, "Commit", rule):
        try:
            for seed in seeds:
                World(seed).run()
        except ViolationError as violation:
            return violation
    return None
