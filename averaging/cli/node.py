"""`peermean node`: a peer that others join."""

import signal
import sys
import time
from pathlib import Path

import click

POLL_SECONDS = 0.2


@click.command(short_help="Run a bootstrap peer that others join.")
@click.option("--host", default="127.0.0.1", show_default=True, help="IP address to listen on. 0.0.0.0 means all.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="TCP port. The default is any free one.")
@click.option(
    "--identity",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Key file that keeps the peer id across restarts. It is created if it is missing.",
)
@click.option("--join", multiple=True, metavar="ADDRESS", help="A peer of an existing swarm. May be repeated.")
@click.option(
    "--announce", multiple=True, metavar="ADDRESS", help="Public multiaddress, if a router forwards the port."
)
def node(host: str, port: int, identity: Path | None, join: tuple[str, ...], announce: tuple[str, ...]) -> None:
    """Run a bootstrap peer until SIGINT or SIGTERM, and print the addresses to join, one on each line.

    \b
    peermean node
    peermean node --host 0.0.0.0 --port 31337 --identity node.key
    """
    stop_requests: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        # An exception raised in the middle of importing torch can abort the process, so only take note.
        signal.signal(number, lambda received, _: stop_requests.append(received))

    from peers import Node, NodeError
    from peers.addresses import is_loopback, listen_address

    try:
        hosts = listen_address(host, port)
        with Node(join, host_maddrs=hosts, announce_maddrs=announce, identity_path=identity) as running:
            addresses = sorted(map(str, running.get_visible_maddrs()), key=is_loopback)
            click.echo("\n".join(addresses))
            scope = "Only this machine can join; see --host. " if all(map(is_loopback, addresses)) else ""
            click.echo(f"The node is running. {scope}Press Ctrl-C to stop it.", file=sys.stderr)
            while not stop_requests:
                if not running.is_alive():
                    raise NodeError("The libp2p daemon has died. Start the node again.")
                time.sleep(POLL_SECONDS)
    except (NodeError, ValueError) as error:
        if not stop_requests:
            raise click.ClickException(str(error)) from error
