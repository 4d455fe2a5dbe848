"""One peer's part in one run. `attach` and hivemind's classes are both clients of it, and of nothing below it."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch

from averaging import arguments
from averaging.codecs.choosing import codec_for
from averaging.errors import AveragingError
from averaging.futures import LoopFuture
from averaging.limits import LEAST_STATE_LIMIT, STATE_ALLOWANCE
from averaging.protocol.round import events
from averaging.protocol.round.shares import BYTES_A_MEGABIT
from averaging.protocol.round.topology import Topology
from averaging.protocol.run.news import News
from averaging.protocol.run.orders import Order
from averaging.protocol.run.positions import Claim, Position, Status
from averaging.protocol.wire.fields import Schema
from averaging.protocol.wire.messages import SETTING, AveragingMode, Taken
from averaging.protocol.wire.report_messages import Report
from averaging.roles import orders
from averaging.roles.gossip import Gossip
from averaging.roles.reporter import Reporter
from averaging.rounds.aggregators import aggregator_named
from averaging.rounds.apply_queue import ApplyQueue, CommittedRound
from averaging.rounds.arrears import Arrears
from averaging.rounds.attempt import RoundSettings
from averaging.rounds.compression import Compression
from averaging.rounds.driver import Driver
from averaging.rounds.pending import PendingRound, RoundRequest, RoundStarter
from averaging.rounds.telemetry import Telemetry
from averaging.rounds.votes import VoteKeeping
from averaging.services import Switchboard
from averaging.settings import description_of
from averaging.transfer.donor import Donor, Sharing, StateSource
from averaging.transfer.download import Downloader, DownloadRequest
from peers import loop
from peers.admission.access import AccessKey, key_for
from peers.host import Host
from peers.mesh.connector import Terms
from peers.mesh.roster import Roster
from peers.node import Node, never_listens, running_host
from peers.roles import Profile
from peers.timeouts import STOP_SECONDS
from peers.transport.cap import Cap
from peers.transport.dhts import BorrowedNetwork
from peers.transport.hivemind_parts import HivemindDHT

T = TypeVar("T")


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
    is_open: bool = False
    states_sizes: bool = False  # in its claims, which bounding needs


class Owner(NamedTuple):
    """What a session needs of the object that holds the model."""

    state: StateSource
    describe: Callable[[Report], Report]  # adds what only the owner knows, for observers
    on_news: Callable[[News | Taken], None] = lambda news: None  # on the event loop
    may_lend_vote: Callable[[Position], bool] = lambda position: False  # there too


class _Services(NamedTuple):
    switchboard: Switchboard
    driver: Driver
    starter: RoundStarter
    gossip: Gossip
    downloader: Downloader


class Session:
    """Any thread may call it, except the event loop's.

    :param agreed: the names and values of the owner's settings that all members must share.
    :param on_applied: called for each round as its values are written.
    """

    def __init__(
        self,
        node: Node | HivemindDHT,
        run: str,
        options: SessionOptions,
        topology: Topology,
        *,
        agreed: Schema = (),
        on_applied: Callable[[], None] = lambda: None,
    ) -> None:
        if not isinstance(node, Node | HivemindDHT):
            raise TypeError(f"dht must be a peers.Node or a hivemind.DHT, not {type(node).__name__}")
        codec = codec_for(options.compression)
        most = options.max_state_bytes
        self.node = node
        self.sharing = Sharing(allowed=True)
        self.bandwidth = None if options.bandwidth is None else arguments.amount(options.bandwidth, "bandwidth")
        self.telemetry = Telemetry()
        self.is_closed = False
        self.crash = ""  # why its script is ending, for observers
        key = key_for(run, options.access_key)
        self.invitation = key.invitation if key else None
        self.name = (self.invitation and self.invitation.certificate.name) or options.name
        aggregator = aggregator_named(options.aggregator, prefers_bounds=options.states_sizes and bool(self.invitation))
        if aggregator.is_bounded and not options.states_sizes:
            raise ValueError(
                'aggregator="bounded" needs attach, which knows how far each peer has trained. Use "clip".'
            )
        self.is_bounded = aggregator.is_bounded
        self.audits = self.invitation is not None if options.audit is None else bool(options.audit)
        self._mode = arguments.mode_of(options.client_mode, options.auxiliary, node.client_mode, never_listens(node))
        cap = Cap(options.max_mbit * BYTES_A_MEGABIT) if options.max_mbit else None
        is_client = self._mode is AveragingMode.CLIENT
        self._terms = Terms(
            run, Profile(listens=not is_client, punches=not is_client), key, cap, is_open=options.is_open
        )
        self._max_state_bytes = None if most is None else arguments.count(most, "max_state_bytes")
        self._settings = RoundSettings(
            topology,
            Compression(codec) if codec else None,
            aggregator,
            self.audits,
            arguments.amount(options.averaging_alpha, "averaging_alpha"),
            arguments.seconds(options.allreduce_timeout, "allreduce_timeout"),
            arguments.seconds(options.next_chunk_timeout, "next_chunk_timeout"),
        )
        self.round_settings = (
            ("compression", description_of(codec) if codec else "none"),
            ("aggregator", aggregator.name),
            ("audit", str(self.audits)),
        )
        self._schema = tuple((SETTING + name, value) for name, value in (*self.round_settings, *agreed))
        self._queue = ApplyQueue(on_applied)
        self.lock = self._queue.lock  # held while the live tensors are read or written
        self._host: Host | None = None
        self._services: _Services | None = None
        self._unfinished: dict[Any, None] = {}
        self._failure = ""
        self._process = os.getpid()

    # Its life

    def open(self, owner: Owner, timeout: float | None = None) -> None:
        """Join the run, and return once the peers that are there have had time to answer."""
        if self.is_closed:
            raise AveragingError("This averager was shut down. Create a new one.")
        if self._services:
            return
        if isinstance(self.node, Node):
            self._host = running_host(self.node)
        else:
            self._host = Host(BorrowedNetwork(self.node))
            self._host.start()
        try:
            loop.run(self._join(self._host, owner), timeout)
            if (roster := self.roster) and roster.exclusion:
                raise AveragingError(f"This peer cannot join the run: {self._failure}")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Unfinished rounds and downloads fail, and the node goes on. A second call does nothing."""
        services, self._services = self._services, None
        self.is_closed = True
        if self._process != os.getpid():
            return  # a forked child has no loop, and the run is its parent's
        self._stop("The averager was shut down.")
        if services:
            loop.run(services.switchboard.close(), STOP_SECONDS)
            self._queue.pool.clear()
        if self._host and not isinstance(self.node, Node):
            self._host.stop()

    @property
    def failure(self) -> str:
        """Why it has stopped, or an empty string."""
        return self._failure or str((self._host and self._host.failure) or "")

    @property
    def roster(self) -> Roster | None:
        return services.switchboard.roster if (services := self._services) else None

    @property
    def mode(self) -> AveragingMode:
        is_cut_off = (roster := self.roster) is not None and not roster.is_reachable
        return AveragingMode.CLIENT if is_cut_off and self._mode is AveragingMode.NODE else self._mode

    def check_open(self) -> _Services:
        if self._process != os.getpid():
            raise AveragingError("This averager belongs to the parent process. Create a node and an averager here.")
        if (services := self._services) is None:
            state = "was shut down" if self.is_closed else "has not started. Call run_in_background()"
            raise AveragingError(f"This averager {state}.")
        return services

    def track(self, future: LoopFuture[Any]) -> None:
        """Have `future` fail when the session or its node stops."""
        self.check_open()
        self._unfinished[future] = None
        future.add_done_callback(lambda done: self._unfinished.pop(done, None))
        if self._failure:
            future.cancel()
            raise AveragingError(self._failure)

    # Rounds

    def start(self, request: RoundRequest) -> PendingRound:
        """Take a snapshot and start a round. Once that has committed, `accept` or `discard` it.

        Starting a round accepts the values of earlier ones.
        """
        offer = msgspec.structs.replace(request.begin.offer, mode=self.mode, bandwidth=self.bandwidth)
        begin = dataclasses.replace(request.begin, offer=offer, schema=self._schema)
        pending = PendingRound(dataclasses.replace(request, begin=begin))
        self.track(pending)
        try:
            self.check_open().starter.start(pending)
        except BaseException:
            pending.cancel()
            raise
        return pending

    def resize(self, pending: PendingRound, min_size: int) -> None:
        """Change the fewest members of the one round that is pending."""
        self.check_open().starter.resize(pending, min_size)

    def end_search(self, donors: tuple[str, ...]) -> None:
        """If that round has no group yet, have it fail: as dismissed, or with no `donors` as stranded."""
        self.check_open().starter.end_search(events.Overtaken(donors) if donors else events.Stranded())

    def accept(self, committed: CommittedRound) -> dict[str, torch.Tensor]:
        """Write the average into the tensors, keep what compression still owes, and return the changes' means."""
        if committed.average:
            self._queue.apply(committed)
        if committed.error:
            raise committed.error
        return committed.changes

    def accept_values(self) -> None:
        """Accept every committed round, except for its gradients."""
        self._queue.apply()

    def discard(self, committed: CommittedRound) -> None:
        self._queue.discard(committed, "The round was discarded.")

    @property
    def compression(self) -> Compression | None:
        return self._settings.compression

    @property
    def arrears(self) -> Arrears:
        return self._settings.arrears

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
            if services := self._services:
                services.driver.settings = self._settings

    # Between rounds

    def post(self, status: Status) -> None:
        """Tell the other members, without waiting. The event loop may call this too."""
        if services := self._services:
            services.gossip.post(status)

    def wait_until_heard(self) -> None:
        loop.run(self.check_open().gossip.wait_until_heard())

    def post_taken(self, news: Taken) -> None:
        if services := self._services:
            services.gossip.post_taken(news)

    def is_genuine(self, order: Order) -> bool:
        """Return whether this run's organiser has signed it."""
        return orders.is_genuine(order, self.invitation)

    @property
    def organisers_badge(self) -> bytes:
        """What shows to members with no link to this peer that it is the organiser's. A volunteer has none."""
        badge = roster.badge if (roster := self.roster) else None
        return msgspec.msgpack.encode(badge) if badge and not badge.certificate.name else b""

    def organisers_among(self, claims: Mapping[str, Claim]) -> list[str] | None:
        if (invitation := self.invitation) is None:
            return None
        return [
            peer for peer, each in claims.items() if each.badge and orders.is_organisers(peer, each.badge, invitation)
        ]

    def distant_members(self) -> frozenset[str]:
        """Return the members that a peer knows of where it is linked only to the hubs."""
        return services.driver.neighbours.distant if (services := self._services) else frozenset()

    def obstacles(self) -> list[str]:
        """Return what keeps other peers out of this one's rounds, as far as the network shows."""
        if (services := self._services) is None:
            return []
        driver = services.driver
        found = [f"the assistant cannot reduce for this run: {reason}" for reason in driver.participant.declines()]
        found += driver.roster.out_of_reach()
        if not (driver.roster.is_reachable or driver.linked):
            found.append("nobody can connect to it, and the run has no assistant: start `peermean node --assist`")
        return found

    def refusal(self) -> str:
        """Return why the peers that this one joined through will never let it in, or an empty string."""
        return roster.refusal() if (roster := self.roster) else ""

    def report(self) -> Report:
        """Return what an observer would be told. It runs on the event loop."""
        downloaded = self._services.downloader.progress if self._services else None
        return self._describe(msgspec.structs.replace(self.telemetry.report(), mode=self.mode, downloaded=downloaded))

    def state_limit(self, own_bytes: int) -> int:
        """Return the most that a download may be."""
        return self._max_state_bytes or max(LEAST_STATE_LIMIT, STATE_ALLOWANCE * own_bytes)

    def download(self, request: DownloadRequest[T]) -> LoopFuture[T]:
        """Fetch the best state on offer. The future raises `NoStateError` with each donor's reason."""
        downloader = self.check_open().downloader
        request.stall_seconds = self._settings.next_chunk_timeout or request.stall_seconds
        future: LoopFuture[T] = LoopFuture()
        self.track(future)

        async def fetch() -> None:
            try:
                state = await downloader.fetch(request)
            except Exception as error:
                return future.fail(error)
            if future.claim():
                future.set_result(state)

        future.work = loop.submit(fetch())
        return future

    async def _join(self, host: Host, owner: Owner) -> None:
        self._describe = owner.describe
        roster = host.roster(self._terms)
        driver = Driver(roster, self._settings, self.telemetry, VoteKeeping(owner.may_lend_vote))
        gossip, downloader = Gossip(roster, owner.on_news), Downloader(roster)
        donor = Donor(roster, owner.state, self.sharing)
        services = [
            gossip,
            driver,
            donor,
            downloader,
            orders.Orders(roster, owner.on_news),
            orders.Upgrades(roster, owner.on_news),
            Reporter(roster, self.report, lambda: self.crash),
        ]
        switchboard = Switchboard(roster, services, driver.neighbourhood, lambda error: self._stop(str(error)))
        starter = RoundStarter(self._queue, driver, self.telemetry)
        self._services = _Services(switchboard, driver, starter, gossip, downloader)
        await switchboard.open()

    def _stop(self, reason: str) -> None:
        self._failure = self._failure or reason
        for future in list(self._unfinished):
            future.fail(AveragingError(reason))
