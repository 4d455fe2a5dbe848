"""`peermean demo`: runs the digits swarm and shows how it goes."""

import dataclasses
import importlib.util
import json
import time
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

if TYPE_CHECKING:
    from averaging.cli import digits
    from averaging.testing import LocalSwarm, PeerProcess

LINES_WITHOUT_A_TERMINAL = 10
KILLS = 3


@click.command(short_help="Train a digit classifier on a local swarm.")
@click.option("--peers", type=click.IntRange(2, 10), default=4, show_default=True, help="How many processes train.")
@click.option("--rounds", type=click.IntRange(1), default=500, show_default=True, help="How often they average.")
@click.option("--chaos", is_flag=True, help="Kill peers in the middle of rounds, and replace them.")
@click.option("--json", "as_json", is_flag=True, help="Print only the results, as JSON.")
def demo(peers: int, rounds: int, chaos: bool, as_json: bool) -> None:
    """Train one classifier in several processes, each of which sees only some of the ten digits.

    \b
    Examples:
      peermean demo --peers 4
      peermean demo --chaos --json
    """
    if chaos and rounds < KILLS + 2:
        raise click.UsageError(f"--chaos needs at least {KILLS + 2} rounds.")
    if importlib.util.find_spec("sklearn") is None:
        raise click.ClickException("The demo needs scikit-learn. Install peermean with its demo extra: peermean[demo]")
    console = Console(stderr=True, highlight=False)
    started = time.monotonic()
    console.print(f"Starting {peers} peers, each with its own digits...")

    from averaging.cli import digits
    from averaging.testing import LocalSwarm, PeerFailedError
    from peers import NodeError

    data = digits.load()
    try:
        with _Display(console, peers, rounds) as display, LocalSwarm(peers, processes=True) as swarm:
            spares = [_doom(swarm, seat, data, rounds, display) for seat in range(min(KILLS, peers))] if chaos else []
            outcomes = swarm.run(digits.train, data, rounds, timeout=None, on_report=display.show)
            replaced = [seat for seat, outcome in enumerate(outcomes) if outcome is None]
            for seat in replaced:
                outcomes[seat] = spares[seat].result(None)
    except (PeerFailedError, NodeError) as error:
        raise click.ClickException(str(error)) from error
    summary = {
        "peers": [dataclasses.asdict(outcome) for outcome in outcomes],
        "identical": len({outcome.digest for outcome in outcomes}) == 1,
        "rounds": rounds,
        "killed": len(replaced),
        "seconds": round(time.monotonic() - started, 1),
    }
    if as_json:
        click.echo(json.dumps(summary))
    else:
        _print_summary(summary, len(data.test_labels))
    if not summary["identical"]:
        raise click.ClickException("The peers ended on different models.")


def _doom(swarm: "LocalSwarm", seat: int, data: "digits.Digits", rounds: int, display: "_Display") -> "PeerProcess":
    """Aim a kill at one peer, and return the spare that will take its digits."""
    from averaging.cli import digits

    def replace(_: object) -> None:
        display.console.print(f"Killed peer {seat} in the middle of a round. A new one takes its place.")
        spare.send(seat)

    spare = swarm.add_peer(digits.train, data, rounds, on_report=display.show)
    rounds_to_live = rounds * (seat + 1) // (KILLS + 2)
    messages_a_round = swarm.size - 1
    swarm.kill(seat, at="ready", after=rounds_to_live * messages_a_round).add_done_callback(replace)
    return spare


class _Display(Progress):
    def __init__(self, console: Console, peers: int, rounds: int) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[note]}")
        super().__init__(*columns, console=console, disable=not console.is_terminal)
        self._rounds = rounds
        self._lines = 0
        self._rows = [self.add_task(f"peer {rank}", total=rounds, note="starting") for rank in range(peers)]

    def show(self, _rank: int, status: "digits.Progress") -> None:
        note = f"swarm loss {status.loss:.3f}, accuracy {status.accuracy:.1%}"
        self.update(self._rows[status.seat], completed=status.round, note=note)
        line = status.round * LINES_WITHOUT_A_TERMINAL // self._rounds
        if self.disable and status.seat == 0 and line > self._lines:
            self._lines = line
            self.console.print(f"round {status.round}/{self._rounds}: {note}")


def _print_summary(summary: dict[str, Any], held_out: int) -> None:
    table = Table(
        "peer", "digits seen", "alone", "together", "weights", title=f"Accuracy on {held_out} held-out images"
    )
    for rank, peer in enumerate(summary["peers"]):
        accuracies = f"{peer['accuracy_alone']:.1%}", f"{peer['accuracy']:.1%}"
        table.add_row(str(rank), " ".join(map(str, peer["classes"])), *accuracies, peer["digest"][:16])
    console = Console(highlight=False)
    console.print(table)
    kills = f" and {summary['killed']} kills" if summary["killed"] else ""
    if summary["identical"]:
        console.print(
            f"One bit-identical model after {summary['rounds']} rounds{kills}, in {summary['seconds']:.0f} s."
        )
