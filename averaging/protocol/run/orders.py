"""What the organiser has told a run to do."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from averaging.limits import MAX_LR_SCALE
from averaging.protocol.wire.fields import Count

Hex = Annotated[str, Meta(pattern=r"^(?:[0-9a-f]{2}){0,64}\Z")]  # text, so that any checkpoint can hold it
RunState = Literal["running", "paused", "stopped"]


class Order(Struct, frozen=True, array_like=True):
    """Each says everything, so only the one with the highest serial matters."""

    lineage: Hex = ""  # of the history that it is for, so that a new run of the same name starts afresh
    lr_scale: Annotated[float, Meta(ge=0, le=MAX_LR_SCALE)] = 1.0
    state: RunState = "running"
    serial: Count = 0
    signature: Hex = ""
    generation: Count = 0  # that the last rollback began
    copy: Hex = ""  # the label of the position that it went back to
    step: Count = 0  # of that position
    rolled_back_at: Count = 0  # seconds since 1970, by the organiser's clock


NO_ORDER = Order()


def latest_of(orders: Iterable[Order | None]) -> Order:
    return max(filter(None, orders), key=lambda order: order.serial, default=NO_ORDER)
