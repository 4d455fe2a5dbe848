"""What the dashboard remembers of each run, in memory and in one file of bounded size."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from averaging.limits import MAX_WATCHED_RUNS
from averaging.timeouts import REFRESH_SECONDS, SAVE_HISTORY_SECONDS, STALL_SECONDS
from averaging.watching import events
from averaging.watching.curves import Curve, Point
from averaging.watching.summary import Round, RunStatus
from peers import files

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE_NAME = "history.json"
MAX_EARLIER_CURVES = 3
MAX_ROUNDS = 300
MAX_FAILURES = 50
MAX_EVENTS = 300
STALL_PAUSES = 5  # times the run's usual time between two steps, before that is a stall


class Event(msgspec.Struct):
    time: float
    text: str
    is_trouble: bool = False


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


class _Version(msgspec.Struct):
    version: int


class _Saved(_Version):
    runs: list[RunTimeline]


class Timeline:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.join: list[str] = []  # the node's addresses
        self._clock = clock
        self._lock = threading.Lock()
        self._stories: dict[str, RunTimeline] = {}
        self._path: Path | None = None
        self._saved_at = float("-inf")
        self._has_complained = False

    @property
    def latest(self) -> list[RunStatus]:
        with self._lock:
            return [story.status for story in self._stories.values()]

    def keep_in(self, folder: Path) -> None:
        """Go on from the history there. Raises ValueError, and then changes nothing, if that cannot be read."""
        path = folder / FILE_NAME
        try:
            folder.mkdir(parents=True, exist_ok=True)
            content = path.read_bytes() if path.exists() else msgspec.json.encode(_Saved(FORMAT_VERSION, []))
            if (version := msgspec.json.decode(content, type=_Version).version) != FORMAT_VERSION:
                raise ValueError(f"{path} has format version {version}. Upgrade peermean to read it.")
            stories = msgspec.json.decode(content, type=_Saved).runs
        except OSError as error:
            raise ValueError(f"Cannot keep the dashboard's history in {folder}: {error.strerror}.") from None
        except msgspec.DecodeError:
            raise ValueError(f"{path} is not a dashboard's history. Move it away, or name another folder.") from None
        with self._lock:
            self._path = path
            self._stories = {each.status.name: replace(each, moved_at=self._clock()) for each in stories}

    def add(self, runs: list[RunStatus]) -> None:
        """A run that everyone has left keeps its curves, until newer runs need the room."""
        now = self._clock()
        with self._lock:
            present = {run.name: run for run in runs}
            for run in runs:
                self._stories.setdefault(run.name, RunTimeline(status=_nobody_in(run.name), moved_at=now))
            for name, story in self._stories.items():
                _extend(story, present.get(name) or _nobody_in(name), now)
            ranked = sorted(self._stories.values(), key=lambda each: (not each.status.peers, not each.points))
            self._stories = {each.status.name: each for each in ranked[:MAX_WATCHED_RUNS]}
        if abs(now - self._saved_at) >= SAVE_HISTORY_SECONDS:
            self.save()

    def save(self) -> None:
        if self._path is None:
            return
        self._saved_at = self._clock()
        with self._lock:
            content = msgspec.json.encode(_Saved(FORMAT_VERSION, list(self._stories.values())))
        try:
            with files.replacing(self._path) as draft:
                draft.write_bytes(content)
        except OSError as error:
            if not self._has_complained:
                logger.warning("The dashboard's history cannot be saved in %s: %s", self._path, error.strerror)
            self._has_complained = True

    def as_json(self) -> bytes:
        with self._lock:
            return msgspec.json.encode({"now": self._clock(), "runs": list(self._stories.values()), "join": self.join})


def _nobody_in(name: str) -> RunStatus:
    return RunStatus(name, [], None, None, None, [], [], None)


def _extend(story: RunTimeline, run: RunStatus, now: float) -> None:
    before = story.status
    news: list[Event] = []
    is_unplaced_rerun = not (run.lineage or before.lineage or before.leader) and (run.step or 0) < (before.step or 0)
    if run.leader and (is_unplaced_rerun or (run.lineage and before.lineage not in (None, run.lineage))):
        before = _start_afresh(story, run, news, now)
    if run.rollback and run.rollback != before.rollback:
        story.cut_at(run.rollback.step + 1)
        before = replace(before, step=run.rollback.step, loss=None, contributors=[])
        news.append(Event(now, f"The organiser rolled the run back to step {run.rollback.step:,}", True))
    run = replace(run, rollback=run.rollback or before.rollback)
    fresh = [each for each in reversed(run.rounds) if each.id not in story.rounds]
    for each in fresh:
        _plot(story, run, each, news, now)
    status = story.status = _carried_over(before, run)
    news += [Event(now, text, is_trouble) for text, is_trouble in events.changes(before, status)]
    failures = [each for each in reversed(run.failures) if each.id not in story.failures]
    news += [Event(now - each.seconds_ago, f"A round failed: {each.failure}", True) for each in failures]
    if status.step != before.step or status.state != "training" or before.state != "training":
        story.pause = max(0.9 * story.pause, (now - story.moved_at) * (status.state == before.state == "training"))
        story.moved_at = now
    is_deserted = story.is_deserted or any(each.cause for each in status.departures)
    story.is_deserted = is_deserted and status.state in ("waiting", "empty")
    warnings = _warnings(story, now)
    news += [Event(now, text, True) for text in warnings if text not in story.warnings]
    story.warnings = warnings
    story.events = sorted([*story.events, *news], key=lambda each: each.time)[-MAX_EVENTS:]
    story.rounds = _merged(story.rounds, run.rounds, now, MAX_ROUNDS)
    story.failures = _merged(story.failures, run.failures, now, MAX_FAILURES)


def _start_afresh(story: RunTimeline, run: RunStatus, news: list[Event], now: float) -> RunStatus:
    """Return what to compare the run with. One that has averaged in groups gets a new lineage as it ends."""
    if story.leader in {peer.id for peer in run.peers} and story.points and (run.step or 0) >= story.points[-1].step:
        return story.status
    story.earlier = [*story.earlier, story.points][-MAX_EARLIER_CURVES:] if story.points else story.earlier
    story.points = []
    story.stride = 1
    story.skipped = 0
    news.append(Event(now, "A new run began under this name"))
    return replace(_nobody_in(run.name), peers=story.status.peers)


def _plot(story: RunTimeline, run: RunStatus, ended: Round, news: list[Event], now: float) -> None:
    time = now - ended.seconds_ago
    last = story.points[-1] if story.points else Point(float("-inf"), None, None)
    step = last.step + 1 if ended.step is None else ended.step
    if step < last.step and time > last.time + REFRESH_SECONDS and story.leader not in {each.id for each in run.peers}:
        story.cut_at(step)
        news.append(Event(time, f"The run went back from step {last.step:,} to a copy of step {step:,}", True))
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
        has_ended = before.state in ("finished", "stopped") and run.state in ("waiting", "empty")
        is_unheard = run.leader is None and run.state == "waiting" and any(each.role == "silent" for each in run.peers)
        return replace(
            run,
            step=before.step if before.step is not None else run.step,
            loss=before.loss,
            state=before.state if has_ended or is_unheard else run.state,
            lr_scale=before.lr_scale if before.lineage else run.lr_scale,
            contributors=before.contributors or run.contributors,
            lineage=before.lineage or run.lineage,
        )
    is_leader_silent = any(peer.id == before.leader and peer.role == "silent" for peer in run.peers)
    if is_leader_silent and (run.step or 0) < (before.step or 0):
        return replace(run, step=before.step, loss=before.loss, leader=before.leader)
    return run


def _warnings(story: RunTimeline, now: float) -> list[str]:
    status = story.status
    warnings = []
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
