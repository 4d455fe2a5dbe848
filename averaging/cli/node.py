"""`peermean node`: a peer that others join."""

import contextlib
import shlex
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from averaging.cli.common import (
    PORT,
    Finite,
    Stop,
    addresses_in,
    join_option,
    key_option,
    mistakes_explained,
    open_option,
    say,
    say_how_to_join,
    secret_of,
    visitor,
    warn_if_private,
)
from averaging.limits import KEPT_COPIES, MAX_KEPT_COPIES
from averaging.timeouts import KEEP_SECONDS

if TYPE_CHECKING:
    from averaging.watching.dashboard import Dashboard
    from averaging.watching.records import RunStatus


YEAR = 365 * 86_400


@click.command(short_help="Run a peer that others join, and that can assist, keep or watch runs.")
@click.option(
    "--host",
    multiple=True,
    metavar="IP",
    help="Address to listen on. 0.0.0.0 or :: means all. The default is 127.0.0.1, or all if --join is remote.",
)
@click.option("--port", type=PORT, metavar="PORT", default=0, help="TCP port for libp2p. The default is any free one.")
@click.option("--grpc-port", type=PORT, metavar="PORT", default=0, help="TCP port for tensors. The default is any.")
@click.option(
    "--identity",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Key file that keeps the peer id across restarts. It is created if it is missing.",
)
@join_option(required=False)
@click.option(
    "--announce", multiple=True, metavar="ADDRESS", help="Public multiaddress, if a router forwards the port."
)
@click.option("--assist", multiple=True, metavar="RUN", help="Reduce and relay for this run. May be repeated.")
@click.option("--keep", multiple=True, metavar="RUN", help="Store this run's state, and serve it. May be repeated.")
@click.option("--keep-dir", type=click.Path(file_okay=False, path_type=Path), help="The folder for those copies.")
@click.option(
    "--keep-every",
    type=Finite(0, YEAR, min_open=True),
    default=KEEP_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="The time between two copies.",
)
@click.option(
    "--keep-copies",
    type=click.IntRange(2, MAX_KEPT_COPIES),
    default=KEPT_COPIES,
    show_default=True,
    metavar="N",
    help="How many copies to hold. They thin out with age, and the first stays.",
)
@key_option
@open_option
@click.option("--dashboard", type=PORT, metavar="PORT", help="Serve a dashboard and /metrics on this port.")
@click.option("--dashboard-host", default="127.0.0.1", metavar="IP", show_default=True, help="Where to serve them.")
@click.option(
    "--history",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The folder for the dashboard's history. The default is in the user's state folder.",
)
def node(
    host: tuple[str, ...],
    port: int,
    grpc_port: int,
    identity: Path | None,
    join: tuple[str, ...],
    announce: tuple[str, ...],
    assist: tuple[str, ...],
    keep: tuple[str, ...],
    keep_dir: Path | None,
    keep_every: float,
    keep_copies: int,
    key_file: Path | None,
    is_open: bool,
    dashboard: int | None,
    dashboard_host: str,
    history: Path | None,
) -> None:
    """Run a bootstrap peer until SIGINT or SIGTERM, and print the addresses to join, one on each line.

    \b
    Examples:
      peermean node --dashboard 8080
      peermean node --host 0.0.0.0 --port 31337 --identity node.id
      peermean node --host 0.0.0.0 --port 31337 --grpc-port 31338 --assist my-run
      peermean node --identity node.id --keep my-run --keep-dir backups
    """
    if bool(keep) != (keep_dir is not None):
        raise click.UsageError("--keep and --keep-dir go together: the run to keep, and the folder for its copies.")
    if history and dashboard is None:
        raise click.UsageError("--history is for the dashboard, so it goes with --dashboard.")
    stop = Stop()

    import platformdirs

    from averaging.watching.pulse import Pulse
    from averaging.watching.watcher import pause_after
    from peers import Node, NodeError, addresses, descriptors
    from peers.admission import made_keys
    from peers.admission.access import organiser_in
    from peers.node import running_host

    descriptors.raise_limit()
    with mistakes_explained(), contextlib.ExitStack() as stack:
        initial_peers = addresses_in(join)
        secret = secret_of(key_file, is_open=is_open)
        page = None if dashboard is None else stack.enter_context(_dashboard(dashboard_host, dashboard))
        hosts = addresses.listen_addresses(host, port, initial_peers)
        running = stack.enter_context(
            Node(
                initial_peers, host_maddrs=hosts, announce_maddrs=announce, identity_path=identity, grpc_port=grpc_port
            )
        )
        say_how_to_join(running, wants_key=not (secret or is_open or made_keys.is_opened()))
        assisted = [name.strip() for name in assist]
        kept = [name.strip() for name in keep]
        helpers = []
        for run in dict.fromkeys([*assisted, *kept]):
            from averaging.roles.helper import Helper  # which brings torch

            folder = keep_dir if run in kept else None
            helper = Helper(
                running,
                run,
                secret,
                assists=run in assisted,
                keep_dir=folder,
                keep_every=keep_every,
                keep_copies=keep_copies,
                is_open=is_open,
            )
            helpers.append(stack.enter_context(helper))
        if page and (history or identity or dashboard):
            label = str(running.peer_id) if identity else f"port-{dashboard}"
            page.timeline.keep_in(
                (history or platformdirs.user_state_path("peermean") / "dashboard" / label).expanduser()
            )
        visible = addresses.widest_first(running.get_visible_maddrs())
        click.echo("\n".join(visible))
        if running.client_mode:
            say("A peer could not dial this node back, so nobody can join through it. Open its port.")
        if page:
            page.timeline.join = visible
            page.timeline.is_organisers = organiser_in(secret) is not None
            has_key = bool(secret or running.host.show_key())
            key_name = (key_file if page.is_private else Path(key_file.name)) if key_file else None
            page.timeline.command = _launch_command(visible[0], key_name, has_key=has_key, is_open=is_open)
            pulse = stack.enter_context(Pulse())
            own = [
                f"{_from_inside(each)}/p2p/{running.peer_id}"
                for each in running_host(running).network.settings.host_maddrs
            ]
            own = [each for each in own if "/tcp/0/" not in each] or visible
            looks = stack.enter_context(contextlib.closing(_looks((*own, *initial_peers), secret)))
            say(f"The dashboard is at {page.url}")
        warn_if_private(visible)
        say("The node is running. Press Ctrl-C to stop it.")
        while not stop:
            if not running.is_alive():
                raise NodeError("The libp2p daemon has died. Start the node again.")
            for reason in filter(None, (each.roster.exclusion for each in helpers)):
                raise NodeError(f"This node is out of the run: {reason}.")
            runs = next(looks) if page else []
            if page:
                if missed := pulse.take_missed():
                    page.timeline.note_absence(missed)
                page.timeline.add(runs)
            stop.sleep(pause_after(runs))


