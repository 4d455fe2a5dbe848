"""A volunteer whose model is one long vector, and whose changes are constants, so a mean shows who is in it."""

import collections

import torch

from averaging import DiLoCo
from averaging.protocol.wire.messages import Contribution
from tests.helpers import together

SIZE = 400_000
MBIT = 20


def plain_diloco():
    return DiLoCo(1, outer_lr=1, outer_momentum=0)


class Flat:
    def __init__(self, public, rank, strategy, size=SIZE, *, is_strict=False, optimizer=None, node=None, **options):
        self.rank, self.rounds, self.uploads = rank, [], collections.Counter()
        self.weight = torch.nn.Parameter(torch.zeros(size))
        options = {"model": torch.nn.ParameterList([self.weight]), **options}
        self.optimizer = optimizer([self.weight]) if optimizer else torch.optim.SGD([self.weight], 1.0)
        self.node = node or public.new_node(is_strict=is_strict)
        options = {"access_key": public.invite(f"v{rank}"), "on_round": self.rounds.append, **options}
        self.handle = public.attach(self.optimizer, strategy, node=self.node, **options)
        public.swarm._started[self.node].conditions.on_sent = self._count
        if node is None:
            public.swarm.shape(self.node, mbit=MBIT)

    def _count(self, message):
        if isinstance(message, Contribution):
            self.uploads[message.chunk] += 1

    @property
    def change(self):
        return 1 + 2**self.rank / 8

    def step(self, change=None):
        """Return how far the model has moved."""
        before = self.weight.detach().clone()
        self.uploads.clear()
        self.weight.grad = torch.zeros_like(before) - (self.change if change is None else change)
        self.handle.record(samples=1)
        self.optimizer.step()
        return self.weight.detach() - before


def warmed_up(public, count, make_strategy, **options):
    """They have held rounds together, so they know their links."""
    team = [Flat(public, rank, make_strategy(), **options) for rank in range(count)]
    for _ in range(2):
        together(Flat.step, team)
    assert {len(each.rounds[-1]) for each in team} == {count}
    return team


def mean_change(team):
    return sum(each.change for each in team) / len(team)
