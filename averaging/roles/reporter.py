"""Answers the observers' questions, and holds what followers have measured until those ask."""

import collections
from collections.abc import Callable

from msgspec.structs import replace

from averaging.limits import MAX_BRIEF_NOTES, MAX_INCIDENTS, MAX_NAMED_RELAYED, MAX_NOTE_REASON, MAX_READINGS
from averaging.protocol.wire.report_messages import AskReport, Incident, Links, Reading, Report
from averaging.services import Service
from peers.mesh.roster import Roster
from peers.roles import Role
from peers.transport.link import RELAY


class Reporter(Service):
    """:param crash: gives the error that ends this peer's script, if any."""

    hears = AskReport | Reading
    hears_applicants = True

    def __init__(self, roster: Roster, report: Callable[[], Report], crash: Callable[[], str] = str) -> None:
        super().__init__(roster)
        self._report = report
        self._crash = crash
        self._has_parted = False
        self._own_readings: collections.deque[Reading] = collections.deque(maxlen=MAX_READINGS)
        self._volunteers_readings: collections.deque[Reading] = collections.deque(maxlen=MAX_READINGS)

    def on_message(self, peer: str, message: AskReport | Reading, data: memoryview) -> None:
        if isinstance(message, AskReport):
            self.send(peer, self._answer(message))
        elif peer in self.roster.links and not self.roster.is_applicant(peer):
            name = certificate.name if (certificate := self.roster.certificate_of(peer)) else ""
            (self._volunteers_readings if name else self._own_readings).append(replace(message, name=name))

    def _answer(self, question: AskReport) -> Report:
        links = self.roster.links_to_members()
        relayed = [each for each, link in links.items() if link.route == RELAY]
        refusals = self.roster.turned_away.ages().items()
        report = self._report()
        incidents = *report.incidents, *(Incident(name, why[:MAX_NOTE_REASON], age) for (name, why), age in refusals)
        report = replace(
            report,
            links=Links(len(links) - len(relayed), len(relayed), tuple(relayed[:MAX_NAMED_RELAYED])),
            incidents=incidents[:MAX_INCIDENTS],
            readings=(*self._own_readings, *self._volunteers_readings),
        )
        if question.is_brief:
            rounds, failures = ([each for each in report.notes if bool(each.failure) == kind] for kind in (False, True))
            report = replace(report, notes=(*rounds[-MAX_BRIEF_NOTES:], *failures[-MAX_BRIEF_NOTES:]), gone=())
        if not question.wants_lists:
            report = replace(report, members=(), run=report.run and replace(report.run, credit={}, clipped={}))
        return report

    def on_leaving(self, failure: str) -> None:
        """Observers would otherwise miss all that has happened since they last asked."""
        if not self._has_parted:
            self._has_parted = True
            crash = "" if failure else self._crash().encode(errors="replace").decode()
            for peer in self.roster.peers(Role.OBSERVER):
                parting = (failure or crash)[:MAX_NOTE_REASON]
                self.send(peer, replace(self._report(), parting=parting, has_crashed=bool(crash)))
