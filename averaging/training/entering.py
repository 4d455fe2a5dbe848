"""From the arguments of `attach` to a peer that has entered its run."""

import contextlib
import contextvars
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist

from averaging import arguments
from averaging.codecs.choosing import codec_for
from averaging.protocol.run.progress import Rules
from averaging.ranks import layouts
from averaging.ranks.channel import connect
from averaging.ranks.follower import Follower
from averaging.ranks.leader import Leader
from averaging.ranks.spread import SpreadReplica
from averaging.replica.joint import joined, members_of
from averaging.replica.replica import Belongings, Replica
from averaging.roles.entrance import own_node, with_launchers_options
from averaging.roles.member import SessionOptions
from averaging.rounds.result import RoundResult
from averaging.strategies import Batch, Strategy
from averaging.tensors.sources import as_tuple
from averaging.torch_glue.hooks import stepping_part
from averaging.torch_glue.surroundings import Surroundings
from averaging.training import refusals, resuming
from averaging.training.handover import Handover
from averaging.training.trainer import Trainer
from peers import Node
from peers.addresses import Addresses
from peers.transport.hivemind_parts import HivemindDHT, PeerID

OnRound = Callable[[RoundResult], None]

# A framework's callback sets it around its call of `attach`.
companions: contextvars.ContextVar[Sequence[torch.nn.Module]] = contextvars.ContextVar("companions", default=())
_attached: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


class TrainingPeer(Protocol):
    """What an attachment drives: a `Trainer`, or with several ranks a `Leader` or a `Follower`."""

    @property
    def last_round(self) -> RoundResult | None: ...
    @property
    def steps(self) -> int: ...
    @property
    def peer_id(self) -> PeerID: ...
    @property
    def node(self) -> Node | HivemindDHT | None: ...
    @property
    def has_company(self) -> bool: ...
    @property
    def is_stepping_by_itself(self) -> bool: ...
    @property
    def salt(self) -> bytes: ...
    def on_steps_read(self) -> None: ...
    def may_go_on(self) -> bool: ...
    def before_step(self, batch: Batch, clips: bytes, *, is_local: bool) -> bytes | None: ...
    def after_step(self, *, is_local: bool) -> None: ...
    def flush(self, timeout: float | None) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, saved: Mapping[str, Any]) -> None: ...
    def sampler(self, size: int, seed: int) -> torch.utils.data.Sampler[int]: ...


