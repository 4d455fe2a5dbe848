"""The samples that each name has brought to a run."""

from collections.abc import Iterable, Mapping
from typing import Annotated

from msgspec import Meta

from averaging.limits import MAX_CREDITED
from averaging.protocol.wire.fields import Amount, PeerName

ANONYMOUS = "anonymous"
OTHERS = "others"
MOST_CREDIT = 1e18  # small enough to add up

Credit = Annotated[dict[PeerName, Amount], Meta(max_length=MAX_CREDITED + 1)]


def credited(before: Mapping[str, float], earned: Iterable[tuple[str, float]]) -> dict[str, float]:
    after = dict(before)
    for name, samples in earned:
        name = name or ANONYMOUS
        name = name if name in after or len(after) < MAX_CREDITED else OTHERS
        if samples and (name in after or len(after) <= MAX_CREDITED):
            after[name] = min(MOST_CREDIT, after.get(name, 0.0) + samples)
    return after
