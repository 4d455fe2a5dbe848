"""One training run of the product itself: peers join, train and flush through a storm of faults, and must end level.

The trainers, the keeper and the assistant are the ones that ship, on a network in memory and in virtual time.
"""

import collections
import contextlib
import logging
import os
import random
import re
import string
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # which draws random bytes, and would do so within the first schedule

from averaging import AveragingError, DiLoCo, LocalSGD, OriginError, SyncGradients, attach
from averaging.protocol.run import news
from averaging.protocol.run.history import History
from averaging.protocol.run.positions import best_of
from averaging.testing import Internet, LocalSwarm
from averaging.training.rounds import Rounds
from peers.admission.invitations import Organiser
from tests.helpers import history_of
from tests.simulation.judge import ViolationError
from tests.simulation.ledger import Ledger
from tests.simulation.server import Server
from tests.simulation.virtual_time import VirtualTime

PEER_FAULTS = ["crash", "freeze", "cut", "partition"]
SERVER_FAULTS = ["server killed", "server stopped", "server frozen", "rollback"]
RUN_FAULTS = [*PEER_FAULTS, *SERVER_FAULTS, "cancel", "join", "drift", "exodus"]
STRATEGIES = {
    "sync": SyncGradients(),
    "blocking": DiLoCo(2),
    "background": LocalSGD(2),
    "streaming": DiLoCo(4, fragments=2, delay=1),
}
PHASES = [None, "announce", "contribute", "ready", "share"]
PATIENCE = 900  # virtual seconds, for the peers to meet again and to flush. That allows for one last resort.


def went_back(before, after):
    """Only a rollback takes a peer to an earlier round of its origin, and no run gives way to a younger one."""
    if after.generation > before.generation:
        return False
    if before.origin and before.origin == after.origin:
        return after.rank < before.rank and not after.has_the_work_of(before)
    return before.rounds > 0 and before.is_trained and best_of([before, after]) != after and before.id != after.id


class Trainer(threading.Thread):
    """An ordinary script. Its gradients pull two weights towards a target of its own."""

    def __init__(self, world, name, node):
        super().__init__(name=name, daemon=True)
        self.node, self.handle, self.is_dead, self.error = node, None, False, None
        self.drifts = self.gives_up = False
        self.recorded = 0
        self.weights = [torch.full([3], world.rng.random()).requires_grad_() for _ in range(2)]
        self._world, self._target, self._samples = world, world.rng.random(), world.rng.choice([1, 1, 50])
        self._prior_steps = world.rng.choice([None] * 18 + [2, 400])  # some come from a plain checkpoint

    def run(self):
        world, optimizer = self._world, torch.optim.SGD(self.weights, 0.1, foreach=False)
        key = world.organiser and world.organiser.invite("run", self.name).text
        options = {"node": self.node, "trained_steps": self._prior_steps, "name": self.name, "access_key": key}
        try:
            self.handle = attach(optimizer, run="run", strategy=STRATEGIES[world.strategy], **options, **world.options)
        except AveragingError:
            return world.kill(self)
        try:
            while not (world.is_ending or self.is_dead):
                time.sleep(world.think_time())
                try:
                    self._step(optimizer)
                except AveragingError as error:  # the user goes on, if that can help
                    if isinstance(error, OriginError):
                        raise
            self.handle.flush()
        except OriginError:
            world.kill(self)
        except Exception as error:
            self.error = error

    def _step(self, optimizer):
        if self.gives_up:
            self.gives_up = False
            return self.handle.flush(self._world.rng.choice([1, 20]))
        if self.drifts and self.weights[0].grad is not None:  # before the first step, that is loading a checkpoint
            self.weights[0].data += 0.01
            self.drifts = False
        for each in self.weights:
            each.grad = each.detach() - self._target
        self.handle.record(samples=self._samples)
        self.recorded += self._samples
        optimizer.step()

    @property
    def position(self):
        return history_of(self.handle).known.progress.position


