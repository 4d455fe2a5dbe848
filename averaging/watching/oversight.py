"""The answers to an organiser's questions: who was let in or turned away, who trains what, and who harms the run."""

import collections
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from averaging.protocol.run.orders import NO_ORDER, Order
from averaging.protocol.run.positions import Position
from averaging.protocol.wire.report_messages import Report
from averaging.recipes import releases
from averaging.roles import orders
from averaging.roles.observer import Observer
from averaging.watching.records import Invited, Measured, Member, RecipeStatus, Trouble
from peers.admission.register import Register
from peers.mesh.roster import Roster
from peers.text import printable

HIGH_LOSS_ROUNDS = 5  # in a row, which a few hard batches do not explain
MAX_CONCERNS = 5
MAX_TROUBLES = 50


@dataclass(frozen=True)
class Signed:
    """What the organiser has said, whether or not a trainer has heard it."""

    order: Order = NO_ORDER
    recipe: RecipeStatus | None = None
    invitations: list[Invited] | None = None


def signed_for(observer: Observer) -> Signed:
    decrees, recipe = observer.roster.decrees, None
    if release := releases.release_in(decrees):
        published = decrees[releases.SUBJECT].serial / 1e9
        recipe = RecipeStatus(release.number, published, release.digest.hex(), release.restores or None)
    invitations = _invitations(observer.register, observer.roster) if observer.register else None
    return Signed(orders.order_in(decrees.get(orders.SUBJECT)), recipe, invitations)


def _invitations(register: Register, roster: Roster) -> list[Invited]:
    register.refresh()
    seats = collections.Counter(link for entry in register.entries.values() for link in entry.links)
    listed = []
    for entry in sorted(
        register.entries.values(), key=lambda each: (not each.certificate.seats, each.certificate.issued)
    ):
        own, link = entry.certificate, register.entries.get(entry.links[-1]) if entry.links else None
        objection = roster.objection_to(own)
        listed.append(
            Invited(
                shown(own.name),
                "valid" if not objection else "expired" if objection == own.expiry() else "revoked",
                own.expires if math.isfinite(own.expires) else None,
                own.seats or None,
                seats.get(own.holder, 0) if own.seats else None,
                shown(link.certificate.name) if link else None,
            )
        )
    return listed


def members_in(reports: Iterable[Report]) -> list[Member]:
    """Of those who were in the last round, the one who has watched the longest can tell the most."""

    def worth(report: Report) -> tuple[int, int]:
        return max((note.step or 0 for note in report.notes), default=0), report.rounds

    best = max((each for each in reports if each.members), key=worth, default=None)
    return [
        Member(
            printable(each.peer),
            shown(each.name) or None,
            each.delivered,
            each.loss,
            each.is_clipped,
            each.high_loss_rounds >= HIGH_LOSS_ROUNDS,
        )
        for each in (best.members if best else ())
    ]


def concerns_about(members: Collection[Member]) -> list[str]:
    found = []
    for each in members:
        name = each.name or each.id
        if each.is_clipped:
            found.append(f"{name} harms the run: its values lie far from the others', and are cut down.")
        elif each.is_suspect:
            found.append(f"{name} may harm the run: its loss stays well above the others'. Its data may be broken.")
    more = len(found) - MAX_CONCERNS
    return found[:MAX_CONCERNS] + [f"So it is with {more} more."] * (more > 0)


def troubles_in(reports: Iterable[Report], *, of_recipes: bool) -> list[Trouble]:
    incidents = (each for report in reports for each in report.incidents if bool(each.recipe) == of_recipes)
    latest: dict[tuple[str, str, int], Trouble] = {}
    for each in sorted(incidents, key=lambda each: each.age):
        trouble = Trouble(shown(each.name) or None, printable(each.cause), each.age, each.recipe or None)
        latest.setdefault((each.name, each.cause, each.recipe), trouble)
    return list(latest.values())[:MAX_TROUBLES]


def measured_in(reports: Iterable[Report], best: Position | None) -> list[Measured]:
    readings = (each for report in reports for each in report.readings)
    found = {
        (reading.step, shown(name), reading.name): value
        for reading in readings
        if best and (reading.lineage[:8], reading.generation) == (best.lineage[:8], best.generation)
        for name, value in reading.metrics.items()
    }
    return [Measured(name, step, value, by and shown(by)) for (step, name, by), value in sorted(found.items())]


def shown(name: str) -> str:
    """A joiner between two characters is part of some scripts and emoji."""
    return "\u200d".join("\u200c".join(map(printable, part.split("\u200c"))) for part in name.split("\u200d"))
