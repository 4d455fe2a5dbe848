"""What a peer tells an observer about itself, with its limits."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from averaging.limits import (
    MAX_CURVES,
    MAX_DEPARTURES,
    MAX_INCIDENTS,
    MAX_KEPT_COPIES,
    MAX_NAMED_RELAYED,
    MAX_NOTE_REASON,
    MAX_NOTES,
    MAX_READINGS,
    MAX_SEATS,
)
from averaging.protocol.run.credit import Credit
from averaging.protocol.run.orders import NO_ORDER, Hex, Order
from averaging.protocol.run.positions import Position
from averaging.protocol.wire.fields import Count, Digest, Name, PeerName
from averaging.protocol.wire.messages import AveragingMode, Message

Figure = Annotated[float, Meta(ge=0, le=1e18)]  # small enough to add up
Loss = Annotated[float, Meta(ge=-1e300, le=1e300)]
Cause = Annotated[str, Meta(max_length=MAX_NOTE_REASON)]
Share = Annotated[float, Meta(ge=0, le=1)]
Activity = Literal[
    "joining", "behind", "cut off", "training", "paused", "stopped", "upgrading", "finishing", "finished"
]


class Note(Struct, frozen=True, array_like=True):
    """A round, or a step that failed without one."""

    id: Digest
    age: Figure
    seconds: Figure
    members: Annotated[int, Meta(ge=0, le=MAX_SEATS)]
    loss: Loss | None
    failure: Cause
    step: Count | None = None  # that it has led to, under `attach`
    has_bad_loss: bool = False  # a member has reported NaN or infinity


class Copy(Struct, frozen=True, array_like=True):
    """The newest state that a keeper has stored, if any."""

    step: Count | None
    age: Figure | None
    problem: Cause  # why its last try brought no newer one
    every: Figure = 0.0  # seconds between two copies
    unreadable: Cause = ""  # names the files that it has passed over
    line: Annotated[tuple[tuple[Count, Hex], ...], Meta(max_length=MAX_KEPT_COPIES)] = ()  # steps, with labels
    failed_generation: Count = 0  # of a rollback whose last try has failed


class Entered(Struct, frozen=True, array_like=True):
    step: Count  # at which its `attach` returned
    age: Figure


class Seated(Struct, frozen=True, array_like=True):
    """A member of a round."""

    peer: Name
    name: PeerName
    delivered: Share
    loss: Loss | None
    is_clipped: bool
    high_loss_rounds: Count  # in a row, in which its loss lay well above the median


class Incident(Struct, frozen=True, array_like=True):
    """Somebody was turned away, or else the run's recipe failed on their machine."""

    name: PeerName
    cause: Cause
    age: Figure
    recipe: Count = 0  # that failed


class Reading(Message, frozen=True, tag="reading"):
    """What a follower has measured of the run's model."""

    step: Count
    metrics: Annotated[dict[PeerName, Loss], Meta(max_length=MAX_CURVES)]
    lineage: Digest
    generation: Count
    name: PeerName = ""  # which the receiver takes from its invitation


class RunReport(Struct, frozen=True, array_like=True):
    """Where an attached peer or a keeper is in its run."""

    position: Position
    name: PeerName = ""
    activity: Activity | None = None
    order: Order = NO_ORDER
    samples: Figure = 0.0  # that its name has been credited with
    credit: Credit = {}  # if it was asked for
    alone: Cause = ""  # why its last round had no other member, although it knows of some
    clipped: Credit = {}  # with the credit
    recipe: Count = 0  # that `peermean join` has started
    entry: Entered | None = None


class Gone(Struct, frozen=True, array_like=True):
    """A link that has closed lately. An observer that saw that peer only through a relay cannot tell why."""

    peer: Name
    age: Figure
    reason: Cause


class Links(Struct, frozen=True, array_like=True):
    """To other members."""

    direct: Count = 0
    relayed: Count = 0
    relayed_to: Annotated[tuple[Name, ...], Meta(max_length=MAX_NAMED_RELAYED)] = ()  # the first few


class AskReport(Message, frozen=True, tag="ask-report"):
    wants_lists: bool = False  # which are the same on all: the credit, and the last round's members
    is_brief: bool = False  # only the very latest notes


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
    waiting: Share | None = None  # of its time, that it waits for rounds
    run: RunReport | None = None
    downloaded: Share | None = None  # of the state that it is fetching
    gone: Annotated[tuple[Gone, ...], Meta(max_length=MAX_DEPARTURES)] = ()
    parting: Cause | None = None  # it is leaving, and has sent this unasked. It is empty if nothing went wrong.
    links: Links = Links()
    has_crashed: bool = False  # so `parting` is its script's error
    members: Annotated[tuple[Seated, ...], Meta(max_length=MAX_SEATS)] = ()  # of its last round with samples
    incidents: Annotated[tuple[Incident, ...], Meta(max_length=MAX_INCIDENTS)] = ()
    readings: Annotated[tuple[Reading, ...], Meta(max_length=2 * MAX_READINGS)] = ()
