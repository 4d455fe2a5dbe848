"""`peermean estimate`: what each strategy would cost, before anyone is recruited."""

import json
import re
from collections.abc import Callable
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from averaging.cli.common import F, Finite
from averaging.limits import MAX_MEMBERS

_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9}


class _Count(click.ParamType):  # type: ignore[type-arg]
    name = "count"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        plain = re.sub(r"[_\s]|,(?=\d{3}(?!\d))", "", str(value).lower())
        found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d{1,2})?)([kmbg]?)", plain)
        if not found or not 1 <= (count := float(found[1]) * _SUFFIXES[found[2]]) <= 1e15:
            self.fail(f"{value!r} is not a number of parameters, such as 124M, 1.5B or 124000000.", param, ctx)
        return round(count)


def _is_number(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 1e-6 <= value <= 1e9:
        raise click.BadParameter(f"{value} is not between 0.000001 and a billion.")
    return value


def _figure(name: str, metavar: str, text: str, *, required: bool = False) -> Callable[[F], F]:
    return click.option(name, type=float, callback=_is_number, required=required, metavar=metavar, help=text)


@click.command(short_help="Tell what each strategy would cost, and whether the run fits.")
@click.option("--parameters", type=_Count(), required=True, metavar="N", help="That are trained, such as 124M.")
@_figure("--step-seconds", "S", "Of one step, alone.", required=True)
@click.option(
    "--peers", type=click.IntRange(2, MAX_MEMBERS), required=True, metavar="P", help="How many train together."
)
@_figure("--mbit", "B", "A volunteer's link, in both directions.")
@_figure("--up", "B", "Its uplink in Mbit/s, where that differs.")
@_figure("--down", "B", "Its downlink.")
@_figure("--server-mbit", "B", "The server's link. With it, the volunteers are behind routers.")
@click.option(
    "--relayed",
    type=Finite(0, 1),
    default=0.3,
    show_default=True,
    metavar="SHARE",
    help="The part of the pairs of homes whose routers allow no direct link.",
)
@click.option("--gpu-gb", type=Finite(0, 1e9), metavar="GB", help="A volunteer's GPU memory, or 0 for no GPU.")
@_figure("--ram-gb", "GB", "A volunteer's host memory.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def estimate(
    parameters: int,
    step_seconds: float,
    peers: int,
    mbit: float | None,
    up: float | None,
    down: float | None,
    server_mbit: float | None,
    relayed: float,
    gpu_gb: float | None,
    ram_gb: float | None,
    as_json: bool,
) -> None:
    """Estimate each strategy's round, traffic, memory and time to join, for float32 parameters under AdamW.

    \b
    Examples:
      peermean estimate --parameters 124M --step-seconds 0.5 --peers 8 --mbit 20
      peermean estimate --parameters 124M --step-seconds 2 --peers 50 --up 20 --down 100 --server-mbit 1000 --gpu-gb 8
    """
    up, down = up or mbit, down or mbit or up
    if up is None or down is None:
        raise click.UsageError("Missing option '--mbit', or '--up' and '--down'.")

    import msgspec

    from averaging.planning.estimate import Plan, duration, forecast
    from averaging.planning.links import Links
    from averaging.protocol.round.shares import BYTES_A_MEGABIT as MBIT

    links = Links(peers, up * MBIT, down * MBIT, server_mbit and server_mbit * MBIT, relayed)
    result = forecast(Plan(parameters, step_seconds, links, gpu_gb and gpu_gb * 1e9, ram_gb and ram_gb * 1e9))
    if as_json:
        return click.echo(json.dumps(msgspec.to_builtins(result)))
    figures = ("every", "round", "computing", "sent a day", "memory", "join", "fits")
    columns = (Column(name, justify="right", overflow="fold") for name in figures)
    table = Table("strategy", *columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for each in result.strategies:
        table.add_row(
            each.strategy,
            f"{each.every:,}",
            duration(each.round_seconds),
            f"{each.compute_share:.0%}",
            decimal(round(each.bytes_a_day)),
            decimal(round(each.ram_bytes)),
            duration(each.join_seconds),
            "no" if each.obstacles else "yes",
        )
    Console(highlight=False).print(table)
    verdict = f"Recommended: {result.recommended}" if result.recommended else "This run does not fit, as it is planned."
    click.echo("\n".join([verdict, *result.advice]))
