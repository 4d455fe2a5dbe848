"""Everything that members say while they check a round's reducers, with its limits."""

from typing import Annotated

from msgspec import Meta, field

from averaging.limits import MAX_SEATS, MAX_SKETCH_ROWS, SKETCH_VALUES
from averaging.protocol.wire.fields import Count, Digest, Id
from averaging.protocol.wire.messages import RoundMessage, SeatId, SeatIds

ROW_BYTES = 4 * SKETCH_VALUES  # float32, least significant byte first

Rows = Annotated[bytes, Meta(max_length=MAX_SKETCH_ROWS * ROW_BYTES)]
Digests = Annotated[dict[SeatId, Digest], Meta(max_length=MAX_SEATS)]
Shards = Annotated[tuple[SeatId, ...], Meta(max_length=MAX_SEATS)]  # by their reducers


class Held(RoundMessage, frozen=True, tag="held"):
    """I hold all the means that I need, so no reducer can change them any more."""

    pledge: Digest = b""  # a voter's hash of the nonce that it will reveal
    dropped: SeatIds = frozenset()  # with each new set the audit starts again


class Reveal(RoundMessage, frozen=True, tag="reveal"):
    nonce: Id


class Sketch(RoundMessage, frozen=True, tag="sketch"):
    """Random projections of each section: of my scaled contribution, and of the mean that I hold."""

    contribution: Rows
    mean: Rows
    mean_digests: Digests  # by reducer


class AskEvidence(RoundMessage, frozen=True, tag="ask-evidence"):
    """I reduce this chunk a second time. Send me your contribution to it, and the mean if you made that."""

    chunk: Count


class Evidence(RoundMessage, frozen=True, tag="evidence"):
    """Followed by the bytes, as they first travelled."""

    chunk: Count
    is_mean: bool
    receipts: Digests = field(
        default_factory=dict
    )  # with a shard's last mean: a hash of all that each member has sent its reducer
    version: Count = 0  # how many seats were dropped. Other messages overtake it, so it must say.


class Doubt(RoundMessage, frozen=True, tag="doubt"):
    """I have found these shards false. Check them yourself, before I abort."""

    shards: Shards


class Checked(RoundMessage, frozen=True, tag="checked"):
    """I have checked the shards that you doubt."""


AuditMessage = Held | Reveal | Sketch | AskEvidence | Evidence | Doubt | Checked
