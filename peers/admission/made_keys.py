"""The key that a new swarm gets if other machines can reach it. This user's own peers and commands find it again."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from peers.admission import access

OPEN_VARIABLE = "PEERMEAN_OPEN"

NO_KEY = (
    "Other machines can reach this peer, and it has no access key, so anyone could download the model or spoil it. "
    f"Set {access.KEY_VARIABLE} to the key that the swarm's first machine has printed, or pass --key-file or "
    "access_key=. For a run that anyone may join, pass --open or open=True on every peer."
)


def is_opened() -> bool:
    """Return whether the environment says what `open=True` does."""
    return os.environ.get(OPEN_VARIABLE, "").strip().lower() in ("1", "true", "yes")


def made_for(founder: str) -> str:
    """Return the swarm's key, which is new unless this identity has founded one before."""
    if known := found([founder]):
        return known
    key, path = access.generate(), _path_of(founder)
    with contextlib.suppress(OSError):  # it is printed too
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            print(key, file=file)
    return key


def found(founders: Iterable[str]) -> str:
    for founder in founders:
        with contextlib.suppress(OSError, ValueError):
            if key := _path_of(founder).read_text().strip():
                return key
    return ""


def forget(founder: str) -> None:
    with contextlib.suppress(OSError):
        _path_of(founder).unlink()


def _path_of(founder: str) -> Path:
    return platformdirs.user_state_path("peermean") / "keys" / f"{founder}.key"