def _launch_command(address: str, key_file: Path | None, *, has_key: bool, is_open: bool) -> str:
    """A trainer with another key than the node's would start a second run of the same name, out of its sight."""
    admission = ["--key-file", str(key_file or "run.key")] if has_key else ["--open"] if is_open else []
    return shlex.join(["peermean", "launch", *admission, "--join", address, "train.py"])


def _looks(join: tuple[str, ...], secret: bytes | None) -> Generator["list[RunStatus]", None, None]:
    """The dashboard watches from a node of its own, whose failure must not stop the one that others have joined."""
    from averaging.watching.watcher import Watcher
    from peers import NodeError

    while True:
        with contextlib.suppress(NodeError), visitor(join) as own, Watcher(own, None, secret) as watcher:
            while True:
                yield watcher.look()
        yield []


def _from_inside(listened: str) -> str:
    """An announced address may not lead back here from this machine."""
    return listened.replace("/ip4/0.0.0.0/", "/ip4/127.0.0.1/").replace("/ip6/::/", "/ip6/::1/")


def _dashboard(host: str, port: int) -> "Dashboard":
    from averaging.watching.dashboard import Dashboard
    from peers.addresses import ip_address

    try:
        return Dashboard(str(ip_address(host)), port)
    except OSError as error:
        raise click.ClickException(f"Cannot serve the dashboard on port {port}: {error.strerror}") from error
