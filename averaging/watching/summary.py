"""One run's reports, put together. These records are also the JSON that the command and the dashboard give out."""

import statistics
from collections.abc import Collection, Mapping

import msgspec

from averaging.protocol.messages import AveragingMode
from averaging.protocol.report_messages import Note, Report
from peers.text import printable

MAX_FAILURES = 10
ROLES = {AveragingMode.NODE: "trainer", AveragingMode.CLIENT: "client", AveragingMode.AUX: "auxiliary"}


class Round(msgspec.Struct):
    id: str
    seconds_ago: float
    seconds: float
    members: int
    loss: float | None
    failure: str | None


class KeptCopy(msgspec.Struct):
    step: int | None  # None while there is none
    seconds_ago: float | None
    problem: str | None


class PeerStatus(msgspec.Struct):
    id: str
    role: str
    step: int | None = None
    lag: int | None = None  # steps behind the most advanced peer
    samples_per_second: float | None = None
    bytes_per_second: float | None = None
    last_round: Round | None = None
    rounds: int = 0
    failures: int = 0


class RunStatus(msgspec.Struct):
    name: str
    peers: list[PeerStatus]
    step: int | None
    loss: float | None
    samples_per_second: float | None
    rounds: list[Round]  # the latest first
    failures: list[Round]
    obstacle: str | None  # why no peer can be seen
    newest_copy: KeptCopy | None = None  # None if the run has no keeper


def summarise(name: str, reports: Mapping[str, Report | None], assistants: Collection[str], obstacle: str) -> RunStatus:
    given = [report for report in reports.values() if report]
    step = max((report.step for report in given if report.step is not None), default=None)
    peers = [_peer(peer, reports[peer], peer in assistants, step) for peer in sorted(reports)]
    notes = {note.id: note for report in given for note in report.notes}
    history = sorted(map(_round, notes.values()), key=lambda each: each.seconds_ago)
    latest = sorted((each.last_round for each in peers if each.last_round), key=lambda each: each.seconds_ago)
    # Groups differ, and one peer may lie, so the loss is the median of the fresher half.
    losses = [each.loss for each in latest[: (len(latest) + 1) // 2] if each.loss is not None]
    rates = [each.samples_per_second for each in peers if each.samples_per_second is not None]
    copies = [report.copy for report in given if report.copy]
    newest = max(copies, key=lambda copy: -1 if copy.step is None else copy.step, default=None)
    return RunStatus(
        name,
        peers,
        step,
        statistics.median(losses) if losses else None,
        sum(rates) if rates else None,
        [each for each in history if not each.failure],
        [each for each in history if each.failure][:MAX_FAILURES],
        obstacle or None,
        KeptCopy(newest.step, newest.age, printable(newest.problem) or None) if newest else None,
    )


def _peer(peer: str, report: Report | None, is_assistant: bool, latest_step: int | None) -> PeerStatus:
    if report is None:
        return PeerStatus(peer, "silent")
    last = min((note for note in report.notes if not note.failure), key=lambda note: note.age, default=None)
    return PeerStatus(
        peer,
        "assistant" if is_assistant else "keeper" if report.copy else ROLES[report.mode],
        report.step,
        None if report.step is None or latest_step is None else latest_step - report.step,
        report.samples_per_second,
        report.bandwidth,
        _round(last) if last else None,
        report.rounds,
        report.failures,
    )


def _round(note: Note) -> Round:
    return Round(note.id.hex(), note.age, note.seconds, note.members, note.loss, printable(note.failure) or None)
