"""A keeper's folder: several copies of one run's state, each of them whole."""

import fcntl
import hashlib
import logging
import os
import re
from pathlib import Path

from averaging.limits import KEPT_COPIES
from averaging.protocol.run.positions import Position, best_of
from averaging.protocol.wire.state_messages import Manifest
from averaging.transfer.stored import SUFFIX, StoredImage, copies_in

logger = logging.getLogger(__name__)


class Archive:
    """One thread at a time changes it, and any may read `best`. Several runs may share a folder."""

    def __init__(self, folder: Path, run: str) -> None:
        """Raises OSError if the folder cannot be used."""
        self._folder = folder
        self._run = run
        self._stem = (
            f"{re.sub(r'[^A-Za-z0-9_]+', '-', run)[:40].strip('-')}-{hashlib.sha256(run.encode()).hexdigest()[:6]}"
        )
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = (folder / f".{self._stem}.lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise OSError("another keeper of this run uses it") from None
        self.remove_drafts()
        self._copies = [copy for copy in copies_in(folder) if copy.run == run and _is_whole(copy)]

    def close(self) -> None:
        self._lock.close()

    @property
    def best(self) -> StoredImage | None:
        return best_copy(self._copies)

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
        """Older copies go only once the new one is safe, and only those of its own origin."""
        position = draft.position
        name = f"{self._stem}-{label_of(position)}-step-{position.steps:09d}-{os.urandom(2).hex()}{SUFFIX}"
        draft.publish(self._folder / name)
        self._copies = [*self._copies, draft]
        kin = [copy for copy in self._copies if position.descends_from(copy.position)]
        for old in sorted(kin, key=lambda copy: (copy.position.samples, copy.position.rounds))[:-KEPT_COPIES]:
            self._copies = [copy for copy in self._copies if copy is not old]
            old.path.unlink(missing_ok=True)


def best_copy(copies: list[StoredImage]) -> StoredImage | None:
    best = best_of(copy.position for copy in copies) if copies else None
    return next((copy for copy in copies if copy.position == best), None)


def label_of(position: Position) -> str:
    """Return a short name for its origin."""
    return position.lineage[-4:].hex()


def _is_whole(copy: StoredImage) -> bool:
    try:
        copy.verify()
    except (OSError, ValueError) as error:
        logger.warning("%s is passed over, because %s", copy.path, error)
        return False
    return True
