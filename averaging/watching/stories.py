"""The story of one run, as the dashboard tells it: its curves, events and warnings, from one look to the next."""

import datetime

import msgspec
from msgspec.structs import replace

from averaging.limits import MAX_CURVES
from averaging.timeouts import CRASH_SECONDS, REFRESH_SECONDS, SETTLE_SECONDS, STALL_SECONDS
from averaging.watching import events
from averaging.watching.curves import Curve, Point
from averaging.watching.events import Event
from averaging.watching.records import Round, RunStatus
from peers.admission.access import WRONG_KEY, key_mismatch

MAX_EARLIER_CURVES = 3
MAX_ROUNDS = 300
MAX_FAILURES = 50
MAX_EVENTS = 300
MAX_MILESTONES = 100
MAX_CRASHES = 3  # that are shown as warnings
STALL_PAUSES = 5  # times the run's usual time between two steps, before that is a stall

_OTHER_KEYS = (WRONG_KEY, key_mismatch(we_have_one=True), key_mismatch(we_have_one=False))


class RunTimeline(Curve, msgspec.Struct, kw_only=True):
    status: RunStatus
    rounds: dict[str, tuple[float, Round]] = {}  # with when each ended
    failures: dict[str, tuple[float, Round]] = {}
    events: list[Event] = []
    earlier: list[list[Point]] = []  # the curves of earlier runs under this name
    warnings: list[str] = []
    leader: str | None = None  # who gave the last point
    is_deserted: bool = False  # its last trainers were lost, and did not leave by choice
    moved_at: float = 0.0  # when the step last changed
    pause: float = 0.0  # the longest recent time between two changes
    measured: dict[str, Curve] = {}  # what followers have recorded, with each value in the place of the loss
    volunteers_curves: set[str] = set()  # of those
    crashes: dict[str, tuple[float, str]] = {}  # by name, with when and why
    troubles: dict[str, float] = {}  # when each last happened
    unsure: dict[str, str] = {}  # the names of the peers that were there before the node was away, by id
    settles_at: float = 0.0  # by when those should be back


def nobody_in(name: str) -> RunStatus:
    return RunStatus(name, [], None, None, None, [], [], None)


def note_absence(story: RunTimeline, seconds: float | None, now: float) -> None:
    if story.status.peers or story.unsure:
        length = f" for {datetime.timedelta(seconds=round(seconds))}" if seconds else ""
        story.events.append(Event(now, f"This node was away{length}, and saw nothing of the run", True))
        story.unsure |= {peer.id: "" if peer.is_helper else events.label_of(peer) for peer in story.status.peers}
        story.settles_at = now + SETTLE_SECONDS


def extend(story: RunTimeline, run: RunStatus, now: float, is_organisers: bool) -> None:
    before = story.status
    news: list[Event] = []
    if run.obstacle in _OTHER_KEYS and (is_organisers or before.step is not None):  # anyone can use a run's name
        run = replace(run, state="empty")
    is_unplaced_rerun = not (run.lineage or before.lineage or before.leader) and (run.step or 0) < (before.step or 0)
    if run.leader and (is_unplaced_rerun or (run.lineage and before.lineage not in (None, run.lineage))):
        before = _start_afresh(story, run, news, now)
    if run.rollback and run.rollback.generation != (before.rollback and before.rollback.generation):
        _cut(story, run.rollback.step)
        before = replace(before, step=run.rollback.step, loss=None, contributors=[])
        when = min(now, run.rollback.time or now)
        news.append(Event(when, f"The organiser rolled the run back to step {run.rollback.step:,}", True, True))
    run = replace(run, rollback=run.rollback or before.rollback, recipe=run.recipe or before.recipe)
    news += _return_of(story, run, now)
    for each in [each for each in reversed(run.rounds) if each.id not in story.rounds]:
        _plot(story, run, each, news, now)
    _plot_measured(story, run, now)
    status = story.status = _carried_over(before, run)
    news += [*events.of_peers(before, status, now, story.unsure), *events.of_the_run(before, status, now)]
    news += events.of_troubles(status, now, story.troubles)
    story.troubles = dict(sorted(story.troubles.items(), key=lambda item: item[1])[-MAX_EVENTS:])
    failures = [each for each in reversed(run.failures) if each.id not in story.failures and not story.unsure]
    news += [Event(now - each.seconds_ago, f"A round failed: {each.failure}", True) for each in failures]
    news += _follow_departures(story, now)
    if status.step != before.step or status.state != "training" or before.state != "training" or story.unsure:
        is_usual = status.state == before.state == "training" and not story.unsure
        story.pause = max(0.9 * story.pause, (now - story.moved_at) * is_usual)
        story.moved_at = now
    warnings = _warnings(story, now)
    news += [Event(now, text, True) for text in warnings if text not in story.warnings]
    story.warnings = [*warnings, *(f"{name} crashed: {cause}" for name, (_, cause) in story.crashes.items())]
    story.events = _latest([*story.events, *events.with_names(news, [*before.peers, *status.peers])])
    story.rounds = _merged(story.rounds, run.rounds, now, MAX_ROUNDS)
    story.failures = _merged(story.failures, run.failures, now, MAX_FAILURES)


