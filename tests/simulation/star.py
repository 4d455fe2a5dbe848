"""A large swarm that trains through its hubs, with one mean a round. Links follow the real rule for choosing them."""

import collections
import operator

from averaging.limits import LEAST_HUBS
from averaging.protocol.round import events, topology
from averaging.protocol.round.topology import Topology
from averaging.protocol.wire.messages import Offer
from tests.simulation.crowd import DELAY, ROUND_SECONDS, Crowd


class Star(Crowd):
    """Each peer's change is random, and a round adds the mean change to the model. A newcomer copies a model."""

    chunks = LEAST_HUBS

    def __init__(self, size, seed=0, rates=None):
        self._named, self._rates, self._is_following = (), rates or (lambda name: None), False
        self.plans = collections.defaultdict(set)  # the members of each that was applied, by round
        self.models = {}  # of the live peers
        super().__init__(size, None, seed)

    def _link_up(self):
        self.links, self.hubs = {name: {} for name in self.values}, set()

    def _request(self, name):
        offer = Offer(hubs=LEAST_HUBS, measured_rate=self._rates(name), allows_gaps=True)
        return events.Begin(offer, Topology(in_groups=False), timeout=90)

    def _start(self, name):
        self.models[name] = next(iter(self.models.values()), (0,) * self.chunks)
        super()._start(name)

    def _before_steps(self):
        self.plans.clear()
        self._inputs = {name: [self._rng.randrange(1000) for _ in range(self.chunks)] for name in self.values}
        self._follow_the_hubs()

    def _crash(self, name):
        super()._crash(name)
        del self.models[name]
        if not self._is_following:
            self._is_following = True
            self._clock.after(ROUND_SECONDS, self._follow_the_hubs)

    def _on_committed(self, name, plan, means):
        self.models[name] = tuple(map(operator.add, self.models[name], means))
        self.plans[plan.round_id].add(name)
        self._named = [plan.seats[rank].peer for rank in plan.hubs]

    def _follow_the_hubs(self):
        self._is_following = False
        chosen = topology.chosen(self._named, self._live.keys(), LEAST_HUBS)
        for name in self._live:
            for other in list(self.links[name]):
                if other not in self._live:
                    del self.links[name][other], self.links[other][name]
                elif not {name, other} & chosen and not self._stepping:
                    del self.links[name][other], self.links[other][name]
                    self._handle(name, events.PeerDown(other, "it is no longer a neighbour"))
                    self._handle(other, events.PeerDown(name, "it is no longer a neighbour"))
            for hub in chosen - self.links[name].keys() - {name}:
                self.links[name][hub] = self.links[hub][name] = None
                self._clock.after(DELAY, self._handle, name, events.PeerUp(hub))
                self._clock.after(DELAY, self._handle, hub, events.PeerUp(name))
        for name in chosen ^ self.hubs:
            self._clock.after(DELAY, self._handle, name, events.Reseated(name in chosen))
        self.hubs = chosen
        if not self._stepping:
            self._clock.run(self._clock.now + 2 * DELAY)


def report():
    for size in (10, 100, 1000, 10_000):
        star = Star(size)
        for _ in range(4):
            star.round(failing=max(0.01, 1 / size))
        links, messages = star.contributor_costs()
        print(
            f"{size} peers through hubs, while 1% or one come and go: {len(set(star.models.values()))} model(s), "
            f"and at most {links} links and {messages} messages for a contributor",
            flush=True,
        )
