"""A place in one run for asking questions."""

import asyncio
import contextlib
import heapq
from collections.abc import Callable
from typing import NamedTuple

from averaging.limits import CREDIT_REPORTERS, MANY_WATCHED, MAX_LINKED_PEERS, MAX_WATCHED
from averaging.protocol.wire.report_messages import AskReport, Report
from averaging.roles.registrar import Registrar
from averaging.services import Service, Switchboard
from averaging.timeouts import REPORT_SECONDS
from peers.admission.access import RunKey
from peers.admission.register import Register
from peers.host import Host
from peers.mesh.connector import Terms
from peers.roles import Departure, Profile, Role
from peers.transport.cap import Cap


class Exit(NamedTuple):
    reason: str  # that the link closed
    last_report: Report | None


class Observer(Service):
    hears = Report

    def __init__(
        self, host: Host, run: str, key: RunKey | None, *, punches: bool = False, cap: Cap | None = None
    ) -> None:
        super().__init__(host.roster(Terms(run, Profile(Role.OBSERVER, listens=False, punches=punches), key, cap)))
        self.switchboard = Switchboard(self.roster, [self], _some_of)
        self.invitation = key.invitation if key else None
        self.register: Register | None = None  # which only the organiser has
        if self.invitation and not self.invitation.certificate.name:
            self.register = Register(self.invitation)
            self.switchboard.services.append(Registrar(self.roster, self.register))
        self.exits: dict[str, Exit] = {}  # since the caller last took them
        self._known: dict[str, Report | None] = {}  # each watched peer's latest
        self._reports: dict[str, Report | None] = {}
        self._silent: set[str] = set()
        self._all_in = asyncio.Event()

    @classmethod
    async def opened(
        cls, host: Host, run: str, key: RunKey | None, *, punches: bool = False, cap: Cap | None = None
    ) -> "Observer":
        observer = cls(host, run, key, punches=punches, cap=cap)
        await observer.switchboard.open()
        return observer

    @property
    def watched(self) -> list[str]:
        return [peer for role in (Role.MEMBER, Role.ASSISTANT, Role.KEEPER) for peer in self.roster.peers(role)]

    @property
    def helpers(self) -> list[str]:
        return [*self.roster.peers(Role.ASSISTANT), *self.roster.peers(Role.KEEPER)]

    @property
    def obstacle(self) -> str:
        """Why this observer sees nobody, where that is known."""
        problems = self.roster.problems
        if self.roster.exclusion:
            return self.roster.exclusion
        return "" if self.watched else next(iter([*problems.locked.values(), *problems.other_versions()]), "")

    async def poll(self) -> dict[str, Report | None]:
        """Return each peer's report, or None for a peer that did not answer in time."""
        self._reports = dict.fromkeys(self.watched)
        self._all_in.clear()
        askers = {*heapq.nlargest(CREDIT_REPORTERS, self._reports, key=self._progress_of), *self.helpers}
        for peer in self._reports:
            self.send(peer, AskReport(peer in askers, peer not in askers and len(self._reports) > MANY_WATCHED))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(REPORT_SECONDS if self._reports else 0):
                await self._all_in.wait()
        # Those that have just gone look as they did, until their exits are taken.
        just_gone = {peer: None if peer in self._silent else each.last_report for peer, each in self.exits.items()}
        reports = just_gone | self._reports
        self._silent = {peer for peer, report in reports.items() if report is None}
        return reports

    def take_exits(self) -> dict[str, Exit]:
        exits, self.exits = self.exits, {}
        return exits

    def on_peer_up(self, peer: str) -> None:
        if self.roster.profile_of(peer).role is not Role.OBSERVER:
            self._known[peer] = self.exits.pop(peer).last_report if peer in self.exits else None

    def on_peer_down(self, peer: str, reason: str, departure: Departure) -> None:
        if peer in self._known and len(self.exits) < MAX_LINKED_PEERS:
            self.exits[peer] = Exit(reason, self._known.pop(peer))
        self._known.pop(peer, None)
        self._reports.pop(peer, None)
        self._check_all_in()

    def on_rerouted(self, peer: str) -> None:
        if peer in self._reports and not self._reports[peer]:
            self.send(peer, AskReport(wants_lists=True))

    def _progress_of(self, peer: str) -> float:
        report = self._known.get(peer)
        return report.run.position.samples if report and report.run and not report.copy else -1.0

    def _check_all_in(self) -> None:
        if all(self._reports.values()):
            self._all_in.set()

    def on_message(self, peer: str, message: Report, data: memoryview) -> None:
        if peer in self._known:
            self._known[peer] = message
            if peer in self._reports:
                self._reports[peer] = message
            self._check_all_in()


def _some_of(others: set[str]) -> Callable[[str], bool]:
    chosen = set(heapq.nsmallest(MAX_WATCHED, others))
    return lambda peer: len(others) < MAX_WATCHED or peer in chosen
