"""Tempting simplifications of the protocol. Each breaks the promise, and the simulator must notice."""

import contextlib
from functools import partial
from unittest import mock

from averaging.protocol.round import commit, grouping, matchmaking, participant
from averaging.protocol.round.ballots import FIRST_CALLED, Ballots
from averaging.protocol.round.canvass import Canvass
from averaging.protocol.round.commit import Commit
from averaging.protocol.run import history
from averaging.protocol.run.contact import Contact
from averaging.training import trainer
from averaging.training.late_work import LateWork
from tests.simulation.judge import ViolationError
from tests.simulation.run import Run
from tests.simulation.world import World


class ApplyOnceAllAreReady(Ballots):
    def is_chosen(self, peer, news):
        return super().is_chosen(peer, news) or news.ballot < FIRST_CALLED


class AbortOnTimeoutAfterReady(Commit):
    def on_tick(self, now):
        if self.decision is None and now >= self._next_ballot:
            self._decide(None, "timeout")
        super().on_tick(now)


class AcceptAfterAPromise(Ballots):
    def _may_accept(self, ballot):
        return ballot < FIRST_CALLED or super()._may_accept(ballot)


class AnyHalfIsAQuorum(Ballots):
    def _is_quorum(self, voters):
        return 2 * len(voters) >= len(self._voters)


class AmendAfterAccepting(Ballots):
    is_bound = False


class NeedNoQuorum(Canvass):
    def mandate(self, joins, is_last_resort, now):
        return 0


class AloneIsEnough(Contact):
    def problem(self, electorate):
        return ""


class KeepWorkThatIsInDoubt(LateWork):
    def on_doubt(self, running):
        pass


def seat_everyone(group):
    return [], []


# Each replaces parts of the protocol, in the kind of world that should notice, with this verdict.
SHORTCUTS = {
    **{
        rule.__name__: ([(commit, "Ballots", rule)], World, "disagreement")
        for rule in (ApplyOnceAllAreReady, AcceptAfterAPromise, AnyHalfIsAQuorum, AmendAfterAccepting)
    },
    "AbortOnTimeoutAfterReady": ([(participant, "Commit", AbortOnTimeoutAfterReady)], World, "disagreement"),
    "SeatEveryone": (
        [(grouping, "_out_of_step", seat_everyone)],
        partial(Run, strategy="sync", fault="drift"),
        "seated apart",
    ),
    "WhoeverIsAloneMakesHistory": (
        [(matchmaking, "Canvass", NeedNoQuorum), (history, "Contact", AloneIsEnough)],
        partial(Run, fault="partition"),
        "forked",
    ),
    "KeepWorkThatIsInDoubt": (
        [(trainer, "LateWork", KeepWorkThatIsInDoubt)],
        partial(Run, strategy="blocking", fault="freeze", phase="ready"),
        "counted twice",
    ),
}


def first_violation(name, seeds):
    replacements, world, _ = SHORTCUTS[name]
    with contextlib.ExitStack() as patches:
        for each in replacements:
            patches.enter_context(mock.patch.object(*each))
        try:
            for seed in seeds:
                world(seed).run()
        except ViolationError as violation:
            return violation
    return None
