"""A run's status for a terminal. Everything from peers goes in as Text, which Rich does not read as markup."""

import collections
import datetime
import re
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from averaging.watching.records import Invited, KeptCopy, PeerStatus, RunStatus
from peers.text import printable

SHOWN_FAILURES = 5
SHOWN_NAMES = 20
SHOWN_PEERS = 25
UNKNOWN = "-"


def rendered(runs: list[RunStatus], *, is_whole: bool = False) -> Iterator[RenderableType]:
    if not runs:
        yield Text("This swarm has no run. One appears once a trainer that accepts connections has joined.")
    most = None if is_whole else SHOWN_NAMES
    for run in runs:
        figures = f"step {_number(run.step)}, loss {_number(run.loss)}, {_number(run.samples_per_second)} samples/s"
        servers = sum(peer.is_helper for peer in run.peers)
        count = f"{len(run.peers)} peer(s)" + f" with {servers} server(s)" * (servers > 0)
        yield Text.assemble(
            (printable(run.name), "bold"), f": {count}, {figures}" if run.peers else f": {absence_of(run)}"
        )
        if run.state in ("paused", "stopped") or run.lr_scale != 1:
            yield Text(f"  By the organiser's order it is {run.state}, at {run.lr_scale:g} times the rate.", "yellow")
        if rollback := run.rollback:
            when = f", on {_date(rollback.time)}" if rollback.time else ""
            yield Text(f"  The organiser has rolled it back to step {rollback.step}{when}.", "yellow")
        yield from _recipe(run, most)
        if run.peers:
            yield _table(run, None if is_whole else SHOWN_PEERS)
        for text, style in [*_members(run, most), *_invitations(run.invitations or [], most)]:
            yield Text(f"  {_short(text)}", style)
        yield from _troubles(run)


def _recipe(run: RunStatus, most: int | None) -> Iterator[Text]:
    if (recipe := run.recipe) is None:
        return
    if recipe.restores:
        text = f"Recipe {recipe.number - 1} failed, and was backed out on {_date(recipe.time)}."
        yield Text(f"  {text} Recipe {recipe.number} has the files of recipe {recipe.restores}.", "yellow")
    else:
        yield Text(f"  Recipe {recipe.number} was published on {_date(recipe.time)}.")
    runners = collections.defaultdict(list)
    for peer in run.peers:
        if not peer.is_helper and peer.role != "silent":
            runners[peer.recipe or 0].append(_name(peer))
    for number, names in sorted(runners.items(), reverse=True):
        what = f"recipe {number}" if number else "a script that was started by hand"
        yield Text(f"  On {what}: {_some_of(names, most)}", "" if number == recipe.number else "yellow")
    for each in run.recipe_faults[:SHOWN_FAILURES]:
        yield Text(f"  {_ago(each.seconds_ago)}, for {each.name}, recipe {each.recipe} {each.cause}", "red")


def _members(run: RunStatus, most: int | None) -> Iterator[tuple[str, str]]:
    if run.members:
        names = sorted(each.name or each.id for each in run.members)
        yield f"In the last round: {_some_of(names, most)}", ""
    if partial := sorted((each for each in run.members if each.delivered < 1), key=lambda each: each.delivered):
        yield (
            f"Delivered only a part: {_some_of([f'{e.name or e.id} {e.delivered:.0%}' for e in partial], most)}",
            "yellow",
        )
    if run.contributors:
        yield f"Samples: {_some_of([f'{each.name} {_number(each.samples)}' for each in run.contributors], most)}", ""
    if clipped := sorted((each for each in run.contributors if each.clipped_rounds), key=lambda e: -e.clipped_rounds):
        yield f"Rounds clipped: {_some_of([f'{each.name} {each.clipped_rounds:,}' for each in clipped], most)}", "red"
    yield from ((text, "red") for text in run.concerns)
    if latest := {each.label: each for each in run.measured}:
        values = [f"{label} {_number(each.value)} at step {each.step:,}" for label, each in latest.items()]
        yield f"Measured: {_some_of(values, most)}", ""


def _invitations(invitations: list[Invited], most: int | None) -> Iterator[tuple[str, str]]:
    for link in [each for each in invitations if each.seats][:most]:
        end = f"good until {_date(link.expires)}" if link.state == "valid" and link.expires else link.state
        yield f"The link {link.name} has given {link.taken} of {link.seats} seat(s), and is {end}.", ""
    for state in ("valid", "expired", "revoked"):
        if names := [each.name for each in invitations if not each.seats and each.state == state]:
            yield f"{state.capitalize()} invitations: {_some_of(names, most)}", ""


