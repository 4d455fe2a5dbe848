"""Shows a volunteer who has signed a recipe and what will run, and asks."""

import signal

import click
from rich.filesize import decimal

from averaging.cli.common import say
from averaging.recipes.archive import REQUIREMENTS, Recipe
from averaging.recipes.releases import Release
from averaging.volunteering.workplace import Workplace
from peers.addresses import host_of
from peers.admission.invitations import Invitation
from peers.text import printable

SHOWN = 12


def describe(invitation: Invitation, release: Release, recipe: Recipe, place: Workplace) -> None:
    listed = recipe.files[REQUIREMENTS].content.decode(errors="replace") if REQUIREMENTS in recipe.files else ""
    requirements = [line for line in map(str.strip, listed.splitlines()) if line and not line.startswith("#")]
    rows = {
        "Run": f"{invitation.run}, at {host_of(invitation.addresses[0]) or invitation.addresses[0]}",
        "Signed by": f"the organiser with the fingerprint {invitation.fingerprint}",
        "Recipe": f"number {release.number}, {decimal(release.size)}: {_some_of(list(recipe.files))}",
        "It runs": f"python {recipe.script}",
        "It installs": _some_of(requirements) or "nothing",
        "Read it in": str(place.work),
    }
    say("\n".join(f"{label + ':':13}{printable(text, 2000)}" for label, text in rows.items()))
    say("This code, and each later recipe that the same organiser signs, runs with your rights.")


def ask() -> None:
    """Raises ClickException unless the answer is yes."""
    handlers = {each: signal.signal(each, signal.default_int_handler) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        is_wanted = click.confirm("Do you trust that organiser, and want to train?", err=True)
    except click.Abort:
        raise click.ClickException("There was no answer, so nothing was run. To agree ahead, pass --yes.") from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if not is_wanted:
        raise click.ClickException("Nothing was run, and no seat was taken.")


def _some_of(names: list[str]) -> str:
    return ", ".join(names[:SHOWN]) + f", and {len(names) - SHOWN} more" * (len(names) > SHOWN)
