"""A `Participant`, with a model of the all-reduce and of the user who keeps stepping."""

import collections
import math
import random
from dataclasses import dataclass

from averaging.errors import RoundInDoubtError
from averaging.protocol.round import events
from averaging.protocol.round.participant import Participant
from averaging.protocol.wire.messages import AveragingMode, Decided, Offer


@dataclass(frozen=True)
class Data:
    round_id: bytes
    kind: str  # contribution or mean


class SimulatedPeer:
    def __init__(self, world, name, mode):
        self.name, self.mode, self.is_client = name, mode, mode is AveragingMode.CLIENT
        self.links, self.closed = {}, set()
        self.is_alive, self.frozen_until = True, 0.0
        self.commits = []  # when, and with which plan
        self._world, self._clock, self._judge = world, world.clock, world.judge
        self._participant = Participant(name, random.Random(world.rng.random()), self._clock.now)
        self._backlog = collections.deque()
        self._timer = self._deadline = math.inf
        self._is_stepping, self._plan = False, None
        self._data = collections.defaultdict(set)

    def receive(self, link, item):
        self._backlog.append((link, item))
        self._catch_up()

    def freeze(self, seconds):
        self.frozen_until = max(self.frozen_until, self._clock.now + seconds)
        self._clock.at(self.frozen_until, self._catch_up)

    def _catch_up(self):
        while self._backlog and self.is_alive and self._clock.now >= self.frozen_until:
            self._take(*self._backlog.popleft())

    def _take(self, link, item):
        match item:
            case events.PeerUp(peer):
                self.links[peer] = link
            case events.PeerDown(peer):
                del self.links[peer]
                self.closed.add(link)
                self._clock.after(0.25, self._world.network.connect, *link.ends)
            case _ if link in self.closed:
                return
            case Data():
                self._data[item].add(link.far_from(self).name)
                return self._exchange()
            case events.Begin() if self._is_stepping:
                return
            case events.Begin():
                self._is_stepping, self._deadline = True, self._clock.now + (item.timeout or math.inf)
            case events.Cancel() if self._is_stepping:
                self._end_step()
        self._handle(item)

    def step(self):
        self.receive(None, self._world.request(Offer(self.mode)))

    def _handle(self, event):
        now = self._clock.now
        self._judge.note(self.name, event)
        for effect in self._participant.handle(event, now):
            if self.is_alive:
                self._carry_out(effect)
        deadline = self._participant.next_deadline()
        self._judge.require(deadline > now, f"{self.name} asks for a tick that is already past")
        self._judge.require(deadline <= self._deadline or not self.is_alive, f"{self.name} would miss its timeout")
        if deadline < self._timer:
            self._timer = deadline
            self._clock.at(deadline, self._on_timer, deadline)
        self._exchange()

    def _on_timer(self, deadline):
        if deadline == self._timer:
            self._timer = math.inf
            self.receive(None, events.Tick())

    def _carry_out(self, effect):
        if isinstance(effect, events.Send):
            if isinstance(effect.message, Decided):
                self._judge.on_verdict(self.name, effect.message.round_id, effect.message.commit)
            self._world.before_send(self, effect)  # which may crash us halfway through a broadcast
            if self.is_alive:
                self.links[effect.peer].send(self, events.Received(self.name, effect.message))
            return
        self._judge.note(self.name, effect)
        match effect:
            case events.StartReduce(plan):
                self._judge.on_start(self.name, plan)
                self._plan, self._stage = plan, "contribute"
            case events.Committed(plan):
                self._judge.require(self._is_stepping and plan is self._plan, f"{self.name} applied a stray round")
                self._judge.on_verdict(self.name, plan.round_id, True)
                self.commits.append((self._clock.now, plan))
                self._end_step()
            case events.Retrying() | events.Failed():
                if self._plan and not isinstance(getattr(effect, "error", None), RoundInDoubtError):
                    self._judge.on_verdict(self.name, self._plan.round_id, False)
                self._plan = None
                if isinstance(effect, events.Failed):
                    self._end_step()

    def _end_step(self):
        self._is_stepping, self._plan, self._deadline = False, None, math.inf
        self._clock.after(self._world.think_time(), self.step)

    def _exchange(self):
        """Every voter reduces a shard: it needs everyone's contribution, and everyone needs its mean."""
        if not (plan := self._plan) or not self.is_alive or self._stage == "done":
            return
        contacts = plan.contacts(self.name)
        voters = [peer for peer in plan.voters if peer != self.name]
        if self._stage == "contribute":
            self._send_data(voters, Data(plan.round_id, "contribution"))
            self._stage = "reduce" if self.name in plan.voters else "collect"
        if self._stage == "reduce" and self._data[Data(plan.round_id, "contribution")].issuperset(contacts):
            self._send_data(contacts, Data(plan.round_id, "mean"))
            self._stage = "collect"
        if self._stage == "collect" and self._data[Data(plan.round_id, "mean")].issuperset(voters):
            self._stage = "done"
            digest = b"" if self.mode is AveragingMode.AUX else self._world.digest()
            self._judge.on_reduced(self.name, plan.round_id, digest)
            self._handle(events.Reduced(plan.round_id, digest))

    def _send_data(self, peers, data):
        for peer in peers:
            if peer in self.links:
                self.links[peer].send(self, data, bulk=True)
