"""Rank 0. It runs the peer, and at each call of the user's tells the other ranks what happens."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch.utils.data import Sampler

from averaging.errors import AveragingError, RankError
from averaging.ranks import messages
from averaging.ranks.channel import Channel, Link
from averaging.ranks.follower import replicated_gradients
from averaging.ranks.holdings import Part
from averaging.ranks.spread import SpreadReplica
from averaging.replica.replica import Replica
from averaging.rounds.result import RoundResult
from averaging.strategies import Batch
from averaging.training.resuming import Resume
from averaging.training.trainer import Trainer
from peers import Node
from peers.loop import BackgroundThread
from peers.transport.hivemind_parts import HivemindDHT, PeerID

T = TypeVar("T")

MakeTrainer = Callable[[Replica, Callable[[RoundResult], None]], tuple[Trainer, Resume | None]]


class Leader:
    """A `TrainingPeer` that wraps the real one."""

    def __init__(
        self, live: Replica, replica: SpreadReplica, links: list[Link], on_round: Callable[[RoundResult], None]
    ) -> None:
        self.has_company = False  # as of the last call, so that all ranks say the same
        self._live = live
        self._replica = replica
        self._links = links
        self._on_round = on_round
        self._failure = ""
        self._trainer: Trainer | None = None

    @property
    def trainer(self) -> Trainer:
        assert self._trainer is not None
        return self._trainer

    def enter(self, make_trainer: MakeTrainer) -> None:
        def enter(_: object) -> None:
            self._replica.fetch(Part.KEPT)
            self._trainer, saved = make_trainer(self._replica, self._report)
            self._trainer.enter(saved)

        self._call("attach", enter)
        for link in self._links:
            BackgroundThread(functools.partial(self._deal_indices, link.indices), "indices").start()

    def before_step(self, batch: Batch, clips: bytes, *, is_local: bool) -> bytes | None:
        def step(arrivals: list[messages.Arrival]) -> bytes | None:
            self._check_gradients(arrivals)
            pooled = sum((each.batch for each in arrivals if each.batch), batch)
            return self.trainer.before_step(pooled, clips, is_local=is_local)

        # Gradients that are hidden for the step come back after it, on every rank.
        return self._call("step under no_sync" if is_local else "step", step, kept=Part.GRADIENTS)

    def after_step(self, *, is_local: bool) -> None:
        self._call("the end of a step", lambda _: self.trainer.after_step(is_local=is_local))

    def may_go_on(self) -> bool:
        return self._call("range", lambda _: self.trainer.may_go_on())

    def on_steps_read(self) -> None:
        self.trainer.on_steps_read()

    @property
    def salt(self) -> bytes:
        return self.trainer.salt

    def flush(self, timeout: float | None) -> None:
        def flush(_: object) -> None:
            self.trainer.flush(timeout)
            self._replica.fetch(Part.PARAMETERS | Part.UNSEEN)  # each rank has had buffers of its own
            self._publish()
            self._replica.keep_whole()

        self._call("flush", flush)

    def state_dict(self) -> dict[str, Any]:
        state = self.trainer.state_dict()
        with contextlib.suppress(RankError):
            self._replica.send(messages.Saved())
        return state

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._call("load_state_dict", lambda _: self.trainer.load_state_dict(saved))

    def sampler(self, size: int, seed: int) -> Sampler[int]:
        return self.trainer.sampler(size, seed)

    @property
    def last_round(self) -> RoundResult | None:
        return self.trainer.last_round

    @property
    def steps(self) -> int:
        return self.trainer.steps

    @property
    def node(self) -> Node | HivemindDHT:
        return self.trainer.node

    @property
    def peer_id(self) -> PeerID:
        return self.trainer.peer_id

    @property
    def is_stepping_by_itself(self) -> bool:
        return self.trainer.is_stepping_by_itself

    def _call(self, name: str, work: Callable[[list[messages.Arrival]], T], kept: Part | None = None) -> T:
        """An error of the peer's is raised on every rank, and they can go on. Trouble between the ranks ends them."""
        if self._failure:
            raise RankError(self._failure)
        error = None
        try:
            arrivals = self._meet(name)
            try:
                self._replica.begin_call()
                value = work(arrivals)
            except RankError:
                raise
            except Exception as caught:
                error = caught
            self._publish(None if error else kept)
            self._replica.send(_as_order(error) if error else messages.Return(self._news(), value))
        except BaseException as trouble:
            if isinstance(trouble, RankError):
                for link in self._links:
                    with contextlib.suppress(RankError):
                        link.orders.send(_as_order(trouble))
            self._end(str(trouble) or f"Rank 0 was stopped by {type(trouble).__name__}.")
            raise
        if error:
            raise error
        return value

    def _meet(self, name: str) -> list[messages.Arrival]:
        arrivals: list[messages.Arrival] = [link.orders.receive() for link in self._links]
        for link, arrival in zip(self._links, arrivals, strict=True):
            if arrival.call != name:
                raise RankError(
                    f"Rank 0 is in {name}, and rank {link.orders.rank} is in {arrival.call}. "
                    "Every rank must make the same calls in the same order."
                )
        self._replica.send(messages.Begin())
        return arrivals

    def _publish(self, kept: Part | None = None) -> None:
        with self._replica.lock:
            if self._replica.publish(kept) and self._trainer:
                self._trainer.safepoints.touch()

    def _report(self, result: RoundResult) -> None:
        self._publish()
        self._replica.send(messages.Report(self._news(), result))
        self._on_round(result)

    def _news(self) -> messages.News:
        self.has_company = self.trainer.has_company
        return messages.News(self.steps, self.peer_id, self.has_company, self.salt)

    def _check_gradients(self, arrivals: list[messages.Arrival]) -> None:
        """Only rank 0's are sent, so the ranks must have averaged them."""
        theirs = [each.gradients for each in arrivals if each.gradients is not None]
        if theirs and any(each != replicated_gradients(self._live) for each in theirs):
            raise RankError(
                "The ranks' gradients differ. Wrap the model in DistributedDataParallel or fully_shard, call the "
                "wrapper, and let it average the gradients before each optimizer step."
            )

    def _deal_indices(self, channel: Channel) -> None:
        with contextlib.suppress(RankError):
            while True:
                size, seed, count = channel.receive(is_patient=True)
                try:
                    read = self.trainer.data.reader(size, seed)
                    channel.send([read() for _ in range(count)])
                except ValueError as error:
                    channel.send(error)

    def _end(self, reason: str) -> None:
        self._failure = self._failure or reason
        for link in self._links:
            link.close()
        if self._trainer:
            self._trainer.session.close()


def _as_order(error: Exception) -> messages.Raise:
    """Other classes may not unpickle, or may need other arguments."""
    kinds = (each for each in type(error).__mro__ if each.__module__ in ("builtins", AveragingError.__module__))
    return messages.Raise(next(kinds), str(error))
