"""`attach`: one line that makes a training loop collaborative."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch

from averaging import arguments
from averaging.codecs.base import Codec
from averaging.engine.rounds.result import RoundResult
from averaging.engine.session import SessionOptions
from averaging.environment import PEERS_VARIABLE
from averaging.limits import MAX_DATASET_SIZE
from averaging.protocol.progress import Rules
from averaging.strategies import Batch, Strategy
from averaging.tensors.sources import as_tuple
from averaging.training import refusals, resuming
from averaging.training.hooks import stepping_part
from averaging.training.replica import Replica
from averaging.training.step_gate import StepGate, StepListener
from averaging.training.trainer import Trainer
from peers import Node
from peers.access import AccessKey
from peers.addresses import Addresses, is_loopback, parse_peers
from peers.libp2p import HivemindDHT, PeerID

logger = logging.getLogger(__name__)

_attached: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def attach(
    optimizer: torch.optim.Optimizer,
    *,
    run: str,
    strategy: Strategy,
    initial_peers: Addresses = None,
    node: Node | HivemindDHT | None = None,
    model: torch.nn.Module | None = None,
    scheduler: Any = None,
    min_peers: int = 1,
    extra_tensors: Iterable[torch.Tensor] = (),
    compression: str | Codec | None = None,
    aggregator: str = "mean",
    access_key: AccessKey = None,
    target_group_size: int | None = None,
    on_round: Callable[[RoundResult], object] | None = None,
    timeout: float | None = None,
    min_matchmaking_time: float = 5.0,
    bandwidth: float | None = None,
    max_state_bytes: int | None = None,
    resume: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    trained_steps: int | None = None,
    start_run: bool = True,
    work_on: str | None = None,
) -> "Attachment":
    """Make `optimizer.step()` train together with the other peers of a run. If any are there, take their model.

    :param optimizer: any PyTorch optimizer. It stays your own object.
    :param run: the name that the peers of one training run share.
    :param strategy: `SyncGradients`, `LocalSGD`, `DiLoCo` or a `Strategy`, with the same settings on every peer.
    :param initial_peers: addresses in the swarm. The default is `PEERMEAN_INITIAL_PEERS`, or else a new swarm.
    :param node: a node of your own, instead of `initial_peers`, to choose where it listens.
    :param model: gives tensors their real names. Its buffers are averaged, and joiners receive all of it.
    :param scheduler: the learning rate scheduler, whose state joiners receive.
    :param min_peers: the fewest peers in a round. With 1, a peer that is alone trains on.
    :param extra_tensors: more tensors to average and to give to joiners.
    :param compression: `"fp16"`, `"bf16"`, `"int8"`, `"int4"` or a `Codec`, the same on every peer.
    :param aggregator: `"clip"` keeps a minority with wild values or weights from dragging the mean.
    :param access_key: the run's key, or the path of a key file. The default is `PEERMEAN_ACCESS_KEY`, or else none.
    :param target_group_size: past this many peers (64), `LocalSGD` averages in groups, and the others refuse more.
    :param on_round: called on the training thread with each round that becomes `last_round`.
    :param timeout: the most seconds for a round, or for a download to stand still. By default rounds wait for
        `min_peers` without limit.
    :param min_matchmaking_time: the least wait for a straggler. It grows to twice the slowest peer's usual time.
    :param bandwidth: as for `DecentralizedAverager`.
    :param max_state_bytes: as for `DecentralizedAverager`.
    :param resume: load this before meeting anyone, with its place in the run: a `state_dict()` or its file, a keeper's
        file or folder, or a file of `peermean checkpoint`.
    :param trained_steps: the weights come from elsewhere, and have this many steps behind them. `steps` starts there.
    :param start_run: with False, wait up to `timeout` for a peer or keeper that has the run's state.
    :param work_on: `"device"` or `"host"`: where rounds compute and keep their copies. The host saves a GPU's memory,
        and the device its bus. The default is the host for `DiLoCo`, and otherwise the device. Peers may differ.
    """
    stepping = stepping_part(optimizer)
    if stepping is None:
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if not isinstance(strategy, Strategy):
        raise TypeError(
            f"strategy must be like SyncGradients(), LocalSGD(every=20) or DiLoCo(every=100), not {strategy!r}"
        )
    if scheduler is not None and not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
        raise TypeError(
            f"scheduler must have state_dict and load_state_dict, and a {type(scheduler).__name__} has not. "
            "Wrap a function in torch.optim.lr_scheduler.LambdaLR."
        )
    if stepping in _attached:
        raise ValueError("This optimizer is already attached. Shut the other attachment down first.")
    if node is not None and initial_peers:
        raise ValueError("Pass initial_peers or node, not both. A node has already joined its swarm.")
    work_on = strategy.work_on if work_on is None else work_on
    if work_on not in ("device", "host"):
        raise ValueError(f'work_on must be "device" or "host", not {work_on!r}')
    replica = Replica(stepping, model, scheduler, as_tuple(extra_tensors, "extra_tensors"), work_on == "device")
    replica.check()
    refusals.check(replica, strategy)
    run = arguments.run_name(run, "run")
    least, target = arguments.group_sizes(arguments.count(min_peers, "min_peers"), target_group_size)
    rules = Rules(
        min_peers=least,
        target_group_size=target,
        straggler_wait=arguments.amount(min_matchmaking_time, "min_matchmaking_time"),
        timeout=arguments.seconds(timeout, "timeout"),
        may_start_run=bool(start_run),
    )
    if resume is not None and trained_steps is not None:
        raise ValueError("Pass resume or trained_steps, not both. A saved state knows its steps.")
    steps = None if trained_steps is None else arguments.count(trained_steps, "trained_steps", least=0)
    saved = None if resume is None else resuming.opened(resume, run)
    options = SessionOptions(access_key, compression, aggregator, bandwidth, max_state_bytes)
    listener = arguments.listener(on_round)
    with contextlib.ExitStack() as cleanup:
        _attached.add(stepping)
        cleanup.callback(_attached.discard, stepping)
        node = cleanup.enter_context(_own_node(initial_peers)) if node is None else node
        trainer = Trainer(replica, strategy, rules, node, run, options, listener, steps)
        cleanup.callback(trainer.close)
        trainer.enter(saved)
        return Attachment(trainer, optimizer, cleanup)


def _own_node(initial_peers: Addresses) -> Node:
    addresses = parse_peers(os.environ.get(PEERS_VARIABLE) if initial_peers is None else initial_peers)
    node = Node(addresses)
    if not addresses:
        # A warning, because Python shows nothing milder unless logging is set up.
        address = str(node.get_visible_maddrs()[0])
        scope = " on this machine" if is_loopback(address) else ""
        logger.warning("Started a new swarm. Peers%s join it with %s=%s", scope, PEERS_VARIABLE, address)
    return node


class Attachment:
    """What `attach` returns. Call its methods on the training thread."""

    def __init__(self, trainer: Trainer, optimizer: object, cleanup: contextlib.ExitStack) -> None:
        self._trainer = trainer
        self._batch: Batch | None = None
        self._is_local = False
        listener = StepListener(lambda: trainer.is_stepping_by_itself, self._before_step, self._after_step)
        cleanup.callback(StepGate(trainer.replica.optimizer, optimizer, listener).remove)
        self._cleanup = cleanup.pop_all()

    def record(self, samples: float = 1, **metrics: Any) -> None:
        """Count a batch, before the `optimizer.step()` that uses it. Without this, each step weighs 1.

        :param samples: what its loss is a mean over: examples or tokens. Several calls before one step add up.
        :param metrics: its mean loss and the like. `last_round.metrics` has their means over all peers' samples.
        """
        batch = Batch.of(arguments.amount(samples, "samples"), dict(arguments.metric_pairs(metrics)))
        self._batch = batch if self._batch is None else self._batch + batch

    def sampler(self, size: int, seed: int = 0) -> torch.utils.data.Sampler[int]:
        """Return shuffled indices without end, for a `DataLoader`. Between them, the peers read each once in a pass.

        :param size: the length of the dataset, which must be the same on every peer.
        :param seed: of the order, the same on every peer.
        """
        size = arguments.count(size, "size")
        if size > MAX_DATASET_SIZE:
            raise ValueError(f"size must be at most {MAX_DATASET_SIZE}, but it is {size}")
        return self._trainer.data.sampler(size, arguments.count(seed, "seed", least=0))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep the optimizer steps in this block local. They start no round, and do not count towards one."""
        was_local, self._is_local = self._is_local, True
        try:
            yield
        finally:
            self._is_local = was_local

    def flush(self, timeout: float | None = None) -> None:
        """End on one model. Every peer calls it, and one that is early follows the others until they do."""
        self._trainer.flush(arguments.seconds(timeout, "timeout"))

    @property
    def last_round(self) -> RoundResult | None:
        """The latest round that was applied."""
        return self._trainer.last_round

    @property
    def steps(self) -> int:
        """The optimizer steps that led to the current weights, including those of a peer whose state was loaded."""
        return self._trainer.history.progress.steps

    @property
    def peer_id(self) -> PeerID:
        """The id that stands for this peer in `last_round`."""
        return self.node.peer_id

    @property
    def node(self) -> Node | HivemindDHT:
        """The node, whose `get_visible_maddrs()` others can join."""
        return self._trainer.session.node

    def state_dict(self) -> dict[str, Any]:
        """Return all that this peer needs to resume: weights, optimizer, scheduler, and its place in the run and data.

        As with a module's, the tensors are live. It loads under `torch.load(weights_only=True)`.
        """
        return self._trainer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state_dict()`. If the swarm has moved on since, this peer catches up at its next step.

        :raises ValueError: if the state is malformed or does not fit. Nothing has changed then.
        """
        self._trainer.load_state_dict(state)
        self._batch = None

    def shutdown(self) -> None:
        """Leave the run. The optimizer goes back to training alone. A second call does nothing."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _before_step(self) -> contextlib.AbstractContextManager[object] | None:
        batch, self._batch = self._batch or Batch(1.0), None
        return self._trainer.before_step(batch, is_local=self._is_local)

    def _after_step(self) -> None:
        self._trainer.after_step(is_local=self._is_local)


def has_company(attachment: Attachment) -> bool:
    """For the callbacks. Any thread."""
    return bool(attachment._trainer.history.others.members)  # noqa: SLF001