class Run(logging.Handler):
    def __init__(self, seed, strategy=None, fault=None, phase=None):
        """What is not given is drawn from the seed."""
        super().__init__(logging.WARNING)
        self._fault, self._phase = fault, phase
        self.seed, self.rng = seed, random.Random(seed)
        rng = self.rng
        self.strategy = strategy or rng.choice(["sync", *STRATEGIES])
        self.options = {"min_peers": rng.choice([1, 1, 1, 2]), "timeout": rng.choice([None, None, None, 1, 12])}
        self.options["target_group_size"] = rng.choice([None, None, 2]) if self.strategy == "background" else None
        self.faults, self.installs, self.ledger = collections.Counter(), 0, Ledger()
        self.is_stormy, self.is_ending = True, False
        self.organiser = self._server = None
        self._homes = rng.choice([1, 1, 0.5, 0])  # the chance that a trainer is behind a router
        self._trainers, self._log, self._violations = [], [], []
        self._overlap, self._reached = 0, {}
        self._labels = {}  # a digest covers measured times, whose last bits may differ between two runs of a seed
        self._names = iter(string.ascii_uppercase + string.ascii_lowercase)

    def run(self):
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(mock.patch.dict(os.environ, XDG_STATE_HOME=str(folder)))
            stack.enter_context(VirtualTime(self.seed))
            stack.enter_context(mock.patch.object(History, "handle", self._judged(History.handle)))
            stack.enter_context(mock.patch.object(Rounds, "_completed", self._noted(Rounds._completed)))
            stack.enter_context(mock.patch.multiple(logging.getLogger("averaging"), handlers=[self], propagate=False))
            self._swarm = stack.enter_context(LocalSwarm(0, internet=Internet()))
            keeps = self.rng.random() < 0.7
            if keeps or self._homes:
                key = Organiser.generate() if self.rng.random() < 0.7 else None
                self.organiser = key and Organiser(key)
                options = {"assists": bool(self._homes), "keep_dir": folder if keeps else None, "keep_every": 2}
                self._server = stack.enter_context(Server(self._swarm, "run", key, folder, **options))
            stack.callback(lambda: [each.handle._trainer.session.close() for each in self._trainers if each.handle])
            self._storm()
            self._calm()
        return self

    @property
    def live(self):
        return [each for each in self._trainers if not each.is_dead]

    def think_time(self):
        return self.rng.choice([0.2, 0.4, 0.8]) if self.is_stormy else self.rng.uniform(2, 2.2)

    def add(self):
        internet, name = self._swarm.internet, next(self._names)
        node = self._swarm.add_node(network=internet.home() if self.rng.random() < self._homes else internet.server())
        self._swarm.shape(node, delay=self.rng.choice([0.002, 0.02, 0.2]))
        self._trainers.append(Trainer(self, name, node))
        self.note(f"{name} starts as {node.peer_id}")
        self._trainers[-1].start()

    def kill(self, trainer):
        if not trainer.is_dead:
            trainer.is_dead = True
            self._swarm.kill(trainer.node)

    def _storm(self):
        """Each seed dwells on a few kinds of fault, which reaches corners that an even mix would not."""
        rng = self.rng
        kinds = rng.sample(
            [each for each in RUN_FAULTS if self._server or each not in SERVER_FAULTS], rng.randint(1, 3)
        )
        for _ in range(rng.choice([2, 2, 3, 3, 3, 4])):
            self.add()
            time.sleep(rng.choice([0, 0, 1]))
        time.sleep(rng.choice([0, 6, 6]))
        for _ in range(rng.randint(1, 4)):
            time.sleep(rng.uniform(0, 3))
            if self.live:
                self._inject(self._fault or rng.choice(kinds), rng.choice(self.live), rng.choice([0.1, 1, 5, 12, 20]))
        time.sleep(self._overlap)
        self._swarm.heal()

    def _inject(self, kind, victim, seconds):
        swarm, at = self._swarm, self._phase or self.rng.choice(PHASES)
        self.faults[kind] += 1
        self.note(f"FAULT: {kind} of {victim.name} at {at}, {seconds} s")
        victim.drifts |= kind == "drift"
        victim.gives_up |= kind == "cancel"
        if kind in SERVER_FAULTS:
            return self._strike_server(kind, victim, seconds)
        if kind == "crash":
            swarm.kill(victim.node, at=at).add_done_callback(
                lambda done: setattr(victim, "is_dead", not done.cancelled())
            )
        elif kind == "freeze":
            swarm.freeze(victim.node, at=at)
        elif kind == "cut":
            swarm.disconnect(victim.node, at=at)
        elif kind == "partition":
            swarm.partition([victim.node, *(each.node for each in self.live if self.rng.random() < 0.3)], at=at)
        elif kind == "exodus":
            for each in self.live:
                self.kill(each)
        time.sleep(seconds if kind in PEER_FAULTS else 0)
        swarm.resume(victim.node), swarm.heal()
        self._overlap = 0
        if kind in ("join", "exodus"):
            self.add()

    def _strike_server(self, kind, victim, seconds):
        server, at = self._server, self.rng.choice([None, "plan", "reduce", "commit"])
        if kind == "rollback":
            if self.organiser and (kept := server.copies()):
                with contextlib.suppress(ValueError):  # the copy is of an origin that has given way
                    self.note(server.roll_back(self.rng.choice(kept).position.steps))
                time.sleep(self.rng.uniform(0, 1))
                self._maybe_cut_off(victim)
            return
        if kind == "server stopped":
            server.stop()
        else:
            (self._swarm.kill if kind == "server killed" else self._swarm.freeze)(server.node, at=at)
        time.sleep(seconds)
        self._maybe_cut_off(victim)
        server.come_back()

    def _maybe_cut_off(self, victim):
        """It lasts into the next fault, so that the two overlap."""
        if self.rng.random() < 0.4:
            self.note(f"FAULT: {victim.name} is cut off too")
            self._swarm.heal(), self._swarm.partition([victim.node])
            self._overlap = 25

    def _calm(self):
        time.sleep(1)
        self.note("the storm ends")
        self.is_stormy, self.options["timeout"] = False, None

        def have_met():
            while len(self.live) < 2:  # a newcomer gives up if its download fails
                self.add()
            ids = {str(each.node.peer_id) for each in self.live}
            return all(
                each.handle and len(ids & history_of(each.handle).view().statuses.keys()) == len(ids) - 1
                for each in self.live
            )

        self._require(self._comes_true(have_met), "not level: the peers did not meet again")
        for each in self.live:
            history_of(each.handle).known.rules.timeout, each.gives_up = None, False
        time.sleep(25)  # for a step or a flush that still has a timeout
        self._require(self._comes_true(have_met), "not level: the peers did not meet again")
        kept = [each.position for each in [*self.live, *(self._server.copies() if self._server else ())]]
        self.note("everyone flushes")
        self.is_ending = True
        have_ended = self._comes_true(
            lambda: all(each.error or history_of(each.handle).has_flushed for each in self.live)
        )
        self._require(have_ended, "not level: a flush never ended")
        errors = [f"{each.name}: {each.error!r}" for each in self.live if each.error]
        self._require(not errors, f"not level: a flush failed after the healing: {errors}")
        ends = {(str([w.tolist() for w in each.weights]), each.position.samples) for each in self.live}
        self._require(len(ends) == 1, f"not level: the peers ended on {ends}")
        final, best = self.live[0].position, best_of(kept)
        self._require(not went_back(best, final), f"went back: it ended at {final}, after {best}")

    def _comes_true(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (self._violations or condition()) and time.monotonic() < deadline:
            time.sleep(0.5)
        return time.monotonic() < deadline

    def _noted(self, completed):
        def noted(*arguments):
            claim = completed(*arguments)
            self.ledger.on_claim(claim.name, claim, threading.current_thread().recorded)
            return claim

        return noted

    def _judged(self, handle):
        def judged(history, event):
            handle(history, event)
            after = history.known.progress.position
            if isinstance(event, news.RoundApplied) and not threading.current_thread().is_dead:
                held = [each.position for each in self.live if each.handle]
                self._violations += filter(None, [self.ledger.on_applied(event.record, held)])
            if isinstance(event, news.RoundApplied | news.StateInstalled):
                self.installs += isinstance(event, news.StateInstalled)
                label = self._labels.setdefault(after.id, len(self._labels))
                self.note(f"{type(event).__name__} to {after.rank}, state {label}, {after.samples} samples")
            if isinstance(event, news.RoundApplied | news.Stepped | news.BatchTrained):  # so not within a load
                before, self._reached[history] = self._reached.get(history, after), after
                if went_back(before, after):
                    self._violations.append(f"went back: a peer was at {before}, and now is at {after}")

        return judged

    def _require(self, condition, reason):
        if self._violations or not condition:
            raise ViolationError(self.seed, [*self._violations, reason][0], self.transcript())

    def emit(self, record):
        self.note(record.getMessage())

    def note(self, text):
        self._log.append(f"{time.monotonic() - 1000:9.2f}  {threading.current_thread().name[:4]:4}  {text}")

    def transcript(self):
        server = self._server and self._server.options | {"keep_dir": bool(self._server.options["keep_dir"])}
        head = f"{self.strategy} {self.options}, homes {self._homes}, organiser {bool(self.organiser)}, server {server}"
        return re.sub(r"/\S+/peermean/", "", "\n".join([head, *self._log]))
