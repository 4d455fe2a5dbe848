"""What the dashboard remembers of each run, in memory and in one file of bounded size."""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from averaging.limits import MAX_WATCHED_RUNS
from averaging.timeouts import SAVE_HISTORY_SECONDS
from averaging.watching import stories
from averaging.watching.records import RunStatus
from averaging.watching.stories import RunTimeline
from peers import files

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE_NAME = "history.json"


class _Version(msgspec.Struct):
    version: int


class _Saved(_Version):
    runs: list[RunTimeline]
    time: float = 0.0


class Timeline:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.join: list[str] = []  # the node's addresses
        self.command = ""  # that starts a trainer in its swarm
        self.is_organisers = False  # so no run can be locked to it
        self._clock = clock
        self._lock = threading.Lock()
        self._stories: dict[str, RunTimeline] = {}
        self._path: Path | None = None
        self._saved_at = float("-inf")
        self._has_complained = False
        self._absences: list[float | None] = []  # the seconds of each, if known, until the next look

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
            saved = msgspec.json.decode(content, type=_Saved)
        except OSError as error:
            raise ValueError(f"Cannot keep the dashboard's history in {folder}: {error.strerror}.") from None
        except msgspec.DecodeError:
            raise ValueError(f"{path} is not a dashboard's history. Move it away, or name another folder.") from None
        with self._lock:
            self._path = path
            self._stories = {each.status.name: replace(each, moved_at=self._clock()) for each in saved.runs}
        self._absences = [max(0.0, self._clock() - saved.time) if saved.time else None]

    def note_absence(self, seconds: float) -> None:
        """The node has been frozen, so what it finds next says nothing of its peers."""
        self._absences.append(seconds)

    def add(self, runs: list[RunStatus]) -> None:
        """A run that everyone has left keeps its curves, until newer runs need the room."""
        now = self._clock()
        with self._lock:
            for seconds, story in itertools.product(self._absences, self._stories.values()):
                stories.note_absence(story, seconds, now)
            self._absences = []
            present = {run.name: run for run in runs}
            for run in runs:
                self._stories.setdefault(run.name, RunTimeline(status=stories.nobody_in(run.name), moved_at=now))
            for name, story in self._stories.items():
                stories.extend(story, present.get(name) or stories.nobody_in(name), now, self.is_organisers)
            ranked = sorted(self._stories.values(), key=lambda each: (not each.status.peers, not each.points))
            self._stories = {each.status.name: each for each in ranked[:MAX_WATCHED_RUNS]}
        if abs(now - self._saved_at) >= SAVE_HISTORY_SECONDS:
            self.save()

    def save(self) -> None:
        if self._path is None:
            return
        self._saved_at = self._clock()
        with self._lock:
            content = msgspec.json.encode(_Saved(FORMAT_VERSION, list(self._stories.values()), self._saved_at))
        try:
            with files.replacing(self._path) as draft:
                draft.write_bytes(content)
        except OSError as error:
            if not self._has_complained:
                logger.warning("The dashboard's history cannot be saved in %s: %s", self._path, error.strerror)
            self._has_complained = True

    def as_json(self) -> bytes:
        with self._lock:
            joining = {"join": self.join, "command": self.command, "has_organiser": self.is_organisers}
            return msgspec.json.encode({"now": self._clock(), "runs": list(self._stories.values()), **joining})
