"""One peer's part in one run. `attach` and hivemind's classes are both clients of it, and of nothing below it."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from averaging import arguments
from averaging.errors import AveragingError
from averaging.futures import LoopFuture
from averaging.limits import LEAST_STATE_LIMIT, STATE_ALLOWANCE
from averaging.protocol.round.events import Begin
from averaging.protocol.round.shares import BYTES_A_MEGABIT
from averaging.protocol.run.orders import Order
from averaging.protocol.run.positions import Status
from averaging.protocol.wire.fields import Schema
from averaging.protocol.wire.messages import SETTING, AveragingMode, Taken
from averaging.roles import orders
from averaging.roles.gossip import StatusListener
from averaging.roles.membership import Membership
from averaging.rounds.apply_queue import ApplyQueue, CommittedRound
from averaging.rounds.compression import Compression
from averaging.rounds.driver import RoundSettings
from averaging.rounds.pending import PendingRound, RoundStarter
from averaging.rounds.telemetry import Telemetry
from averaging.settings import description_of
from averaging.tensors.slots import Source
from averaging.tensors.snapshot import ON_HOST, Storage
from averaging.transfer.donor import Sharing
from averaging.transfer.download import DownloadRequest
from averaging.transfer.image import State
from peers import loop
from peers.admission.access import AccessKey, key_for
from peers.admission.invitations import Decree
from peers.host import Host, Options
from peers.mesh.cap import Cap
from peers.mesh.connector import Terms
from peers.mesh.roster import Roster
from peers.node import Node, never_listens, running_host
from peers.roles import Profile
from peers.timeouts import STOP_SECONDS
from peers.transport.libp2p import HivemindDHT
from peers.transport.overlays import BorrowedOverlay


@dataclass(frozen=True)
class SessionOptions:
    """As the user gave them. `DecentralizedAverager` or `attach` says what each means."""

    access_key: AccessKey = None
    compression: object = None
    aggregator: str = "mean"
    bandwidth: float | None = None
    max_state_bytes: int | None = None
    client_mode: bool | None = None
    auxiliary: bool = False
    averaging_alpha: float = 1.0
    allreduce_timeout: float | None = None
    next_chunk_timeout: float | None = None
    name: str = ""
    max_mbit: float | None = None
    audit: bool | None = None


class Session:
    """Any thread may call it, except the event loop's.

    :param group_sizes: the least and the most members of a round, or None if the swarm must stay in one group.
    :param hubs: how many peers reduce for that one group, or 0 for all.
    :param agreed: the names and values of the client's own settings that all members must share.
    :param current_step: for observers.
    :param on_applied: called for each round as its values are written.
    """

    def __init__(
        self,
        node: Node | HivemindDHT,
        run: str,
        options: SessionOptions,
        sharing: Sharing,
        *,
        group_sizes: tuple[int, int] | None,
        current_step: Callable[[], int],
        hubs: int = 0,
        agreed: Schema = (),
        on_applied: Callable[[], None] = lambda: None,
    ) -> None:
        if not isinstance(node, Node | HivemindDHT):
            raise TypeError(f"dht must be a peers.Node or a hivemind.DHT, not {type(node).__name__}")
        codec = arguments.codec(options.compression)
        aggregator = arguments.aggregator(options.aggregator)
        most = options.max_state_bytes
        self.node = node
        self.sharing = sharing
        self.bandwidth = None if options.bandwidth is None else arguments.amount(options.bandwidth, "bandwidth")
        self.telemetry = Telemetry(lambda: (self.mode, current_step()))
        self.membership: Membership | None = None
        self.is_closed = False
        self.on_taken: Callable[[Taken], None] = lambda news: None  # on the event loop. Set it before `open`.
        self.on_order: Callable[[Order], None] = lambda order: None  # the same
        self._run = run
        key = key_for(run, options.access_key)
        self._terms = Terms(key, Cap(options.max_mbit * BYTES_A_MEGABIT) if options.max_mbit else None)
        self._invitation = key.invitation if key else None
        self.name = (self._invitation and self._invitation.certificate.name) or options.name
        self.audits = self._invitation is not None if options.audit is None else bool(options.audit)
        self._mode = arguments.mode_of(options.client_mode, options.auxiliary, node.client_mode, never_listens(node))
        self._max_state_bytes = None if most is None else arguments.count(most, "max_state_bytes")
        self._settings = RoundSettings(
            arguments.amount(options.averaging_alpha, "averaging_alpha"),
            arguments.seconds(options.allreduce_timeout, "allreduce_timeout"),
            arguments.seconds(options.next_chunk_timeout, "next_chunk_timeout"),
            Compression(codec) if codec else None,
            aggregator == "clip",
            group_sizes,
            hubs,
            self.audits,
        )
        self.round_settings = (
            ("compression", description_of(codec) if codec else "none"),
            ("aggregator", aggregator),
            ("audit", str(self.audits)),
        )
        self._schema = tuple((SETTING + name, value) for name, value in (*self.round_settings, *agreed))
        self._queue = ApplyQueue(on_applied)
        self.lock = self._queue.lock  # held while the live tensors are read or written
        self._host: Host | None = None
        self._starter: RoundStarter | None = None
        self._unfinished: dict[Any, None] = {}
        self._failure = ""
        self._process = os.getpid()

    # Its life

    def open(self, timeout: float | None = None, listener: StatusListener | None = None) -> None:
        """Join the run, and return once the peers that are there have had time to answer."""
        if self.is_closed:
            raise AveragingError("This averager was shut down. Create a new one.")
        if self.membership:
            return
        if isinstance(self.node, Node):
            self._host = running_host(self.node)
        else:
            overlay = BorrowedOverlay(self.node)
            self._host = Host(overlay, overlay.identity(), Options())
            self._host.start()
        try:
            loop.run(self._join(self._host, listener), timeout)
            if (roster := self.roster) and roster.exclusion:
                raise AveragingError(f"This peer cannot join the run: {self._failure}")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Unfinished rounds and downloads fail, and the node goes on. A second call does nothing."""
        membership, self.membership = self.membership, None
        self.is_closed = True
        if self._process != os.getpid():
            return  # a forked child has no loop, and the run is its parent's
        self._stop("The averager was shut down.")
        if membership:
            loop.run(membership.close(), STOP_SECONDS)
            self._queue.pool.clear()
        if self._host and not isinstance(self.node, Node):
            self._host.stop()

    @property
    def failure(self) -> str:
        """Why it has stopped, or an empty string."""
        return self._failure or str((self._host and self._host.failure) or "")

    @property
    def roster(self) -> Roster | None:
        return self.membership.roster if self.membership else None

    @property
    def mode(self) -> AveragingMode:
        is_cut_off = (roster := self.roster) is not None and not roster.is_reachable
        return AveragingMode.CLIENT if is_cut_off and self._mode is AveragingMode.NODE else self._mode

    def check_open(self) -> Membership:
        if self._process != os.getpid():
            raise AveragingError("This averager belongs to the parent process. Create a node and an averager here.")
        if (membership := self.membership) is None:
            state = "was shut down" if self.is_closed else "has not started. Call run_in_background()"
            raise AveragingError(f"This averager {state}.")
        return membership

    def track(self, future: LoopFuture[Any]) -> None:
        """Have `future` fail when the session or its node stops."""
        self.check_open()
        self._unfinished[future] = None
        future.add_done_callback(lambda done: self._unfinished.pop(done, None))
        if self._failure:
            future.cancel()
            raise AveragingError(self._failure)

    # Rounds

    def start(self, tensors: Source, request: Begin, storage: Storage = ON_HOST) -> PendingRound:
        """Take a snapshot and start a round. Once that has committed, `accept` or `discard` it.

        The request's offer gives the weight and the position. Starting a round accepts the values of earlier ones.
        """
        pending = PendingRound(tensors, request.timeout)
        self.track(pending)
        assert self._starter is not None
        offer = msgspec.structs.replace(request.offer, mode=self.mode, bandwidth=self.bandwidth)
        try:
            self._starter.start(pending, dataclasses.replace(request, offer=offer, schema=self._schema), storage)
        except BaseException:
            pending.cancel()
            raise
        return pending

    def keep_coded_means(self, is_wanted: bool) -> None:
        """Have the next rounds keep their means as they travelled, for a recording."""
        self.check_open().driver.keeps_coded_means = is_wanted

    def resize(self, min_size: int) -> None:
        """Change the fewest members of the one round that is pending."""
        assert self._starter is not None
        self._starter.resize(min_size)

    def end_search(self, donors: tuple[str, ...]) -> None:
        """If that round has no group yet, have it fail with a `DismissedError`."""
        assert self._starter is not None
        self._starter.end_search(donors)

    def accept(self, committed: CommittedRound) -> None:
        """Write the average into the tensors, and keep what compression still owes."""
        if committed.average:
            self._queue.apply(committed)
        if committed.error:
            raise committed.error

    def accept_values(self) -> None:
        """Accept every committed round, except for its gradients."""
        self._queue.apply()

    def discard(self, committed: CommittedRound) -> None:
        self._queue.discard(committed, "The round was discarded.")

    @property
    def compression(self) -> Compression | None:
        return self._settings.compression

    @contextlib.contextmanager
    def replacing_state(self, compression: Compression | None = None) -> Iterator[None]:
        """Hold off all rounds while the caller replaces its tensors. If that works, the unfinished ones are dropped.

        :param compression: the state to go on with. The default is to owe nothing.
        """
        with self._queue.lock, self._queue.bookkeeping:
            yield
            reason = "The step was dropped, because a peer's state replaced its snapshot."
            self._queue.discard_all(reason)
            for future in list(self._unfinished):
                if isinstance(future, PendingRound):
                    future.fail(AveragingError(reason))
            if self.compression:
                compression = compression or self.compression.restored(None)
                self._settings = dataclasses.replace(self._settings, compression=compression)
            if membership := self.membership:
                membership.driver.settings = self._settings

    # Between rounds

    def post(self, status: Status) -> None:
        """Tell the other members, without waiting. The event loop may call this too."""
        if membership := self.membership:
            membership.gossip.post(status)

    def post_taken(self, news: Taken) -> None:
        if membership := self.membership:
            membership.gossip.post_taken(news)

    def is_genuine(self, order: Order) -> bool:
        """Return whether this run's organiser has signed it."""
        return orders.is_genuine(order, self._invitation)

    def distant_members(self) -> frozenset[str]:
        """Return the members that a peer knows of where it is linked only to the hubs."""
        return membership.neighbours.distant if (membership := self.membership) else frozenset()

    def obstacles(self) -> list[str]:
        """Return what keeps other peers out of this one's rounds, as far as the network shows."""
        return membership.obstacles() if (membership := self.membership) else []

    def state_limit(self, own_bytes: int) -> int:
        """Return the most that a download may be."""
        return self._max_state_bytes or max(LEAST_STATE_LIMIT, STATE_ALLOWANCE * own_bytes)

    def download(self, request: DownloadRequest) -> LoopFuture[State]:
        """Fetch the best state on offer. The future raises `NoStateError` with each donor's reason."""
        membership = self.check_open()
        request.stall_seconds = self._settings.next_chunk_timeout or request.stall_seconds
        future: LoopFuture[State] = LoopFuture()
        self.track(future)

        async def fetch() -> None:
            try:
                state = await membership.download(request)
            except Exception as error:
                return future.fail(error)
            if future.claim():
                future.set_result(state)

        future.work = loop.submit(fetch())
        return future

    async def _join(self, host: Host, listener: StatusListener | None) -> None:
        roster = host.roster(self._run, Profile(listens=self._mode is not AveragingMode.CLIENT), self._terms)
        roster.on_decree = self._on_decree
        for decree in roster.gatekeeper.decrees.latest.values() if roster.gatekeeper.decrees else ():
            self._on_decree(decree)
        membership = Membership(
            roster,
            self._queue.pool,
            self._settings,
            self.sharing,
            self.telemetry,
            lambda error: self._stop(str(error)),
            listener,
        )
        membership.gossip.on_taken = self.on_taken
        self._starter = RoundStarter(self._queue, membership.driver)
        self.membership = membership
        await roster.open(membership)

    def _on_decree(self, decree: Decree) -> None:
        if decree.subject == orders.SUBJECT:
            self.on_order(orders.order_in(decree))

    def _stop(self, reason: str) -> None:
        self._failure = self._failure or reason
        for future in list(self._unfinished):
            future.fail(AveragingError(reason))
