"""A keeper's own anchors, which follow the rounds that its assistant sits in, so that a copy needs no upload.

They only ever stand in for pieces with the same hash. So if they go astray, the copy is downloaded as before.
"""

import asyncio
import collections
import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch

from averaging.background import finished_before_exit, in_thread
from averaging.limits import MAX_UNFOLLOWED_ROUNDS
from averaging.protocol.run.positions import Position, RoundRecord, best_of
from averaging.protocol.wire.state_messages import Part
from averaging.strategies import DiLoCo, Outcome, SparseLoCo, StrategyHost
from averaging.strategies.anchored import Anchored
from averaging.tensors import on_disk
from averaging.tensors.devices import HOST
from averaging.tensors.slots import strategys_name
from averaging.transfer.image import Image, hash_of_tensor
from averaging.transfer.loans import Loans
from averaging.transfer.state import State

logger = logging.getLogger(__name__)

KINDS = {kind.name: kind for kind in (DiLoCo, SparseLoCo)}
OUTER_SETTINGS = ("outer_lr", "outer_momentum", "fragments")


class _Round(NamedTuple):
    record: RoundRecord
    changes: Mapping[str, torch.Tensor]  # flat, by the names of their slots


class Shadow:
    """But for `on_round` and `run`, its methods may block, and run on threads of their own."""

    def __init__(self) -> None:
        self.wants_rounds = True  # until a copy shows a strategy that it does not know
        self._lock = threading.Lock()
        self._loans = Loans()
        self._news = asyncio.Event()
        self._strategy: Anchored | None = None
        self._position: Position | None = None
        self._given: tuple[Position | None, set[bytes]] = None, set()  # its hashes at the last copy
        self._rounds: collections.deque[_Round] = collections.deque(maxlen=MAX_UNFOLLOWED_ROUNDS)

    def on_round(self, record: RoundRecord, changes: Mapping[str, torch.Tensor]) -> None:
        self._rounds.append(_Round(record, changes))
        self._news.set()

    async def run(self) -> None:
        """It stays one round behind, as a trainer may be when it is copied."""

        def keep_up() -> None:
            with self._lock:
                self._advance(None, spare=1)

        while True:
            await self._news.wait()
            self._news.clear()
            await in_thread(keep_up, "keeper")

    def tensors_for(self, state: State) -> Iterator[torch.Tensor]:
        """Yield those that the state should hold too. Its own may be on the meta device."""
        narrow = {each.dtype for each in state.optimizer.tensors} & {torch.float16, torch.bfloat16}
        with self._lock:
            self._advance(state.progress.position)
            if self._strategy and _is_at(self._position, state.progress.position):
                self._given = self._position, set(map(hash_of_tensor, self._strategy.steady_tensors()))
                yield from self._strategy.steady_tensors()
                yield from (each.to(dtype) for dtype in narrow for each in self._strategy.common_parameters().values())

    def lend(self, part: Part) -> Image | None:
        with self._lock:
            self._advance(None)
            return self._loans.part(self._strategy.steady_tensors(), part) if self._strategy else None

    @finished_before_exit()
    def on_copy(self, copy: Image) -> None:
        """Go on from it, unless the shadow has given it."""
        with self._lock, contextlib.suppress(OSError):
            outline = State.read(copy.outline())
            self.wants_rounds = outline.settings.name in KINDS
            if not self.wants_rounds:
                return self._rounds.clear()
            if _is_at(self._given[0], outline.progress.position) and self._given[1] >= set(_outer_tensors(outline)):
                return None
            self._strategy = None
            try:
                state = State.read(copy.contents_in(_on_disk, lambda contents: _outer_tensors(State.read(contents))))
                self._strategy, self._position = _strategy_in(state), state.progress.position
            except (ValueError, TypeError, LookupError) as error:
                logger.debug("The keeper cannot follow this run's rounds: %r", error)

    @finished_before_exit()
    @torch.no_grad()
    def _advance(self, until: Position | None, spare: int = 0) -> None:
        while (strategy := self._strategy) and len(self._rounds) > spare and not _is_at(self._position, until):
            record, changes = self._rounds.popleft()
            if not _is_at(self._position, best_of(claim.position for claim in record.claims.values())):
                continue
            means = {
                name: change.view(anchor.shape)
                for name, anchor in strategy.common_parameters().items()
                if (change := changes.get(strategys_name(name))) is not None
                and (change.numel(), change.dtype) == (anchor.numel(), anchor.dtype)
            }
            self._loans.recall()
            strategy.apply(Outcome(means, record.samples, False, record.periods, record.peers, record.is_final))
            self._position = record.position


def _is_at(position: Position | None, other: Position | None) -> bool:
    return position is not None and other is not None and (position.id, position.rounds) == (other.id, other.rounds)


def _outer_tensors(state: State) -> list[Any]:
    parts = (state.strategy.get(key) for key in ("anchors", "velocities"))
    return [
        each
        for part in parts
        if isinstance(part, dict)
        for each in part.values()
        if isinstance(each, torch.Tensor | bytes)
    ]


def _on_disk(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return on_disk.zeros_if_large(shape.numel(), dtype).view(shape)


def _strategy_in(state: State) -> Anchored:
    """The anchors serve as its parameters too. Its period plays no part in a round's result."""
    values, anchors = state.settings.values, state.strategy["anchors"]
    options = {name: values[name] for name in OUTER_SETTINGS if name in values}
    strategy: Anchored = KINDS[state.settings.name](target_batch_size=1, **options)
    strategy.host = cast(StrategyHost, SimpleNamespace(parameters=lambda: anchors, device=HOST))
    strategy.setup()
    velocities = state.strategy["velocities"]
    unmoved = [name for name in anchors if name not in velocities and isinstance(strategy, DiLoCo)]
    zeros = {name: _on_disk(anchors[name].shape, anchors[name].dtype) for name in unmoved}  # or they would take memory
    strategy.load_state_dict(state.strategy | {"velocities": velocities | zeros})
    return strategy
