"""An order as the organiser signs it, which is a decree on one subject."""

from collections.abc import Callable

import msgspec

from averaging.protocol.run.news import Published
from averaging.protocol.run.orders import NO_ORDER, Order
from averaging.protocol.run.progress import Progress
from averaging.recipes.releases import release_in
from averaging.services import Service
from peers.admission import gatekeeper
from peers.admission.gatekeeper import Badge
from peers.admission.invitations import Decree, Invitation, Organiser
from peers.mesh.roster import Roster

SUBJECT = "order"


class Orders(Service):
    def __init__(self, roster: Roster, listener: Callable[[Order], None]) -> None:
        super().__init__(roster)
        self._listener = listener

    def on_decree(self, decree: Decree) -> None:
        if decree.subject == SUBJECT:
            self._listener(order_in(decree))


class Upgrades(Service):
    def __init__(self, roster: Roster, listener: Callable[[Published], None]) -> None:
        super().__init__(roster)
        self._listener = listener

    def on_decree(self, decree: Decree) -> None:
        if release := release_in({decree.subject: decree}):
            self._listener(Published(release.number))


def decree_for(organiser: Organiser, run: str, order: Order) -> Decree:
    """It replaces the order whose serial `order` still has."""
    return organiser.decree(run, SUBJECT, _content(order), after=order.serial)


def order_in(decree: Decree | None) -> Order:
    if decree is None or decree.subject != SUBJECT:
        return NO_ORDER
    content = msgspec.msgpack.decode(decree.content, type=list)
    return msgspec.convert([*content[:3], decree.serial, decree.signature.hex(), *content[3:]], Order)


def is_genuine(order: Order, invitation: Invitation | None) -> bool:
    if invitation is None:
        return False
    signature = bytes.fromhex(order.signature)
    return invitation.vouches_for(Decree(invitation.certificate.run, SUBJECT, order.serial, _content(order), signature))


def is_organisers(peer: str, badge: bytes, invitation: Invitation) -> bool:
    try:
        shown = msgspec.msgpack.decode(badge, type=Badge)
    except (msgspec.DecodeError, ValueError):
        return False
    return not shown.certificate.name and gatekeeper.is_genuine(invitation, peer, shown)


def check_generation(progress: Progress, invitation: Invitation | None) -> None:
    """Raise ValueError if the state claims a rollback that this run's organiser has not signed."""
    generation, order = progress.position.generation, progress.order
    if invitation and generation and not (generation <= order.generation and is_genuine(order, invitation)):
        raise ValueError("it claims a rollback that the organiser has not ordered")


def _content(order: Order) -> bytes:
    rollback = [order.generation, order.copy, order.step, order.rolled_back_at] if order.generation else []
    return msgspec.msgpack.encode([order.lineage, order.lr_scale, order.state, *rollback])
