"""Where state is stored, and how a file is replaced so that a crash leaves either the old one or the new one."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs


def state_folders(name: Path, more_roots: Sequence[Path] = ()) -> list[Path]:
    """Return it in the user's state folder, and then in the others."""
    return [root / name for root in (platformdirs.user_state_path("peermean"), *more_roots)]


def write(path: Path, content: bytes, *, mode: int = 0o666) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, mode=mode) as draft:
        draft.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path, *, mode: int = 0o666, is_durable: bool = True) -> Iterator[Path]:
    """Yield an empty file beside `path`, which takes its place if the block ends well."""
    draft = path.with_name(f".peermean-{os.urandom(4).hex()}.part")
    try:
        draft.touch(mode, exist_ok=False)
        yield draft
        if is_durable:
            publish(draft, path)
        else:
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def publish(draft: Path, path: Path) -> None:
    """Give a file its name only once all of it is on the disk."""
    _sync(draft)
    draft.replace(path)
    with contextlib.suppress(OSError):  # some file systems cannot sync a folder
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