def _latest(told: list[Event]) -> list[Event]:
    told = sorted(told, key=lambda each: each.time)
    milestones = [each for each in told[:-MAX_EVENTS] if each.is_milestone]
    return milestones[-MAX_MILESTONES:] + told[-MAX_EVENTS:]


def _follow_departures(story: RunTimeline, now: float) -> list[Event]:
    """Return the events for those who have not come back since the node was away."""
    status, news = story.status, []
    sure = [each for each in status.departures if each.id not in story.unsure or each.has_crashed or not each.cause]
    for each in sure:
        story.unsure.pop(each.id, None)
        if each.has_crashed:
            story.crashes.pop(events.label_of(each), None)
            story.crashes[events.label_of(each)] = now, each.cause or ""
    is_deserted = story.is_deserted or any(each.cause for each in sure)
    if story.unsure and now >= story.settles_at:
        back = {peer.id for peer in status.peers if peer.role != "silent"}
        gone = [name for peer, name in story.unsure.items() if name and peer not in back]
        news = events.gathered(((name, "was lost, or left, while this node was away", True) for name in gone), now)
        is_deserted |= bool(gone)
        story.unsure = {}
    story.is_deserted = is_deserted and status.state in ("waiting", "empty")
    training = {peer.name for peer in status.peers if peer.rounds}
    recent = [
        (name, each) for name, each in story.crashes.items() if now < each[0] + CRASH_SECONDS and name not in training
    ]
    story.crashes = dict(recent[-MAX_CRASHES:])
    return news


def _cut(story: RunTimeline, step: int) -> None:
    for curve in [story, *story.measured.values()]:
        curve.cut_at(step + 1)


def _return_of(story: RunTimeline, run: RunStatus, now: float) -> list[Event]:
    """Every trainer has come in since the last point, and the first of them at an earlier step."""
    if not (run.entry and story.points):
        return []
    (step, seconds_ago), last = run.entry, story.points[-1]
    if step >= last.step or now - seconds_ago <= last.time or story.leader in {each.id for each in run.peers}:
        return []
    _cut(story, step)
    return [
        Event(now - seconds_ago, f"The run went back from step {last.step:,} to a copy of step {step:,}", True, True)
    ]


def _plot_measured(story: RunTimeline, run: RunStatus, now: float) -> None:
    for each in run.measured:
        theirs = story.volunteers_curves
        count = len(theirs) if each.by else len(story.measured) - len(theirs)
        if each.label not in story.measured and count < MAX_CURVES:
            story.measured[each.label] = Curve()
            theirs.update([each.label] if each.by else [])
        curve = story.measured.get(each.label)
        is_in_the_run = each.step <= (story.points[-1].step if story.points else run.step or each.step)
        if (
            curve
            and is_in_the_run
            and bool(each.by) == (each.label in theirs)
            and not (curve.points and each.step <= curve.points[-1].step)
        ):
            curve.add(Point(now, each.value, None, each.step))


