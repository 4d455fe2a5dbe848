"""What the voters commit. Members that report the same digest of it apply the same bytes, with the same meaning."""

import blake3
import msgspec

from averaging.protocol.wire.messages import Plan


class Entry(msgspec.Struct, array_like=True):
    """Of one chunk."""

    hash: bytes  # of its mean, as that travelled
    contributors: int  # a place in the manifest's list of those
    clipped: tuple[int, ...]  # seats


class RoundManifest(msgspec.Struct, array_like=True):
    plan: Plan  # whose claims give the round's position, credit and orders
    contributors: list[tuple[int, ...]]  # each set of seats once, since most chunks share theirs
    chunks: list[Entry]

    def digest(self) -> bytes:
        return blake3.blake3(msgspec.msgpack.encode(self)).digest()
