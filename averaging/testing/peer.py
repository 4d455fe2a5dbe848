"""What a function that runs in a local swarm is given."""

import queue
from collections.abc import Callable
from typing import Any

from peers import Node

Tell = Callable[[str, Any], None]


class Mailbox:
    def __init__(self) -> None:
        self.releases: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.letters: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def put(self, kind: str, value: Any) -> None:
        (self.releases if kind == "release" else self.letters).put(value)


class Peer:
    """One member of a `LocalSwarm`.

    :ivar rank: its number, from 0.
    :ivar size: how many peers `LocalSwarm.run` starts.
    :ivar node: its running node, to pass as `dht=` or `node=`.
    """

    def __init__(self, rank: int, size: int, node: Node, tell: Tell, mailbox: Mailbox) -> None:
        self.rank = rank
        self.size = size
        self.node = node
        self._tell = tell
        self._mailbox = mailbox

    def report(self, value: object) -> None:
        """Hand a value to the swarm's owner while the function goes on."""
        self._tell("report", value)

    def receive(self) -> Any:
        """Wait for the next value that the swarm's owner passes to this peer's `send`."""
        return self._mailbox.letters.get()

    def barrier(self) -> None:
        """Wait until every peer that was started with this one has called it too, returned or been killed."""
        self._tell("barrier", None)
        if not self._mailbox.releases.get():
            raise RuntimeError("The barrier broke, because another peer failed or time ran out")
