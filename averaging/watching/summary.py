"""One run's reports, put together."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping

from averaging.limits import MAX_CREDITED
from averaging.protocol.run.credit import ANONYMOUS, MOST_CREDIT
from averaging.protocol.run.orders import Order, latest_of
from averaging.protocol.run.positions import Position, best_of
from averaging.protocol.wire.messages import AveragingMode
from averaging.protocol.wire.report_messages import Copy, Gone, Note, Report
from averaging.roles.observer import Exit
from averaging.timeouts import LATE_COPY_SECONDS
from averaging.watching import oversight
from averaging.watching.oversight import Signed, shown
from averaging.watching.records import (
    Bottleneck,
    Contributor,
    Departed,
    KeptCopy,
    Member,
    PeerStatus,
    Rollback,
    Round,
    RunStatus,
)
from peers.text import printable
from peers.timeouts import SILENCE_SECONDS
from peers.transport.link import LEFT

SERVER = "server"  # what a node that assists or keeps is called
MAX_FAILURES = 10
MUCH_WAITING = 0.25  # of a peer's time
MUCH_SLOWER = 1.5
ROLES = {AveragingMode.NODE: "trainer", AveragingMode.CLIENT: "client", AveragingMode.AUX: "auxiliary"}


def summarise(
    name: str,
    reports: Mapping[str, Report | None],
    assistants: Collection[str],
    obstacle: str,
    exits: Mapping[str, Exit] | None = None,
    signed: Signed | None = None,
) -> RunStatus:
    signed = signed or Signed()
    exits = {peer: each for peer, each in (exits or {}).items() if peer not in reports}
    farewells = {peer: last for peer, (_, last) in exits.items() if last and last.parting is not None}
    given = {peer: report for peer, report in {**farewells, **reports}.items() if report}
    best = leading_position(given.values())
    current = {peer: each for peer, each in given.items() if _is_of(best, each)}
    trainers = {peer: each for peer, each in current.items() if each.step is not None}
    leader = max(trainers, key=lambda peer: (_last_step(trainers[peer]), trainers[peer].step), default=None)
    step = max((each.step or 0 for each in trainers.values()), default=None)
    members = oversight.members_in(current.values())
    seats = {each.id: each for each in members}
    peers = [_peer(peer, reports[peer], peer in assistants, step, seats.get(peer)) for peer in sorted(reports)]
    entries = [each.run.entry for each in trainers.values() if each.run and each.run.entry]
    notes = {note.id: note for peer, report in given.items() for note in report.notes if _counts(note, peer, leader)}
    history = sorted(map(_round, notes.values()), key=lambda each: each.seconds_ago)
    rates = [each.samples_per_second for each in peers if each.samples_per_second is not None]
    order = _order_in_force(current.values(), signed.order, best)
    keepers = [_kept(peer, each.copy, step, order) for peer, each in sorted(given.items()) if each.copy]
    newest = max(
        keepers, key=lambda copy: (copy.keeper in current, -1 if copy.step is None else copy.step), default=None
    )
    return RunStatus(
        name,
        peers,
        step,
        _loss(trainers.values()),
        sum(rates) if rates else None,
        [each for each in history if not each.failure],
        [each for each in history if each.failure][:MAX_FAILURES],
        obstacle or None,
        newest,
        _bottleneck({peer: report for peer, report in reports.items() if report and report.pace}),
        "locked" if obstacle else _state(trainers.values(), order, is_anyone_there=bool(peers)),
        order.lr_scale,
        _contributors(current.values()),
        [_departed(peer, each, given.values()) for peer, each in exits.items()],
        leader,
        best.lineage.hex() if best and (best.rounds or best.generation) else None,
        keepers,
        Rollback(order.generation, order.step, order.rolled_back_at or None) if best and best.generation else None,
        members,
        oversight.concerns_about([each for each in members if each.id in reports]),
        oversight.troubles_in(given.values(), of_recipes=False),
        signed.recipe,
        oversight.troubles_in(given.values(), of_recipes=True),
        signed.invitations,
        oversight.measured_in(given.values(), best),
        max(((each.step, each.age) for each in entries), key=lambda each: each[1], default=None),
    )


def _kept(keeper: str, copy: Copy, step: int | None, order: Order) -> KeptCopy:
    """With no trainer in sight, the run may be going on where the keeper cannot see it."""
    may_be_behind = order.state == "running" and (step is None or step > (copy.step or 0))
    is_old = may_be_behind and (copy.age or 0.0) > 2 * copy.every + LATE_COPY_SECONDS
    problem, unreadable = printable(copy.problem) or None, printable(copy.unreadable) or None
    return KeptCopy(copy.step, copy.age, problem, keeper, is_old, unreadable, [steps for steps, _ in copy.line])


def leading_position(reports: Iterable[Report]) -> Position | None:
    """A keeper's copy is of the run's past, so it counts only while no trainer has held a round since a rollback."""
    placed = [(each.run.position, each.copy is None) for each in reports if each.run]
    live = [position for position, is_trainer in placed if is_trainer and position.rounds]
    live = [each for each in live if not any(_has_undone(position, each) for position, _ in placed)]
    return best_of(live or [position for position, _ in placed]) if placed else None


def _order_in_force(reports: Collection[Report], decreed: Order, best: Position | None) -> Order:
    """Trainers take a new order with their next round. One that waits for no round holds at once."""
    carried = latest_of(each.run.order for each in reports if each.run)
    is_training = any(each.run and each.run.entry and each.parting is None for each in reports)
    is_for_this_run = best is None or not best.is_trained or decreed.lineage == best.lineage.hex()
    if is_training:
        return latest_of([carried, decreed]) if carried.state != "running" and is_for_this_run else carried
    return latest_of([carried, decreed]) if is_for_this_run else carried


def _is_of(best: Position | None, report: Report) -> bool:
    position = report.run.position if report.run else None
    return best is None or position is None or (best.descends_from(position) and not _has_undone(best, position))


def _has_undone(position: Position, other: Position) -> bool:
    return position.descends_from(other) and position.generation > other.generation


def _counts(note: Note, peer: str, leader: str | None) -> bool:
    """A peer that has fallen behind may hold rounds of its own, whose loss is not the run's."""
    return bool(note.failure) or note.step is None or peer == leader


