"""`peermean join`: all that a volunteer types."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from averaging.cli.common import (
    Stop,
    client_mode_option,
    max_mbit_option,
    mistakes_explained,
    ranks_option,
    trainers_variables,
)
from averaging.cli.screen import Screen
from averaging.volunteering.hours import Hours

if TYPE_CHECKING:
    from peers.admission.invitations import Invitation


def _hours(_: click.Context, __: click.Parameter, typed: str | None) -> Hours:
    try:
        return Hours() if typed is None else Hours.parse(typed)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command(short_help="Volunteer for a run, with the link or invitation that its organiser gave you.")
@click.argument("link")
@click.option("--name", metavar="NAME", help="What the run calls this machine. An invitation has its own.")
@click.option("-y", "--yes", is_flag=True, help="Run the organiser's code without asking first.")
@click.option(
    "--dir",
    "root",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where to keep this machine's seat and the recipe. The default is in your data folder.",
)
@click.option("--hours", callback=_hours, metavar="FROM-TO", help="Train only then, such as 22:00-07:00 local time.")
@max_mbit_option
@client_mode_option
@ranks_option
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def join(
    link: str,
    name: str | None,
    yes: bool,
    root: Path | None,
    hours: Hours,
    max_mbit: float | None,
    client_mode: bool,
    ranks: int | None,
    arguments: tuple[str, ...],
) -> None:
    """Fetch the recipe that the run's organiser has signed, and train with it until the run ends or Ctrl-C.

    LINK is a link, an invitation, or the file of either. The command restarts the script after a crash, and follows
    each new recipe. ARGUMENTS after -- go to the script.

    \b
    Examples:
      peermean join LINK --name Ada
      peermean join my.invite --hours 22:00-07:00 --max-mbit 10 -- --batch-size 8
    """
    stop = Stop.with_hangups()

    import platformdirs

    from averaging.arguments import peer_name
    from averaging.cli.volunteer import Choices, Volunteer
    from averaging.volunteering.workplace import Workplace
    from peers import descriptors

    descriptors.raise_limit()
    with mistakes_explained(), contextlib.ExitStack() as stack:
        given, arguments = _invitation_in(link, arguments)
        variables = trainers_variables(1, max_mbit, client_mode=client_mode)
        name = None if name is None else peer_name(name, "--name")
        choices = Choices(name, yes, hours, max_mbit, ranks, variables, arguments)
        try:
            place = Workplace(root or platformdirs.user_data_path("peermean") / "runs", given)
            stack.callback(place.close)
            screen = Screen(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="peermean-"))))
            Volunteer(given, place, choices, screen, stop).run()
        except OSError as error:
            raise ValueError(
                f"Cannot use {error.filename or 'the disk'}: {error.strerror}. Mend that, or choose another --dir."
            ) from error
    sys.exit(128 + stop.signals[0] if stop else 0)


def _invitation_in(typed: str, arguments: tuple[str, ...]) -> tuple["Invitation", tuple[str, ...]]:
    """Return it, and the arguments that are left. The shell splits a link that was pasted with spaces in it."""
    from peers.admission import access, pasted

    if os.path.isfile(path := os.path.expanduser(typed.strip())):
        secret = access.secret_from(Path(path))
    elif not pasted.has_prefix(typed):
        raise ValueError("LINK is neither a file nor a link. A link begins with pmj1_, and an invitation with pmi1_.")
    else:
        secret, arguments = _pieced_together(typed, arguments)
    if invitation := access.invitation_in(secret):
        return invitation, arguments
    raise ValueError(
        "LINK is a key, and not a link or an invitation. The organiser makes those with `peermean invite`."
    )


def _pieced_together(typed: str, arguments: tuple[str, ...]) -> tuple[bytes, tuple[str, ...]]:
    from peers.admission import pasted

    for count in range(len(arguments)):
        with contextlib.suppress(ValueError):
            return pasted.secret_in(" ".join([typed, *arguments[:count]]), "LINK"), arguments[count:]
    return pasted.secret_in(" ".join([typed, *arguments]), "LINK"), ()
