"""Keeps the registers of the organiser's machines alike, so that any of them can list the invitations."""

from collections.abc import Collection
from typing import Annotated

import msgspec

from averaging.protocol.wire.desk_messages import Registered
from averaging.services import Service
from peers.admission.register import Entry, Register
from peers.errors import LinkError
from peers.limits import MAX_REGISTERED
from peers.mesh.roster import Roster
from peers.roles import Role
from peers.transport.link import Link

_Entries = Annotated[list[Entry], msgspec.Meta(max_length=MAX_REGISTERED)]


class Registrar(Service):
    hears = Registered

    def __init__(self, roster: Roster, register: Register) -> None:
        super().__init__(roster)
        self._register = register

    def on_link_up(self, link: Link) -> None:
        if self._has_register(link):
            self.announce(self._register.refresh())
            self._tell(link.peer, self._register.entries.values())
        elif certificate := self.roster.certificate_of(link.peer):  # which may have been made on another machine
            self.announce(self._register.learn([Entry(certificate)]))

    def on_message(self, peer: str, message: Registered, data: memoryview) -> None:
        if self.roster.is_organisers(peer):
            try:
                self.announce(self._register.learn(msgspec.msgpack.decode(message.entries, type=_Entries)))
            except (msgspec.DecodeError, ValueError) as error:
                raise LinkError("it sent a malformed list of invitations") from error

    def announce(self, entries: Collection[Entry]) -> None:
        for link in filter(self._has_register, self.roster.links.values()) if entries else ():
            self._tell(link.peer, entries)

    def _has_register(self, link: Link) -> bool:
        return self.roster.is_organisers(link.peer) and link.profile.role is not Role.MEMBER

    def _tell(self, peer: str, entries: Collection[Entry]) -> None:
        if entries:
            self.send(peer, Registered(msgspec.msgpack.encode(list(entries))))
