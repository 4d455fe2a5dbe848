"""`attach`: one line that makes a training loop collaborative."""

import contextlib
import copy
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch

from averaging import arguments
from averaging.collective.member import Member
from averaging.collective.replica import Replica
from averaging.collective.tally import Tally
from averaging.engine.rounds.result import RoundResult
from averaging.environment import PEERS_VARIABLE
from averaging.errors import AveragingError
from averaging.strategies.base import Strategy
from averaging.tensors.sources import as_tuple
from averaging.training.hooks import Call, StepHooks, stepping_part
from peers import Node
from peers.access import AccessKey
from peers.addresses import Addresses, is_loopback, parse_peers
from peers.libp2p import HivemindDHT, PeerID

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
PACE_SMOOTHING = 0.3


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
    compression: str | None = None,
    aggregator: str = "mean",
    access_key: AccessKey = None,
    target_group_size: int | None = None,
    on_round: Callable[[RoundResult], object] | None = None,
    timeout: float | None = None,
    min_matchmaking_time: float = 5.0,
    bandwidth: float | None = None,
    max_state_bytes: int | None = None,
) -> "Attachment":
    """Make `optimizer.step()` train together with the other peers of a run. If any are there, take their model.

    :param optimizer: any PyTorch optimizer. It stays your own object.
    :param run: the name that the peers of one training run share.
    :param strategy: `SyncGradients`, `LocalSGD` or `DiLoCo`, with the same settings on every peer.
    :param initial_peers: addresses in the swarm. The default is `PEERMEAN_INITIAL_PEERS`, or else a new swarm.
    :param node: a node of your own, instead of `initial_peers`, to choose where it listens.
    :param model: gives tensors their real names. Its buffers are averaged, and joiners receive all of it.
    :param scheduler: the learning rate scheduler, whose state joiners receive.
    :param min_peers: the fewest peers in a round. With 1, a peer that is alone trains on.
    :param extra_tensors: more tensors to average and to give to joiners.
    :param compression: `"fp16"`, `"bf16"`, `"int8"` or `"int4"`, the same on every peer. The default is none.
    :param aggregator: `"clip"` keeps a minority with wild values or weights from dragging the mean.
    :param access_key: the run's key, or the path of a key file. The default is `PEERMEAN_ACCESS_KEY`, or else none.
    :param target_group_size: past this many peers (64), `LocalSGD` averages in groups, and the others refuse more.
    :param on_round: called on the training thread with each round that becomes `last_round`.
    :param timeout: the most seconds for a round. The default waits for `min_peers` without limit.
    :param min_matchmaking_time: the least wait for a straggler. It grows to twice the slowest peer's usual time.
    :param bandwidth: as for `DecentralizedAverager`.
    :param max_state_bytes: as for `DecentralizedAverager`.
    """
    stepping = stepping_part(optimizer)
    if stepping is None:
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if not isinstance(strategy, Strategy):
        raise TypeError(
            f"strategy must be like SyncGradients(), LocalSGD(every=20) or DiLoCo(every=100), not {strategy!r}"
        )
    if any(isinstance(getattr(hook, "__self__", None), _Hooks) for hook in stepping._optimizer_step_pre_hooks.values()):
        raise ValueError("This optimizer is already attached. Shut the other attachment down first.")
    if node is not None and initial_peers:
        raise ValueError("Pass initial_peers or node, not both. A node has already joined its swarm.")
    replica = Replica(stepping, model, scheduler, as_tuple(extra_tensors, "extra_tensors"))
    options = {"prefix": arguments.run_name(run, "run"), "min_group_size": arguments.count(min_peers, "min_peers")}
    timeout = arguments.seconds(timeout, "timeout")
    with contextlib.ExitStack() as cleanup:
        member = Member(
            replica,
            arguments.listener(on_round),
            dht=cleanup.enter_context(_own_node(initial_peers)) if node is None else node,
            min_matchmaking_time=min_matchmaking_time,
            bandwidth=bandwidth,
            compression=compression,
            aggregator=aggregator,
            access_key=access_key,
            target_group_size=target_group_size,
            max_state_bytes=max_state_bytes,
            **options,
        )
        cleanup.callback(member.shutdown)
        if stepping is getattr(optimizer, "base_optimizer", None):
            member.safepoints.trial_moves = replica.parameters
        return Attachment(member, strategy, timeout, cleanup)


def _own_node(initial_peers: Addresses) -> Node:
    addresses = parse_peers(os.environ.get(PEERS_VARIABLE) if initial_peers is None else initial_peers)
    node = Node(addresses)
    if not addresses:
        # A warning, because Python shows nothing milder unless logging is set up.
        address = str(node.get_visible_maddrs()[0])
        scope = " on this machine" if is_loopback(address) else ""
        logger.warning("Started a new swarm. Peers%s join it with %s=%s", scope, PEERS_VARIABLE, address)
    return node


class _Hooks(StepHooks):
    """A type of its own, by which an optimizer that is attached twice is found out."""


