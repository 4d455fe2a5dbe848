"""Carries a trainer's state from one recipe to the next, through a file that `peermean join` names."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from averaging.environment import HANDOVER_VARIABLE, RECIPE_VARIABLE, STEPPED_SUFFIX
from peers import files

logger = logging.getLogger(__name__)


class Handover:
    """:ivar recipe: the number of the one that this process runs, or 0 if it was started by hand."""

    def __init__(self) -> None:
        typed = os.environ.get(RECIPE_VARIABLE, "").strip() or "0"
        if not typed.isdecimal():
            raise ValueError(f"{RECIPE_VARIABLE} is for `peermean join` to set, and {typed!r} is no recipe's number")
        self.recipe = int(typed)
        self._path = Path(name) if (name := os.environ.get(HANDOVER_VARIABLE)) else None
        self._has_stepped = False

    @property
    def left(self) -> Path | None:
        """What the last recipe has left, if anything."""
        return self._path if self._path and self._path.exists() else None

    def note_step(self) -> None:
        """Let `join` know that the recipe has got as far as training."""
        if self._path and not self._has_stepped:
            self._has_stepped = True
            with contextlib.suppress(OSError):
                self._path.with_suffix(STEPPED_SUFFIX).touch()

    def leave(self, state_dict: Callable[[], dict[str, Any]]) -> None:
        if self._path is None:
            return
        try:
            with files.replacing(self._path) as draft, draft.open("wb") as file:
                torch.save(state_dict(), file)
        except (OSError, RuntimeError) as error:  # torch reports a short write as the latter
            logger.warning("The state cannot be saved in %s, so the next recipe downloads it: %s", self._path, error)
