"""What faults are done to: a node in this process, or a peer's process."""

import abc
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

from averaging.testing.conditions import Conditions
from peers import Node, loop
from peers.node import running_host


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
    """Its threads go on running, so these faults only make it look dead or frozen to the others."""

    def __init__(self, node: Node, on_stalled: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._node = node
        self.was_killed = False
        self._conditions = running_host(node).site.tap = Conditions(on_stalled or self._on_stalled)

    @property
    def name(self) -> str | None:
        return str(self._node.peer_id) if self._node.is_alive() else None

    def command(self, method: str, *arguments: Any) -> None:
        async def call() -> None:
            getattr(self._conditions, method)(*arguments)

        loop.run(call())

    def kill(self) -> None:
        self.was_killed = True
        self.command("die")
        self._call_off()
        self._node.shutdown()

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
