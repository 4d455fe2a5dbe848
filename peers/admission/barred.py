"""Who has been caught lying in a run. It is kept on disk, so that a restart does not let them back in."""

import contextlib
import hashlib
import logging

import platformdirs

from peers import files
from peers.limits import MAX_BARRED
from peers.text import printable

logger = logging.getLogger(__name__)

SUFFIX = ".barred1"  # with the format's version


class Barred:
    """A file for each, which is named by a hash of its invitation or peer id, and holds the reason."""

    def __init__(self, run: str) -> None:
        self._folder = platformdirs.user_state_path("peermean") / "barred" / _hash_of(run)
        self._reasons: dict[str, str] = {}
        with contextlib.suppress(OSError):
            for path in sorted(self._folder.glob(f"*{SUFFIX}"))[:MAX_BARRED]:
                self._reasons[path.stem] = printable(path.read_text(errors="replace"))

    def __bool__(self) -> bool:
        return bool(self._reasons)

    def reason_for(self, who: str | bytes) -> str:
        return self._reasons.get(_hash_of(who), "") if self._reasons else ""

    def add(self, who: str | bytes, reason: str) -> None:
        oldest = next(iter(self._reasons)) if len(self._reasons) >= MAX_BARRED else ""
        self._reasons.pop(oldest, None)
        self._reasons[name := _hash_of(who)] = reason
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{oldest}{SUFFIX}").unlink(missing_ok=True)
            with files.replacing(self._folder / f"{name}{SUFFIX}") as draft:
                draft.write_text(reason)
        except OSError as error:
            logger.warning("The peer that was caught lying cannot be noted in %s: %s", self._folder, error.strerror)


def _hash_of(name: str | bytes) -> str:
    return hashlib.sha256(name.encode() if isinstance(name, str) else name).hexdigest()[:32]
