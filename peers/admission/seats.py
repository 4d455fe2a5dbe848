"""Turns a link into one machine's own certificate, under a name that nobody else in the run has."""

import itertools
import time
from collections.abc import Callable, Collection

from msgspec.structs import replace

from peers.admission.invitations import Certificate, Organiser
from peers.admission.register import Entry, Register
from peers.limits import MAX_PERSON_NAME, MAX_RENEWALS


def seat_for(
    link: Certificate,
    holder: bytes,
    wanted_name: str,
    organiser: Organiser,
    register: Register,
    objection_to: Callable[[Certificate], str],
    reserved: Collection[str],
) -> Entry:
    """Return a new entry for the register. A machine that asks again keeps its name and its seat.

    :raises ValueError: with why it gets none.
    """
    known = register.entries.get(holder)
    terms = Certificate(link.run, wanted_name, holder, time.time_ns(), link.expires)
    terms = replace(known.certificate, expires=link.expires) if known else terms
    if known and not known.links:
        raise ValueError("that key belongs to an invitation")
    if objection := objection_to(terms):
        raise ValueError(objection if known else f"{objection}, so nobody can take that name")
    if known and known.certificate.expires >= link.expires:
        return known
    if len(register.seats_of(link)) >= link.seats:
        raise ValueError(f"all {link.seats} seat(s) of {link.title} are taken. Ask the organiser for another")
    if not known:
        taken = {each.casefold() for each in [*reserved, *(one.certificate.name for one in register.entries.values())]}
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        named = (replace(terms, name=wanted_name[: MAX_PERSON_NAME - len(each)] + each) for each in suffixes)
        terms = next(each for each in named if each.name.casefold() not in taken and not objection_to(each))
    return Entry(organiser.certify(terms), (*(known.links if known else ()), link.holder)[-MAX_RENEWALS:])
