"""Where the organiser's server gives out seats and the recipe, and takes the next one."""

import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import msgspec

from averaging import arguments
from averaging.limits import MAX_REASON, RECIPE_PIECE_BYTES
from averaging.protocol.run.credit import ANONYMOUS, OTHERS
from averaging.protocol.wire import desk_messages as messages
from averaging.recipes.archive import digest_of
from averaging.recipes.store import Store
from averaging.roles.referee import Referee
from averaging.roles.registrar import Registrar
from averaging.services import Service
from peers import files
from peers.admission.invitations import Certificate, Organiser
from peers.admission.register import Register
from peers.admission.seats import seat_for
from peers.mesh.roster import Roster
from peers.roles import Departure

logger = logging.getLogger(__name__)

RESERVED_NAMES = (ANONYMOUS, OTHERS, "server", "organiser", "organizer")


class Desk(Service):
    """:param credited: gives the names that have trained in the run, which no new seat takes."""

    hears = messages.DeskRequest
    hears_applicants = True

    def __init__(
        self,
        roster: Roster,
        organiser: Organiser,
        run: str,
        folders: Sequence[Path],
        credited: Callable[[], Collection[str]],
    ) -> None:
        super().__init__(roster)
        invitation = organiser.invite(run)
        self._organiser = organiser
        self._credited = credited
        self._store = Store(files.state_folders(Path("recipes", invitation.folder_name), folders)[-1])
        self._register = Register(invitation, folders)
        self._uploads: dict[str, bytearray] = {}
        self.registrar = Registrar(roster, self._register)
        self.referee = Referee(roster, organiser, run, self._store)

    def on_message(self, peer: str, message: messages.DeskRequest, data: memoryview) -> None:
        certificate, link = self.roster.certificate_of(peer), self.roster.links.get(peer)
        if not (certificate and link) or link.bulk_backlog > RECIPE_PIECE_BYTES:  # it has not waited for its answer
            return
        try:
            answer = messages.DeskAnswer(self._serve(peer, certificate, message), "", bool(self.referee.fallback))
        except ValueError as error:
            answer = messages.DeskAnswer(refusal=str(error)[:MAX_REASON])
        except OSError as error:
            logger.warning("The server cannot use %s: %s", error.filename, error.strerror)
            answer = messages.DeskAnswer(refusal=f"the server cannot use its disk: {error.strerror}")
        self.send(peer, answer, bulk_tag=self)

    def on_peer_down(self, peer: str, reason: str, departure: Departure) -> None:
        self._uploads.pop(peer, None)

    def _serve(self, peer: str, certificate: Certificate, message: messages.DeskRequest) -> bytes:
        match message:
            case messages.AskSeat(holder, name) if certificate.seats:
                return msgspec.msgpack.encode(self._seat(certificate, holder, name))
            case messages.AskRecipe(digest, offset):
                try:
                    return self._store.piece(digest, offset)
                except FileNotFoundError:
                    raise ValueError(
                        "the server has lost that recipe, so the organiser must publish it again"
                    ) from None
            case messages.PutRecipe() if self.roster.is_organisers(peer):
                self._take(peer, message)
            case messages.Tried():
                self.referee.on_tried(certificate, message)
            case _:
                raise ValueError("its invitation does not allow that")
        return b""

    def _seat(self, link: Certificate, holder: bytes, name: str) -> Certificate:
        name = arguments.peer_name(name, "a name")
        self.registrar.announce(self._register.refresh())
        reserved = [*RESERVED_NAMES, *self._credited()]
        try:
            entry = seat_for(link, holder, name, self._organiser, self._register, self.roster.objection_to, reserved)
            if self._register.add(entry):
                self.registrar.announce([entry])
            elif holder not in self._register.entries:
                raise ValueError("the run has given out as many invitations as it can")
        except ValueError as error:
            self.roster.turned_away.note(name, str(error))
            raise
        return entry.certificate

    def _take(self, peer: str, piece: messages.PutRecipe) -> None:
        upload = self._uploads.pop(peer, bytearray())
        upload[piece.offset :] = piece.data
        if len(upload) < piece.size:
            self._uploads[peer] = upload
        elif digest_of(packed := bytes(upload)) == piece.digest:
            self._store.keep_only(self.referee.needed)
            self._store.add(packed)
        else:
            raise ValueError("the recipe has not arrived whole")
