"""One run's reports, put together. These records are also the JSON that the command and the dashboard give out."""

import math
import statistics
from collections.abc import Callable, Collection, Mapping

import msgspec

from averaging.protocol.messages import AveragingMode
from averaging.protocol.report_messages import Note, Report
from peers.text import printable

MAX_FAILURES = 10
MUCH_WAITING = 0.25  # of a peer's time
MUCH_SLOWER = 1.5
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
    waiting: float | None = None  # the share of its time


class Bottleneck(msgspec.Struct):
    peer: str
    cause: str
    remedy: str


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
    bottleneck: Bottleneck | None = None  # a peer that holds the others back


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
        _bottleneck({peer: report for peer, report in reports.items() if report and report.pace}),
    )


def _bottleneck(trainers: Mapping[str, Report]) -> Bottleneck | None:
    if len(trainers) < 2:
        return None

    def usual(figure: Callable[[Report], float | None], but: str) -> float:
        return statistics.median(figure(report) or 0.0 for peer, report in trainers.items() if peer != but)

    slowest = max(trainers, key=lambda peer: trainers[peer].pace or 0.0)
    waiting = usual(lambda report: report.waiting, slowest)
    if waiting < MUCH_WAITING:
        return None
    ratio = (trainers[slowest].pace or 0.0) / usual(lambda report: report.pace, slowest)
    if ratio >= MUCH_SLOWER and (trainers[slowest].waiting or 0.0) < waiting:
        return Bottleneck(
            slowest,
            f"its steps take {ratio:.1f} times as long, and they wait {waiting:.0%} of the time",
            "Free the peers' pace with target_batch_size= or every=timedelta(...), or give it smaller batches.",
        )
    thinnest = min(trainers, key=lambda peer: trainers[peer].bandwidth or math.inf)
    ratio = usual(lambda report: report.bandwidth, thinnest) / (trainers[thinnest].bandwidth or math.inf)
    if ratio >= MUCH_SLOWER:
        return Bottleneck(
            thinnest,
            f"its link is {ratio:.1f} times slower, and they wait {waiting:.0%} of the time",
            "Send fewer bytes, with SparseLoCo or compression=, or hold rounds less often or with delay=.",
        )
    return None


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
        report.waiting,
    )


def _round(note: Note) -> Round:
    return Round(note.id.hex(), note.age, note.seconds, note.members, note.loss, printable(note.failure) or None)