def _start_afresh(story: RunTimeline, run: RunStatus, news: list[Event], now: float) -> RunStatus:
    """Return what to compare the run with. One that has averaged in groups gets a new lineage as it ends."""
    if story.leader in {peer.id for peer in run.peers} and story.points and (run.step or 0) >= story.points[-1].step:
        return story.status
    story.earlier = [*story.earlier, story.points][-MAX_EARLIER_CURVES:] if story.points else story.earlier
    story.points = []
    story.stride = 1
    story.skipped = 0
    story.rounds, story.measured, story.volunteers_curves = {}, {}, set()
    news.append(Event(now, "A new run began under this name", False, True))
    return replace(nobody_in(run.name), peers=story.status.peers, recipe=story.status.recipe)


def _plot(story: RunTimeline, run: RunStatus, ended: Round, news: list[Event], now: float) -> None:
    time = now - ended.seconds_ago
    last = story.points[-1] if story.points else Point(float("-inf"), None, None)
    step = last.step + 1 if ended.step is None else ended.step
    if step < last.step and time > last.time + REFRESH_SECONDS and story.leader not in {each.id for each in run.peers}:
        _cut(story, step - 1)
        news.append(Event(time, f"The run went back from step {last.step:,}, and is at step {step:,} now", True, True))
    elif step <= last.step or (ended.step is None and time <= last.time):
        return
    story.leader = run.leader
    story.add(Point(time, ended.loss, run.samples_per_second, step))


def _carried_over(before: RunStatus, run: RunStatus) -> RunStatus:
    """Keep what the present peers no longer tell, because they are silent or behind, or have left."""
    names = {peer.id: peer.name for peer in before.peers}
    run = replace(
        run,
        peers=[replace(peer, name=peer.name or names.get(peer.id)) for peer in run.peers],
        departures=[replace(peer, name=peer.name or names.get(peer.id)) for peer in run.departures],
    )
    if run.leader is None or (run.lineage is None and before.lineage):
        # While anyone answers, the organiser's latest order is known, and says whether the run is stopped.
        lasting = ("finished",) if run.peers else ("finished", "stopped")
        has_ended = before.state in lasting and run.state in ("waiting", "empty")
        is_unheard = run.leader is None and run.state == "waiting" and any(each.role == "silent" for each in run.peers)
        return replace(
            run,
            step=before.step if before.step is not None else run.step,
            loss=before.loss,
            state=before.state if has_ended or is_unheard else run.state,
            lr_scale=before.lr_scale if before.lineage and not (run.peers and run.leader is None) else run.lr_scale,
            contributors=before.contributors or run.contributors,
            lineage=before.lineage or run.lineage,
        )
    is_leader_silent = any(peer.id == before.leader and peer.role == "silent" for peer in run.peers)
    if is_leader_silent and (run.step or 0) < (before.step or 0):
        return replace(run, step=before.step, loss=before.loss, leader=before.leader)
    return run


def _warnings(story: RunTimeline, now: float) -> list[str]:
    status = story.status
    warnings = list(status.concerns)
    if status.state == "training" and now - story.moved_at > max(STALL_SECONDS, STALL_PAUSES * story.pause):
        warnings.append(f"The run makes no progress: it has stood at step {status.step or 0:,} for a long time.")
    if story.is_deserted:
        warnings.append("The run makes no progress: all its trainers have been lost.")
    if status.rounds and status.rounds[0].has_bad_loss:
        warnings.append("A peer reports a loss of NaN or infinity.")
    for copy in status.keepers:
        if copy.problem:
            warnings.append(f"The keeper has no new copy: {copy.problem}")
        if copy.unreadable:
            warnings.append(f"The keeper cannot read some of its files: {copy.unreadable}")
        if copy.is_old and status.state != "finished":
            warnings.append(f"The keeper's newest copy, of step {copy.step or 0:,}, is growing old.")
    return warnings


def _merged(
    known: dict[str, tuple[float, Round]], new: list[Round], now: float, most: int
) -> dict[str, tuple[float, Round]]:
    merged = {each.id: (now - each.seconds_ago, each) for each in new} | known
    return dict(sorted(merged.items(), key=lambda item: item[1][0])[-most:])
