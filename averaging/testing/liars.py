"""Makes a node's peers send false means, by giving them an aggregator that lies."""

import dataclasses
from collections.abc import Callable

import torch

from averaging.rounds.aggregators import Aggregator, Contributions
from averaging.rounds.driver import Driver
from averaging.rounds.layout import Chunk
from averaging.services import Switchboard
from peers.host import Host


def corrupt(host: Host, forge: Callable[[torch.Tensor], object]) -> None:
    """Have every peer that is on the node now call `forge` on each mean that it reduces."""
    listeners = (getattr(roster, "listener", None) for roster in host.rosters.values())
    for service in (service for each in listeners if isinstance(each, Switchboard) for service in each.services):
        if isinstance(service, Driver) and not hasattr(service.settings.aggregator, "is_forged"):
            service.settings = dataclasses.replace(
                service.settings, aggregator=_lying(service.settings.aggregator, forge)
            )


def _lying(honest: type[Aggregator], forge: Callable[[torch.Tensor], object]) -> type[Aggregator]:
    def aggregate(self: Aggregator, chunk: Chunk, contributions: Contributions, out: torch.Tensor) -> tuple[int, ...]:
        clipped = honest.aggregate(self, chunk, contributions, out)
        forge(out)
        return clipped

    return type("Lying", (honest,), {"aggregate": aggregate, "is_forged": True})
