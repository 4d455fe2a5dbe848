"""A keeper's folder: several copies of one run's state, each of them whole."""

import fcntl
import hashlib
import logging
import math
import os
import re
import threading
from pathlib import Path

from msgspec.structs import replace

from averaging.limits import KEPT_COPIES
from averaging.protocol.run.orders import Order
from averaging.protocol.run.positions import Position, best_of
from averaging.protocol.run.progress import Progress
from averaging.protocol.wire.state_messages import Manifest
from averaging.transfer import shelf
from averaging.transfer.state import State
from averaging.transfer.stored import SUFFIX, NewerFormatError, StoredImage, read_folder

logger = logging.getLogger(__name__)

_OF_A_RUN = re.compile(r"(.*-[0-9a-f]{6})-[0-9a-f]*-step-")


class Archive:
    """One thread at a time adds to it, and any may read it. Several runs may share a folder."""

    def __init__(self, folder: Path, run: str, most: int = KEPT_COPIES) -> None:
        """Raises OSError if the folder cannot be used, and ValueError if the run's work there cannot be read."""
        self.unreadable: dict[Path, str] = {}  # with why
        self._copies: list[StoredImage] = []
        self._folder = folder
        self._run = run
        self._most = most
        self._stem = stem_for(run)
        self._changing = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = (folder / f".{self._stem}.lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._read()
        except BaseException as error:
            self._lock.close()
            if isinstance(error, BlockingIOError):
                raise OSError("another keeper of this run uses it") from None
            raise

    def close(self) -> None:
        self._lock.close()

    @property
    def line(self) -> list[StoredImage]:
        """The copies that are the run's history, oldest first."""
        by_position = {copy.position: copy for copy in self._copies}
        return [by_position[each] for each in shelf.line_of([copy.progress for copy in by_position.values()])]

    @property
    def best(self) -> StoredImage | None:
        copies = self._copies
        best = best_of(copy.position for copy in copies) if copies else None
        return next((copy for copy in copies if copy.position == best), None)

    def best_whole(self) -> StoredImage | None:
        """Read the best copy through. One that has rotted gives way to the next."""
        while (best := self.best) and not self._is_whole(best):
            pass
        return best

    def would_keep(self, position: Position) -> bool:
        """An untrained model is no work, and an earlier state of the same origin is no news."""
        kin = [copy.position for copy in self._copies if copy.position.lineage == position.lineage]
        return position.is_trained and position not in kin and best_of([position, *kin]) == position

    def draft(self, manifest: Manifest, max_bytes: float) -> StoredImage:
        self.remove_drafts()  # an earlier one stays readable while it is open
        return StoredImage.create(self._folder / f".{self._stem}.part", self._run, manifest, max_bytes)

    def remove_drafts(self) -> None:
        (self._folder / f".{self._stem}.part").unlink(missing_ok=True)

    def add(self, draft: StoredImage) -> None:
        """Older copies go only once the new one is safe, and only those that led to it."""
        position = draft.position
        name = f"{self._stem}-{label_of(position)}-step-{position.steps:09d}-{os.urandom(2).hex()}{SUFFIX}"
        draft.publish(self._folder / name)
        with self._changing:
            self._copies = [*self._copies, draft]
        line = shelf.line_of([copy.progress for copy in self._copies if position.descends_from(copy.position)])
        while len(line) > self._most and (old := shelf.least_missed(line)):
            line.remove(old)
            self._delete(old)

    def make_room(self, source: StoredImage | None) -> bool:
        """The disk is full. Delete the copy that is worth least, and return whether there was one.

        :param source: the copy that a rollback is about to go back to. Otherwise the newest one stays.
        """
        line = [copy.position for copy in self.line]
        kin = [copy.position for copy in self._copies if line and line[-1].descends_from(copy.position)]
        line = line[: line.index(source.position) + 1] if source and source.position in line else line
        spare = [*(each for each in kin if each not in line), shelf.least_missed(line), *line[:-1]]
        if victim := next((each for each in spare if each and not (source and each == source.position)), None):
            logger.warning("The disk is full, so the keeper deletes its copy of step %d", victim.steps)
            self._delete(victim)
        return victim is not None

    def copy_for(self, order: Order) -> StoredImage | None:
        """Return the copy that the order goes back to, if that has yet to be done here."""
        if any(each.position.generation >= order.generation for each in self.line):
            return None
        return next((copy for copy in self._copies if copy.position.label == order.copy), None)

    def roll_back(self, source: StoredImage, order: Order) -> None:
        """Store it again as the start of the order's generation. Raises ValueError if it is damaged."""

        def renewed(progress: Progress) -> Progress:
            origin = bytes.fromhex(order.lineage)  # which the run's starting weights do not have yet
            position = replace(progress.position, origin=origin, generation=order.generation, breaks=())
            return replace(progress, position=position, order=order)

        if not self._is_whole(source):
            raise ValueError(f"{source.path.name} is damaged")
        manifest = source.restated(lambda contents: State.read(contents).with_progress(renewed).contents())
        draft = self.draft(manifest, math.inf)
        draft.reuse([source], ())
        draft.verify()
        self.add(draft)

    def _read(self) -> None:
        self.remove_drafts()
        copies, unreadable = read_folder(self._folder)
        self._copies = [copy for copy in copies if copy.run == self._run]
        for path, error in unreadable.items():
            if (named := _OF_A_RUN.match(path.name)) and named[1] != self._stem:
                continue
            if isinstance(error, NewerFormatError):
                raise ValueError(f"The keeper cannot read {path}, because {error}, or move it away.")
            self._note_unreadable(path, error)
        if self.best_whole() is None and self.unreadable:
            path, why = next(iter(self.unreadable.items()))
            raise ValueError(
                f"The keeper can read none of this run's copies. {path} is of no use, because {why}. "
                "Restore one from a backup, or move them away to start the run afresh."
            )

    def _is_whole(self, copy: StoredImage) -> bool:
        try:
            copy.verify()
        except (OSError, ValueError) as error:
            self._note_unreadable(copy.path, error)
            self._forget(copy)
            return False
        return True

    def _note_unreadable(self, path: Path, error: Exception) -> None:
        logger.warning("%s is passed over, because %s", path, error)
        self.unreadable = self.unreadable | {path: str(error)}

    def _forget(self, copy: StoredImage) -> None:
        with self._changing:
            self._copies = [each for each in self._copies if each is not copy]

    def _delete(self, position: Position) -> None:
        for copy in [each for each in self._copies if each.position == position]:
            self._forget(copy)
            copy.path.unlink(missing_ok=True)


def stem_for(run: str) -> str:
    """Return what the names of a run's files begin with."""
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', run)[:40].strip('-')}-{hashlib.sha256(run.encode()).hexdigest()[:6]}"


def label_of(position: Position) -> str:
    """Return a short name for its origin."""
    return position.lineage[-4:].hex()
