"""A whole state in a file, which is read and written a piece at a time.

The file is the magic line, the length of the header in 8 bytes, the header in MessagePack, a hash of all that, and then
the tensors' bytes. The header has a hash of each piece of those. Format 1 lacks the hash of the header.
"""

import os
import weakref
from pathlib import Path
from typing import Self

import blake3
import msgspec
import torch

from averaging.protocol.wire.state_messages import Manifest
from averaging.tensors.buffers import Buffer, copy_bytes
from averaging.transfer.image import Contents, Image
from averaging.transfer.state import State
from peers import files
from peers.limits import MAX_MESSAGE

MAGIC = b"peermean keeper\n"
FORMAT_VERSION = 2
SUFFIX = ".state"


class NewerFormatError(ValueError):
    pass


class _Version(msgspec.Struct):
    version: int


class _Header(_Version):
    run: str
    manifest: Manifest


class StoredImage(Image):
    """Its file stays open for as long as the object lives, so it can still be served after it has been deleted."""

    def __init__(self, path: Path, descriptor: int, header: _Header, start: int, max_bytes: float) -> None:
        weakref.finalize(self, os.close, descriptor)
        super().__init__(header.manifest, max_bytes)
        self.path = path
        self.run = header.run
        self.progress = State.read(self.preview()).latest
        self.position = self.progress.position
        self._descriptor = descriptor
        self._start = start

    @classmethod
    def create(cls, path: Path, run: str, manifest: Manifest, max_bytes: float) -> Self:
        header = _Header(FORMAT_VERSION, run, manifest)
        packed = msgspec.msgpack.encode(header)
        head = MAGIC + len(packed).to_bytes(8, "big") + packed
        head += blake3.blake3(head).digest()
        image = cls(path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), header, len(head), max_bytes)
        image.write_at(0, memoryview(head))
        return image

    @classmethod
    def open(cls, path: Path) -> Self:
        """Raises ValueError if it is not a keeper's file."""
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise ValueError("it is not a keeper's file")
            length = file.read(8)
            packed = file.read(min(int.from_bytes(length, "big"), 2 * MAX_MESSAGE))
            try:
                if (version := msgspec.msgpack.decode(packed, type=_Version).version) not in (1, FORMAT_VERSION):
                    raise NewerFormatError(
                        f"it has format version {version}, or is damaged. Upgrade peermean to read it"
                    )
                header = msgspec.msgpack.decode(packed, type=_Header)
            except (msgspec.DecodeError, UnicodeDecodeError):
                raise ValueError("its header is damaged") from None
            digest = blake3.blake3(MAGIC + length + packed).digest()
            if version > 1 and file.read(len(digest)) != digest:
                raise ValueError("its header is damaged")
            image = cls(path, os.dup(file.fileno()), header, file.tell(), float("inf"))
        image.missing.clear()
        return image

    @property
    def saved_at(self) -> float:
        return os.fstat(self._descriptor).st_mtime

    def piece(self, index: int) -> memoryview:
        piece = self.pieces[index]
        return memoryview(os.pread(self._descriptor, piece.nbytes, self._start + piece.offset))

    def contents(self) -> Contents:
        """The tensors stay on disk."""
        return self.preview()

    def verify(self) -> None:
        if not all(self.is_promised(index, self.piece(index)) for index in range(len(self.pieces))):
            raise ValueError("it is cut short or damaged")

    def load(self) -> Contents:
        image = Image(self.manifest)
        if not all(image.fill(index, self.piece(index)) for index in range(len(self.pieces))):
            raise ValueError("it is cut short or damaged")
        return image.contents()

    def publish(self, path: Path) -> None:
        files.publish(self.path, path)
        self.path = path

    def write_at(self, offset: int, data: memoryview) -> None:
        while data:
            written = os.pwrite(self._descriptor, data, offset)
            offset += written
            data = data[written:]

    def _write(self, index: int, data: memoryview) -> None:
        piece = self.pieces[index]
        dtype = self.kinds[piece.tensor][0]
        if dtype.is_floating_point:
            copy = Buffer(len(data))
            copy_bytes(copy.bytes[: len(data)], data)
            if torch.isnan(copy.tensor(0, dtype, (len(data) // dtype.itemsize,))).any():
                raise ValueError("its state holds NaN")
        self.write_at(self._start + piece.offset, data)


def read_folder(folder: Path) -> tuple[list[StoredImage], dict[Path, Exception]]:
    """Return the keeper's files there whose headers can be read, and what is wrong with the others."""
    copies = []
    unreadable: dict[Path, Exception] = {}
    for path in sorted(each for each in folder.iterdir() if each.suffix == SUFFIX):
        try:
            copies.append(StoredImage.open(path))
        except (OSError, ValueError) as error:
            if os.path.lexists(path):  # otherwise its keeper has just deleted it
                unreadable[path] = error
    return copies, unreadable
