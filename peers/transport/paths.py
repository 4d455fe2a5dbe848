"""A path carries frames to one peer, in order. A link may have several: sockets, or a tunnel through a relay."""

from typing import NamedTuple, Protocol

from peers.transport.packets import Buffer


class Flow(NamedTuple):
    """What TCP knows of one connection's sending side."""

    round_trip: float
    least_round_trip: float
    is_full: bool  # its congestion window holds data back
    has_lost: bool


class PathListener(Protocol):
    def on_frame(self, path: "Path", frame: memoryview) -> None: ...

    def on_ready(self) -> None: ...

    def on_closed(self, path: "Path") -> None: ...


class Path:
    """Every method runs on the event loop, and none calls the listener before it returns."""

    is_ready = True  # another frame would leave soon
    is_stripe = False  # so it should take little at a time

    def start(self, listener: PathListener) -> None:
        self.listener = listener

    def send(self, header: bytes, body: Buffer) -> None:
        raise NotImplementedError

    def flow(self) -> Flow | None:
        return None

    def close(self) -> None: ...
