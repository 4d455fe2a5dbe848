"""What a peer tells an observer about itself, with its limits."""

from typing import Annotated

from msgspec import Meta, Struct

from averaging.limits import MAX_NOTE_REASON, MAX_NOTES, MAX_SEATS
from averaging.protocol.fields import Count, Digest
from averaging.protocol.messages import AveragingMode, Message

Figure = Annotated[float, Meta(ge=0, le=1e18)]  # small enough to add up
Loss = Annotated[float, Meta(ge=-1e300, le=1e300)]


class Note(Struct, frozen=True, array_like=True):
    """A round, or a step that failed without one."""

    id: Digest
    age: Figure
    seconds: Figure
    members: Annotated[int, Meta(ge=0, le=MAX_SEATS)]
    loss: Loss | None
    failure: Annotated[str, Meta(max_length=MAX_NOTE_REASON)]


class Copy(Struct, frozen=True, array_like=True):
    """The newest state that a keeper has stored, if any."""

    step: Count | None
    age: Figure | None
    problem: Annotated[str, Meta(max_length=MAX_NOTE_REASON)]  # why its last try brought no newer one


class AskReport(Message, frozen=True, tag="ask-report"):
    pass


class Report(Message, frozen=True, tag="report"):
    mode: AveragingMode
    step: Count | None
    samples_per_second: Figure | None
    bandwidth: Figure | None  # in bytes a second
    rounds: Count
    failures: Count
    notes: Annotated[tuple[Note, ...], Meta(max_length=MAX_NOTES)]  # the latest rounds and the latest failures
    copy: Copy | None = None  # from a keeper
    pace: Figure | None = None  # seconds of training for one step
    waiting: Annotated[float, Meta(ge=0, le=1)] | None = None  # the share of its time that it waits for rounds
