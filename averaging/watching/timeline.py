"""What the dashboard remembers of each run."""

import threading
import time

import msgspec

from averaging.limits import MAX_WATCHED_RUNS
from averaging.watching.summary import Round, RunStatus

MAX_POINTS = 600
MAX_ROUNDS = 300
MAX_FAILURES = 50


class Point(msgspec.Struct, array_like=True):
    time: float
    loss: float | None
    samples_per_second: float | None


class RunTimeline(msgspec.Struct):
    status: RunStatus
    points: list[Point] = []
    rounds: dict[str, tuple[float, Round]] = {}  # with when each ended
    failures: dict[str, tuple[float, Round]] = {}
    spacing: float = 0.0  # between points, which doubles whenever there are too many


class Timeline:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stories: dict[str, RunTimeline] = {}
        self._began = time.time() - time.monotonic()

    @property
    def latest(self) -> list[RunStatus]:
        with self._lock:
            return [story.status for story in self._stories.values()]

    def add(self, runs: list[RunStatus]) -> None:
        """A run that everyone has left keeps its curves, until newer runs need the room."""
        with self._lock:
            present = {run.name: self._stories.pop(run.name, RunTimeline(run)) for run in runs}
            for name, story in self._stories.items():
                story.status = RunStatus(name, [], story.status.step, story.status.loss, None, [], [], None)
            self._stories = dict(list((present | self._stories).items())[:MAX_WATCHED_RUNS])
            for run in runs:
                _extend(present[run.name], run, self._now())

    def as_json(self) -> bytes:
        with self._lock:
            return msgspec.json.encode({"now": self._now(), "runs": list(self._stories.values())})

    def _now(self) -> float:
        return self._began + time.monotonic()


def _extend(story: RunTimeline, run: RunStatus, now: float) -> None:
    story.status = run
    if not story.points or now - story.points[-1].time >= story.spacing:
        story.points.append(Point(now, run.loss, run.samples_per_second))
    if len(story.points) > MAX_POINTS:
        story.points = story.points[::2]
        story.spacing = 2 * (now - story.points[0].time) / MAX_POINTS
    story.rounds = _merged(story.rounds, run.rounds, now, MAX_ROUNDS)
    story.failures = _merged(story.failures, run.failures, now, MAX_FAILURES)


def _merged(
    known: dict[str, tuple[float, Round]], new: list[Round], now: float, most: int
) -> dict[str, tuple[float, Round]]:
    merged = {each.id: (now - each.seconds_ago, each) for each in new} | known
    return dict(sorted(merged.items(), key=lambda item: item[1][0])[-most:])
