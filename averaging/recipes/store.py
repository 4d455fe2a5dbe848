"""A folder of packed recipes, each named by its hash."""

import contextlib
from collections.abc import Collection
from pathlib import Path

from averaging.limits import RECIPE_PIECE_BYTES
from averaging.recipes.archive import digest_of
from peers import files

SUFFIX = ".recipe1"  # with the format's version


class Store:
    """Its methods raise OSError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, packed: bytes) -> None:
        files.write(self._path(digest_of(packed)), packed)

    def read(self, digest: bytes) -> bytes | None:
        """Return None if it is missing, or is not what it was."""
        with contextlib.suppress(FileNotFoundError):
            if digest_of(packed := self._path(digest).read_bytes()) == digest:
                return packed
        return None

    def piece(self, digest: bytes, offset: int) -> bytes:
        with self._path(digest).open("rb") as file:
            file.seek(offset)
            return file.read(RECIPE_PIECE_BYTES)

    def keep_only(self, digests: Collection[bytes]) -> None:
        for path in set(self.folder.glob(f"*{SUFFIX}")).difference(map(self._path, digests)):
            path.unlink(missing_ok=True)

    def _path(self, digest: bytes) -> Path:
        return self.folder / f"{digest.hex()}{SUFFIX}"
