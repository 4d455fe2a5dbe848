"""`peermean status`: who is in a run, and how it goes."""

import datetime
import json
import re
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from averaging.cli.common import Stop, join_option, key_option, lost_contact, mistakes_explained, say, swarm_of, visitor
from averaging.timeouts import REFRESH_SECONDS

if TYPE_CHECKING:
    from averaging.watching.summary import KeptCopy, RunStatus

SHOWN_FAILURES = 5
SHOWN_CONTRIBUTORS = 20
UNKNOWN = "-"


@click.command(short_help="Show the runs of a swarm and their peers.")
@join_option(required=True)
@click.option("--run", metavar="NAME", help="Show only this run.")
@key_option
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON. With --watch, one line each time.")
def status(join: tuple[str, ...], run: str | None, key_file: Path | None, watch: bool, as_json: bool) -> None:
    """Show each run's loss, peers and recent failures. No round waits for this command.

    \b
    Examples:
      peermean status --join ADDRESS
      peermean status --join ADDRESS --run my-run --watch
    """
    stop = Stop() if watch else None

    import msgspec

    from averaging.watching.watcher import Watcher

    console = Console(highlight=False)
    live = Live(console=console, auto_refresh=False) if watch and console.is_terminal and not as_json else None

    def show(runs: "list[RunStatus]") -> None:
        if as_json:
            click.echo(json.dumps(msgspec.to_builtins({"runs": runs})))
        elif live:
            live.update(Group(*_rendered(runs)), refresh=True)
        else:
            console.print(Group(*_rendered(runs)))

    with (
        mistakes_explained(),
        visitor(swarm_of(join, key_file)) as node,
        Watcher(node, run, key_file) as watcher,
        live or nullcontext(),
    ):
        show(runs := watcher.look())
        trouble = ""
        while stop is not None and not stop:
            stop.sleep(REFRESH_SECONDS)
            show(runs := watcher.look())
            said, trouble = trouble, "" if any(each.peers for each in runs) else lost_contact(node)
            if trouble and not said:
                say(trouble)
    if run is not None and not watch and not runs[0].peers:
        raise click.ClickException(_absence(runs[0]))


def _rendered(runs: "list[RunStatus]") -> Iterator[RenderableType]:
    """Everything from peers goes in as Text, which Rich does not read as markup."""
    from peers.text import printable

    if not runs:
        yield Text("This swarm has no run. One appears once a trainer that accepts connections has joined.")
    for run in runs:
        figures = f"step {_number(run.step)}, loss {_number(run.loss)}, {_number(run.samples_per_second)} samples/s"
        summary = f"{len(run.peers)} peer(s), {figures}" if run.peers else _absence(run)
        yield Text.assemble((printable(run.name), "bold"), f": {summary}")
        if run.state in ("paused", "stopped") or run.lr_scale != 1:
            yield Text(f"  By the organiser's order it is {run.state}, at {run.lr_scale:g} times the rate.", "yellow")
        if run.rollback:
            yield Text(f"  The organiser has rolled it back to step {run.rollback.step}.", "yellow")
        if run.peers:
            yield _table(run)
        for peer in [each for each in run.peers if each.alone][:SHOWN_FAILURES]:
            yield Text(f"  {peer.name or _short(peer.id)} trains alone, because {_short(peer.alone or '')}.", "yellow")
        yield from _relayed(run)
        if run.contributors:
            yield Text(f"  Samples: {_credit(run)}")
        if slow := run.bottleneck:
            name = next((peer.name for peer in run.peers if peer.id == slow.peer), None) or _short(slow.peer)
            yield Text(f"  {name} holds the others back: {slow.cause}. {slow.remedy}", "yellow")
        for copy in run.keepers:
            whose = f"Keeper {_short(copy.keeper or '')}: " if len(run.keepers) > 1 else ""
            yield Text(f"  {whose}{_kept(copy)}", "yellow" if copy.problem or copy.is_old or copy.unreadable else "")
        for failure in run.failures[:SHOWN_FAILURES]:
            yield Text.assemble((f"  failed {failure.seconds_ago:.0f} s ago: ", "red"), _short(failure.failure or ""))


def _table(run: "RunStatus") -> Table:
    figures = (Column(name, justify="right") for name in ("step", "lag", "samples/s", "Mbit/s", "direct", "last round"))
    table = Table("peer", "role", *figures, box=box.SIMPLE_HEAD, collapse_padding=True)
    for peer in run.peers:
        last = peer.last_round
        mbit = peer.bytes_per_second and peer.bytes_per_second * 8e-6
        numbers = map(_number, (peer.step, peer.lag, peer.samples_per_second, mbit))
        when = f"{last.seconds:.2f} s, {last.seconds_ago:.0f} s ago" if last else UNKNOWN
        role = peer.role if peer.state in (None, "training") else str(peer.state)
        role += "" if peer.downloaded is None else f" {peer.downloaded:.0%}"
        links = peer.direct_links + peer.relayed_links
        direct = f"{peer.direct_links}/{links}" if links else UNKNOWN
        table.add_row(*map(Text, (peer.name or _short(peer.id), role, *numbers, direct, when)))
    return table


def _relayed(run: "RunStatus") -> Iterator[Text]:
    """Name the peers with the most relayed links, each link once."""
    names = {peer.id: peer.name or _short(peer.id) for peer in run.peers}
    shown: set[str] = set()
    for peer in sorted(run.peers, key=lambda each: -each.relayed_links):
        others = [names.get(each) or _short(each) for each in peer.relayed_to if each not in shown]
        if others and len(shown) < SHOWN_FAILURES:
            shown.add(peer.id)
            more = f" and {count} more" if (count := peer.relayed_links - len(peer.relayed_to)) > 0 else ""
            yield Text(f"  The server relays between {names[peer.id]} and {', '.join(others)}{more}.")


def _credit(run: "RunStatus") -> str:
    shown = [f"{each.name} {_number(each.samples)}" for each in run.contributors[:SHOWN_CONTRIBUTORS]]
    more = len(run.contributors) - len(shown)
    return ", ".join(shown) + f", and {more} more in --json" * (more > 0)


def _kept(copy: "KeptCopy") -> str:
    if copy.seconds_ago is None:
        text = "The keeper has no copy yet."
    else:
        text = (
            f"The newest copy is of step {copy.step}, saved {datetime.timedelta(seconds=round(copy.seconds_ago))} ago."
        )
    if len(copy.steps) > 1:
        text += f" It also holds the steps {', '.join(map(str, copy.steps[:-1]))}."
    if copy.is_old:
        text += " The copy is growing old: if the run is still training, its peers do not reach the keeper."
    if copy.unreadable:
        text += f" It cannot read {copy.unreadable}."
    return f"{text} The last try failed: {_short(copy.problem)}" if copy.problem else text


def _absence(run: "RunStatus") -> str:
    if run.obstacle:
        return f"A peer of this run is listed, but {run.obstacle}."
    return "No peer of this run answers. Check its name, or leave out --run to list the runs."


def _number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _short(text: str) -> str:
    """Peer ids all start alike."""
    return re.sub(r"\b(?:12D3Koo|Qm)\w{30,}", lambda found: f"..{found[0][-8:]}", text)
