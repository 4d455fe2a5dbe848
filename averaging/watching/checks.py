"""What `peermean doctor` finds out, by doing what a trainer would do."""

import asyncio
import contextlib
import enum
import time
from collections.abc import Iterator
from dataclasses import dataclass

from averaging import arguments
from averaging.roles.observer import Observer
from averaging.timeouts import POLL_SECONDS
from peers import addresses, loop
from peers.addresses import peer_id_in
from peers.admission import access
from peers.discovery import directory, reach
from peers.errors import BootstrapError, NodeError
from peers.host import Host
from peers.node import Node, running_host
from peers.roles import PROTOCOL_VERSION, Role
from peers.timeouts import CONNECT_SECONDS, PUNCH_SECONDS
from peers.transport.link import RELAY

SLOW_ROUND_TRIP = 0.5
TRIED_HOMES = 4
NO_HELPER = "no initial peer runs peermean, so none could tell"


class Verdict(enum.Enum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"
    SKIP = "skip"


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    finding: str
    remedy: str = ""


class Examination:
    def __init__(
        self,
        initial_peers: list[str],
        run: str | None,
        key: access.AccessKey,
        port: int,
        grpc_port: int,
        *,
        punches: bool,
    ) -> None:
        self._initial_peers = initial_peers
        self._key = key
        self._punches = punches
        self._port = port
        self._grpc_port = grpc_port
        self._run = None if run is None else arguments.run_name(run, "--run")
        self._answer: reach.Answer | None = None
        self._observer: Observer | None = None
        self._helper_host = ""
        self._round_trip = 0.0
        self._skew = 0.0

    def checks(self) -> Iterator[Check]:
        """Yield each check as it ends. After a failed daemon or bootstrap, nothing else can be tried."""
        hosts = addresses.listen_addresses((), self._port, self._initial_peers)
        daemon = Check("daemon", Verdict.OK, "libp2p starts and listens")
        try:
            node = Node(self._initial_peers, host_maddrs=hosts, grpc_port=self._grpc_port)
        except BootstrapError as error:
            yield daemon
            remedy = (
                "Start `peermean node` there with --host 0.0.0.0, open its port, and copy the address that it prints."
            )
            yield Check("bootstrap", Verdict.FAIL, str(error), remedy)
            return
        except NodeError as error:
            remedy = "Choose ports that are free. If the daemon cannot run at all, reinstall hivemind."
            yield Check("daemon", Verdict.FAIL, str(error), remedy)
            return
        with node:
            yield daemon
            host = running_host(node)
            yield loop.run(self._bootstrap(host))
            key_check = self._look_at_run(host)
            yield self._reachability(node)
            yield loop.run(self._direct_link(host))
            yield from (self._latency(), self._clock(), self._version(), key_check)
            if self._run:
                yield loop.run(self._peers(host, self._run, is_client=node.client_mode))
                yield loop.run(self._punching())

    async def _bootstrap(self, host: Host) -> Check:
        dead = []
        for address in self._initial_peers:
            peer = str(peer_id_in(address))
            try:
                seconds = await host.network.round_trip(peer, [address])
            except (OSError, EOFError):
                dead.append(address)
                continue
            self._round_trip = max(self._round_trip, seconds)
            with contextlib.suppress(OSError):
                if self._answer is None:
                    self._answer = await host.reach.ask(peer, [address])
                    self._skew = time.time() - self._answer.clock - seconds / 2
                    self._helper_host = addresses.host_of(address) or ""
        if dead:
            return Check("bootstrap", Verdict.WARN, f"no answer from {', '.join(dead)}", "Start it, or leave it out.")
        return Check("bootstrap", Verdict.OK, f"{len(self._initial_peers)} initial peer(s) answered")

    def _look_at_run(self, host: Host) -> Check:
        remedy = "Get the run's key from its owner, and pass it with --key-file or PEERMEAN_ACCESS_KEY."
        try:
            secret = access.secret_from(self._key)
            if self._run is None and (invitation := access.invitation_in(secret)):
                self._run = invitation.run
            if self._run is None:
                return Check("key", Verdict.SKIP, "pass --run to check it")
            key = access.RunKey(secret, self._run) if secret else None
        except ValueError as error:
            return Check("key", Verdict.FAIL, str(error), remedy)
        observer = self._observer = loop.run(Observer.opened(host, self._run, key, punches=self._punches))
        if not observer.watched:
            loop.run(observer.roster.refresh())  # a blocked port for tensors takes a while to give up on
        if observer.roster.exclusion:
            return Check("key", Verdict.FAIL, observer.roster.exclusion, "Ask the organiser for a new invitation.")
        if observer.watched:
            return Check("key", Verdict.OK, "the run accepts this key" if key else "the run needs none")
        for reason in observer.roster.problems.locked.values():
            is_needless = reason == access.key_mismatch(we_have_one=True)
            remedy = "Unset PEERMEAN_ACCESS_KEY, or give the key to every peer." if is_needless else remedy
            return Check("key", Verdict.FAIL, f"a peer of this run is listed, but {reason}", remedy)
        return Check("key", Verdict.SKIP, "there is no peer to try it on")

    def _reachability(self, node: Node) -> Check:
        if node.client_mode:
            remedy = (
                "Nothing, if the run has a reachable peer or `peermean node --assist`. Or forward a port: see --port."
            )
            return Check(
                "reachability", Verdict.WARN, "nobody can connect, so this machine would only dial out", remedy
            )
        if self._answer is None:
            return Check("reachability", Verdict.SKIP, NO_HELPER)
        return Check("reachability", Verdict.OK, f"a peer dialed back to {self._answer.host}")

    async def _direct_link(self, host: Host) -> Check:
        slower = "so tensors take the slower libp2p route"
        routes = [link.route for link in self._observer.roster.links.values()] if self._observer else []
        answer = self._answer
        remedy = "Fix that port with --grpc-port or grpc_port=, and open it."
        if "libp2p" in routes:
            finding = f"the port for tensors of {routes.count('libp2p')} of {len(routes)} peers is blocked, {slower}"
            return Check("direct link", Verdict.WARN, finding, remedy)
        if answer and answer.open_ports and not answer.is_grpc_open:
            return Check("direct link", Verdict.WARN, f"this machine's port for tensors is blocked, {slower}", remedy)
        if routes or (answer and await host.reach.knock_on_tensor_port(self._helper_host, answer.own_grpc_port)):
            return Check("direct link", Verdict.OK, "TLS sockets connect")
        return Check("direct link", Verdict.SKIP, "there is no peer of a run to try it with")

    async def _punching(self) -> Check:
        """Try for a direct path to a few of the homes that this machine would otherwise reach through a relay."""
        if not (self._punches and self._observer):
            return Check("punching", Verdict.SKIP, "see above" if self._punches else "it would stay behind the server")
        roster = self._observer.roster
        homes = [
            peer for peer in roster.peers(Role.MEMBER) if peer not in roster.links and roster.profile_of(peer).punches
        ]
        tried = homes[:TRIED_HOMES]
        for peer in tried:
            roster.ask_for_pair(peer)
        deadline = time.monotonic() + PUNCH_SECONDS + CONNECT_SECONDS
        while (direct := sum(link.route != RELAY for link in roster.pairs.links())) < len(tried):
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(POLL_SECONDS)
        if not any(roster.pairs.links()):
            return Check("punching", Verdict.SKIP, "there is no other home to try it with, or no assistant")
        finding = f"{direct} of {len(tried)} link(s) to other homes are direct"
        if direct:
            return Check("punching", Verdict.OK, finding)
        remedy = "Nothing: the server relays them. IPv6, or a router that keeps its ports, would spare the server."
        return Check("punching", Verdict.WARN, finding, remedy)

    def _latency(self) -> Check:
        finding = f"{1000 * self._round_trip:.0f} ms"
        if self._round_trip > SLOW_ROUND_TRIP:
            return Check("round trip", Verdict.WARN, finding, "A round takes about five. Prefer LocalSGD or DiLoCo.")
        return Check("round trip", Verdict.OK, finding)

    def _clock(self) -> Check:
        if self._answer is None:
            return Check("clock", Verdict.SKIP, NO_HELPER)
        skew = abs(self._skew)
        finding = f"{skew:.1f} s {'ahead of' if self._skew > 0 else 'behind'} the initial peer's"
        if skew < 60:
            return Check("clock", Verdict.OK, finding)
        remedy = "Nothing: this peer goes by the initial peer's. On a hivemind.DHT of your own, set it, as with NTP."
        return Check("clock", Verdict.WARN, finding, remedy)

    def _version(self) -> Check:
        observer = self._observer
        own = PROTOCOL_VERSION
        remedy = "Install the same release of peermean everywhere."
        if observer and (others := observer.roster.problems.other_versions()):
            return Check("version", Verdict.WARN if observer.watched else Verdict.FAIL, others[0], remedy)
        if observer and observer.watched:
            return Check("version", Verdict.OK, f"protocol {own}, as in the run")
        if self._answer is None:
            return Check("version", Verdict.SKIP, NO_HELPER)
        if self._answer.version != own:
            return Check("version", Verdict.FAIL, f"protocol {own} here and {self._answer.version} there", remedy)
        return Check("version", Verdict.OK, f"protocol {own}, as on the initial peer")

    async def _peers(self, host: Host, run: str, *, is_client: bool) -> Check:
        if self._observer is None or self._observer.obstacle:
            return Check("run", Verdict.SKIP, "see above")
        if self._observer.watched:
            return Check("run", Verdict.OK, f"{len(self._observer.watched)} peer(s) answer")
        problems = self._observer.roster.problems
        if problems.listed:
            finding = f"{len(problems.listed)} peer(s) are listed, and none answers. {' '.join(problems.sentences(1))}"
            return Check(
                "run", Verdict.FAIL, finding, "Open their ports. Peers that crashed stay listed for 15 minutes."
            )
        if is_client:
            remedy = "Check the run's name, and start `peermean node --assist RUN` on a machine with open ports."
            return Check("run", Verdict.FAIL, "no peer of it can be reached, and nobody can reach this one", remedy)
        others = [name for name in await directory.run_names(host.records) if name != run]
        finding = "no peer of it answers"
        if others:
            finding += f"; the swarm also names {others[:8]}"
        return Check("run", Verdict.WARN, finding, "Check its name. If it is right, this machine would be the first.")
