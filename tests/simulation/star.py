"""A large swarm that takes one mean through its hubs. Links follow the real rule for choosing them."""

import collections

from averaging.limits import LEAST_HUBS
from averaging.protocol.round import events, topology
from averaging.protocol.round.topology import Topology
from averaging.protocol.wire.messages import Offer
from tests.simulation.crowd import DELAY, Crowd


class Star(Crowd):
    def __init__(self, size, seed=0, rates=None):
        self._named, self._hubs, self._rates = (), set(), rates or (lambda name: None)
        self.plans = collections.defaultdict(set)  # the members of each that was applied, by round
        super().__init__(size, None, seed)

    def _link_up(self):
        self.links, self._reducers = {name: {} for name in self.values}, set()

    def _request(self, name):
        offer = Offer(hubs=LEAST_HUBS, measured_rate=self._rates(name))
        return events.Begin(offer, Topology(in_groups=False), timeout=90)

    def round(self, failing=0.0):
        self.plans.clear()
        super().round(failing)

    def _before_steps(self):
        self._follow_the_hubs()

    def _crash(self, name):
        super()._crash(name)
        self._clock.after(0.3, self._follow_the_hubs)

    def _on_committed(self, name, plan):
        self.plans[plan.round_id].add(name)
        self._named = [plan.seats[rank].peer for rank in plan.hubs]

    def _follow_the_hubs(self):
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
        for name in chosen ^ self._hubs:
            self._clock.after(DELAY, self._handle, name, events.Reseated(name in chosen))
        self._hubs = chosen
        self._clock.run(self._clock.now + 2 * DELAY) if not self._stepping else None

    @property
    def hubs(self):
        return self._hubs


def report():
    for size in (16, 64, 256, 1000):
        star = Star(size)
        star.round(), star.round()
        links, messages = star.contributor_costs()
        print(f"{size} peers through hubs: at most {links} links and {messages} messages for a contributor", flush=True)
