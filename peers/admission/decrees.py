"""The organiser's latest word on each subject. It is kept on disk, so that a restart does not undo it."""

import contextlib
import hashlib
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from peers import files
from peers.admission.invitations import Certificate, Decree, Invitation, is_revoked, revocation_of
from peers.errors import LinkError
from peers.limits import MAX_DECREES

logger = logging.getLogger(__name__)

SUFFIX = ".decree1"  # with the format's version


class Decrees:
    """A file for each subject, so that several processes can share the folder."""

    def __init__(self, invitation: Invitation, more_folders: Sequence[Path] = ()) -> None:
        self.latest: dict[str, Decree] = {}
        self._invitation = invitation
        self._folders = files.state_folders(Path("decrees", invitation.folder_name), more_folders)
        self.read()

    def read(self, subject: str | None = None) -> None:
        """Learn what other processes have stored, on one subject or on all."""
        for folder in self._folders:
            with contextlib.suppress(OSError):
                for path in [_file_of(subject, folder)] if subject else folder.glob(f"*{SUFFIX}"):
                    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):  # a peer brings it again
                        self._learn(msgspec.msgpack.decode(path.read_bytes(), type=Decree))

    def revocation_of(self, certificate: Certificate) -> Decree | None:
        revocation = self.latest.get(revocation_of(certificate.name))
        return revocation if revocation and is_revoked(certificate, revocation) else None

    def objection_to(self, certificate: Certificate) -> str:
        """Return why it is no longer good, or an empty string."""
        is_ended = self.revocation_of(certificate) is not None
        return f"the organiser has revoked {certificate.title}" if is_ended else certificate.expiry()

    def learn(self, decrees: Iterable[Decree]) -> list[Decree]:
        """Return those that are news. Raises LinkError for a forged one."""
        news = [decree for decree in decrees if self._learn(decree)]
        for folder in self._folders if news else ():
            try:
                _store(folder, news)
            except OSError as error:
                logger.warning("The organiser's decrees cannot be kept in %s: %s", folder, error.strerror)
        return news

    def _learn(self, decree: Decree) -> bool:
        known = self.latest.get(decree.subject)
        if decree.serial <= known.serial if known else len(self.latest) >= MAX_DECREES:
            return False
        if not self._invitation.vouches_for(decree):
            raise LinkError("it passed on a decree that the organiser has not signed")
        self.latest[decree.subject] = decree
        return True


def _store(folder: Path, decrees: Iterable[Decree]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for decree in decrees:
        with files.replacing(_file_of(decree.subject, folder)) as draft:
            draft.write_bytes(msgspec.msgpack.encode(decree))


def _file_of(subject: str, folder: Path) -> Path:
    return folder / f"{hashlib.sha256(subject.encode()).hexdigest()[:16]}{SUFFIX}"