def _last_note(report: Report) -> Note | None:
    return min((note for note in report.notes if not note.failure), key=lambda note: note.age, default=None)


def _last_step(report: Report) -> int:
    return (note.step or 0) if (note := _last_note(report)) else 0


def _loss(trainers: Collection[Report]) -> float | None:
    """Groups differ, and one peer may lie, so it is the median of the fresher half of those that are level."""
    told = [[note for note in each.notes if note.loss is not None or note.has_bad_loss] for each in trainers]
    latest = sorted((min(notes, key=_age) for notes in told if notes), key=_age)  # a flush's rounds bring none
    level = [note for note in latest if note.step == max(each.step or 0 for each in latest) or note.step is None]
    losses = [note.loss for note in level[: (len(level) + 1) // 2] if note.loss is not None]
    return statistics.median(losses) if losses else None


def _state(trainers: Collection[Report], order: Order, *, is_anyone_there: bool) -> str:
    if order.state != "running":
        return order.state
    if any(each.run and each.run.activity == "upgrading" for each in trainers):
        return "upgrading"
    if any(each.run and each.run.activity == "finished" for each in trainers):
        return "finished"
    if any(each.parting is None for each in trainers):
        return "training"
    return "waiting" if is_anyone_there else "empty"


def _contributors(reports: Iterable[Report]) -> list[Contributor]:
    """A total only grows, so the highest is the latest."""
    credit: dict[str, float] = {}
    clipped: dict[str, float] = {}
    for place in filter(None, (each.run for each in reports)):
        for name, samples in [*place.credit.items(), (place.name or ANONYMOUS, place.samples)]:
            credit[name] = max(samples, credit.get(name, 0.0))
        for name, rounds in place.clipped.items():
            clipped[name] = max(rounds, clipped.get(name, 0.0))
    ranked = sorted((dict.fromkeys(clipped, 0.0) | credit).items(), key=lambda item: (-item[1], item[0]))
    return [
        Contributor(shown(name), min(MOST_CREDIT, samples), round(min(MOST_CREDIT, clipped.get(name, 0))))
        for name, samples in ranked[: MAX_CREDITED + 1]
        if samples or name in clipped
    ]


def _departed(peer: str, exit: Exit, witnesses: Iterable[Report]) -> Departed:
    place = exit.last_report.run if exit.last_report else None
    parting = exit.last_report.parting if exit.last_report else None
    seen = min((each for report in witnesses for each in report.gone if each.peer == peer), key=_age, default=None)
    cause = (seen.reason if seen and seen.age < SILENCE_SECONDS else exit.reason) if parting is None else parting
    cause = "" if cause == LEFT else cause  # its farewell went by a relay that left too
    name = shown(place.name) if place else ""
    activity, has_crashed = place and place.activity, bool(exit.last_report and exit.last_report.has_crashed)
    return Departed(
        peer, name or None, printable(cause) or None, activity == "finished", has_crashed, activity == "upgrading"
    )


def _age(news: Gone | Note) -> float:
    return news.age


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


def _peer(
    peer: str, report: Report | None, is_assistant: bool, latest_step: int | None, seat: Member | None
) -> PeerStatus:
    is_helper = is_assistant or bool(report and report.copy)
    if report is None:
        name = SERVER if is_helper else seat.name if seat else None
        return PeerStatus(peer, "silent", name=name, is_helper=is_helper)
    last = _last_note(report)
    return PeerStatus(
        peer,
        "assistant" if is_assistant else "keeper" if report.copy else ROLES[report.mode],
        report.step,
        None if report.step is None or latest_step is None else max(0, latest_step - report.step),
        report.samples_per_second,
        report.bandwidth,
        _round(last) if last else None,
        report.rounds,
        report.failures,
        report.waiting,
        SERVER if is_helper else (report.run and shown(report.run.name)) or None,
        report.run.activity if report.run else None,
        report.downloaded,
        (report.run and printable(report.run.alone)) or None,
        report.links.direct,
        report.links.relayed,
        list(map(printable, report.links.relayed_to)),
        (report.run and report.run.recipe) or None,
        seat.delivered if seat else None,
        seat.loss if seat else None,
        is_helper,
    )


def _round(note: Note) -> Round:
    failure = printable(note.failure) or None
    return Round(note.id.hex(), note.age, note.seconds, note.members, note.loss, failure, note.step, note.has_bad_loss)
