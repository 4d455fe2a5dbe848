"""What faults are done to: a node in this process, or a peer's process."""

import abc
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, cast

import torch

from averaging.testing.conditions import Conditions
from averaging.testing.liars import corrupt
from peers import Node, loop
from peers.transport.dhts import OwnNetwork
from peers.transport.network import MakeNetwork, Network, Settings


class FaultTarget(abc.ABC):
    def __init__(self) -> None:
        self._ambush: tuple[Callable[[], None], concurrent.futures.Future[None]] | None = None

    @property
    @abc.abstractmethod
    def name(self) -> str | None:
        """Its peer id, once its node has started."""

    @abc.abstractmethod
    def command(self, method: str, *arguments: Any) -> None:
        """Call a method of its `Conditions`."""

    @abc.abstractmethod
    def kill(self) -> None: ...

    @abc.abstractmethod
    def freeze(self) -> None: ...

    @abc.abstractmethod
    def resume(self) -> None: ...

    def ambush(
        self, phase: str, after: int, fault: Callable[[], None], struck: concurrent.futures.Future[None]
    ) -> None:
        """Stall the peer at that phase, and then call `fault`."""
        self._call_off()
        self._ambush = fault, struck
        self.command("aim", phase, after)

    def _call_off(self) -> None:
        ambush, self._ambush = self._ambush, None
        if ambush:
            ambush[1].cancel()

    def _on_stalled(self) -> None:
        ambush, self._ambush = self._ambush, None
        if ambush:
            threading.Thread(target=_strike, args=ambush, daemon=True).start()


class NodeTarget(FaultTarget):
    """Starts a node. Its threads go on running, so these faults only make it look dead or frozen to the others."""

    def __init__(
        self, on_stalled: Callable[[], None] | None = None, network: MakeNetwork = OwnNetwork, **node_options: Any
    ) -> None:
        def spoilable(settings: Settings) -> Network:
            self.conditions = Conditions(network(settings))
            self.conditions.on_stalled = on_stalled or self._on_stalled
            return cast(Network, self.conditions)

        super().__init__()
        self.was_killed = False
        self.node = Node(network=spoilable, **node_options)

    @property
    def name(self) -> str | None:
        return str(self.node.peer_id) if self.node.is_alive() else None

    def command(self, method: str, *arguments: Any) -> None:
        async def call() -> None:
            getattr(self if method == "lie" else self.conditions, method)(*arguments)

        loop.run(call())

    def lie(self, forge: Callable[[torch.Tensor], object] = torch.Tensor.zero_) -> None:
        """Zeros are finite under every built-in codec, so only an audit can tell. Peers that come later lie too."""
        self.conditions.on_sent = lambda message: corrupt(self.node.host, forge)
        corrupt(self.node.host, forge)

    def kill(self) -> None:
        self.was_killed = True
        self.command("die")
        self._call_off()
        self.node.shutdown()

    def freeze(self) -> None:
        self.command("freeze", True)

    def resume(self) -> None:
        self._call_off()
        self.command("freeze", False)
        self.command("release")


def _strike(fault: Callable[[], None], struck: concurrent.futures.Future[None]) -> None:
    if struck.set_running_or_notify_cancel():
        try:
            fault()
            struck.set_result(None)
        except Exception as error:
            struck.set_exception(error)