class Attachment:
    """What `attach` returns. Call its methods on the training thread."""

    def __init__(
        self, member: Member, strategy: Strategy, timeout: float | None, cleanup: contextlib.ExitStack
    ) -> None:
        self._member = member
        self._running = strategy._start(member, timeout)
        cleanup.callback(self._running.close)
        member.enter(self._running, in_one_group=self._running.needs_one_group)
        self._batch: Tally | None = None
        self._is_local = False
        self._step_ended = time.monotonic()
        self._pace = 0.0
        cleanup.callback(_Hooks(member.replica.optimizer, self._before_step, self._after_step).remove)
        self._cleanup = cleanup.pop_all()

    def record(self, samples: float = 1, **metrics: Any) -> None:
        """Count a batch, before the `optimizer.step()` that uses it. Without this, each step weighs 1.

        :param samples: what its loss is a mean over: examples or tokens. Several calls before one step add up.
        :param metrics: its mean loss and the like. `last_round.metrics` has their means over all peers' samples.
        """
        batch = Tally.of(arguments.amount(samples, "samples"), dict(arguments.metric_pairs(metrics)))
        self._batch = batch if self._batch is None else self._batch + batch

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
        self._begin()
        self._running.flush(arguments.seconds(timeout, "timeout"))
        self._step_ended = time.monotonic()

    @property
    def last_round(self) -> RoundResult | None:
        """The latest round that was applied."""
        return self._running.last_round

    @property
    def steps(self) -> int:
        """The optimizer steps that led to the current weights, including those of a peer whose state was loaded."""
        return self._member.steps

    @property
    def peer_id(self) -> PeerID:
        """The id that stands for this peer in `last_round`."""
        return self._member.peer_id

    @property
    def node(self) -> Node | HivemindDHT:
        """The node, whose `get_visible_maddrs()` others can join."""
        return self._member.dht

    def state_dict(self) -> dict[str, Any]:
        """Return all that this peer needs to resume: weights, optimizer, scheduler, and its place in the run.

        As with a module's, the tensors are live. It loads under `torch.load(weights_only=True)`.
        """
        if self._member.is_alive():
            self._running.settle()
        metadata, tensors = self._member.export()
        return {
            "version": FORMAT_VERSION,
            "metadata": _without_numpy(metadata),
            "tensors": tensors,
            "unsent": self._running.export_unsent(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state_dict()`. If the swarm has moved on since, this peer catches up at its next step."""
        if not isinstance(state, Mapping) or not {"version", "metadata", "tensors", "unsent"} <= state.keys():
            raise ValueError("This is not the state_dict() of an attached optimizer")
        if state["version"] != FORMAT_VERSION:
            raise ValueError(f"This state has format version {state['version']!r}. Upgrade peermean to load it.")
        try:
            self._member.install((copy.deepcopy(state["metadata"]), list(state["tensors"])))
        except ValueError as error:
            raise ValueError(f"This state cannot be loaded, and nothing changed: {error}") from error
        self._running.install_unsent(state["unsent"])
        self._batch = None
        self._member.post()

    def shutdown(self) -> None:
        """Leave the run. The optimizer goes back to training alone. A second call does nothing."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _begin(self) -> bool:
        member = self._member
        if not member.is_alive():
            raise AveragingError(f"This peer has left the run: {member.why_stopped}")
        return member.begin()

    def _before_step(self, call: Call) -> Call | None:
        if self._running.is_flushing:
            return None
        call = _with_closure_evaluated(call)
        if self._begin():
            self._batch = Tally()  # its gradients belong to weights that are gone
        self._member.safepoints.park()  # here the scheduler has caught up with the last step
        batch = self._batch or Tally(1.0)
        self._batch = None
        self._member.telemetry.count_samples(batch.samples)
        if self._is_local:
            self._running.before_local_step(batch)
        else:
            seconds = time.monotonic() - self._step_ended
            self._pace += (seconds - self._pace) * (PACE_SMOOTHING if self._pace else 1)
            self._running.before_step(batch, self._pace)
        self._member.safepoints.before_step()
        return call

    def _after_step(self) -> None:
        if self._running.is_flushing:
            return
        self._member.replica.note_step()
        if self._is_local:
            self._running.after_local_step()
            self._member.safepoints.after_step()
        else:
            self._running.after_step()
            self._step_ended = time.monotonic()


def _with_closure_evaluated(call: Call) -> Call:
    """With a closure there are no gradients yet, so we run it now and hand its loss to the optimizer's first call."""
    args, kwargs = call
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return call
    with torch.enable_grad():
        losses = [closure()]

    def replay() -> Any:
        return losses.pop() if losses else closure()

    return (args, {**kwargs, "closure": replay}) if "closure" in kwargs else ((args[0], replay, *args[2:]), kwargs)


def _without_numpy(value: Any) -> Any:
    """A schedule that uses NumPy leaves its scalars in the groups, and `weights_only` refuses them."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    if type(value) is dict:
        return {key: _without_numpy(each) for key, each in value.items()}
    return value.item() if isinstance(value, np.generic) else value
