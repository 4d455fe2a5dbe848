"""Brings the organiser's decrees to a run, and says what came of them."""

from msgspec.structs import replace

from averaging.protocol.run.orders import Order, RunState, latest_of
from averaging.protocol.wire.report_messages import Report
from averaging.roles import orders
from averaging.roles.observer import Observer
from averaging.watching.summary import leading_position
from peers import loop
from peers.admission.invitations import Decree, Organiser, revocation_of

_DOINGS = {"running": "train", "paused": "pause", "stopped": "stop"}


class Steering:
    """Its methods raise ValueError with what went wrong."""

    def __init__(self, organiser: Organiser, run: str, observer: Observer) -> None:
        self._invitation = organiser.invite(run)
        self._organiser = organiser
        self._run = run
        self._observer = observer
        self._decrees = observer.roster.decrees

    def revoke(self, name: str) -> str:
        subject = revocation_of(name)
        places = [report.run for report in loop.run(self._reports()) if report.run]
        earlier = self._decrees[subject].serial if subject in self._decrees else 0
        told = loop.run(self._proclaim(self._organiser.decree(self._run, subject, after=earlier)))
        if subject in {revocation_of(each) for place in places for each in [place.name, *place.credit]}:
            return f"Revoked the invitation of {name}. {told} peer(s) know, and they tell the rest."
        return f"Revoked any invitation of {name}, but nobody of that name has trained in this run. Check the spelling."

    def order(self, lr_scale: float | None, state: RunState | None) -> str:
        """What is left out stays as it is."""
        may_be_empty = self._stored.state == "stopped" and state == "running"  # everyone has left, as they were told
        reports = loop.run(self._reports(may_be_empty=may_be_empty))
        position = leading_position(reports)
        if not (may_be_empty or (position and position.rounds)):
            raise ValueError("The run has held no round yet, so it cannot take an order. Try again once it has.")
        stored = self._stored
        lineage = position.lineage.hex() if position and position.rounds else stored.lineage
        places = [each.run for each in reports if each.run and each.run.position.lineage.hex() == lineage]
        in_force = [each.order for each in places if self._is_genuine(each.order)]
        last = latest_of([*in_force, stored if stored.lineage == lineage else None])
        order = Order(lineage, last.lr_scale if lr_scale is None else lr_scale, state or last.state)
        order = replace(order, serial=max(last.serial, stored.serial))
        told = loop.run(self._proclaim(orders.decree_for(self._organiser, self._run, order), may_be_empty=may_be_empty))
        rate = f", at {order.lr_scale:g} times the schedule's rate" * (order.lr_scale != 1 or lr_scale is not None)
        spread = f"{told} peer(s) know, and they tell" if told else "This machine's next peer will tell"
        return f"The run is to {_DOINGS[order.state]}{rate}. {spread} the rest."

    @property
    def _stored(self) -> Order:
        return orders.order_in(self._decrees.get(orders.SUBJECT))

    def _is_genuine(self, order: Order) -> bool:
        return orders.is_genuine(order, self._invitation)

    async def _reports(self, *, may_be_empty: bool = False) -> list[Report]:
        observer = self._observer
        if not observer.watched:
            await observer.roster.refresh()
        reports = [each for peer, each in (await observer.poll()).items() if each and peer not in observer.exits]
        if reports or may_be_empty:
            return reports
        why = f"a peer of this run is listed, but {observer.obstacle}" if observer.obstacle else "no peer of it answers"
        raise ValueError(f"The run has not been told, because {why}. Check its name, the key, and its keeper.")

    async def _proclaim(self, decree: Decree, *, may_be_empty: bool = False) -> int:
        """A link keeps its order, so a peer that reports afterwards has the decree."""
        self._observer.roster.proclaim([decree])
        return len(await self._reports(may_be_empty=may_be_empty))
