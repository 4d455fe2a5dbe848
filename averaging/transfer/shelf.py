"""Which of a keeper's copies are the run's history, and which of those it can best do without."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from averaging.protocol.run.positions import Position, best_of
from averaging.protocol.run.progress import Progress
from averaging.transfer.image import Contents
from averaging.transfer.stored import NewerFormatError, StoredImage, read_folder

logger = logging.getLogger(__name__)


def line_of(places: Sequence[Progress]) -> list[Position]:
    """Return the positions that led to the best one, oldest first. A rollback has abandoned the rest of that origin."""
    if not places:
        return []
    best = best_of(each.position for each in places)
    kin = [each for each in places if best.descends_from(each.position)]
    cuts = {each.order.generation: each.order.step for each in kin if each.order.generation == each.position.generation}

    def is_abandoned(position: Position) -> bool:
        return any(generation > position.generation and step < position.steps for generation, step in cuts.items())

    return sorted(
        {each.position for each in kin if not is_abandoned(each.position)}, key=lambda each: (each.rank, each.samples)
    )


def least_missed(line: Sequence[Position]) -> Position | None:
    """Return the one that leaves the smallest gap for its age. The newest and each generation's first stay."""
    gaps = {
        each: (later.steps - earlier.steps) / max(1, line[-1].steps - each.steps)
        for earlier, each, later in zip(line, line[1:], line[2:], strict=False)
        if earlier.generation == each.generation
    }
    return min(gaps, key=gaps.__getitem__, default=None)


def load_from(folder: Path, run: str | None, step: float = math.inf) -> tuple[StoredImage, Contents]:
    """Return the newest whole copy at or before `step`. Raises ValueError if there is none."""
    copies, unreadable = read_folder(folder)
    for path, error in unreadable.items():
        if isinstance(error, NewerFormatError):
            raise ValueError(f"{path.name} cannot be read, because {error}")
        logger.warning("%s is passed over, because %s", path, error)
    runs = sorted({copy.run for copy in copies})
    if run not in runs and len(runs) > 1:
        raise ValueError(f"it holds the runs {', '.join(runs)}. Name one of those, or one of its files")
    by_position = {copy.position: copy for copy in copies if copy.run == run or run not in runs}
    for position in reversed(line := line_of([copy.progress for copy in by_position.values()])):
        copy = by_position[position]
        try:
            if position.steps <= step:
                return copy, copy.load()
        except (OSError, ValueError) as error:
            logger.warning("%s is passed over, because %s", copy.path, error)
    if line and line[0].steps > step:
        raise ValueError(f"its earliest copy is of step {line[0].steps}")
    raise ValueError("it holds no whole copy that a keeper has written")
