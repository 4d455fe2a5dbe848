"""A clock, and links that keep the promises of real ones: messages arrive in order until the link closes."""

import heapq
import itertools

from averaging.protocol.round import events
from peers.timeouts import SILENCE_SECONDS


class Clock:
    def __init__(self):
        self.now, self._queue, self._order = 0.0, [], itertools.count()

    def at(self, time, action, *arguments):
        heapq.heappush(self._queue, (time, next(self._order), action, arguments))

    def after(self, delay, action, *arguments):
        self.at(self.now + delay, action, *arguments)

    def run(self, until, is_done=lambda: False):
        while self._queue and self._queue[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._queue)
            action(*arguments)
            if is_done():
                return True
        self.now = until
        return False


class Link:
    """One connection. Each end learns at its own time that it has opened, and that it has closed."""

    def __init__(self, network, one, other):
        self.ends, self.is_cut = (one, other), False
        self._network, self._clock = network, network.clock
        self._last_arrival = {end: self._clock.now + network.delay() for end in self.ends}
        self._last_bulk, self._deaf = dict.fromkeys(self.ends, 0.0), set()
        for end, far in (self.ends, self.ends[::-1]):
            self._clock.at(self._last_arrival[end], end.receive, self, events.PeerUp(far.name))

    def far_from(self, end):
        return self.ends[end is self.ends[0]]

    def send(self, sender, item, *, bulk=None):
        """`bulk` is the time that a tensor takes to leave."""
        if self.is_cut:
            return
        receiver = self.far_from(sender)
        arrival = max(self._clock.now + self._network.delay(), self._last_arrival[receiver])
        if bulk is None:  # control messages overtake tensors
            self._last_arrival[receiver] = arrival
        else:
            arrival = self._last_bulk[receiver] = max(arrival, self._last_bulk[receiver]) + bulk
        self._clock.at(arrival, self._deliver, receiver, item)

    def lag(self, sender, seconds):
        """Hold up what `sender` says next, as a lost packet does."""
        receiver = self.far_from(sender)
        self._last_arrival[receiver] = max(self._last_arrival[receiver], self._clock.now + seconds)

    def cut(self, *, silently):
        """Whatever is on its way may still arrive, up to some point in each direction."""
        if self.is_cut:
            return
        self.is_cut, rng = True, self._network.rng
        for end in self.ends:
            deaf_from = self._clock.now if rng.random() < 0.4 else max(self._clock.now, self._last_arrival[end])
            self._clock.at(deaf_from, self._deaf.add, end)
            notice = rng.uniform(SILENCE_SECONDS - 1, SILENCE_SECONDS + 1) if silently else self._network.delay()
            down = events.PeerDown(self.far_from(end).name, "the link closed")
            self._clock.at(max(deaf_from, self._last_arrival[end]) + notice, end.receive, self, down)

    def _deliver(self, receiver, item):
        if receiver not in self._deaf:
            receiver.receive(self, item)


class Network:
    def __init__(self, rng):
        self.rng, self.clock = rng, Clock()
        self.slow_chance = 0.0
        self._links, self._blocked_until = {}, {}

    def delay(self):
        draw = self.rng.random()
        return 10 ** self.rng.uniform(-1.3, 0.4) if draw < self.slow_chance else 0.001 + draw / 100

    def links_of(self, peer):
        return [link for link in self._links.values() if peer in link.ends]

    def connect(self, one, other):
        """Open a link as soon as both ends can, and have seen the last one close."""
        pair = frozenset((one.name, other.name))
        if not (one.is_alive and other.is_alive) or (one.is_client and other.is_client):
            return
        old = self._links.get(pair)
        if old and not old.is_cut:
            return
        if other.name in one.links or one.name in other.links or (old and old not in one.closed & other.closed):
            return  # the last end to see it close calls again
        free_at = max(self._blocked_until.get(pair, 0), one.frozen_until, other.frozen_until)
        if free_at > self.clock.now:
            self.clock.at(free_at + 0.25, self.connect, one, other)
        else:
            self._links[pair] = Link(self, one, other)

    def block(self, one, other, seconds, *, silently):
        pair = frozenset((one.name, other.name))
        self._blocked_until[pair] = max(self._blocked_until.get(pair, 0), self.clock.now + seconds)
        if pair in self._links:
            self._links[pair].cut(silently=silently)
