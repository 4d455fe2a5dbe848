"""A large swarm of real `Participant`s in groups, linked to their hubs, each with one number to average."""

import collections
import contextlib
import gc
import itertools
import math
import random
from fractions import Fraction
from unittest import mock

from averaging.protocol.round import events, grouping
from averaging.protocol.round.participant import Participant
from averaging.protocol.round.topology import Topology, chosen
from averaging.protocol.wire.messages import Offer
from tests.simulation.exchange import Exchange, division_of
from tests.simulation.network import Clock

DELAY, TRANSFER_SECONDS = 0.02, 0.1
ROUND_SECONDS = 6 * DELAY + 2 * TRANSFER_SECONDS


class Crowd:
    chunks = 1

    def __init__(self, size, group_size, seed=0):
        self._rng, self._clock, self._group_size = random.Random(seed), Clock(), group_size
        self.values = {f"p{self._rng.randbytes(6).hex()}": Fraction(self._rng.randrange(10**6)) for _ in range(size)}
        self._link_up()
        self.messages, self.groups = collections.Counter(), {}
        self._live, self._timers, self._stepping = {}, {}, set()
        self._exchanges, self._early = {}, collections.defaultdict(list)

    def _link_up(self):
        self.hubs = chosen((), self.values.keys(), Topology().hubs)
        self.links = {name: {} for name in self.values}
        for hub, other in itertools.product(sorted(self.hubs), self.values):
            if hub != other:
                self.links[hub][other] = self.links[other][hub] = None

    def _request(self, name):
        return events.Begin(Offer(), Topology(target=self._group_size), timeout=60)

    def _before_steps(self):
        self._inputs = {name: [value] for name, value in self.values.items()}

    def _on_committed(self, name, plan, means):
        (self.values[name],) = means

    def spread(self):
        """The root mean square distance from the mean."""
        mean = sum(self.values.values()) / len(self.values)
        return math.sqrt(sum(float(value - mean) ** 2 for value in self.values.values()) / len(self.values))

    def contributor_costs(self):
        """Return the most links, and the most control messages in the last round, of a peer that is no hub."""
        others = self._live.keys() - self.hubs
        return max(len(self.links[name]) for name in others), max(self.messages[name] for name in others)

    def round(self, failing=0.0):
        """Every peer steps once. Those that fail crash at some point of it, and start again in the next round."""
        self._divisions, self._references = {}, {}
        for name in self.values:
            if name not in self._live:
                self._start(name)
        self._before_steps()
        self.messages.clear()
        self.groups, self._stepping = {}, set(self.values)
        for name in self.values:
            self._clock.after(self._rng.uniform(0, DELAY), self._handle, name, self._request(name))
        for name in self._rng.sample(list(self.values), round(failing * len(self.values))):
            self._clock.after(self._rng.uniform(DELAY, ROUND_SECONDS), self._crash, name)
        with _in_one_process():
            self._clock.run(self._clock.now + 100, lambda: not self._stepping)
            self._clock.run(self._clock.now + 1)

    def _start(self, name):
        self._live[name] = Participant(name, random.Random(self._rng.random()), self._clock.now)
        self._timers[name] = math.inf
        self._handle(name, events.Reseated(name in self.hubs))
        for other in self.links[name]:
            if other in self._live:
                self._handle(name, events.PeerUp(other))
                self._handle(other, events.PeerUp(name))

    def _crash(self, name):
        del self._live[name]
        self._exchanges.pop(name, None)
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
                    self._start_exchange(name, plan)
                case events.Amended(round_id, roll):
                    self._post(name, round_id, roll)
                case events.Committed(plan):
                    self._apply(name, self._exchanges[name])
            if isinstance(effect, events.Committed | events.Failed | events.Retrying):
                self._exchanges.pop(name, None)
            if isinstance(effect, events.Committed | events.Failed):
                self._stepping.discard(name)
        if (deadline := participant.next_deadline()) < self._timers[name]:
            self._timers[name] = deadline
            self._clock.at(deadline, self._handle, name, events.Tick())

    def _start_exchange(self, name, plan):
        def send(peer, data):
            self._clock.after(self._rng.uniform(DELAY, TRANSFER_SECONDS), self._deliver, name, peer, data)

        def tell(event):
            self._clock.after(0, self._handle, name, event)

        if plan.round_id not in self._divisions:
            self._divisions[plan.round_id] = division_of(plan, self.chunks, chunk_bytes=1)
        division = self._divisions[plan.round_id]
        exchange = self._exchanges[name] = Exchange(name, division, self._inputs[name], self._clock.now, send, tell)
        for mail in self._early.pop((name, plan.round_id), ()):
            exchange.post(mail)
        exchange.advance(self._clock.now)

    def _deliver(self, sender, name, data):
        if sender in self._live:
            self._post(name, data.round_id, (sender, data))

    def _post(self, name, round_id, mail):
        if (exchange := self._exchanges.get(name)) and exchange.plan.round_id == round_id:
            exchange.post(mail)
            exchange.advance(self._clock.now)
        else:
            self._early[name, round_id].append(mail)

    def _apply(self, name, exchange):
        """Each chunk must be the mean of the members that it lists, and list the same ones on every peer."""
        plan, listings = exchange.plan, exchange.sender.listings
        if plan.round_id not in self._references:
            listed = [
                [self._inputs[peer][index] for place, peer in enumerate(plan.peers) if place not in each.missing]
                for index, each in sorted(listings.items())
            ]
            self._references[plan.round_id] = listings, [Fraction(sum(each), len(each)) for each in listed]
        means = [exchange.means[index] for index in range(self.chunks)]
        assert (listings, means) == self._references[plan.round_id]
        self.groups[name] = plan.peers
        self._on_committed(name, plan, means)


@contextlib.contextmanager
def _in_one_process():
    """Every member would check the whole plan alike, and the collector would walk the messages in flight."""
    flaws, check = {}, grouping.flaw_for_all

    def checked_once(plan):
        return flaws[plan.round_id] if plan.round_id in flaws else flaws.setdefault(plan.round_id, check(plan))

    gc.disable()
    try:
        with mock.patch.object(grouping, "flaw_for_all", checked_once):
            yield
    finally:
        gc.enable()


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
