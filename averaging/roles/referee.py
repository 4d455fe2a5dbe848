"""The organiser's server watches each new recipe, and takes the run back to the last good one if it fails."""

import asyncio
import collections
import contextlib
import logging
import time

import msgspec
from msgspec.structs import replace

from averaging.protocol.wire.desk_messages import Tried
from averaging.protocol.wire.messages import Notice
from averaging.protocol.wire.report_messages import Incident
from averaging.recipes import releases
from averaging.recipes.releases import Release
from averaging.recipes.store import Store
from averaging.recipes.trial import Trial
from averaging.services import Service
from averaging.timeouts import TRIAL_POLL_SECONDS
from peers import files
from peers.admission.invitations import Certificate, Decree, Organiser
from peers.limits import MAX_TURNED_AWAY
from peers.mesh.roster import Roster
from peers.roles import Departure
from peers.text import printable

logger = logging.getLogger(__name__)

FILE_NAME = "worked1"  # with the format's version


class Referee(Service):
    hears = Notice

    def __init__(self, roster: Roster, organiser: Organiser, run: str, store: Store) -> None:
        super().__init__(roster)
        self._organiser = organiser
        self._run = run
        self._store = store
        self._release: Release | None = None
        self._trial = Trial()
        self._machines: dict[str, bytes] = {}  # of the peers that have entered the run with a recipe
        self._faults: collections.OrderedDict[tuple[str, int], tuple[str, float]] = collections.OrderedDict()
        self._worked: list[Release] = []  # the latest last. Once one has passed its trial, it is the only one.
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._worked = msgspec.msgpack.decode((store.folder / FILE_NAME).read_bytes(), type=list[Release])

    @property
    def fallback(self) -> Release | None:
        current = self._release
        earlier = [each for each in self._worked if current and each.digest != current.digest]
        return earlier[-1] if earlier and current and not current.restores else None

    @property
    def needed(self) -> set[bytes]:
        """The digests of the recipes that may still be asked for."""
        return {each.digest for each in [*self._worked, self._release] if each}

    def incidents(self) -> tuple[Incident, ...]:
        now = time.monotonic()
        return tuple(Incident(name, why, now - when, recipe) for (name, recipe), (why, when) in self._faults.items())

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TRIAL_POLL_SECONDS)
            self._judge()

    def on_decree(self, decree: Decree) -> None:
        if release := releases.release_in({decree.subject: decree}):
            self._release, self._trial = release, Trial(self._machines.values())

    def on_tried(self, certificate: Certificate, message: Tried) -> None:
        if certificate.seats or not (self._release and self._release.number == message.recipe):
            return
        self._trial.on_tried(certificate.holder, time.monotonic(), has_failed=bool(message.fault))
        if message.fault:
            self._faults.pop((certificate.name, message.recipe), None)
            self._faults[certificate.name, message.recipe] = message.fault, time.monotonic()
            if len(self._faults) > MAX_TURNED_AWAY:
                self._faults.popitem(last=False)
            self._judge()

    def on_message(self, peer: str, message: Notice, data: memoryview) -> None:
        status, release = message.status, self._release
        certificate = self.roster.certificate_of(peer)
        if not (release and certificate and status.is_from_recipe) or status.is_loading:
            return
        self._machines[peer] = certificate.holder
        if status.has_contributed and status.recipe == release.number:
            self._trial.on_worked(certificate.holder, time.monotonic())
            self._note_worked([*[each for each in self._worked if each.digest != release.digest][-1:], release])

    def on_peer_down(self, peer: str, reason: str, departure: Departure) -> None:
        self._machines.pop(peer, None)

    def _judge(self) -> None:
        now = time.monotonic()
        if (release := self._release) is None:
            return
        if (fallback := self.fallback) and self._trial.has_failed(now, self._machines.values()):
            causes = [why for (_, recipe), (why, _) in self._faults.items() if recipe == release.number] or [""]
            logger.warning("Recipe %d has failed, and is backed out: %s", release.number, printable(causes[-1]))
            self._note_worked([fallback])
            restored = replace(fallback, restores=fallback.restores or fallback.number)
            self.roster.proclaim([releases.next_decree(self._organiser, self._run, self.roster.decrees, restored)])
        elif self._trial.has_passed(now):
            self._note_worked([release])

    def _note_worked(self, worked: list[Release]) -> None:
        if worked != self._worked:
            self._worked = worked
            try:
                files.write(self._store.folder / FILE_NAME, msgspec.msgpack.encode(worked))
            except OSError as error:
                logger.warning(
                    "Which recipes have worked cannot be noted in %s: %s", self._store.folder, error.strerror
                )
