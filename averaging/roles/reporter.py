"""Answers the observers' questions."""

from collections.abc import Callable

from msgspec.structs import replace

from averaging.limits import MAX_NAMED_RELAYED, MAX_NOTE_REASON
from averaging.protocol.wire.report_messages import AskReport, Links, Report
from averaging.services import Service
from peers.mesh.roster import Roster
from peers.roles import Role
from peers.transport.link import RELAY


class Reporter(Service):
    hears = AskReport

    def __init__(self, roster: Roster, report: Callable[[], Report]) -> None:
        super().__init__(roster)
        self._report = report
        self._has_parted = False

    def on_message(self, peer: str, message: AskReport, data: memoryview) -> None:
        links = self.roster.links_to_members()
        relayed = [each for each, link in links.items() if link.route == RELAY]
        counts = Links(len(links) - len(relayed), len(relayed), tuple(relayed[:MAX_NAMED_RELAYED]))
        report = replace(self._report(), links=counts)
        if report.run and not message.wants_credit:
            report = replace(report, run=replace(report.run, credit={}))
        self.send(peer, report)

    def on_leaving(self, failure: str) -> None:
        """Observers would otherwise miss all that has happened since they last asked."""
        if not self._has_parted:
            self._has_parted = True
            for peer in self.roster.peers(Role.OBSERVER):
                self.send(peer, replace(self._report(), parting=failure[:MAX_NOTE_REASON]))
