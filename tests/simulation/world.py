"""One schedule: a storm of faults, then calm, in which every live peer must finish a round."""

import collections
import itertools
import random
import string

from averaging.protocol.round import events
from averaging.protocol.round.topology import Topology
from averaging.protocol.wire.messages import AveragingMode, Offer
from peers.timeouts import SILENCE_SECONDS
from tests.simulation.judge import Judge
from tests.simulation.network import Network
from tests.simulation.peer import SimulatedPeer

NODE, CLIENT, AUX = AveragingMode
FAULTS = ["crash", "freeze", "cut", "partition", "cancel"]
TARGETS = [
    "Announce",
    "Join",
    "Plan",
    "Ready",
    "Accepted",
    "Prepare",
    "Promise",
    "Propose",
    "Decided",
    "Query",
    "Amend",
]
LAGGING = {"Ready", "Propose", "Accepted", "Decided", "Amend", "Quit"}  # which lets ballots overtake each other
LONGEST_FAULT = 25.0
PROGRESS_SECONDS = 60.0


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.network = Network(self.rng)
        self.clock = self.network.clock
        self.judge = Judge(seed, self.clock)
        self.peers, self.faults = [], collections.Counter()
        self.target_size, self.is_stormy = None, False
        self.faults_end = self._lag_chance = 0.0
        self._names = iter(string.ascii_uppercase + string.ascii_lowercase)
        self.allows_gaps, self.chunk_bytes, self._slow = False, 1 << 21, set()
        self._chances, self._kinds, self._faults_left = {}, FAULTS, 0

    @property
    def live(self):
        return [peer for peer in self.peers if peer.is_alive]

    def add(self, mode=NODE):
        peer = SimulatedPeer(self, next(self._names), mode)
        for other in self.live:
            self.clock.after(self.network.delay(), self.network.connect, other, peer)
        self.peers.append(peer)
        self.clock.after(self.think_time(), peer.step)
        return peer

    def run(self):
        self._storm()
        self._calm()
        return self

    def transcript(self):
        return self.judge.transcript()

    def _storm(self):
        """Each seed dwells on a few kinds of fault and message, which reaches corners that an even mix would not."""
        rng, size = self.rng, self.rng.choice([2, 3, 3, 4, 4, 4, 5, 6])
        self.target_size = rng.choice([None, size, size, size, max(2, size - 1)])
        self.is_stormy, self.network.slow_chance = True, rng.choice([0, 0.05, 0.2, 0.4])
        self._kinds, self._faults_left = rng.sample(FAULTS, rng.randint(1, 3)), rng.randint(1, 5)
        self._chances = {kind: rng.choice([0.05, 0.15, 0.4]) for kind in ["Ready", *rng.sample(TARGETS, 4)]}
        self._lag_chance = rng.choice([0, 0.3, 0.5])
        if rng.random() < 0.15:  # ballots that race the last Readys
            self._kinds, self._chances, self._lag_chance = ["cut"], {"Ready": 0.15}, 0.7
        self._chances["Data"] = rng.choice([0, 0.01, 0.05])
        self.allows_gaps, self.chunk_bytes = rng.random() < 0.5, rng.choice([1 << 10, 1 << 21])
        self._slow = set(rng.sample(string.ascii_uppercase[:size], rng.choice([0, 0, 1])))
        outsiders = rng.choice([0, 0, 0.3, 0.6])
        for rank in range(size):
            self.add(rng.choice([CLIENT, CLIENT, AUX]) if rank and rng.random() < outsiders else NODE)
        self.clock.run(40, lambda: len(self.judge.verdicts) >= 3 or not self._faults_left)

    def _end_storm(self):
        self._faults_left = 0
        self.clock.run(self.clock.now + self.rng.uniform(0, 3))  # delays go on while the last fault plays out
        self.judge.note("-", "the storm ends")
        self.is_stormy, self.network.slow_chance = False, 0

    def _fill_up(self):
        while len(self.live) < 2 or not any(peer.mode is NODE for peer in self.live):
            self.add()

    def _calm(self):
        self._end_storm()
        self._fill_up()
        healed, live = max(self.clock.now, self.faults_end), self.live

        def waiting():
            return [peer.name for peer in live if not (peer.commits and peer.commits[-1][0] > healed)]

        self.clock.run(healed + PROGRESS_SECONDS, lambda: self.clock.now > healed and not waiting())
        self.judge.require(not waiting(), f"no progress: {' '.join(waiting())} finished no round after the healing")

    def offer(self, mode):
        is_thin = self.is_stormy and self.rng.random() < 0.1
        return Offer(mode, float(self.rng.randint(1, 9)), allows_gaps=self.allows_gaps, is_thin=is_thin)

    def upload_seconds(self, sender):
        return 1.0 if self.is_stormy and sender.name in self._slow and not sender._exchange.reducer else 0.0

    def request(self, offer):
        timeout = self.rng.choice([None, None, None, 0.05, 1, 12]) if self.is_stormy else None
        return events.Begin(offer, Topology(target=self.target_size), (), b"same", timeout=timeout)

    def think_time(self):
        if self.is_stormy:
            return self.rng.choice([0, 0.01, 0.3])
        return max(0, self.faults_end - self.clock.now) / 2 + self.rng.uniform(1, 1.1)  # quiet rounds only cost time

    def digest(self, true):
        return b"bad" if self.is_stormy and self.rng.random() < 0.005 else true

    def before_data(self, sender, peer):
        self._maybe_inject("Data", sender)

    def before_send(self, sender, send):
        kind, link = type(send.message).__name__, sender.links[send.peer]
        if self.is_stormy and kind in LAGGING and self.rng.random() < self._lag_chance and not link.is_cut:
            link.lag(sender, self.rng.uniform(0.05, 0.6))
        self._maybe_inject(kind, sender)

    def _maybe_inject(self, kind, sender):
        if self._faults_left and self.rng.random() < self._chances.get(kind, 0):
            self._faults_left -= 1
            victim = sender if self.rng.random() < 0.7 else self.rng.choice(self.live)
            self.inject(self.rng.choice(self._kinds), victim, self.rng.choice([0.1, 1, 5, 12, LONGEST_FAULT]))

    def kill(self, peer):
        peer.is_alive = False
        for link in self.network.links_of(peer):
            link.cut(silently=False)

    def inject(self, kind, victim, seconds):
        self.faults[kind] += 1
        self.faults_end = max(self.faults_end, self.clock.now + seconds * (kind not in ("crash", "cancel")))
        self.judge.note(victim.name, f"FAULT: {kind}, {seconds} s")
        others, silently = [peer for peer in self.live if peer is not victim], self.rng.random() < 0.4
        if kind == "crash":
            self.kill(victim)
        elif kind == "freeze":
            victim.freeze(seconds)
            for link in self.network.links_of(victim) if seconds > SILENCE_SECONDS else ():
                self.clock.after(SILENCE_SECONDS + self.rng.random(), lambda link=link: link.cut(silently=False))
        elif kind == "cancel":
            self.clock.after(0, victim.receive, None, events.Cancel())
        elif others and kind == "cut":
            self.network.block(victim, self.rng.choice(others), seconds, silently=silently)
        elif others:
            side = [victim, *self.rng.sample(others, self.rng.randrange(len(others)))]
            for one, other in itertools.product(side, [peer for peer in others if peer not in side]):
                self.network.block(one, other, seconds, silently=silently)
