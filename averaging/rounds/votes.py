"""What a peer's vote depends on outside its rounds: a trainer's history, or an assistant's disk."""

import logging
from collections.abc import Callable
from pathlib import Path

import msgspec

from averaging.background import in_thread
from averaging.protocol.round.quorum import CastVote
from averaging.protocol.run.positions import Position
from peers import files

logger = logging.getLogger(__name__)

SUFFIX = ".vote1"  # with the format's version


class VoteKeeping:
    """:param may_lend: returns whether the vote at this position may go to a leader, and takes note if so."""

    def __init__(self, may_lend: Callable[[Position], bool] = lambda position: False, path: Path | None = None) -> None:
        self.may_lend = may_lend
        self._path = path
        self._has_failed = False

    def stored(self) -> CastVote | None:
        try:
            return msgspec.msgpack.decode(self._path.read_bytes(), type=CastVote) if self._path else None
        except FileNotFoundError:
            return None
        except (OSError, ValueError, msgspec.DecodeError) as error:
            logger.warning("%s cannot be read, so this node does not know the run's last round: %s", self._path, error)
            return None

    async def store(self, vote: CastVote | None) -> None:
        """A full disk must not stop the run, whose trainers know its position too."""
        if not (vote and (path := self._path)):
            return
        try:
            await in_thread(lambda: _write(path, vote), "vote")
        except OSError as error:
            if not self._has_failed:
                logger.warning("The run's last round cannot be noted in %s: %s", path, error.strerror)
            self._has_failed = True
        else:
            self._has_failed = False


def _write(path: Path, vote: CastVote) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as draft:
        draft.write_bytes(msgspec.msgpack.encode(vote))
