"""Where a test harness gets between a node and its network. This one lets everything through."""

from collections.abc import Callable, Sequence

from peers.errors import LinkError
from peers.transport.link import Transport
from peers.transport.packets import Buffer


class Tap:
    """Its methods run on the event loop, unless they say otherwise."""

    def admits(self, peer: str) -> bool:
        return True

    def check(self, peer: str) -> None:
        if not self.admits(peer):
            raise LinkError("the network is partitioned")

    def wrap(self, peer: str, transport: Transport) -> Transport:
        return transport

    def forge(self, mean: memoryview) -> memoryview | None:
        """Return what a dishonest reducer would make of this mean. It runs on the worker thread."""
        return None

    def on_message(self, parts: Sequence[Buffer], send: Callable[[], None]) -> None:
        """A member wants to send a message."""
        send()
