"""A short visit to the organiser's server: for a seat or the recipe, or to hand it the next one."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

import msgspec
from msgspec.structs import replace

from averaging.limits import MAX_NOTE_REASON, RECIPE_PIECE_BYTES
from averaging.protocol.wire import desk_messages as messages
from averaging.recipes import releases
from averaging.recipes.archive import digest_of
from averaging.recipes.releases import Release
from averaging.services import Service, Switchboard
from averaging.timeouts import DESK_SECONDS, WAKE_SECONDS
from peers import loop
from peers.admission.access import RunKey
from peers.admission.invitations import Certificate, Invitation, Organiser, public_key_of
from peers.mesh.connector import Terms
from peers.mesh.roster import Roster
from peers.node import Node, running_host
from peers.roles import Departure, Profile, Role
from peers.text import printable
from peers.timeouts import STOP_SECONDS
from peers.transport.cap import Cap

NO_DESK = "no node that has the organiser's key, and --assist or --keep for this run, answers"


class AwayError(ValueError):
    """The server does not answer now, and may later."""


class RefusedError(ValueError):
    pass


class Caller(Service):
    """Its public methods block, run off the event loop, and raise one of those two errors."""

    hears = messages.DeskAnswer

    def __init__(self, roster: Roster, invitation: Invitation, is_unwanted: Callable[[], bool]) -> None:
        super().__init__(roster)
        self._invitation = invitation
        self._is_unwanted = is_unwanted
        self._awaited: dict[str, asyncio.Future[messages.DeskAnswer | None]] = {}

    @property
    def release(self) -> Release | None:
        return releases.release_in(self.roster.decrees)

    def desks(self) -> list[str]:
        """All callers put them in one order, so that one server gives out the seats while it answers."""
        helpers = [*self.roster.peers(Role.ASSISTANT), *self.roster.peers(Role.KEEPER)]
        if found := sorted(filter(self.roster.is_organisers, helpers)):
            return found
        if reason := self.roster.exclusion or self.roster.objection_to(self._invitation.certificate):
            raise RefusedError(reason)
        if reason := self.roster.refusal():
            raise RefusedError(f"the server does not know this organiser: {reason}")
        if versions := self.roster.problems.other_versions():
            raise RefusedError(f"the server cannot be used, because {versions[0]}")
        raise AwayError(NO_DESK)

    def take_seat(self, private_key: bytes, name: str) -> Invitation:
        """Return an invitation for that key, in exchange for our link."""
        holder = public_key_of(private_key)
        answer = self._ask(self.desks()[0], messages.AskSeat(holder, name))
        with contextlib.suppress(msgspec.DecodeError):
            certificate = msgspec.msgpack.decode(answer.data, type=Certificate)
            if certificate.holder == holder and self._invitation.vouches_for(certificate):
                return replace(self._invitation, certificate=certificate, private_key=private_key)
        raise RefusedError("the server's answer is not signed by the organiser")

    def fetch(self, release: Release) -> bytes:
        """Return the very bytes that the organiser has signed."""
        problem = ""
        for desk in self.desks():
            offsets = range(0, release.size, RECIPE_PIECE_BYTES)
            try:
                packed = b"".join(self._ask(desk, messages.AskRecipe(release.digest, each)).data for each in offsets)
            except ValueError as error:
                problem = str(error)
                continue
            if digest_of(packed) == release.digest:
                return packed
            problem = "the server's copy of the recipe is not what the organiser signed. They must publish it again"
        raise AwayError(problem)

    def publish(self, organiser: Organiser, packed: bytes) -> tuple[Release, bool]:
        """Return the run's release, and whether it is new."""
        offered = Release(0, digest_of(packed), len(packed))
        for desk in self.desks():
            for offset in range(0, len(packed), RECIPE_PIECE_BYTES):
                piece = packed[offset : offset + RECIPE_PIECE_BYTES]
                self._ask(desk, messages.PutRecipe(offered.digest, offered.size, offset, piece))
        if (last := self.release) and last.digest == offered.digest:
            return last, False
        decree = releases.next_decree(organiser, self._invitation.run, self.roster.decrees, offered)
        loop.event_loop().call_soon_threadsafe(self.roster.proclaim, [decree])
        self.catch_up()
        assert self.release is not None
        return self.release, True

    def catch_up(self) -> None:
        """A link keeps its order, so after an answer each end has the other's decrees."""
        for desk in self.desks():
            self._ask(desk, messages.Tried(0))

    def tell_of_try(self, recipe: int, fault: str = "") -> bool:
        """Return whether the run's recipe may still be backed out."""
        return self._ask(self.desks()[0], messages.Tried(recipe, fault[:MAX_NOTE_REASON])).is_on_trial

    def _ask(self, desk: str, request: messages.DeskRequest) -> messages.DeskAnswer:
        answer = loop.run(self._answer_to(desk, request))
        if answer is None:
            raise AwayError("the server has stopped answering")
        if answer.refusal:
            raise RefusedError(printable(answer.refusal))
        return answer

    async def _answer_to(self, desk: str, request: messages.DeskRequest) -> messages.DeskAnswer | None:
        if desk not in self.roster.links or self._is_unwanted():
            return None
        answer = self._awaited[desk] = asyncio.Future()
        self.send(desk, request, bulk_tag=self)
        deadline = time.monotonic() + DESK_SECONDS
        while not (answer.done() or self._is_unwanted()) and time.monotonic() < deadline:
            await asyncio.wait([answer], timeout=WAKE_SECONDS)
        return answer.result() if answer.done() else None

    def on_message(self, peer: str, message: messages.DeskAnswer, data: memoryview) -> None:
        if peer in self._awaited:
            self._awaited.pop(peer).set_result(message)

    def on_peer_down(self, peer: str, reason: str, departure: Departure) -> None:
        if peer in self._awaited:
            self._awaited.pop(peer).set_result(None)


@contextlib.contextmanager
def calling(
    node: Node, run: str, key: RunKey, cap: Cap | None = None, is_unwanted: Callable[[], bool] = bool
) -> Iterator[Caller]:
    """Yield one that has heard the organiser's latest decrees."""

    async def enter() -> tuple[Caller, Switchboard]:
        assert key.invitation is not None
        roster = running_host(node).roster(Terms(run, Profile(Role.OBSERVER, listens=False, is_caller=True), key, cap))
        caller = Caller(roster, key.invitation, is_unwanted)
        await (switchboard := Switchboard(roster, [caller])).open()
        if not (roster.links or roster.exclusion or roster.refusal()):
            await roster.refresh()  # a blocked port for tensors takes a while to give up on
        return caller, switchboard

    caller, switchboard = loop.run(enter())
    try:
        caller.catch_up()
        yield caller
    finally:
        loop.run(switchboard.close(), STOP_SECONDS)
