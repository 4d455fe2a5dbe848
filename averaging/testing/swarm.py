"""Starts peers on loopback, does them harm on request, and leaves nothing running."""

import concurrent.futures
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from averaging import arguments
from averaging.testing.barrier import Barrier
from averaging.testing.conditions import PHASES
from averaging.testing.fault_targets import FaultTarget, NodeTarget
from averaging.testing.process import PeerProcess
from averaging.testing.runners import Job, PeerFailedError, PeerThread, Runner
from averaging.timeouts import PEER_FUNCTION_SECONDS, WITNESS_SECONDS
from peers import Node
from peers.transport.memory import Internet

AnyPeer = int | Node | PeerProcess  # a rank, or what `add_node` or `add_peer` returned
Struck = concurrent.futures.Future[None]


class LocalSwarm:
    """A bootstrap node and peers that join it.

    A fault takes a rank, a node or a process. With `at`, it waits until that peer is about to send its first message
    of a phase, or has sent `after` of them: `"announce"`, `"plan"`, `"contribute"`, `"reduce"`, `"ready"`, `"commit"`
    or, for a donor, `"share"`. It returns a future that is done once it has struck.

    :param peers: how many peers `run` starts, and how many `nodes` there are.
    :param processes: give each peer of `run` a process. Otherwise it gets a thread and one of `nodes`.
    :param internet: run every node in memory, on a public machine of this `Internet` unless its `network` says where.
    :param node_options: arguments for every `peers.Node`.
    :ivar bootstrap: the node that all the others join.
    :ivar initial_peers: its addresses.
    """

    def __init__(
        self, peers: int = 4, *, processes: bool = False, internet: Internet | None = None, **node_options: Any
    ) -> None:
        self.size = arguments.count(peers, "peers", least=0)
        self._processes = processes
        self.internet = internet
        self._started: dict[Node, NodeTarget] = {}
        self.bootstrap = self._start_node({})
        self.initial_peers = [str(address) for address in self.bootstrap.get_visible_maddrs()]
        self._node_options = {"initial_peers": self.initial_peers, **node_options}
        self._nodes: list[Node] = []
        self._runners: list[Runner] = []
        self._by_rank: dict[int, PeerProcess] = {}
        self._unborn: dict[int, list[Callable[[FaultTarget], object]]] = {}  # faults for ranks that have no process yet
        self._sides: list[list[AnyPeer]] = []
        self._faults: weakref.WeakSet[Struck] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._added = 0

    @property
    def nodes(self) -> list[Node]:
        """One node in this process for each peer. They start on first use."""
        while len(self._nodes) < self.size:
            self._nodes.append(self.add_node())
        return list(self._nodes)

    def add_node(self, **node_options: Any) -> Node:
        """Start one more node in this process."""
        node = self._start_node(self._node_options | node_options)
        if self._sides:
            self._enforce_partition()
        return node

    def add_peer(
        self,
        function: Callable[..., Any],
        *args: Any,
        on_report: Callable[[int, Any], None] | None = None,
        launcher: Sequence[str] = (),
        **node_options: Any,
    ) -> PeerProcess:
        """Start `function(peer, *args)` in a process of its own, with the next rank, and return at once.

        :param launcher: words to put before the Python command, such as `["ip", "netns", "exec", name]`.
        """
        with self._lock:
            rank = self.size + self._added
            self._added += 1
        return self._spawn(rank, Job(function, args, self.size, self.stacks, on_report), node_options, launcher)

    def start(
        self, function: Callable[..., Any], *args: Any, on_report: Callable[[int, Any], None] | None = None
    ) -> list[Runner]:
        """As `run`, but return at once. Each peer's handle has `result`, `next_report` and `send`."""
        job = Job(function, args, self.size, self.stacks, on_report, Barrier(range(self.size)))
        if self._processes:
            return [self._spawn(rank, job, {}, ()) for rank in range(self.size)]
        threads = [
            PeerThread(rank, job, node, was_killed=self._started[node].was_killed)
            for rank, node in enumerate(self.nodes)
        ]
        self._runners += threads
        return list(threads)

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        timeout: float | None = PEER_FUNCTION_SECONDS,
        on_report: Callable[[int, Any], None] | None = None,
    ) -> list[Any]:
        """Call `function(peer, *args)` on every peer at once, and return the results by rank. A killed peer's is None.

        :param on_report: called from other threads with the rank and the value of each `Peer.report`.
        :raises PeerFailedError: with the traceback of every peer that raised or died.
        :raises TimeoutError: with every peer's stack, if one has not returned in time.
        """
        runners = self.start(function, *args, on_report=on_report)
        try:
            return self._results(runners, timeout)
        finally:
            for runner in runners:
                runner.job.barrier.abort()
                runner.close()
                self._by_rank.pop(runner.rank, None)

    def kill(self, peer: AnyPeer, *, at: str | None = None, after: int = 0) -> Struck:
        """End a peer with no goodbye: a process by SIGKILL, and a node by breaking its links and stopping it."""
        return self._fault(peer, at, after, self._kill)

    def freeze(self, peer: AnyPeer, *, at: str | None = None, after: int = 0) -> Struck:
        """Silence a peer and leave its connections open: a process by SIGSTOP, and a node by blocking its links."""
        return self._fault(peer, at, after, lambda target: target.freeze())

    def disconnect(self, peer: AnyPeer, *, at: str | None = None, after: int = 0) -> Struck:
        """Break a peer's links once, as a router that restarts does. They reopen by themselves."""
        return self._fault(peer, at, after, lambda target: target.command("disconnect"))

    def stall(self, peer: AnyPeer, *, at: str, after: int = 0) -> Struck:
        """Hold back a peer's messages while its heartbeats go on, so that it seems alive and a round stands still."""
        return self._fault(peer, at, after, lambda target: None)

    def resume(self, peer: AnyPeer) -> None:
        """Wake a frozen or stalled peer, and call off a fault that was aimed at it."""
        self._fault(peer, None, 0, lambda target: target.resume())

    def partition(self, *sides: AnyPeer | Iterable[AnyPeer], at: str | None = None, after: int = 0) -> Struck:
        """Silently cut the links between the sides. With one side, all other peers are the second. The DHT stays whole.

        `at` is a phase of the first peer of the first side.
        """
        lists = [list(side) if isinstance(side, Iterable) else [side] for side in sides]
        if not (lists and all(lists)):
            raise ValueError("partition needs sides that have peers, as in partition([0, 1], [2, 3])")
        for peer in (peer for side in lists for peer in side):
            self._target(peer)

        def cut(target: FaultTarget | None = None) -> None:
            self._sides = lists
            self._enforce_partition()
            if target:
                target.command("release")

        if at is not None:
            return self._fault(lists[0][0], at, after, cut)
        cut()
        (struck := Struck()).set_result(None)
        return struck

    def heal(self) -> None:
        """End the partition."""
        self._sides = []
        self._enforce_partition()

    def shape(
        self, peer: AnyPeer, *, mbit: float | None = None, delay: float = 0.0, up_mbit: float | None = None
    ) -> None:
        """Limit a peer's link to `mbit` megabits a second each way, and delay all that it sends by `delay` seconds.

        :param up_mbit: another limit for what it sends, as a home has.
        """
        rate = None if mbit is None else arguments.positive(mbit, "mbit")
        up = rate if up_mbit is None else arguments.positive(up_mbit, "up_mbit")
        delay = arguments.amount(delay, "delay")
        self._fault(peer, None, 0, lambda target: target.command("shape", up, rate, delay))

    def corrupt(self, peer: AnyPeer) -> None:
        """Have a peer send zeros in place of the means that it reduces, from now on."""
        self._fault(peer, None, 0, lambda target: target.command("lie"))

    def stacks(self) -> str:
        """Return where every running peer is now, and why any other has failed."""
        running = [f"\nPeer {each.rank}:\n{each.stack()}" for each in self._runners if not each.outcome.done()]
        return "".join([*running, *(f"\n{each.outcome.exception()}" for each in _failed(self._runners))])

    def shutdown(self) -> None:
        """End every process and node that this swarm started. A second call does nothing."""
        with self._lock:
            runners, self._runners = self._runners, []
            nodes, self._started = self._started, {}
            self._sides = []
        for runner in runners:
            runner.job.barrier.abort()
            runner.close()
        for struck in self._faults:
            struck.cancel()
        for node in reversed(nodes):
            node.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _start_node(self, options: dict[str, Any]) -> Node:
        if self.internet and "network" not in options:
            options = options | {"network": self.internet.server()}
        target = NodeTarget(**options)
        self._started[target.node] = target
        return target.node

    def _spawn(self, rank: int, job: Job, node_options: dict[str, Any], launcher: Sequence[str]) -> PeerProcess:
        if self.internet:  # a real daemon would dial the made-up addresses
            raise ValueError("An Internet lies within one process, so its swarm cannot have peers in other processes.")
        child = PeerProcess(rank, job, {**self._node_options, **node_options}, launcher, self._enforce_partition)
        self._runners.append(child)
        self._by_rank[rank] = child
        for fault in self._unborn.pop(rank, []):
            fault(child)
        child.start()
        return child

    def _target(self, peer: AnyPeer) -> FaultTarget | None:
        """Return None for a rank whose process `run` has yet to start."""
        if isinstance(peer, PeerProcess):
            return peer
        if isinstance(peer, Node) and peer in self._started:
            return self._started[peer]
        if isinstance(peer, int) and peer in self._by_rank:
            return self._by_rank[peer]
        if isinstance(peer, int) and 0 <= peer < self.size:
            return None if self._processes else self._started[self.nodes[peer]]
        raise ValueError(f"{peer!r} is not a rank, a node or a process of this swarm")

    def _fault(self, peer: AnyPeer, at: str | None, after: int, harm: Callable[[FaultTarget], None]) -> Struck:
        if at is not None and at not in PHASES:
            raise ValueError(f"at must be one of {', '.join(PHASES)}, not {at!r}")
        struck = Struck()
        after = arguments.count(after, "after", least=0)
        self._faults.add(struck)

        def arrange(target: FaultTarget) -> None:
            if at is None:
                harm(target)
                struck.set_result(None)
            else:
                target.ambush(at, after, lambda: harm(target), struck)

        if target := self._target(peer):
            arrange(target)
        elif isinstance(peer, int):
            self._unborn.setdefault(peer, []).append(arrange)
        return struck

    def _kill(self, target: FaultTarget) -> None:
        for runner in self._runners:
            if isinstance(runner, PeerThread) and self._started.get(self._nodes[runner.rank]) is target:
                runner.note_kill()
        target.kill()

    def _enforce_partition(self) -> None:
        with self._lock:
            everyone = [*self._started.values(), *(each for each in self._runners if isinstance(each, PeerProcess))]
            sides = [{target for peer in side if (target := self._target(peer))} for side in self._sides]
            if len(sides) == 1:
                sides.append(set(everyone) - sides[0])
            for target in everyone:
                is_listed = any(target in side for side in sides)
                target.command(
                    "cut_off", {other.name for side in sides if is_listed and target not in side for other in side}
                )

    def _results(self, runners: list[Runner], timeout: float | None) -> list[Any]:
        deadline = None if timeout is None else time.monotonic() + timeout
        while (waiting := [each.outcome for each in runners if not each.outcome.done()]) and not _failed(runners):
            left = None if deadline is None else deadline - time.monotonic()
            if not concurrent.futures.wait(waiting, left, concurrent.futures.FIRST_COMPLETED).done:
                late = [each.rank for each in runners if not each.outcome.done()]
                raise TimeoutError(f"The peers with ranks {late} did not return within {timeout} s.\n{self.stacks()}")
        if _failed(runners):
            concurrent.futures.wait([each.outcome for each in runners], WITNESS_SECONDS)
            errors = [
                error for each in _failed(runners) if isinstance(error := each.outcome.exception(), PeerFailedError)
            ]
            raise PeerFailedError({rank: text for error in errors for rank, text in error.tracebacks.items()})
        return [None if each.was_killed else each.outcome.result() for each in runners]


def _failed(runners: list[Runner]) -> list[Runner]:
    return [each for each in runners if each.outcome.done() and each.outcome.exception() and not each.was_killed]
