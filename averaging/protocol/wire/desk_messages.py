"""What callers ask of the organiser's server, with its limits. Each request gets one answer."""

from typing import Annotated

from msgspec import Meta

from averaging.limits import MAX_RECIPE_BYTES, RECIPE_PIECE_BYTES
from averaging.protocol.wire.fields import Count, PeerName, Reason
from averaging.protocol.wire.messages import Message
from averaging.protocol.wire.report_messages import Cause

Hash = Annotated[bytes, Meta(min_length=32, max_length=32)]
Offset = Annotated[int, Meta(ge=0, le=MAX_RECIPE_BYTES)]
Data = Annotated[bytes, Meta(max_length=RECIPE_PIECE_BYTES)]


class AskSeat(Message, frozen=True, tag="ask-seat"):
    """I have shown a link. Sign a certificate for this key."""

    holder: Hash
    name: PeerName


class AskRecipe(Message, frozen=True, tag="ask-recipe"):
    digest: Hash
    offset: Offset


class PutRecipe(Message, frozen=True, tag="put-recipe"):
    """From the organiser, piece by piece and in order."""

    digest: Hash
    size: Offset
    offset: Offset
    data: Data


class Tried(Message, frozen=True, tag="tried"):
    """I am about to start this recipe, or it has ended with this fault. With recipe 0, I only want an answer."""

    recipe: Count
    fault: Cause = ""


class DeskAnswer(Message, frozen=True, tag="desk-answer"):
    data: Data = b""
    refusal: Reason = ""
    is_on_trial: bool = False  # the run's recipe may still be backed out


class Registered(Message, frozen=True, tag="registered"):
    """Between the organiser's machines: entries of the register. It gets no answer."""

    entries: bytes


DeskRequest = AskSeat | AskRecipe | PutRecipe | Tried
