"""A large swarm of real `Participant`s in groups, linked to their hubs, each with one number to average."""

import collections
import gc
import itertools
import math
import random

from averaging.protocol.round import events
from averaging.protocol.round.participant import Participant
from averaging.protocol.round.topology import Topology, chosen
from averaging.protocol.wire.messages import Offer
from tests.simulation.network import Clock

DELAY, TRANSFER_SECONDS = 0.02, 0.2


class Crowd:
    def __init__(self, size, group_size, seed=0):
        self._rng, self._clock, self._group_size = random.Random(seed), Clock(), group_size
        self.values = {f"p{self._rng.randbytes(6).hex()}": self._rng.gauss(0, 1) for _ in range(size)}
        self._link_up()
        self.messages, self.groups = collections.Counter(), {}
        self._live, self._timers, self._stepping = {}, {}, set()

    def _link_up(self):
        self._reducers = chosen((), self.values.keys(), Topology().hubs)
        self.links = {name: {} for name in self.values}
        for hub, other in itertools.product(sorted(self._reducers), self.values):
            if hub != other:
                self.links[hub][other] = self.links[other][hub] = None

    def _request(self, name):
        return events.Begin(Offer(), Topology(target=self._group_size), timeout=60)

    def _before_steps(self):
        pass

    def _on_committed(self, name, plan):
        pass

    def spread(self):
        """The root mean square distance from the mean."""
        mean = sum(self.values.values()) / len(self.values)
        return math.sqrt(sum((value - mean) ** 2 for value in self.values.values()) / len(self.values))

    def contributor_costs(self):
        """Return the most links, and the most messages in the last round, of a peer that is no hub."""
        others = self._live.keys() - self.hubs
        return max(len(self.links[name]) for name in others), max(self.messages[name] for name in others)

    @property
    def hubs(self):
        return self._reducers

    def round(self, failing=0.0):
        """Every peer steps once. Those that fail crash at some point of it, and restart later with their old value."""
        for name in self.values:
            if name not in self._live:
                self._start(name)
        self._before_steps()
        self.messages.clear()
        self.groups, self._snapshot, self._stepping = {}, dict(self.values), set(self.values)
        for name in self.values:
            self._clock.after(self._rng.uniform(0, DELAY), self._handle, name, self._request(name))
        for name in self._rng.sample(list(self.values), round(failing * len(self.values))):
            self._clock.after(self._rng.uniform(DELAY, TRANSFER_SECONDS), self._crash, name)
        gc.disable()  # it spends much time walking the messages in flight
        try:
            self._clock.run(self._clock.now + 100, lambda: not self._stepping)
        finally:
            gc.enable()
        self._clock.run(self._clock.now + 1)

    def _start(self, name):
        self._live[name] = Participant(name, random.Random(self._rng.random()), self._clock.now)
        self._timers[name] = math.inf
        self._handle(name, events.Reseated(name in self._reducers))
        for other in self.links[name]:
            if other in self._live:
                self._handle(name, events.PeerUp(other))
                self._handle(other, events.PeerUp(name))

    def _crash(self, name):
        del self._live[name]
        self._stepping.discard(name)
        for other in self.links[name]:
            self._clock.after(2 * DELAY, self._handle, other, events.PeerDown(name, "it crashed"))

    def _handle(self, name, event):
        if not (participant := self._live.get(name)):
            return
        if isinstance(event, events.Tick):
            self._timers[name] = math.inf
        for effect in participant.handle(event, self._clock.now):
            match effect:
                case events.Send(peer, message):
                    self.messages[name] += 1
                    self._clock.after(DELAY, self._handle, peer, events.Received(name, message))
                case events.StartReduce(plan):
                    self._clock.after(TRANSFER_SECONDS, self._handle, name, events.Reduced(plan.round_id, b"same"))
                case events.Committed(plan):
                    peers = self.groups[name] = plan.peers
                    self.values[name] = sum(map(self._snapshot.get, peers)) / len(peers)
                    self._on_committed(name, plan)
            if isinstance(effect, events.Committed | events.Failed):
                self._stepping.discard(name)
        if (deadline := participant.next_deadline()) < self._timers[name]:
            self._timers[name] = deadline
            self._clock.at(deadline, self._handle, name, events.Tick())


def report():
    calm = [(size, group_size, 0) for group_size in (4, 8, 32) for size in (100, 1000)]
    for size, group_size, failing in [*calm, (1024, 32, 0.05)]:
        crowd = Crowd(size, group_size)
        before, shrunk = crowd.spread(), []
        for _ in range(6):
            crowd.round(failing)
            shrunk.append(f"{before / crowd.spread():.0f}")
        print(
            f"{size} peers, groups of {group_size}, {failing:.0%} fail: "
            f"a contributor has {crowd.contributor_costs()} links and messages a round, "
            f"spread divided by {', '.join(shrunk)}",
            flush=True,
        )
