"""Starts peers on loopback, and leaves nothing running."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, Self

from averaging.averager import arguments
from averaging.testing.runners import Job, PeerFailedError, PeerProcess, PeerThread, Runner
from peers import Node

GRACE_SECONDS = 2.0  # after one peer fails, for the others to say what they saw


class LocalSwarm:
    """A bootstrap node and peers that join it.

    :param peers: how many peers `run` starts, and how many `nodes` there are.
    :param processes: give each peer of `run` a process. Otherwise it gets a thread and one of `nodes`.
    :param node_options: arguments for every `peers.Node`.
    :ivar bootstrap: the node that all the others join.
    :ivar initial_peers: its addresses.
    """

    def __init__(self, peers: int = 4, *, processes: bool = False, **node_options: Any) -> None:
        self.size, self._processes = arguments.count(peers, "peers", least=0), processes
        self.bootstrap = Node()
        self.initial_peers = [str(address) for address in self.bootstrap.get_visible_maddrs()]
        self._node_options = {"initial_peers": self.initial_peers, **node_options}
        self._nodes: list[Node] = []
        self._started: list[Node] = [self.bootstrap]
        self._children: list[PeerProcess] = []
        self._added = 0

    @property
    def nodes(self) -> list[Node]:
        """One node in this process for each peer. They start on first use."""
        while len(self._nodes) < self.size:
            self._nodes.append(self.add_node())
        return list(self._nodes)

    def add_node(self, **node_options: Any) -> Node:
        """Start one more node in this process."""
        self._started.append(node := Node(**{**self._node_options, **node_options}))
        return node

    def add_peer(self, function: Callable[..., Any], *args: Any, **node_options: Any) -> PeerProcess:
        """Start `function(peer, *args)` in a process of its own, and return at once."""
        job, self._added = Job(function, args, self.size, threading.Barrier(1)), self._added + 1
        return self._spawn(self.size + self._added - 1, job, node_options)

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        timeout: float | None = 120.0,
        on_report: Callable[[int, Any], None] | None = None,
    ) -> list[Any]:
        """Call `function(peer, *args)` on every peer at once, and return the results by rank.

        :param on_report: called from other threads with the rank and the value of each `Peer.report`.
        :raises PeerFailedError: with the traceback of every peer that raised or died.
        :raises TimeoutError: if a peer has not returned in time.
        """
        job = Job(function, args, self.size, threading.Barrier(max(1, self.size)), on_report)
        runners: list[Runner] = []
        try:
            for rank in range(self.size):
                runners.append(
                    self._spawn(rank, job, {}) if self._processes else PeerThread(rank, job, self.nodes[rank])
                )
            return _results(runners, timeout)
        finally:
            job.barrier.abort()
            for runner in runners:
                if isinstance(runner, PeerProcess):
                    runner.close()

    def shutdown(self) -> None:
        """End every process and node that this swarm started. A second call does nothing."""
        while self._children:
            self._children.pop().close()
        while self._started:
            self._started.pop().shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _spawn(self, rank: int, job: Job, node_options: dict[str, Any]) -> PeerProcess:
        self._children.append(child := PeerProcess(rank, job, {**self._node_options, **node_options}))
        return child


def _results(runners: list[Runner], timeout: float | None) -> list[Any]:
    outcomes = [runner.outcome for runner in runners]
    finished, _ = concurrent.futures.wait(outcomes, timeout, concurrent.futures.FIRST_EXCEPTION)
    if any(outcome.exception() for outcome in finished):
        finished, _ = concurrent.futures.wait(outcomes, GRACE_SECONDS)
        errors = [outcome.exception() for outcome in outcomes if outcome in finished]
        failures = [error.tracebacks for error in errors if isinstance(error, PeerFailedError)]
        raise PeerFailedError({rank: text for failure in failures for rank, text in failure.items()})
    if late := [runner.rank for runner in runners if runner.outcome not in finished]:
        raise TimeoutError(f"The peers with ranks {late} did not return within {timeout} s")
    return [outcome.result() for outcome in outcomes]
