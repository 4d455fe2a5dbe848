"""`peermean status`: who is in a run, and how it goes."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click
from rich.console import Console, Group
from rich.live import Live

from averaging.cli.common import Stop, join_option, key_option, lost_contact, mistakes_explained, say, swarm_of, visitor

if TYPE_CHECKING:
    from averaging.watching.records import RunStatus


@click.command(short_help="Show the runs of a swarm and their peers.")
@join_option(required=True)
@click.option("--run", metavar="NAME", help="Show only this run.")
@key_option
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON. With --watch, one line each time.")
@click.option("--all", "is_whole", is_flag=True, help="List every peer, contributor and invitation.")
def status(
    join: tuple[str, ...], run: str | None, key_file: Path | None, watch: bool, as_json: bool, is_whole: bool
) -> None:
    """Show each run's loss, peers and recent failures. No round waits for this command.

    \b
    Examples:
      peermean status --join ADDRESS
      peermean status --join ADDRESS --run my-run --watch
    """
    stop = Stop() if watch else None

    import msgspec

    from averaging.cli.status_text import absence_of, rendered
    from averaging.watching.watcher import Watcher, pause_after

    console = Console(highlight=False)
    live = Live(console=console, auto_refresh=False) if watch and console.is_terminal and not as_json else None

    def show(runs: "list[RunStatus]") -> None:
        if as_json:
            click.echo(json.dumps(msgspec.to_builtins({"runs": runs})))
        elif live:
            live.update(Group(*rendered(runs, is_whole=is_whole)), refresh=True)
        else:
            console.print(Group(*rendered(runs, is_whole=is_whole)))

    with (
        mistakes_explained(),
        visitor(swarm_of(join, key_file)) as node,
        Watcher(node, run, key_file) as watcher,
        live or nullcontext(),
    ):
        show(runs := watcher.look())
        trouble = ""
        while stop is not None and not stop:
            stop.sleep(pause_after(runs))
            show(runs := watcher.look())
            said, trouble = trouble, "" if any(each.peers for each in runs) else lost_contact(node)
            if trouble and not said:
                say(trouble)
    if run is not None and not watch and not runs[0].peers:
        raise click.ClickException(absence_of(runs[0]))
