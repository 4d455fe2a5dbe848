"""`attach`: one line that makes a training loop collaborative."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from averaging import arguments
from averaging.codecs.base import Codec
from averaging.limits import MAX_DATASET_SIZE
from averaging.protocol.round.topology import Topology
from averaging.protocol.run.progress import Rules
from averaging.replica import randomness
from averaging.replica.joint import JointOptimizer, members_of
from averaging.replica.schedule_free import training_mode
from averaging.roles.member import SessionOptions
from averaging.rounds.result import RoundResult
from averaging.strategies import Batch, Strategy
from averaging.torch_glue.clipping import Clipping
from averaging.torch_glue.gradients import Scaling
from averaging.torch_glue.joint_gate import JointGate
from averaging.torch_glue.step_gate import StepGate, StepListener
from averaging.training.entering import Entry, Setup, TrainingPeer, companions, enter
from peers import Node
from peers.addresses import Addresses
from peers.admission.access import AccessKey
from peers.transport.hivemind_parts import HivemindDHT, PeerID


def attach(
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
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
    process_group: "torch.distributed.ProcessGroup | None" = None,
    name: str | None = None,
    max_mbit: float | None = None,
    audit: bool | None = None,
    local_buffers: Iterable[str] = (),
    open: bool = False,
    client_mode: bool = False,
) -> "Attachment":
    """Make `optimizer.step()` train together with the other peers of a run. If any are there, take their model.

    :param optimizer: any PyTorch optimizer, or a list of those that step once each after the same backward pass.
        They stay your own objects.
    :param run: the name that the peers of one training run share.
    :param strategy: `SyncGradients`, `LocalSGD`, `DiLoCo`, `SparseLoCo` or a `Strategy`, the same on every peer.
    :param initial_peers: addresses in the swarm. The default is `PEERMEAN_INITIAL_PEERS`, or else a new swarm.
    :param node: a node of your own, instead of `initial_peers`, to choose where it listens.
    :param model: its buffers are averaged, and joiners receive all of it. The default is the outermost module that
        holds the optimizer's parameters.
    :param scheduler: the learning rate scheduler, or a list of them, whose state joiners receive. The default is those
        of torch that were made for this optimizer.
    :param min_peers: the fewest peers in a round. With 1, a peer that is alone trains on.
    :param extra_tensors: more tensors to average and to give to joiners.
    :param compression: `"fp16"`, `"bf16"`, `"int8"`, `"int4"`, `"int2"` or a `Codec`, the same on every peer.
    :param aggregator: the same on every peer. `"mean"` is `"bounded"` in a run that has an organiser, so that a broken
        member cannot wreck the model, and otherwise `"unbounded"`. `"clip"` also resists a hostile minority.
    :param access_key: the run's key, an invitation, or the path of either. The default is `PEERMEAN_ACCESS_KEY`.
    :param target_group_size: past this many peers, `LocalSGD` averages in groups, and the others refuse more.
        By default, up to 10,000 peers take one mean.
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
        and the device its bus. The default is the host for `DiLoCo` and `SparseLoCo`, and otherwise the device.
    :param process_group: the ranks of a DDP model, which all call `attach` and are one peer. FSDP2 implies its own.
    :param name: what the run calls this peer, and credits its samples to. An invitation or `launch --name` replaces it.
    :param max_mbit: the most megabits a second that this peer sends, and the most that it receives.
    :param audit: check other members' means and states, the same on every peer. The default is to do so in a run that
        has an organiser.
    :param local_buffers: names of buffers that are each peer's own, such as a queue of keys. `*` matches any text.
    :param open: take part without a key although other machines can reach this peer, so that anyone can join.
    :param client_mode: stay behind the run's server. This peer then punches no holes, and reduces nothing.
    """
    is_in_groups = target_group_size is not None and not getattr(strategy, "needs_one_group", True)
    least, target = arguments.group_sizes(arguments.count(min_peers, "min_peers"), target_group_size)
    rules = Rules(
        topology=Topology(least, target, is_in_groups),
        straggler_wait=arguments.amount(min_matchmaking_time, "min_matchmaking_time"),
        timeout=arguments.seconds(timeout, "timeout"),
        may_start_run=bool(start_run),
    )
    options = SessionOptions(
        access_key,
        compression,
        aggregator,
        bandwidth,
        max_state_bytes,
        name=name or "",
        max_mbit=max_mbit,
        audit=audit,
        is_open=open,
        client_mode=True if client_mode else None,
    )
    entry = Entry(run, strategy, rules, options, initial_peers, node, resume, trained_steps)
    work_on = strategy.work_on if work_on is None else work_on
    setup = Setup(optimizer, model, scheduler, extra_tensors, work_on, local_buffers, companions.get())
    return Attachment(setup, entry, arguments.listener(on_round), process_group)


class Attachment:
    """What `attach` returns. Call its methods on the training thread, and with several ranks on each of them."""

    def __init__(
        self,
        setup: Setup,
        entry: Entry,
        on_round: Callable[[RoundResult], None],
        process_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        self._optimizer = setup.optimizer
        self._is_synchronous = entry.strategy.is_synchronous
        self._batch: Batch | None = None
        self._is_local = False
        self._salt = b""
        self._is_dropped = False  # this step, because its gradients overflowed
        members = members_of(setup.optimizer)
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(setup.claimed())
            trainer = self._trainer = enter(setup, entry, on_round, process_group, cleanup)
            self._scaling = Scaling(members if self._is_synchronous or len(members) > 1 else ())
            cleanup.callback(self._scaling.close)
            self._clipping = Clipping(setup.gradient_holders) if self._is_synchronous else None
            if self._clipping:
                cleanup.callback(self._clipping.close)
            listener = StepListener(
                lambda: trainer.is_stepping_by_itself, self._before_step, self._after_step, self._scaling.forget
            )
            if isinstance(setup.optimizer, JointOptimizer):
                cleanup.callback(JointGate(setup.optimizer, setup.given, listener).remove)
            else:
                cleanup.callback(StepGate(setup.optimizer, setup.given[0], listener).remove)
            self._reseed()
            self._cleanup = cleanup.pop_all()

    def range(self, stop: int) -> Iterator[int]:
        """Use it in place of `range` in the training loop. It yields `steps` before each pass, and then flushes.

        So a rate that the loop sets by that step follows the run, and a peer that joins late ends with the others.
        It ends early if the organiser stops the run. A step repeats after a pass that has not moved the weights.
        """
        return self._steps_until(arguments.count(stop, "stop", least=0))

    def _steps_until(self, stop: int) -> Iterator[int]:
        while self.steps < stop and self._trainer.may_go_on():
            yield self.steps
        self.flush()

    def record(self, samples: float = 1, **metrics: Any) -> None:
        """Count a batch, before the `optimizer.step()` that uses it. Without this, it weighs as others' do.

        :param samples: what its loss is a mean over: examples or tokens. Several calls before one step add up.
        :param metrics: its mean loss and the like. `last_round.metrics` has their means over all peers' samples.
        """
        batch = Batch.of(arguments.amount(samples, "samples"), dict(arguments.metric_pairs(metrics)))
        self._batch = batch if self._batch is None else self._batch + batch

    def sampler(self, size: int, seed: int = 0) -> torch.utils.data.Sampler[int]:
        """Return shuffled indices without end, for a `DataLoader`. Between them, the peers read each once in a pass.

        :param size: the length of the dataset, which must be the same on every peer.
        :param seed: of the order. Peers that give different ones take the order of the first.
        """
        size = arguments.count(size, "size")
        if size > MAX_DATASET_SIZE:
            raise ValueError(f"size must be at most {MAX_DATASET_SIZE}, but it is {size}")
        return self._trainer.sampler(size, arguments.count(seed, "seed", least=0))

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
        with training_mode(self._optimizer):
            self._trainer.flush(arguments.seconds(timeout, "timeout"))

    @property
    def last_round(self) -> RoundResult | None:
        """The latest round that was applied."""
        return self._trainer.last_round

    @property
    def steps(self) -> int:
        """The optimizer steps that led to the current weights, including those of a peer whose state was loaded."""
        self._trainer.on_steps_read()
        return self._trainer.steps

    @property
    def peer_id(self) -> PeerID:
        """The id that stands for this peer in `last_round`."""
        return self._trainer.peer_id

    @property
    def node(self) -> Node | HivemindDHT:
        """The node, whose `get_visible_maddrs()` others can join. Of several ranks, only rank 0 has one."""
        if (node := self._trainer.node) is None:
            raise AttributeError("Only rank 0 has a node.")
        return node

    def state_dict(self) -> dict[str, Any]:
        """Return all that this peer needs to resume: weights, optimizer, scheduler, and its place in the run and data.

        As with a module's, the tensors are live. It loads under `torch.load(weights_only=True)`.
        Of several ranks, rank 0 gets it all, with whole tensors, and the others get a placeholder.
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
        batch = dataclasses.replace(self._batch, steps=1) if self._batch else Batch(1.0, steps=1, unrecorded=1)
        self._batch = None
        if self._clipping and not self._is_local:
            self._clipping.undo()
        clips = self._clipping.take() if self._clipping else b""
        is_usable = self._scaling.unscale()
        self._is_dropped = not is_usable and (self._is_local or not self._is_synchronous)
        if self._is_dropped:
            return None
        seed = self._trainer.before_step(batch if is_usable else Batch(), clips, is_local=self._is_local)
        return None if seed is None else randomness.step_scope(seed, self._optimizer)

    def _after_step(self) -> None:
        if not self._is_dropped:
            self._trainer.after_step(is_local=self._is_local)
            self._reseed()

    def _reseed(self) -> None:
        if self._trainer.salt != self._salt:
            self._salt = self._trainer.salt
            randomness.reseed(self._salt)


def trainer_of(attachment: Attachment) -> TrainingPeer:
    """For the callbacks and hivemind's `Optimizer`."""
    return attachment._trainer  # noqa: SLF001


def undo_clipping(attachment: Attachment) -> None:
    """For hivemind's `Optimizer`, which takes the gradients before it steps."""
    if attachment._clipping:  # noqa: SLF001
        attachment._clipping.undo()  # noqa: SLF001
