"""The invitations and links that a run's organiser has given out, and the seats that those links have given."""

import contextlib
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from peers import files
from peers.admission.invitations import Certificate, Invitation, Key
from peers.limits import MAX_REGISTERED, MAX_RENEWALS

logger = logging.getLogger(__name__)

SUFFIX = ".invited1"  # with the format's version


class Entry(msgspec.Struct, frozen=True, array_like=True):
    certificate: Certificate
    links: Annotated[tuple[Key, ...], msgspec.Meta(max_length=MAX_RENEWALS)] = ()  # that gave or renewed this seat


class Register:
    """A file for each entry, so that several processes can share the folder. It holds no secret."""

    def __init__(self, invitation: Invitation, more_folders: Sequence[Path] = ()) -> None:
        self.entries: dict[bytes, Entry] = {}  # by the holder's key
        self._invitation = invitation
        self._folders = files.state_folders(Path("invitations", invitation.folder_name), more_folders)
        self._read: set[str] = set()
        self.refresh()

    def refresh(self) -> list[Entry]:
        """Return what other processes have added."""
        found = []
        for folder in self._folders:
            with contextlib.suppress(OSError):
                for name in sorted(each for each in set(os.listdir(folder)) - self._read if each.endswith(SUFFIX)):
                    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
                        found.append(msgspec.msgpack.decode((folder / name).read_bytes(), type=Entry))
                        self._read.add(name)
        news = [each for each in found if self._is_news(each)]
        for each in sorted(news, key=lambda each: (each.certificate.expires, len(each.links))):
            self.entries[each.certificate.holder] = each
        return news

    def add(self, entry: Entry) -> bool:
        """Return whether it is news. Raises OSError if it cannot be stored, and then it does not count."""
        if not self._is_news(entry):
            return False
        name = f"{entry.certificate.signature[:16].hex()}-{len(entry.links)}{SUFFIX}"
        for folder in reversed(self._folders):
            files.write(folder / name, msgspec.msgpack.encode(entry))
        self._read.add(name)
        self.entries[entry.certificate.holder] = entry
        return True

    def learn(self, entries: Iterable[Entry]) -> list[Entry]:
        """As `add`, for entries that are stored elsewhere too. Return those that are news."""
        news = []
        try:
            for each in entries:
                news += [each] if self.add(each) else []
        except OSError as error:
            logger.warning("The list of invitations cannot be kept in %s: %s", self._folders[-1], error.strerror)
        return news

    def seats_of(self, link: Certificate) -> list[Certificate]:
        return [each.certificate for each in self.entries.values() if link.holder in each.links]

    def _is_news(self, entry: Entry) -> bool:
        certificate = entry.certificate
        if known := self.entries.get(certificate.holder):
            is_wanted = (certificate.expires, len(entry.links)) > (known.certificate.expires, len(known.links))
        else:
            is_wanted = len(self.entries) < MAX_REGISTERED
        return is_wanted and bool(certificate.name) and self._invitation.vouches_for(certificate)
