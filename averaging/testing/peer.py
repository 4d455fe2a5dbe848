"""What a function that runs in a local swarm is given."""

import queue
from collections.abc import Callable
from typing import Any

from peers import Node

Tell = Callable[[str, Any], None]


class Peer:
    """One member of a `LocalSwarm`.

    :ivar rank: its number, from 0.
    :ivar size: how many peers `LocalSwarm.run` starts.
    :ivar node: its running node, to pass as `dht=`.
    """

    def __init__(self, rank: int, size: int, node: Node, tell: Tell, released: queue.SimpleQueue[bool]) -> None:
        self.rank, self.size, self.node = rank, size, node
        self._tell, self._released = tell, released

    def report(self, value: object) -> None:
        """Hand a value to the swarm's owner while the function goes on."""
        self._tell("report", value)

    def barrier(self) -> None:
        """Wait until every peer of this `LocalSwarm.run` has called it too."""
        self._tell("barrier", None)
        if not self._released.get():
            raise RuntimeError("The barrier broke, because another peer failed or time ran out")
