"""One machine's folder for one run: its seat, its consent, the recipe, and where that runs."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import time
from pathlib import Path

from msgspec.structs import replace

from averaging.environment import STEPPED_SUFFIX
from averaging.recipes.archive import Recipe
from averaging.recipes.store import Store
from peers import files
from peers.admission import access
from peers.admission.invitations import Invitation


class Workplace:
    """It holds a lock until it is closed. Its methods raise OSError, or ValueError with the reason."""

    def __init__(self, root: Path, invitation: Invitation) -> None:
        name = re.sub(r"\W+", "-", invitation.run, flags=re.ASCII)[:40].strip("-") or "run"
        self.folder = root.expanduser().absolute() / f"{name}-{invitation.folder_name}"
        self.work = self.folder / "work"
        self.environments = self.folder / "environments"
        self.seat_file = self.folder / "my.invite"
        self.handover_file = self.folder / "handover.pt"
        self.stepped_file = self.handover_file.with_suffix(STEPPED_SUFFIX)
        self.store = Store(self.folder / "recipes")
        self._consent_file = self.folder / "consent"
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = (self.folder / ".lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise ValueError(
                f"Another `peermean join` is using {self.folder}. For a second seat on this machine, give it a --dir."
            ) from None

    def close(self) -> None:
        self._lock.close()

    @property
    def seconds_trained(self) -> float | None:
        """Since the script's first step, if it has taken one."""
        return time.time() - self.stepped_file.stat().st_mtime if self.stepped_file.exists() else None

    @property
    def has_consent(self) -> bool:
        return self._consent_file.exists()

    def note_consent(self, invitation: Invitation) -> None:
        files.write(self._consent_file, f"to run what organiser {invitation.fingerprint} signs\n".encode())

    def seat(self, given: Invitation) -> Invitation | None:
        """Return the invitation to train with, unless the link that was `given` has yet to be exchanged for one."""
        if not given.certificate.seats:
            return given
        stored = access.invitation_in(access.secret_from(self.seat_file)) if self.seat_file.exists() else None
        return stored and replace(stored, addresses=given.addresses)

    def keep_seat(self, seat: Invitation) -> None:
        files.write(self.seat_file, f"{seat.text}\n".encode(), mode=0o600)

    def private_key(self) -> bytes:
        """It is stored before a seat is asked for, so that an answer that gets lost costs no second seat."""
        if not (path := self.folder / "machine.key").exists():
            files.write(path, os.urandom(32), mode=0o600)
        return path.read_bytes()

    def lay_out(self, recipe: Recipe) -> None:
        """Put its files in the place of the last recipe's. What a script has written beside them stays."""
        listing = self.folder / "files.json"
        earlier: list[str] = json.loads(listing.read_bytes()) if listing.exists() else []
        files.write(listing, json.dumps(sorted({*earlier, *recipe.files})).encode())
        self.work.mkdir(exist_ok=True)
        for name in earlier:
            with contextlib.suppress(OSError):
                (path := self._inside(name)).unlink()
                # Python takes a cached module whose source has the same size and second.
                shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
                for parent in Path(name).parents[:-1]:
                    (self.work / parent).rmdir()
        for name, file in recipe.files.items():
            (path := self._inside(name)).parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path, mode=0o777 if file.is_executable else 0o666, is_durable=False) as draft:
                draft.write_bytes(file.content)
        files.write(listing, json.dumps(list(recipe.files)).encode())

    def _inside(self, name: str) -> Path:
        path = self.work / name
        if not path.parent.resolve().is_relative_to(self.work.resolve()):
            raise OSError(None, "a symbolic link leads out of the folder", str(path))
        return path
