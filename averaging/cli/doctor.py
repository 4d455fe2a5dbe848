"""`peermean doctor`: prints the checks of `averaging.watching.checks`."""

import sys
from pathlib import Path

import click
from rich.console import Console
from rich.text import Text

from averaging.cli.common import (
    PORT,
    addresses_in,
    client_mode_option,
    join_option,
    key_option,
    mistakes_explained,
    swarm_of,
)
from averaging.environment import wants_client_mode

STYLES = {"ok": "green", "warn": "yellow", "FAIL": "bold red", "skip": "dim"}


@click.command(short_help="Check that this machine can take part, and say what to mend.")
@join_option(required=True)
@click.option("--run", metavar="NAME", help="Also check the peers of this run, and the key.")
@key_option
@click.option(
    "--port", type=PORT, metavar="PORT", default=0, help="The libp2p port that you have opened for a trainer."
)
@click.option("--grpc-port", type=PORT, metavar="PORT", default=0, help="The port for tensors that you have opened.")
@client_mode_option
def doctor(
    join: tuple[str, ...], run: str | None, key_file: Path | None, port: int, grpc_port: int, client_mode: bool
) -> None:
    """Check the daemon, bootstrap, reachability, direct link, round trip, clock, version, key and punching.

    It exits with 0 only if this machine could take part. A warning means that it could, but more slowly.

    \b
    Examples:
      peermean doctor --join ADDRESS
      peermean doctor --join ADDRESS --run my-run --key-file run.key
    """
    from averaging.watching.checks import Examination, Verdict
    from peers.text import printable

    console = Console(highlight=False, soft_wrap=True)
    has_failed = False
    with mistakes_explained():
        peers, punches = addresses_in(swarm_of(join, key_file)), not (client_mode or wants_client_mode())
        for check in Examination(peers, run, key_file, port, grpc_port, punches=punches).checks():
            has_failed |= check.verdict is Verdict.FAIL
            verdict = f"{check.verdict.value:5}", STYLES[check.verdict.value]
            console.print(Text.assemble(verdict, f"{check.name:13}", printable(check.finding, 2000)))
            if check.remedy:
                console.print(Text(f"{'':18}Remedy: {check.remedy}"))
    console.print("This machine cannot take part yet." if has_failed else "This machine can take part.")
    sys.exit(has_failed)
