"""The kinds of field that messages have. A decoder refuses a value outside its bounds."""

import sys
from typing import Annotated

from msgspec import Meta

from averaging.limits import MAX_LINKED_PEERS, MAX_MEMBERS, MAX_NAME, MAX_PEER_NAME, MAX_REASON, MAX_TENSORS

NEVER = float("inf")
MOST_COUNT = (1 << 62) - 1

Id = Annotated[bytes, Meta(min_length=16, max_length=16)]
Digest = Annotated[bytes, Meta(max_length=32)]
Name = Annotated[str, Meta(max_length=MAX_NAME)]
PeerName = Annotated[str, Meta(max_length=MAX_PEER_NAME)]
Reason = Annotated[str, Meta(max_length=MAX_REASON)]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]  # which rules out NaN and infinity
Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
GroupSize = Annotated[int, Meta(ge=1, le=MAX_MEMBERS)]
Peers = Annotated[frozenset[Name], Meta(max_length=MAX_LINKED_PEERS)]
Schema = Annotated[tuple[tuple[Name, Name], ...], Meta(max_length=MAX_TENSORS + 8)]  # settings, then tensors
