"""`peermean invite`, `revoke` and `control`: what only a run's organiser can do."""

import contextlib
import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from averaging.cli.common import (
    Finite,
    addresses_in,
    join_option,
    mistakes_explained,
    say,
    swarm_of,
    visitor,
    warn_if_private,
    write_secret,
)
from averaging.limits import MAX_LR_SCALE

if TYPE_CHECKING:
    from averaging.watching.steering import Steering
    from peers.admission.invitations import Organiser

DAY = 86_400
MOST_DAYS = 36_500

_key_option = click.option(
    "--key-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The organiser's key. The default is PEERMEAN_ACCESS_KEY or PEERMEAN_ACCESS_KEY_FILE.",
)
_run_option = click.option("--run", required=True, metavar="NAME", help="The run.")


@click.command(short_help="Let one volunteer into a run.")
@_key_option
@_run_option
@join_option(required=True)
@click.option("--name", required=True, metavar="NAME", help="What the run calls the volunteer.")
@click.option(
    "--days",
    type=Finite(0, MOST_DAYS, min_open=True),
    default=30,
    show_default=True,
    metavar="N",
    help="Until it expires.",
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write it to this new file.")
def invite(key_file: Path | None, run: str, join: tuple[str, ...], name: str, days: float, output: Path | None) -> None:
    """Make an invitation for one seat. It carries the run, the address and the name, and needs no network to make.

    \b
    Examples:
      peermean invite --key-file organiser.key --run my-run --join ADDRESS --name Ada -o ada.invite
    """
    from averaging import arguments
    from peers.admission.access import MAX_KEY_FILE
    from peers.admission.decrees import Decrees
    from peers.admission.invitations import revocation_of
    from peers.text import printable

    with mistakes_explained():
        organiser = _organiser(key_file)
        name = arguments.peer_name(name, "--name")
        addresses = addresses_in(swarm_of(join, key_file))
        run = arguments.run_name(run, "--run")
        revocation = Decrees(organiser.invite(run)).latest.get(revocation_of(name))
        invitation = organiser.invite(run, name, addresses, days * DAY, revocation)
        if len(invitation.text) > MAX_KEY_FILE // 4:  # which leaves room for UTF-16, and for wrapped lines
            raise ValueError("--join has too many addresses for an invitation. A few are enough.")
    warn_if_private(addresses)
    if output is None:
        return click.echo(invitation.text)
    write_secret(output, invitation.text)
    expiry = datetime.datetime.fromtimestamp(invitation.certificate.expires).astimezone()
    say(f"Wrote {output}, which is good until {expiry:%Y-%m-%d %H:%M %Z}. Send it to {printable(name)} privately.")


@click.command(short_help="Put one volunteer out of a run.")
@_key_option
@_run_option
@join_option(required=True)
@click.argument("name", nargs=-1, required=True)
def revoke(key_file: Path | None, run: str, join: tuple[str, ...], name: tuple[str, ...]) -> None:
    """End every invitation to this run that has been made for NAME. A later one from this machine works.

    \b
    Examples:
      peermean revoke --key-file organiser.key --run my-run --join ADDRESS Ada
    """
    from averaging import arguments

    with mistakes_explained():
        person = arguments.peer_name(" ".join(name), "NAME")
    with _steering(key_file, run, join) as steering:
        say(steering.revoke(person))


@click.command(short_help="Scale the learning rate, or pause, resume, stop or roll back a run.")
@_key_option
@_run_option
@join_option(required=True)
@click.option(
    "--lr-scale",
    type=Finite(0, MAX_LR_SCALE),
    metavar="X",
    help="Train at this multiple of the schedule's rate. 1 undoes it.",
)
@click.option("--pause", is_flag=True, help="Every peer waits in its next step.")
@click.option("--resume", is_flag=True, help="Go on after a pause, or allow a stopped run to start again.")
@click.option("--stop", is_flag=True, help="Every peer ends on one model, and exits.")
@click.option(
    "--rollback",
    type=click.IntRange(0),
    metavar="STEP",
    help="Go back for good to the keeper's newest copy at or before this step.",
)
def control(
    key_file: Path | None,
    run: str,
    join: tuple[str, ...],
    lr_scale: float | None,
    pause: bool,
    resume: bool,
    stop: bool,
    rollback: int | None,
) -> None:
    """Give a run an order. It takes effect with the next round, on every peer.

    \b
    Examples:
      peermean control --key-file organiser.key --run my-run --join ADDRESS --lr-scale 0.5
      peermean control --key-file organiser.key --run my-run --join ADDRESS --pause
      peermean control --key-file organiser.key --run my-run --join ADDRESS --rollback 41000 --lr-scale 0.5
    """
    if pause + resume + stop > 1 or not (pause or resume or stop or lr_scale is not None or rollback is not None):
        raise click.UsageError(
            "Give --lr-scale, --rollback, or one of --pause, --resume and --stop. They may go together."
        )
    with _steering(key_file, run, join) as steering:
        say(
            steering.order(
                lr_scale, "paused" if pause else "stopped" if stop else "running" if resume else None, rollback
            )
        )


def _organiser(key_file: Path | None) -> "Organiser":
    from peers.admission import access

    if organiser := access.organiser_in(access.secret_from(key_file)):
        return organiser
    raise ValueError(
        "Only a run's organiser can do this. Pass --key-file with the key that `peermean keygen --organiser` made."
    )


@contextlib.contextmanager
def _steering(key_file: Path | None, run: str, join: tuple[str, ...]) -> Iterator["Steering"]:
    from averaging import arguments
    from averaging.roles.observer import Observer
    from averaging.watching.steering import Steering
    from peers import loop
    from peers.admission import access
    from peers.node import running_host

    with mistakes_explained():
        organiser = _organiser(key_file)
        run = arguments.run_name(run, "--run")
        with visitor(swarm_of(join, key_file)) as node:
            observer = loop.run(Observer.opened(running_host(node), run, access.key_for(run, key_file)))
            yield Steering(organiser, run, observer)
