"""A rank other than 0. It has no node, and at each call of the user's does what rank 0 says."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import Sampler

from averaging.background import finished_before_exit
from averaging.data.sampler import SwarmSampler
from averaging.errors import RankError
from averaging.protocol.run.passes import blocks_in
from averaging.ranks import messages
from averaging.ranks.channel import Link
from averaging.ranks.holdings import Holdings, Key
from averaging.ranks.layouts import is_sharded, local, reshard
from averaging.replica import param_groups
from averaging.replica.replica import Replica
from averaging.rounds.result import RoundResult
from averaging.strategies import Batch
from averaging.tensors.checksums import checksums
from averaging.tensors.fence import Fence
from averaging.training.saved_state import FORMAT_VERSION
from peers.loop import BackgroundThread
from peers.transport.hivemind_parts import PeerID

MOST_INDICES = 64  # that are fetched at once, and skipped by a resume


class Follower:
    """A `TrainingPeer` that only repeats what rank 0 does."""

    node = None

    def __init__(
        self, replica: Replica, modules: list[Any], link: Link, on_round: Callable[[RoundResult], None]
    ) -> None:
        self.last_round: RoundResult | None = None
        self.is_stepping_by_itself = False
        self._replica = replica
        self._modules = modules
        self._link = link
        self._on_round = on_round
        self._news: messages.News
        self._has_stepped = False
        self._failure = ""
        self._indices: dict[tuple[int, int], collections.deque[int]] = {}
        self._asking = threading.Lock()
        self._fence = Fence(map(local, replica.parameters()))

    def enter(self, *, drives_schedule: bool) -> None:
        self._replica.schedule.follow(contextlib.nullcontext(), drives=drives_schedule)
        BackgroundThread(self._serve_shards, "shards").start()
        self._call(messages.Arrival("attach"))

    def close(self) -> None:
        self._replica.schedule.close()
        self._end("This peer was shut down.")

    def before_step(self, batch: Batch, clips: bytes, *, is_local: bool) -> bytes | None:
        gradients = None if self._has_stepped or is_local else replicated_gradients(self._replica)
        self._has_stepped |= not is_local
        seed: bytes | None = self._call(
            messages.Arrival("step under no_sync" if is_local else "step", batch, gradients)
        )
        return seed

    def after_step(self, *, is_local: bool) -> None:
        self._call(messages.Arrival("the end of a step"))

    def may_go_on(self) -> bool:
        return bool(self._call(messages.Arrival("range")))

    def on_steps_read(self) -> None:
        """Rank 0 runs the same script."""

    @property
    def salt(self) -> bytes:
        return self._news.salt

    def flush(self, timeout: float | None) -> None:
        self._call(messages.Arrival("flush"))

    def state_dict(self) -> dict[str, Any]:
        """Wait until rank 0 has taken our shards, because this process may exit next."""
        with contextlib.suppress(RankError):  # it has gone, so it needs none
            if not isinstance(self._link.orders.receive(), messages.Saved):
                self._end("A rank called state_dict(), and rank 0 did not.")
        return {"version": FORMAT_VERSION, "is_on_rank_0": True}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._call(messages.Arrival("load_state_dict"))
        self._indices.clear()

    def sampler(self, size: int, seed: int) -> Sampler[int]:
        self._ask_for_indices(size, seed, 0)  # so that a mistake raises here
        return SwarmSampler(functools.partial(self._next_index, size, seed))

    @property
    def steps(self) -> int:
        return self._news.steps

    @property
    def peer_id(self) -> PeerID:
        return self._news.peer_id

    @property
    def has_company(self) -> bool:
        return self._news.has_company

    def _call(self, arrival: messages.Arrival) -> Any:
        if self._failure:
            raise RankError(self._failure)
        channel = self._link.orders
        self._fence.mark()
        try:
            with contextlib.suppress(RankError):  # its last words may say more
                channel.send(arrival)
            has_begun = False
            while not isinstance(order := channel.receive(is_patient=has_begun), messages.Return | messages.Raise):
                has_begun |= isinstance(order, messages.Begin)
                self._obey(order)
        except BaseException as trouble:
            self._end(str(trouble) or f"This rank was stopped by {type(trouble).__name__}.")
            raise
        if isinstance(order, messages.Raise):
            error = order.kind.__new__(order.kind)
            error.args = (order.text,)
            raise error
        self._news = order.news
        return order.value

    def _obey(self, order: messages.Order) -> None:
        match order:
            case messages.Update():
                self._update(order)
            case messages.Step(seed):
                self.is_stepping_by_itself = True
                try:
                    self._replica.step(seed)
                finally:
                    self.is_stepping_by_itself = False
                self._fence.mark()
                self._link.orders.send(None)
            case messages.Report(news, result):
                self._news = news
                self.last_round = result
                self._on_round(result)

    def _update(self, update: messages.Update) -> None:
        replica = self._replica
        if update.writes:
            replica.view.refresh()
            holdings = Holdings(replica)
            for _ in range(update.writes):
                holdings.write(self._link.orders.receive())
            reshard(self._modules)
            self._fence.mark()
            self._link.orders.send(None)
        for options, name, arguments in update.calls:
            param_groups.set_options(replica.optimizer, options)
            replica.schedule.call(name, arguments)
        param_groups.set_options(replica.optimizer, update.options)

    def _serve_shards(self) -> None:
        """It only reads, so joiners are served while the loop is elsewhere. Rank 0 sees if a step came between."""
        channel = self._link.shards
        with contextlib.closing(channel), contextlib.suppress(RankError):
            while True:
                keys = channel.receive(is_patient=True)
                with finished_before_exit(), self._fence.passed(with_later_work=False):
                    for shard in self._shards(keys):
                        channel.send(shard)

    def _shards(self, keys: list[Key]) -> list[torch.Tensor | None]:
        holdings = Holdings(self._replica)
        return [local(each) if is_sharded(each) else None for each in map(holdings.get, keys)]

    def _next_index(self, size: int, seed: int) -> int:
        ready = self._indices.setdefault((size, seed), collections.deque())
        if not ready:
            ready.extend(self._ask_for_indices(size, seed, min(MOST_INDICES, size // blocks_in(size))))
        return ready.popleft()

    def _ask_for_indices(self, size: int, seed: int, count: int) -> list[int]:
        with self._asking:
            self._link.indices.send((size, seed, count))
            answer: list[int] | ValueError = self._link.indices.receive()
        if isinstance(answer, ValueError):
            raise answer
        return answer

    def _end(self, reason: str) -> None:
        self._failure = self._failure or reason
        self._link.close()


def replicated_gradients(replica: Replica) -> list[bytes]:
    gradients = (each.grad for each in replica.parameters())
    return checksums(each.to_dense() for each in gradients if each is not None and not is_sharded(each))
