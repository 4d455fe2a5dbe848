"""The averager for a list of tensors."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import msgspec
import torch

from averaging import arguments
from averaging.compat.futures import UserFuture
from averaging.compat.stepper import DataLock, Step
from averaging.limits import MAX_GATHER_BYTES
from averaging.protocol.round.events import Begin
from averaging.protocol.round.topology import Topology
from averaging.protocol.wire.messages import AveragingMode, Offer
from averaging.protocol.wire.report_messages import Report
from averaging.roles.member import Owner, Session, SessionOptions
from averaging.rounds.result import RoundResult
from averaging.tensors import trees
from averaging.tensors.fence import Fence
from averaging.tensors.slots import Source, checked_slots
from averaging.tensors.sources import TensorList
from averaging.transfer.donor import StateSource, Wanted
from averaging.transfer.download import DownloadRequest, NoStateError
from averaging.transfer.image import Contents, Image
from peers import loop
from peers.admission.access import AccessKey
from peers.node import Node
from peers.transport.hivemind_parts import HivemindDHT, PeerID

logger = logging.getLogger(__name__)
T = TypeVar("T")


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
    :param compression: `"fp16"`, `"bf16"`, `"int8"`, `"int4"`, `"int2"` or a `Codec`, the same on every peer.
    :param aggregator: `"clip"` keeps a minority with wild values or weights from dragging the mean.
    :param access_key: the run's key, or the path of a key file. The default is `PEERMEAN_ACCESS_KEY`.
    :param open: take part without a key although other machines can reach this peer, so that anyone can join.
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
        open: bool = False,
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
        self.dht = dht
        self.prefix = arguments.run_name(prefix, "prefix")
        self._topology = Topology(*arguments.group_sizes(min_group_size, target_group_size))
        self._straggler_wait = arguments.amount(min_matchmaking_time, "min_matchmaking_time")
        self._group_bits = initial_group_bits
        self._tensor_infos = tensor_infos
        self._rounds_applied = 0
        self._donating = threading.local()
        self._source = self._make_source(averaged_tensors)
        slots = checked_slots(self._source)  # refuses now what a step would refuse later
        self._fence = Fence(slot.tensor for slot in slots if slot.tensor is not None)
        options = SessionOptions(
            access_key=access_key,
            is_open=open,
            compression=compression,
            aggregator=aggregator,
            bandwidth=bandwidth,
            max_state_bytes=max_state_bytes,
            client_mode=client_mode,
            auxiliary=auxiliary,
            averaging_alpha=averaging_alpha,
            allreduce_timeout=allreduce_timeout,
            next_chunk_timeout=next_chunk_timeout,
        )
        self._session = Session(dht, self.prefix, options, self._topology, on_applied=self._on_round_applied)
        self._session.sharing.allowed = allow_state_sharing
        if allow_state_sharing is None and self.mode is not AveragingMode.CLIENT:
            self.allow_state_sharing = self.mode is AveragingMode.NODE
        self._on_round = arguments.listener(on_round)
        if start:
            self.run_in_background()

    def run_in_background(self, await_ready: bool = True, timeout: float | None = None) -> None:
        """Join the run. It always returns ready, once the peers that are there have had time to answer."""
        self._session.open(Owner(StateSource(self._capture, self._progress), self._describe), timeout)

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
        with self._session.lock:
            if not loop.in_background():
                self._session.accept_values()
                self._fence.mark()
            elif held := getattr(self._donating, "held", None):
                held.enter_context(self._session.lock)  # until the tensors that get_current_state returns are copied
            yield self._live_tensors()

    def get_current_state(self) -> tuple[Any, Sequence[torch.Tensor], Any]:
        """Return `(metadata, tensors, infos)` for a peer that joins. An override runs in the background."""
        with self.get_tensors() as tensors:
            return {"group_key": self._group_bits}, tensors, self._tensor_infos

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        """Return the best donor's `(metadata, tensors)`, or log why not and return None. No tensor is changed."""
        future = self._download(timeout, lambda contents: contents, lambda future, state: state)
        return future.wait() if wait else future

    @property
    def mode(self) -> AveragingMode:
        """NODE, CLIENT or AUX. A peer that others turn out to be unable to reach is a CLIENT."""
        return self._session.mode

    @property
    def bandwidth(self) -> float | None:
        """This peer's link speed, if the user has given it."""
        return self._session.bandwidth

    @bandwidth.setter
    def bandwidth(self, bandwidth: float | None) -> None:
        self._session.bandwidth = None if bandwidth is None else arguments.amount(bandwidth, "bandwidth")

    @property
    def client_mode(self) -> bool:
        """Whether this peer only dials out, and so reduces nothing."""
        return self.mode is AveragingMode.CLIENT

    @property
    def allow_state_sharing(self) -> bool:
        """Whether other peers may download this peer's state."""
        return self._session.sharing.is_on(self._session.roster)

    @allow_state_sharing.setter
    def allow_state_sharing(self, allowed: bool) -> None:
        self._session.sharing.allowed = bool(allowed)

    @property
    def state_sharing_priority(self) -> float:
        """Joiners download from the peer with the highest priority, and among equals from the most advanced."""
        return self._session.sharing.priority

    @state_sharing_priority.setter
    def state_sharing_priority(self, priority: float) -> None:
        checked = arguments.number(priority, "state_sharing_priority")
        if math.isnan(checked):
            raise ValueError("state_sharing_priority must not be NaN")
        self._session.sharing.priority = max(-1e308, min(1e308, checked))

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
        self._session.check_open()

    def is_alive(self) -> bool:
        """Return whether the averager has started, and neither it nor its node has stopped."""
        return self._session.roster is not None and not self._session.failure

    def shutdown(self) -> None:
        """Leave the run. Unfinished steps fail, and the node goes on. A second call does nothing."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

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
            weight=1.0 if weight is None else arguments.amount(weight, "weight"),
            gather=_packed_gather(gather),
            metrics=arguments.metric_pairs(metrics),
        )
        patience = self._straggler_wait
        if scheduled_time is not None:
            patience = max(0.0, arguments.amount(scheduled_time, "scheduled_time") - time.time())
        request = Begin(
            offer,
            self._topology,
            straggler_wait=patience,
            timeout=arguments.seconds(timeout, "timeout"),
            retry=allow_retries,
        )
        step = Step(self._session, self._source, self._on_round, request, data_lock, blocking=wait)
        future = step.submit(require_trigger=require_trigger)
        return future.wait() if wait else future

    def _download(
        self,
        timeout: float | None,
        read: Callable[[Contents], T],
        finish: Callable[[UserFuture[Any], T | None], object],
    ) -> UserFuture[Any]:
        """Start a download. `finish` turns the state, or None, into the future's value."""
        own_bytes = sum(tensor.numel() * tensor.element_size() for tensor in self._shared_tensors())
        download = self._session.download(
            DownloadRequest(read, self._session.state_limit(own_bytes), arguments.seconds(timeout, "timeout"))
        )
        future: UserFuture[Any] = UserFuture()
        future.work = download

        def resolve() -> None:
            try:
                future.set_result(finish(future, download.result()))
            except NoStateError as error:
                logger.warning("No state was loaded: %s", error)
                future.set_result(finish(future, None))
            except Exception as error:
                future.set_exception(error)

        def on_ended(_: object) -> None:
            if future.claim():
                loop.BackgroundThread(resolve, "result").start()

        download.add_done_callback(on_ended)
        return future

    def _describe(self, report: Report) -> Report:
        return msgspec.structs.replace(report, step=self._progress()[0])

    # What a subclass changes to average something other than a list.

    def _make_source(self, tensors: Iterable[torch.Tensor]) -> Source:
        return TensorList(tensors)

    def _live_tensors(self) -> Sequence[torch.Tensor]:
        return tuple(slot.tensor for slot in self._source.slots() if slot.tensor is not None)

    def _shared_tensors(self) -> Sequence[torch.Tensor]:
        return self._live_tensors()

    def _on_round_applied(self) -> None:
        self._rounds_applied += 1

    def _progress(self) -> tuple[int, ...]:
        return 0, self._rounds_applied, 0

    def _capture(self, wanted: Wanted) -> Image:
        # An override may take the user's own lock, which comes before ours.
        with contextlib.ExitStack() as self._donating.held:
            metadata, tensors, *_ = self.get_current_state()
            with self._session.lock, self._fence.passed(with_later_work=True):
                return Image.of(metadata, tensors)


def _packed_gather(gather: object) -> bytes:
    try:
        packed = trees.pack(gather)
        trees.unpack(packed)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise TypeError(f"gather: {error}") from None
    if len(packed) > MAX_GATHER_BYTES:
        raise ValueError(f"gather takes {len(packed)} bytes, and the limit is {MAX_GATHER_BYTES}")
    return packed
