"""The manual's run in memory with many volunteers, of whom some leave and others arrive in every round."""

import contextlib
import itertools
import threading
import time
from datetime import timedelta

from averaging import AveragingError, DiLoCo
from tests.averaging.strategies.trainee import Trainee
from tests.helpers import eventually, session_of, together

PERIOD = timedelta(seconds=20)
STEP_SECONDS = 5.0


class Member(Trainee):
    def __init__(self, throng, rank):
        super().__init__(rank)
        self.node, self.rounds, self.error, self.has_left = throng.public.new_node(), [], None, False
        self._throng = throng
        self.thread = threading.Thread(target=self._train, daemon=True)

    def _train(self):
        public = self._throng.public
        options = {"access_key": public.invite(f"v{self.rank}"), "on_round": self.rounds.append, "compression": "int4"}
        try:
            self.attach(public, DiLoCo(PERIOD), node=self.node, **options)
            self._throng.has_begun.wait()
            while not self._throng.is_ending:
                time.sleep(STEP_SECONDS)
                self.train([self.handle.steps])
            self.handle.flush()
        except Exception as error:
            self.error = None if self.has_left else error


class Throng:
    def __init__(self, public, size):
        self.public, self.is_ending, self._ranks = public, False, itertools.count(size)
        self.has_begun = threading.Event()
        self.members = together(lambda rank: Member(self, rank), range(size))
        for each in self.members:
            each.thread.start()
        self.witness = self.members[0]
        self._wait(lambda: all(each.handle for each in self.members))
        self.has_begun.set()
        self._wait(lambda: size in map(len, self.witness.rounds))

    def round(self, leavers):
        """Each dies as it sends its values or says that it has the result, and another arrives. Return the round."""
        seen, going = len(self.witness.rounds), self.members[1 : 1 + leavers]
        struck = []
        for each, phase in zip(going, itertools.cycle(["contribute", "ready"])):
            each.has_left = True
            struck.append(self.public.swarm.kill(each.node, at=phase))
            self.members.remove(each)
            self.members.append(Member(self, next(self._ranks)))
            self.members[-1].thread.start()
        self._wait(lambda: len(self.witness.rounds) > seen and all(each.done() for each in struck))
        for each in going:
            with contextlib.suppress(AveragingError):
                session_of(each.handle).close()
        return self.witness.rounds[-1]

    def finish(self):
        self._wait(lambda: all(each.rounds for each in self.members))
        self.is_ending = True
        self._wait(lambda: not any(each.thread.is_alive() for each in self.members))

    def _wait(self, condition):
        eventually(lambda: time.sleep(0.5) or condition() or any(each.error for each in self.members), 600)
        assert not [each.error for each in self.members if each.error]
