"""`peermean estimate`: what each strategy would cost, before anyone is recruited."""

import json
import re
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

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


def _is_number(_: click.Context, __: click.Parameter, value: float) -> float:
    if not 1e-6 <= value <= 1e9:
        raise click.BadParameter(f"{value} is not between 0.000001 and a billion.")
    return value


@click.command(short_help="Tell what each strategy would cost.")
@click.option("--parameters", type=_Count(), required=True, metavar="N", help="That are trained, such as 124M.")
@click.option("--step-seconds", type=float, callback=_is_number, required=True, metavar="S", help="Of one step, alone.")
@click.option("--mbit", type=float, callback=_is_number, required=True, metavar="B", help="A link's slower direction.")
@click.option(
    "--peers", type=click.IntRange(2, MAX_MEMBERS), required=True, metavar="P", help="How many train together."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def estimate(parameters: int, step_seconds: float, mbit: float, peers: int, as_json: bool) -> None:
    """Estimate each strategy's round, traffic, memory and time to join, for float32 parameters under AdamW.

    \b
    Examples:
      peermean estimate --parameters 124M --step-seconds 0.5 --mbit 20 --peers 8
    """
    import msgspec

    from averaging.watching.estimate import forecast

    result = forecast(parameters, step_seconds, mbit, peers)
    if as_json:
        return click.echo(json.dumps(msgspec.to_builtins(result)))
    figures = ("every", "round", "computing", "sent a day", "memory", "join")
    columns = (Column(name, justify="right", overflow="fold") for name in figures)
    table = Table("strategy", *columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for each in result.strategies:
        table.add_row(
            each.strategy,
            f"{each.every:,}",
            _duration(each.round_seconds),
            f"{each.compute_share:.0%}",
            decimal(round(each.bytes_a_day)),
            decimal(round(each.host_bytes)),
            _duration(each.join_seconds),
        )
    Console(highlight=False).print(table)
    click.echo("\n".join([f"Recommended: {result.recommended}", *result.advice]))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 6000 else f"{seconds / 3600:.3g} h"
