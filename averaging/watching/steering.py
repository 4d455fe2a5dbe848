"""Brings the organiser's decrees to a run, and says what came of them."""

import time

from msgspec.structs import replace

from averaging.protocol.run.orders import Order, RunState, latest_of
from averaging.protocol.wire.report_messages import Report
from averaging.roles import orders
from averaging.roles.observer import Observer
from averaging.timeouts import LAST_COPY_SECONDS, REFRESH_SECONDS
from averaging.watching.summary import leading_position
from peers import loop
from peers.admission.invitations import UNLESS_CITED, Decree, Organiser, revocation_of
from peers.text import printable

_DOINGS = {"running": "train", "paused": "pause", "stopped": "stop"}


class Steering:
    """Its methods raise ValueError with what went wrong."""

    def __init__(self, organiser: Organiser, run: str, observer: Observer) -> None:
        self._invitation = organiser.invite(run)
        self._organiser = organiser
        self._run = run
        self._observer = observer
        self._decrees = observer.roster.decrees

    def revoke(self, name: str, *, with_seats: bool = False) -> str:
        subject, register = revocation_of(name), self._observer.register
        assert register is not None
        places = [report.run for report in loop.run(self._reports()) if report.run]
        given = [each.certificate for each in register.entries.values()]
        given = [each for each in given if revocation_of(each.name) == subject]
        seated = [seat.name for link in given for seat in register.seats_of(link)]
        subjects = [subject, *map(revocation_of, seated if with_seats else ())]
        told = loop.run(self._proclaim(list(map(self._revocation, subjects))))
        spread = f"{told} peer(s) know, and they tell the rest."
        if any(each.seats for each in given):
            fate = "are out too" if with_seats else "stay, unless you add --with-seats"
            return f"Revoked the link {name}. The {len(seated)} machine(s) that it has admitted {fate}. {spread}"
        if given or subject in {revocation_of(each) for place in places for each in [place.name, *place.credit]}:
            return f"Revoked the invitation of {name}. {spread}"
        return f"Revoked any invitation of {name}, but nobody of that name has trained in this run. Check the spelling."

    def _revocation(self, subject: str) -> Decree:
        earlier = self._decrees[subject].serial if subject in self._decrees else 0
        return self._organiser.decree(self._run, subject, UNLESS_CITED, after=earlier)

    def order(self, lr_scale: float | None, state: RunState | None, rollback: int | None = None) -> str:
        """What is left out stays as it is."""
        may_be_empty = self._stored.state == "stopped" and state == "running"  # everyone has left, as they were told
        reports = loop.run(self._reports(may_be_empty=may_be_empty))
        position = leading_position(reports)
        position = position if position and (position.rounds or position.generation) else None
        if not (may_be_empty or position):
            raise ValueError("The run has held no round yet, so it cannot take an order. Try again once it has.")
        stored = self._stored
        lineage = position.lineage.hex() if position else stored.lineage
        places = [each.run for each in reports if each.run and each.run.position.lineage.hex() == lineage]
        in_force = [each.order for each in places if self._is_genuine(each.order)]
        last = latest_of([*in_force, stored if stored.lineage == lineage else None])
        order = replace(last, lineage=lineage, serial=max(last.serial, stored.serial), state=state or last.state)
        order = order if lr_scale is None else replace(order, lr_scale=lr_scale)
        if rollback is not None:
            generation = 1 + max([order.generation, *(each.position.generation for each in places)])
            step, label = _copy_before(rollback, lineage, reports)
            order = replace(order, generation=generation, copy=label, step=step, rolled_back_at=round(time.time()))
        told = loop.run(
            self._proclaim([orders.decree_for(self._organiser, self._run, order)], may_be_empty=may_be_empty)
        )
        rate = f", at {order.lr_scale:g} times the schedule's rate" * (order.lr_scale != 1 or lr_scale is not None)
        spread = f"{told} peer(s) know, and they tell" if told else "This machine's next peer will tell"
        if rollback is not None:
            self._wait_for_the_keeper(order)
            return f"The run is back at step {order.step}, and is to {_DOINGS[order.state]}{rate}."
        return f"The run is to {_DOINGS[order.state]}{rate}. {spread} the rest."

    def _wait_for_the_keeper(self, order: Order) -> None:
        """The rollback holds once a keeper has stored its copy again, as the first of the new generation."""
        deadline = time.monotonic() + LAST_COPY_SECONDS
        while time.monotonic() < deadline:
            keepers = [(each.copy, each.run) for each in loop.run(self._reports(may_be_empty=True)) if each.copy]
            if any(run and run.position.generation >= order.generation for _, run in keepers):
                return
            if keepers and not any((order.step, order.copy) in copy.line for copy, _ in keepers):
                raise ValueError(
                    f"The copy of step {order.step} is damaged. Give the order again, for the one before it."
                )
            if failed := [copy for copy, _ in keepers if copy.failed_generation == order.generation]:
                why = printable(failed[0].problem) or "see its log"
                raise ValueError(f"The keeper could not roll back, and goes on trying: {why}.")
            time.sleep(REFRESH_SECONDS / 4)
        raise ValueError("No keeper has confirmed the rollback. The order stands, and `status` shows when it is done.")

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

    async def _proclaim(self, decrees: list[Decree], *, may_be_empty: bool = False) -> int:
        """A link keeps its order, so a peer that reports afterwards has them."""
        self._observer.roster.proclaim(decrees)
        return len(await self._reports(may_be_empty=may_be_empty))


def _copy_before(step: int, lineage: str, reports: list[Report]) -> tuple[int, str]:
    """Return the step and label of the keepers' newest copy at or before `step`."""
    keepers = [(each.run.position, each.copy) for each in reports if each.copy and each.run]
    keepers = [(position, copy) for position, copy in keepers if position.lineage.hex() == lineage]
    generation = max((position.generation for position, _ in keepers), default=0)
    kept = [each for position, copy in keepers if position.generation == generation for each in copy.line]
    if not kept:
        raise ValueError("No keeper with a copy of this run answers, so there is nothing to go back to.")
    if (first := min(steps for steps, _ in kept)) > step:
        raise ValueError(f"The keeper's earliest copy is of step {first}, so the run cannot go back to step {step}.")
    return max(reversed([each for each in kept if each[0] <= step]), key=lambda each: each[0])
