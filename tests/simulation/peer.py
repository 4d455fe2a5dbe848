"""A `Participant`, with the all-reduce on numbers and a model of the user who keeps stepping."""

import collections
import dataclasses
import math
import random

from averaging.protocol.round import events
from averaging.protocol.round.participant import Participant
from averaging.protocol.wire.messages import AveragingMode, Decided
from tests.simulation.exchange import Data, Exchange, division_of

CHUNKS = 6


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
        self._is_stepping, self._plan, self._exchange = False, None, None
        self._early = collections.defaultdict(list)
        self._is_looking = False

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
                mail = link.far_from(self).name, item
                is_ours = self._plan and self._plan.round_id == item.round_id
                (self._exchange.post if is_ours else self._early[item.round_id].append)(mail)
                return self._advance()
            case "look":
                self._is_looking = False
                if self._plan and self._exchange.reducer and self._exchange.reducer.could_cut_off:
                    self._exchange.reducer.on_held_up(0.5)
                return self._advance()
            case events.Reduced(round_id, digest, dropped):
                item = dataclasses.replace(item, digest=digest and self._world.digest(digest))
                self._judge.on_reduced(self.name, round_id, item.digest, dropped)
            case events.Begin() if self._is_stepping:
                return
            case events.Begin():
                self._is_stepping, self._deadline = True, self._clock.now + (item.timeout or math.inf)
            case events.Cancel() if self._is_stepping:
                self._end_step()
        self._handle(item)

    def step(self):
        self.receive(None, self._world.request(self._world.offer(self.mode)))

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
        self._advance()

    def _on_timer(self, deadline):
        if deadline == self._timer:
            self._timer = math.inf
            self.receive(None, events.Tick())

    def _carry_out(self, effect):
        if isinstance(effect, events.Send):
            if isinstance(effect.message, Decided):
                self._judge.on_verdict(self.name, effect.message.round_id, effect.message.value)
            self._world.before_send(self, effect)  # which may crash us halfway through a broadcast
            if self.is_alive:
                self.links[effect.peer].send(self, events.Received(self.name, effect.message))
            return
        self._judge.note(self.name, effect)
        match effect:
            case events.StartReduce(plan):
                values = [self._world.rng.randrange(1000) for _ in range(CHUNKS)]
                self._judge.on_start(self.name, plan, values)
                division = division_of(plan, CHUNKS, self._world.chunk_bytes)
                self._plan = plan
                self._exchange = Exchange(self.name, division, values, self._clock.now, self._send_data, self._tell)
                for mail in self._early.pop(plan.round_id, ()):
                    self._exchange.post(mail)
            case events.Amended(round_id, roll) if self._plan and self._plan.round_id == round_id:
                self._exchange.post(roll)
            case events.Committed(plan, digest):
                self._judge.require(self._is_stepping and plan is self._plan, f"{self.name} applied a stray round")
                self._judge.on_applied(self.name, self._exchange, digest)
                self.commits.append((self._clock.now, plan))
                self._end_step()
            case events.Retrying() | events.Failed():
                if self._plan and "nobody applied" in str(getattr(effect, "error", "")):
                    self._judge.on_verdict(self.name, self._plan.round_id, None)
                self._plan = None
                if isinstance(effect, events.Failed):
                    self._end_step()

    def _end_step(self):
        self._is_stepping, self._plan, self._deadline = False, None, math.inf
        self._clock.after(self._world.think_time(), self.step)

    def _advance(self):
        if self._plan and self.is_alive:
            self._exchange.advance(self._clock.now)
            if self._exchange.reducer and self._exchange.reducer.could_cut_off and not self._is_looking:
                self._is_looking = True
                self._clock.after(0.5, self.receive, None, "look")

    def _tell(self, event):
        self._clock.after(0, self.receive, None, event)

    def _send_data(self, peer, data):
        if peer in self.links:
            self._world.before_data(self, peer)
        if peer in self.links and self.is_alive:
            self.links[peer].send(self, data, bulk=self._world.upload_seconds(self))
