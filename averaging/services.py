"""A role is a list of services on one roster. Each service handles some kinds of message, and may follow the links."""

import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from averaging.protocol.wire import encoding
from averaging.protocol.wire.messages import Message
from peers.admission.invitations import Decree
from peers.errors import LinkError, NodeError, ShutDownError
from peers.mesh.roster import Roster
from peers.roles import Departure
from peers.text import printable
from peers.transport.link import Link
from peers.transport.packets import Buffer


class Service:
    """Every method runs on the event loop. `RosterListener` says what the events mean."""

    hears: ClassVar[type | types.UnionType | tuple[()]] = ()
    hears_applicants: ClassVar[bool] = False  # which have shown only a link

    def __init__(self, roster: Roster) -> None:
        self.roster = roster

    def send(self, peer: str, message: Message, data: Sequence[Buffer] = (), bulk_tag: object = None) -> None:
        self.roster.send(peer, [encoding.encode(message), *data], bulk_tag)

    def on_message(self, peer: str, message: Any, data: memoryview) -> None: ...

    def on_peer_up(self, peer: str) -> None: ...

    def on_peer_down(self, peer: str, reason: str, departure: Departure) -> None: ...

    def on_peer_gone(self, peer: str, is_certain: bool) -> None: ...

    def on_rerouted(self, peer: str) -> None: ...

    def on_pair_down(self, peer: str, is_gone: bool) -> None: ...

    def on_link_up(self, link: Link) -> None: ...

    def on_link_down(self, link: Link, reason: str) -> None: ...

    def on_decree(self, decree: Decree) -> None: ...

    def on_leaving(self, failure: str) -> None:
        """This peer is about to leave the run. `failure` is empty if that is by choice."""

    async def close(self) -> None: ...


class Switchboard:
    """The `RosterListener` of every role. It hands each event to the services, in their order."""

    def __init__(
        self,
        roster: Roster,
        services: Iterable[Service],
        neighbourhood: Callable[[set[str]], Callable[[str], bool]] = lambda others: lambda peer: True,
        on_failure: Callable[[NodeError], None] = lambda error: None,
    ) -> None:
        self.roster = roster
        self.services = list(services)
        self.neighbourhood = neighbourhood
        self._on_failure = on_failure
        self.on_peer_up = self._to_all("on_peer_up")
        self.on_peer_down = self._to_all("on_peer_down")
        self.on_peer_gone = self._to_all("on_peer_gone")
        self.on_rerouted = self._to_all("on_rerouted")
        self.on_pair_down = self._to_all("on_pair_down")
        self.on_link_up = self._to_all("on_link_up")
        self.on_link_down = self._to_all("on_link_down")
        self.on_decree = self._to_all("on_decree")

    async def open(self) -> None:
        await self.roster.open(self)

    async def close(self) -> None:
        self._to_all("on_leaving")("")
        await self.roster.close()
        for service in self.services:
            await service.close()

    def on_message(self, peer: str, message: memoryview) -> None:
        try:
            decoded, data = encoding.decode(message)
        except encoding.MalformedError as error:
            raise LinkError(f"it sent a malformed message: {printable(error)}") from error
        for service in self.services:
            if isinstance(decoded, service.hears) and (service.hears_applicants or not self.roster.is_applicant(peer)):
                service.on_message(peer, decoded, data)

    def on_node_failure(self, error: NodeError) -> None:
        self._to_all("on_leaving")("" if isinstance(error, ShutDownError) else str(error))
        self._on_failure(error)

    def _to_all(self, event: str) -> Callable[..., None]:
        services = self.services

        def tell(*arguments: object) -> None:
            for service in services:
                getattr(service, event)(*arguments)

        return tell