class Setup:
    """What the user trains. A model or a scheduler that is None is looked for around the optimizer.

    :param copies: what stands for each of the model's tensors, where the optimizer trains copies.
    :ivar given: the user's optimizers, which may be wrappers around the members of `optimizer`.
    """

    def __init__(
        self,
        optimizer: object,
        model: torch.nn.Module | None,
        scheduler: Any,
        extra_tensors: Iterable[torch.Tensor],
        work_on: str,
        local_buffers: Iterable[str] = (),
        companions: Sequence[torch.nn.Module] = (),
        copies: Mapping[torch.Tensor, torch.Tensor] | None = None,
    ) -> None:
        self._copies = copies or {}
        self.given = _listed(optimizer)
        if not self.given:
            raise TypeError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {optimizer!r}")
        self.optimizer = joined([_stepping_part(each, len(self.given)) for each in self.given])
        if work_on not in ("device", "host"):
            raise ValueError(f'work_on must be "device" or "host", not {work_on!r}')
        if not isinstance(model, torch.nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        layouts.reshard_around(self.optimizer)
        surroundings = Surroundings(members_of(self.optimizer))
        self.wrappers = surroundings.modules()
        given = [_checked_scheduler(each) for each in _listed(scheduler)]
        self.belongings = Belongings(
            surroundings.model() if model is None else model,
            surroundings.schedulers() if scheduler is None else given,
            as_tuple(extra_tensors, "extra_tensors"),
            arguments.names(local_buffers),
            companions,
            work_on == "device" and not any(each.is_mps for each in surroundings.parameters),
            scheduler is not None,
        )

    @functools.cached_property
    def replica(self) -> Replica:
        """Of this very process."""
        return Replica(self.optimizer, self.belongings, lambda tensor: self._copies.get(tensor, tensor))

    def gradient_holders(self) -> list[torch.Tensor]:
        """Return the tensors whose gradients the script sees, in the order of a round."""
        originals = {copy: each for each, copy in self._copies.items()}
        return [originals.get(each, each) for each in self.replica.named_parameters().values()]

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        members = members_of(self.optimizer)
        if not _attached.isdisjoint(members):
            raise ValueError("This optimizer is already attached. Shut the other attachment down first.")
        if len(set(members)) < len(members):
            raise ValueError("An optimizer is listed twice.")
        _attached.update(members)
        try:
            yield
        finally:
            _attached.difference_update(members)


@dataclass
class Entry:
    """Which run a peer enters, and how."""

    run: str
    strategy: Strategy
    rules: Rules
    options: SessionOptions
    initial_peers: Addresses = None
    node: Node | HivemindDHT | None = None
    resume: str | os.PathLike[str] | Mapping[str, Any] | None = None
    trained_steps: int | None = None

    def __post_init__(self) -> None:
        self.run = arguments.run_name(self.run, "run")
        if not isinstance(self.strategy, Strategy):
            raise TypeError(
                f"strategy must be like SyncGradients(), LocalSGD(every=20) or DiLoCo(every=100), not {self.strategy!r}"
            )
        if codec := self.strategy.codec():
            if codec_for(self.options.compression):
                raise ValueError(f"{self.strategy.name} compresses by itself, so leave out compression=.")
            self.options = dataclasses.replace(self.options, compression=codec)
        self.options = dataclasses.replace(with_launchers_options(self.options), states_sizes=True)
        if self.node is not None and self.initial_peers:
            raise ValueError("Pass initial_peers or node, not both. A node has already joined its swarm.")
        if self.resume is not None and self.trained_steps is not None:
            raise ValueError("Pass resume or trained_steps, not both. A saved state knows its steps.")
        if self.trained_steps is not None:
            self.trained_steps = arguments.count(self.trained_steps, "trained_steps", least=0)


def enter(
    setup: Setup, entry: Entry, on_round: OnRound, group: "dist.ProcessGroup | None", cleanup: contextlib.ExitStack
) -> TrainingPeer:
    def make_trainer(replica: Replica, on_round: OnRound) -> tuple[Trainer, resuming.Resume | None]:
        replica.check()
        refusals.check(replica, entry.strategy)
        resume = Handover().left or entry.resume
        saved = None if resume is None else resuming.opened(resume, entry.run)
        node = cleanup.enter_context(own_node(entry.initial_peers, entry.options)) if entry.node is None else entry.node
        trainer = Trainer(
            replica, entry.strategy, entry.rules, node, entry.run, entry.options, on_round, entry.trained_steps
        )
        cleanup.callback(trainer.close)
        return trainer, saved

    modules = layouts.sharded_modules(setup.belongings.model)
    group = layouts.group_for(setup.optimizer, setup.belongings.model, modules, group, setup.wrappers)
    replica = setup.replica
    if group is None:
        trainer, saved = make_trainer(replica, on_round)
        trainer.enter(saved)
        return trainer
    kinds = [(name, each.shape, each.dtype) for name, each in replica.named_parameters().items()]
    links = connect(group, kinds, replica.parameters()[0].device)
    if dist.get_rank(group):
        follower = Follower(replica, modules, links[0], on_round)
        cleanup.callback(follower.close)
        follower.enter(drives_schedule=entry.strategy.accumulates())
        return follower
    for link in links:
        cleanup.callback(link.close)
    ranks = dist.get_process_group_ranks(group)
    spread = SpreadReplica(replica, setup.belongings, modules, links, ranks)
    leader = Leader(replica, spread, links, on_round)
    leader.enter(make_trainer)
    return leader


def _listed(value: object) -> list[Any]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if each is not None]


def _stepping_part(optimizer: object, count: int) -> torch.optim.Optimizer:
    stepping = stepping_part(optimizer)
    if stepping is None:
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if count > 1 and stepping is getattr(optimizer, "base_optimizer", None):
        raise TypeError(f"{type(optimizer).__name__} makes a trial move within its step, so it must be attached alone")
    return stepping


def _checked_scheduler(scheduler: Any) -> Any:
    if not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
        raise TypeError(
            f"scheduler must have state_dict and load_state_dict, and a {type(scheduler).__name__} has not. "
            "Wrap a function in torch.optim.lr_scheduler.LambdaLR."
        )
    return scheduler