def _troubles(run: RunStatus) -> Iterator[Text]:
    for each in run.turned_away[:SHOWN_FAILURES]:
        yield Text(
            f"  {_ago(each.seconds_ago)}, {each.name or 'somebody'} was turned away: {_short(each.cause)}", "yellow"
        )
    for peer in [each for each in run.peers if each.alone][:SHOWN_FAILURES]:
        yield Text(f"  {_name(peer)} trains alone, because {_short(peer.alone or '')}.", "yellow")
    yield from _relayed(run)
    if slow := run.bottleneck:
        name = next((peer.name for peer in run.peers if peer.id == slow.peer), None) or _short(slow.peer)
        yield Text(f"  {name} holds the others back: {slow.cause}. {slow.remedy}", "yellow")
    for copy in run.keepers:
        whose = f"Keeper {_short(copy.keeper or '')}: " if len(run.keepers) > 1 else ""
        yield Text(f"  {whose}{_kept(copy)}", "yellow" if copy.problem or copy.is_old or copy.unreadable else "")
    for failure in run.failures[:SHOWN_FAILURES]:
        yield Text.assemble((f"  failed {failure.seconds_ago:.0f} s ago: ", "red"), _short(failure.failure or ""))


def _table(run: RunStatus, most: int | None) -> Table:
    """Of many peers, those come first that the organiser would look for."""
    doubted = {each.id for each in run.members if each.is_clipped or each.is_suspect or each.delivered < 1}

    def urgency(peer: PeerStatus) -> tuple[bool, bool, bool, str]:
        return not peer.is_helper, peer.id not in doubted, peer.state == "training", _name(peer).casefold()

    shown = sorted(run.peers, key=urgency)[:most]
    figures = ("step", "lag", "loss", "samples/s", "Mbit/s", "direct", "last round")
    columns = (Column(name, justify="right") for name in figures)
    table = Table(
        Column("peer", no_wrap=True, max_width=20),
        "role",
        *columns,
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
        show_edge=False,
    )
    if (more := len(run.peers) - len(shown)) > 0:
        table.caption = f"--all shows {more} more"
    for peer in shown:
        last = peer.last_round
        mbit = peer.bytes_per_second and peer.bytes_per_second * 8e-6
        numbers = map(_number, (peer.step, peer.lag, peer.loss, peer.samples_per_second, mbit))
        when = f"{last.seconds:.2f} s, {last.seconds_ago:.0f} s ago" if last else UNKNOWN
        role = peer.role if peer.state in (None, "training") else str(peer.state)
        role += "" if peer.downloaded is None else f" {peer.downloaded:.0%}"
        links = peer.direct_links + peer.relayed_links
        direct = f"{peer.direct_links}/{links}" if links else UNKNOWN
        table.add_row(*map(Text, (_name(peer), role, *numbers, direct, when)))
    return table


def _relayed(run: RunStatus) -> Iterator[Text]:
    """Name the peers with the most relayed links, each link once."""
    names = {peer.id: _name(peer) for peer in run.peers}
    shown: set[str] = set()
    for peer in sorted(run.peers, key=lambda each: -each.relayed_links):
        others = [names.get(each) or _short(each) for each in peer.relayed_to if each not in shown]
        if others and len(shown) < SHOWN_FAILURES:
            shown.add(peer.id)
            more = f" and {count} more" if (count := peer.relayed_links - len(peer.relayed_to)) > 0 else ""
            yield Text(f"  The server relays between {names[peer.id]} and {', '.join(others)}{more}.")


def _some_of(names: Sequence[str], most: int | None) -> str:
    more = len(names) - len(names[:most])
    return ", ".join(names[:most]) + f", and {more} more in --all" * (more > 0)


def _name(peer: PeerStatus) -> str:
    return peer.name or _short(peer.id)


def _date(time: float) -> str:
    return f"{datetime.datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"


def _ago(seconds: float) -> str:
    return f"{seconds:.0f} s ago" if seconds < 100 else f"{seconds / 60:.0f} min ago"


def _kept(copy: KeptCopy) -> str:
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


def absence_of(run: RunStatus) -> str:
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
