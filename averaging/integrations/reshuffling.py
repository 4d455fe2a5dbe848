"""Frameworks seed every process alike, so without this all peers would draw the same batches."""

import contextlib
import logging
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.data import DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from averaging.data.sampler import SwarmSampler
from averaging.overriding import override

logger = logging.getLogger(__name__)

MAX_WRAPPERS = 8  # around a loader's sampler


class OwnOrder:
    """While this peer is alone, it keeps the order that its seed gives."""

    def __init__(self, has_company: Callable[[], bool]) -> None:
        self._has_company = has_company
        self._cleanup = contextlib.ExitStack()
        self._samplers: list[object] = []
        self._is_fixed = False  # some loader's order is not ours to change
        self._has_warned = False
        self._random = random.Random()

    def share_with(self, group: "dist.ProcessGroup") -> None:
        """Ranks that deal out one order among them must also shuffle it alike."""
        seeds = [self._random.getrandbits(64)]
        dist.broadcast_object_list(seeds, dist.get_global_rank(group, 0), group)
        self._random.seed(seeds[0])

    def adopt(self, loader: object) -> None:
        sampler = _sampler_of(loader)
        is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        if not (is_random or (isinstance(sampler, DistributedSampler) and sampler.shuffle)):
            self._is_fixed |= not isinstance(sampler, SwarmSampler)
        elif sampler not in self._samplers:
            self._samplers.append(sampler)
            self._cleanup.callback(override(sampler, "__iter__", self._indices))

    def warn_if_shared(self) -> None:
        if self._is_fixed and not self._has_warned and self._has_company():
            self._has_warned = True
            logger.warning(
                "This peer reads its data in an order that peermean cannot shuffle. Peers that have the same data and "
                "seed train on the same batches. Give each its own part or its own seed, or use shuffle=True."
            )

    def close(self) -> None:
        self._cleanup.close()
        self._samplers.clear()

    def _indices(self, seeded_order: Callable[[], Iterator[int]]) -> Iterator[int]:
        indices = seeded_order()
        for index in indices:
            if self._has_company():
                rest = [index, *indices]
                self._random.shuffle(rest)
                yield from rest
            else:
                yield index


def _sampler_of(loader: Any) -> object:
    for _ in range(MAX_WRAPPERS):
        inner = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
        loader = next((each for each in inner if each is not None), loader)
    return loader
