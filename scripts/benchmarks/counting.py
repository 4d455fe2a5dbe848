"""Counts what the peers of this process send."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from unittest import mock

from peers.mesh.roster import Roster
from peers.transport.packets import Buffer


@contextlib.contextmanager
def sent_messages() -> Iterator[dict[str, list[int]]]:
    """Yield the size of each message so far, by its sender's id."""
    sizes: dict[str, list[int]] = collections.defaultdict(list)
    send = Roster.send

    def counted(roster: Roster, peer: str, parts: Sequence[Buffer], bulk_tag: object = None) -> None:
        sizes[roster.me].append(sum(map(len, parts)))
        send(roster, peer, parts, bulk_tag)

    with mock.patch.object(Roster, "send", counted):
        yield sizes
