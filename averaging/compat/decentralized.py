"""The averager for a list of tensors."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from averaging import arguments
from averaging.compat.stepper import DataLock, Stepper
from averaging.engine.apply_queue import ApplyQueue
from averaging.engine.futures import LoopFuture, StepFuture
from averaging.engine.membership import Membership
from averaging.engine.rounds.compression import Compression
from averaging.engine.rounds.driver import RoundSettings
from averaging.engine.rounds.result import RoundResult
from averaging.engine.rounds.telemetry import Telemetry
from averaging.engine.state.donor import Sharing
from averaging.engine.state.download import NoStateError
from averaging.engine.state.image import Image, State
from averaging.errors import AveragingError
from averaging.limits import LEAST_STATE_LIMIT, MAX_GROUP, STATE_ALLOWANCE
from averaging.protocol.events import Begin
from averaging.protocol.messages import SETTING, AveragingMode, Offer, Schema
from averaging.settings import description_of
from averaging.tensors.slots import Source
from averaging.tensors.sources import TensorList
from peers import loop
from peers.access import AccessKey, key_for
from peers.host import Host, Options
from peers.libp2p import HivemindDHT, PeerID
from peers.node import Node, never_listens, running_host
from peers.overlays import BorrowedOverlay
from peers.roles import Profile
from peers.timeouts import STOP_SECONDS

logger = logging.getLogger(__name__)

COMPRESSION = f"{SETTING}compression"
AGGREGATOR = f"{SETTING}aggregator"


class DecentralizedAverager:
    """Averages a list of tensors, in place, with the peers that use the same prefix.

    :param averaged_tensors: the tensors, on any device. Integer tensors are left alone.
    :param dht: a `peers.Node`, or a running `hivemind.DHT`.
    :param start: join the run now. Otherwise call `run_in_background`.
    :param prefix: the name of the run.
    :param target_group_size: with more peers than this, they average in changing groups. The default is 64.
    :param min_group_size: the fewest members that a round may have.
    :param min_matchmaking_time: the longest wait for peers that are in the run but have not called `step`.
    :param averaging_alpha: move only this fraction of the way to the average.
    :param allreduce_timeout: abort an attempt whose tensors take longer than this to cross.
    :param next_chunk_timeout: abort an attempt, or leave a donor, after this long without progress.
    :param bandwidth: this peer's link speed, in any unit that all peers share. The default is to measure it.
    :param auxiliary: only help to reduce. The tensors give their shapes and are never read or written.
    :param allow_state_sharing: let others download this peer's state. On by default, except for auxiliary peers,
        and for clients in a run that has no assisting node.
    :param client_mode: accept no connections and reduce nothing. The default is the node's mode.
    :param compression: `"fp16"`, `"bf16"`, `"int8"` or `"int4"`, the same on every peer. The default is none.
    :param aggregator: `"clip"` keeps a minority with wild values or weights from dragging the mean.
    :param access_key: the run's key, or the path of a key file. The default is `PEERMEAN_ACCESS_KEY`, or else none.
    :param on_round: called with each committed round's result, on a background thread, before its step returns.
    :param max_state_bytes: refuse to download more. The default is 16 times the tensors, and at least 1 GiB.

    The other arguments tune hivemind's averager, and change nothing here.
    """

    def __init__(
        self,
        averaged_tensors: Iterable[torch.Tensor],
        dht: Node | HivemindDHT,
        *,
        start: bool = True,
        prefix: str,
        target_group_size: int | None = None,
        min_group_size: int = 2,
        min_matchmaking_time: float = 5.0,
        averaging_alpha: float = 1.0,
        allreduce_timeout: float | None = None,
        next_chunk_timeout: float | None = None,
        bandwidth: float | None = None,
        auxiliary: bool = False,
        allow_state_sharing: bool | None = None,
        client_mode: bool | None = None,
        max_state_bytes: int | None = None,
        compression: object = None,
        aggregator: str = "mean",
        access_key: AccessKey = None,
        on_round: Callable[[RoundResult], object] | None = None,
        state_compression: object = None,
        tensor_infos: Sequence[object] | None = None,
        initial_group_bits: str = "",
        request_timeout: float | None = None,
        part_size_bytes: int | None = None,
        sender_timeout: float | None = None,
        reducer_timeout: float | None = None,
        min_vector_size: int | None = None,
        declare_state_period: float | None = None,
        daemon: bool = True,
        shutdown_timeout: float | None = None,
    ) -> None:
        if not isinstance(dht, Node | HivemindDHT):
            raise TypeError(f"dht must be a peers.Node or a hivemind.DHT, not {type(dht).__name__}")
        chosen = arguments.codec(compression)
        aggregator = arguments.aggregator(aggregator)
        self.dht = dht
        self.prefix = arguments.run_name(prefix, "prefix")
        self._key = key_for(self.prefix, access_key)
        self._mode = arguments.mode_of(client_mode, auxiliary, dht.client_mode, never_listens(dht))
        self.bandwidth = None if bandwidth is None else arguments.amount(bandwidth, "bandwidth")
        self._sizes = arguments.group_sizes(min_group_size, target_group_size)
        self._straggler_wait = arguments.amount(min_matchmaking_time, "min_matchmaking_time")
        self._settings = RoundSettings(
            arguments.amount(averaging_alpha, "averaging_alpha"),
            arguments.seconds(allreduce_timeout, "allreduce_timeout"),
            arguments.seconds(next_chunk_timeout, "next_chunk_timeout"),
            Compression(chosen) if chosen else None,
            aggregator == "clip",
            (self._sizes[0], min(MAX_GROUP, self._sizes[1] or MAX_GROUP)),
        )
        self._max_state_bytes = None if max_state_bytes is None else arguments.count(max_state_bytes, "max_state_bytes")
        # Settings that the members of a round must share.
        self._agreed: Schema = ((COMPRESSION, description_of(chosen) if chosen else "none"), (AGGREGATOR, aggregator))
        self._group_bits = initial_group_bits
        self._tensor_infos = tensor_infos
        self._queue = ApplyQueue(self._make_source(averaged_tensors), self._on_round_applied)
        self._queue.slots()  # refuses now what a step would refuse later
        self._rounds_applied = 0
        self._donating = threading.local()
        if allow_state_sharing is None and self._mode is not AveragingMode.CLIENT:
            allow_state_sharing = self._mode is AveragingMode.NODE
        self._sharing = Sharing(self._capture_state, self._progress, allow_state_sharing)
        self._telemetry = Telemetry(lambda: (self.mode, self._current_step()))
        self._on_round = arguments.listener(on_round)
        self._host: Host | None = None
        self._running: tuple[Membership, Stepper] | None = None
        self._is_shut_down = False
        self._process = os.getpid()
        if start:
            self.run_in_background()

    def run_in_background(self, await_ready: bool = True, timeout: float | None = None) -> None:
        """Join the run. It always returns ready, once the peers that are there have had time to answer."""
        if self._is_shut_down:
            raise AveragingError("This averager was shut down. Create a new one.")
        if self._running:
            return
        if isinstance(self.dht, Node):
            self._host = running_host(self.dht)
        else:
            overlay = BorrowedOverlay(self.dht)
            self._host = Host(overlay, overlay.identity(), Options())
            self._host.start()
        try:
            loop.run(self._join(self._host), timeout)
        except BaseException:
            self.shutdown()
            raise

    def step(
        self,
        gather: object = None,
        scheduled_time: float | None = None,
        weight: float | None = None,
        timeout: float | None = None,
        allow_retries: bool = True,
        require_trigger: bool = False,
        wait: bool = True,
        *,
        metrics: Mapping[str, Any] | None = None,
    ) -> Any:
        """Average once. Returns a `RoundResult`, or with `wait=False` a future of one.

        :param gather: a small value that every member receives.
        :param scheduled_time: wait for stragglers until this `time.time()`, instead of for `min_matchmaking_time`.
        :param weight: how much this peer counts, such as its number of samples. The default is 1.
        :param timeout: the most seconds for the whole step. The default is to wait for peers without limit.
        :param allow_retries: after an aborted round, look for a new group.
        :param require_trigger: do nothing until the future's `allow_allreduce()` is called.
        :param wait: with False, take the snapshot and return. The future's `result()` applies the average.
        :param metrics: numbers, such as the loss, whose weighted means go in the result.
        :raises AveragingError: if the round was not applied. No tensor has changed then.
        """
        return self._step(None, gather, scheduled_time, weight, timeout, allow_retries, require_trigger, wait, metrics)

    @contextlib.contextmanager
    def get_tensors(self) -> Iterator[Sequence[torch.Tensor]]:
        """Yield the tensors, with every finished round applied. No round or snapshot touches them meanwhile."""
        with self._queue.lock:
            if not loop.in_background():
                self._queue.apply()
            elif held := getattr(self._donating, "held", None):
                held.enter_context(self._queue.lock)  # until the tensors that get_current_state returns are copied
            yield self._live_tensors()

    def get_current_state(self) -> tuple[Any, Sequence[torch.Tensor], Any]:
        """Return `(metadata, tensors, infos)` for a peer that joins. An override runs in the background."""
        with self.get_tensors() as tensors:
            return {"group_key": self._group_bits}, tensors, self._tensor_infos

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        """Return the best donor's `(metadata, tensors)`, or log why not and return None. No tensor is changed."""
        future = self._download(timeout, lambda state: None, lambda future, state: state)
        return future.wait() if wait else future

    @property
    def mode(self) -> AveragingMode:
        """NODE, CLIENT or AUX. A peer that others turn out to be unable to reach is a CLIENT."""
        is_cut_off = self._running is not None and not self._running[0].roster.is_reachable
        return AveragingMode.CLIENT if is_cut_off and self._mode is AveragingMode.NODE else self._mode

    @property
    def client_mode(self) -> bool:
        """Whether this peer only dials out, and so reduces nothing."""
        return self.mode is AveragingMode.CLIENT

    @property
    def allow_state_sharing(self) -> bool:
        """Whether other peers may download this peer's state."""
        return self._sharing.is_on(self._running[0].roster if self._running else None)

    @allow_state_sharing.setter
    def allow_state_sharing(self, allowed: bool) -> None:
        self._sharing.allowed = bool(allowed)

    @property
    def state_sharing_priority(self) -> float:
        """Joiners download from the peer with the highest priority, and among equals from the most advanced."""
        return self._sharing.priority

    @state_sharing_priority.setter
    def state_sharing_priority(self, priority: float) -> None:
        checked = arguments.number(priority, "state_sharing_priority")
        if math.isnan(checked):
            raise ValueError("state_sharing_priority must not be NaN")
        self._sharing.priority = max(-1e308, min(1e308, checked))

    @property
    def peer_id(self) -> PeerID:
        """The id that stands for this peer in a `RoundResult`."""
        return self.dht.peer_id

    def get_group_bits(self, wait: bool = True) -> str:
        """Return hivemind's group label, which is kept but has no effect on who meets."""
        return self._group_bits

    def set_group_bits(self, group_bits: str, wait: bool = True) -> None:
        """Change the label that `get_group_bits` returns."""
        self._group_bits = group_bits

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Return at once, because an averager is ready as soon as it has started. Raises if it has not."""
        self._parts()

    def is_alive(self) -> bool:
        """Return whether the averager has started, and neither it nor its node has stopped."""
        return self._running is not None and self._host is not None and self._host.failure is None

    def shutdown(self) -> None:
        """Leave the run. Unfinished steps fail, and the node goes on. A second call does nothing."""
        running, self._running, self._is_shut_down = self._running, None, True
        if self._process != os.getpid():
            return  # a forked child has no loop, and the run is its parent's
        if running:
            running[1].stop("The averager was shut down.")
            loop.run(running[0].close(), STOP_SECONDS)
            self._queue.pool.clear()
        if self._host and not isinstance(self.dht, Node):
            self._host.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def _join(self, host: Host) -> None:
        roster = host.roster(self.prefix, Profile(listens=self._mode is not AveragingMode.CLIENT), self._key)
        membership = Membership(
            roster,
            self._queue.pool,
            self._settings,
            self._sharing,
            self._telemetry,
            lambda error: stepper.stop(str(error)),
        )
        stepper: Stepper = Stepper(self._queue, membership.driver, self._on_round)
        self._running = membership, stepper
        await roster.open(membership)

    def _parts(self) -> tuple[Membership, Stepper]:
        if self._process != os.getpid():
            raise AveragingError("This averager belongs to the parent process. Create a node and an averager here.")
        if self._running is None:
            state = "was shut down" if self._is_shut_down else "has not started. Call run_in_background()"
            raise AveragingError(f"This averager {state}.")
        return self._running

    def _step(
        self,
        data_lock: DataLock | None,
        gather: object = None,
        scheduled_time: float | None = None,
        weight: float | None = None,
        timeout: float | None = None,
        allow_retries: bool = True,
        require_trigger: bool = False,
        wait: bool = True,
        metrics: Mapping[str, Any] | None = None,
    ) -> Any:
        if wait and require_trigger:
            raise ValueError("require_trigger=True needs wait=False, or nobody could call allow_allreduce()")
        offer = Offer(
            self.mode,
            1.0 if weight is None else arguments.amount(weight, "weight"),
            self.bandwidth,
            gather=arguments.packed_gather(gather),
            metrics=arguments.metric_pairs(metrics),
        )
        patience = self._straggler_wait
        if scheduled_time is not None:
            patience = max(0.0, arguments.amount(scheduled_time, "scheduled_time") - time.time())
        request = Begin(
            offer, self._agreed, b"", *self._sizes, patience, arguments.seconds(timeout, "timeout"), allow_retries
        )
        future: StepFuture = self._parts()[1].submit(request, data_lock, blocking=wait, require_trigger=require_trigger)
        return future.wait() if wait else future

    def _download(
        self,
        timeout: float | None,
        validate: Callable[[State], None],
        finish: Callable[[LoopFuture[Any], State | None], object],
        donors: Collection[str] | None = None,
    ) -> LoopFuture[Any]:
        """Start a download. `finish` turns the state, or None, into the future's value."""
        membership, stepper = self._parts()
        timeout = arguments.seconds(timeout, "timeout")
        own_bytes = self._state_bytes()
        limit = self._max_state_bytes or max(LEAST_STATE_LIMIT, STATE_ALLOWANCE * own_bytes)
        future: LoopFuture[Any] = LoopFuture()
        stepper.track(future)

        async def download() -> None:
            try:
                state = await membership.download(validate, limit, timeout, donors)
            except NoStateError as error:
                logger.warning("No state was loaded: %s", error)
                state = None
            except Exception as error:
                return future.fail(error)
            if future.claim():
                loop.BackgroundThread(lambda: future.set_result(finish(future, state)), "result").start()

        future.work = loop.submit(download())
        return future

    def _drop_rounds(self) -> None:
        reason = "The step was dropped, because a peer's state replaced its snapshot."
        self._queue.discard_all(reason)
        if self._settings.compression:
            self._settings.compression.references = {}
            self._settings.compression.feedback.residuals = {}
        if self._running:
            self._running[1].abandon_steps(reason)

    def _state_bytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self._shared_tensors())

    # What a subclass changes to average something other than a list.

    def _make_source(self, tensors: Iterable[torch.Tensor]) -> Source:
        return TensorList(tensors)

    def _live_tensors(self) -> Sequence[torch.Tensor]:
        return tuple(slot.tensor for slot in self._queue.source.slots() if slot.tensor is not None)

    def _shared_tensors(self) -> Sequence[torch.Tensor]:
        return self._live_tensors()

    def _on_round_applied(self) -> None:
        self._rounds_applied += 1

    def _progress(self) -> tuple[int, int]:
        return self._rounds_applied, 0

    def _current_step(self) -> int:
        return self._progress()[0]

    def _capture_state(self) -> Image:
        # An override may take the user's own lock, which comes before ours.
        with contextlib.ExitStack() as self._donating.held:
            metadata, tensors, *_ = self.get_current_state()
            with self._queue.lock:
                return Image.of(metadata, tensors)
