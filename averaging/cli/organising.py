"""`peermean publish`, `invite`, `revoke` and `control`: what only a run's organiser can do."""

import contextlib
import datetime
import os
import secrets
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
from averaging.limits import MAX_LR_SCALE, MAX_MEMBERS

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


@click.command(short_help="Sign a folder as the run's next recipe, and hand it to the run.")
@_key_option
@_run_option
@join_option(required=True)
@click.option("--script", default="train.py", show_default=True, metavar="FILE", help="What to run, inside FOLDER.")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def publish(key_file: Path | None, run: str, join: tuple[str, ...], script: str, folder: Path) -> None:
    """Make FOLDER what every `peermean join` of the run trains with. Its requirements.txt is installed first.

    Publishing again moves the whole run to the new recipe. Keys, invitations and .git folders are left out.

    \b
    Examples:
      peermean publish --key-file organiser.key --run my-run --join ADDRESS recipe/
    """
    from rich.filesize import decimal

    from averaging import arguments
    from averaging.recipes.packing import pack_folder
    from averaging.roles.caller import AwayError, RefusedError, calling
    from peers.admission import access
    from peers.text import printable

    with mistakes_explained():
        organiser, secret = _organiser(key_file), access.secret_from(key_file) or b""
        run = arguments.run_name(run, "--run")
        is_typed_from_here = not (folder / script).exists() and Path(script).exists()
        try:
            packed = pack_folder(folder, str(Path(script).resolve()) if is_typed_from_here else script, secret)
        except OSError as error:
            raise ValueError(f"Cannot read {error.filename}: {error.strerror}.") from None
        for name, reason in packed.left_out.items():
            say(f"Left out {printable(name)}, because {reason}.")
        try:
            with visitor(swarm_of(join, key_file)) as node, calling(node, run, access.RunKey(secret, run)) as caller:
                release, is_new = caller.publish(organiser, packed.content)
        except (AwayError, RefusedError) as error:
            raise ValueError(f"The recipe has not been published, because {error}.") from None
    if not is_new:
        return say(f"These files are the run's recipe {release.number} already.")
    sequel = " The run moves to it now, and `peermean status` shows how that goes." * (release.number > 1)
    say(f"Published recipe {release.number}, of {decimal(release.size)}.{sequel}")


@click.command(short_help="Let one volunteer into a run, or make a link for many.")
@_key_option
@_run_option
@join_option(required=True)
@click.option("--name", metavar="NAME", help="What the run calls the volunteer, or the link.")
@click.option(
    "--seats", type=click.IntRange(1, MAX_MEMBERS), metavar="N", help="Make a link that admits this many machines."
)
@click.option(
    "--days",
    type=Finite(0, MOST_DAYS, min_open=True),
    default=30,
    show_default=True,
    metavar="N",
    help="Until it expires.",
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write it to this new file.")
def invite(
    key_file: Path | None,
    run: str,
    join: tuple[str, ...],
    name: str | None,
    seats: int | None,
    days: float,
    output: Path | None,
) -> None:
    """Make an invitation for one seat, or a link for several. It carries the run and its address, and needs no network.

    \b
    Examples:
      peermean invite --key-file organiser.key --run my-run --join ADDRESS --seats 200
      peermean invite --key-file organiser.key --run my-run --join ADDRESS --name Ada -o ada.invite
    """
    if name is None and seats is None:
        raise click.UsageError("Give --name for one volunteer, or --seats for a link.")

    from averaging import arguments
    from peers.admission.access import MAX_KEY_FILE
    from peers.admission.decrees import Decrees
    from peers.admission.invitations import revocation_of
    from peers.admission.register import Entry, Register
    from peers.text import printable

    with mistakes_explained():
        organiser = _organiser(key_file)
        name = f"link-{secrets.token_hex(3)}" if name is None else arguments.peer_name(name, "--name")
        addresses = addresses_in(swarm_of(join, key_file))
        run = arguments.run_name(run, "--run")
        revocation = Decrees(organiser.invite(run)).latest.get(revocation_of(name))
        invitation = organiser.invite(run, name, addresses, days * DAY, revocation, seats or 0)
        if len(invitation.text) > MAX_KEY_FILE // 4:  # which leaves room for UTF-16, and for wrapped lines
            raise ValueError("--join has too many addresses for an invitation. A few are enough.")
    warn_if_private(addresses)
    write_secret(output, invitation.text) if output else click.echo(invitation.text)
    Register(invitation).learn([Entry(invitation.certificate)])
    expiry = f"{datetime.datetime.fromtimestamp(invitation.certificate.expires).astimezone():%Y-%m-%d %H:%M %Z}"
    if seats:
        say(
            f"The link {printable(name)} admits {seats} machine(s) until {expiry}. Volunteers type `peermean join` "
            f"and the link, and then see your fingerprint, {invitation.fingerprint}."
        )
    elif output:
        say(f"Wrote {output}, which is good until {expiry}. Send it to {printable(name)} privately.")


@click.command(short_help="Put one volunteer out of a run, or close a link.")
@_key_option
@_run_option
@join_option(required=True)
@click.option("--with-seats", is_flag=True, help="For a link: also put out the machines that it has admitted.")
@click.argument("name", nargs=-1, required=True)
def revoke(key_file: Path | None, run: str, join: tuple[str, ...], with_seats: bool, name: tuple[str, ...]) -> None:
    """End every invitation to this run that has been made for NAME. A later one from this machine works.

    NAME may also be a link, its name or its file. That link then admits nobody else.

    \b
    Examples:
      peermean revoke --key-file organiser.key --run my-run --join ADDRESS Ada
    """
    from averaging import arguments
    from peers.admission import access, pasted

    typed = " ".join(name)
    with mistakes_explained():
        is_given_whole = pasted.has_prefix(typed) or os.path.isfile(typed)
        given = access.invitation_in(access.secret_from(typed)) if is_given_whole else None
        person = given.certificate.name if given else arguments.peer_name(typed, "NAME")
    with _steering(key_file, run, join) as steering:
        say(steering.revoke(person, with_seats=with_seats))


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
