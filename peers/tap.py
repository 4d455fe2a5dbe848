"""Where a test harness gets between a node and its network. This one lets everything through."""

from collections.abc import Callable, Sequence

from peers.errors import LinkError
from peers.link import Transport
from peers.packets import Buffer


class Tap:
    """Every method runs on the event loop."""

    def admits(self, peer: str) -> bool:
        return True

    def check(self, peer: str) -> None:
        if not self.admits(peer):
            raise LinkError("the network is partitioned")

    def wrap(self, peer: str, transport: Transport) -> Transport:
        return transport

    def altered(self, parts: Sequence[Buffer]) -> Sequence[Buffer]:
        return parts

    def on_message(self, parts: Sequence[Buffer], send: Callable[[], None]) -> None:
        """A member wants to send a message."""
        send()
