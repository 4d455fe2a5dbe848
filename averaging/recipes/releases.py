"""The organiser's signed word on which recipe a run has."""

from collections.abc import Mapping
from typing import Annotated

import msgspec

from averaging.limits import MAX_RECIPE_BYTES
from averaging.protocol.wire.fields import Count, Digest
from peers.admission.invitations import Decree, Organiser

SUBJECT = "recipe"


class Release(msgspec.Struct, frozen=True, array_like=True):
    number: Count  # which only ever rises
    digest: Digest
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_RECIPE_BYTES)]
    restores: Count = 0  # the earlier number that had these files, if the one before this was backed out


def release_in(decrees: Mapping[str, Decree]) -> Release | None:
    return msgspec.msgpack.decode(decrees[SUBJECT].content, type=Release) if SUBJECT in decrees else None


def next_decree(organiser: Organiser, run: str, decrees: Mapping[str, Decree], release: Release) -> Decree:
    """Return one that gives `release` the next number."""
    last = release_in(decrees)
    content = msgspec.msgpack.encode(msgspec.structs.replace(release, number=last.number + 1 if last else 1))
    return organiser.decree(run, SUBJECT, content, after=decrees[SUBJECT].serial if last else 0)
