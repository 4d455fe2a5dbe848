"""What has happened between two looks at a run, in words."""

import re
from collections.abc import Collection, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from averaging.timeouts import RETELL_SECONDS
from averaging.watching.records import Departed, PeerStatus, RunStatus, Trouble

MOST_NAMED = 3  # in one event, of those to whom the same has happened
_STATES = {
    "paused": "The organiser paused the run",
    "stopped": "The organiser stopped the run",
    "finished": "The run finished",
}


class Event(msgspec.Struct, omit_defaults=True):
    time: float
    text: str
    is_trouble: bool
    is_milestone: bool = False  # of the whole run, so the comings and goings do not crowd it out


def of_peers(before: RunStatus, after: RunStatus, now: float, unsure: Collection[str] = ()) -> list[Event]:
    """Of the `unsure`, whom the node has lost sight of by its own fault, only what they say themselves counts."""
    earlier = {peer.id: peer for peer in before.peers}
    changes = [
        (label_of(peer), text, peer.role == "silent")
        for peer in after.peers
        if peer.id not in unsure and (text := _change_of(earlier.get(peer.id), peer))
    ]
    changes += [
        (label_of(gone), _parting(gone), bool(gone.cause))
        for gone in after.departures
        if gone.id not in unsure or gone.has_crashed or not gone.cause
    ]
    return gathered(changes, now)


def gathered(changes: Iterable[tuple[str, str, bool]], now: float) -> list[Event]:
    """Each is a name, what has happened to it, and whether that is trouble."""
    alike: dict[tuple[str, bool], list[str]] = {}
    for name, text, is_trouble in changes:
        alike.setdefault((text, is_trouble), []).append(name)
    events = []
    for (text, is_trouble), names in alike.items():
        if len(names) > 2 * MOST_NAMED:
            names = [f"Each of {', '.join(names[:MOST_NAMED])} and {len(names) - MOST_NAMED} others"]
        events += [Event(now, f"{name} {text}", is_trouble) for name in names]
    return events


def of_the_run(before: RunStatus, after: RunStatus, now: float) -> Iterator[Event]:
    at = "" if after.step is None else f" at step {after.step:,}"
    if after.state != before.state and after.state in _STATES:
        yield Event(now, _STATES[after.state] + at, False, True)
    elif before.state in ("paused", "stopped") and after.state not in (before.state, "empty", "locked"):
        yield Event(now, f"The organiser let the run go on{at}", False, True)
    if after.lr_scale != before.lr_scale and after.lineage:
        yield Event(now, f"The learning rate is now {after.lr_scale:g} times the schedule's", False, True)
    if (recipe := after.recipe) and recipe != before.recipe:
        when = min(now, recipe.time)
        if recipe.restores:
            text = f"Recipe {recipe.number - 1} failed, so the run went back to the files of recipe {recipe.restores}"
            yield Event(when, text + at, True, True)
        else:
            upgrade = f", and the run was upgraded{at}" * (recipe.number > 1 and before.recipe is not None)
            yield Event(when, f"The organiser published recipe {recipe.number}{upgrade}", False, True)


def of_troubles(run: RunStatus, now: float, told: dict[str, float]) -> list[Event]:
    """`told` has when each text last happened, so that a peer which tries again and again is named once."""
    events = []
    for each in [*run.turned_away, *run.recipe_faults]:
        text, when = _text_of(each), now - each.seconds_ago
        if when > told.get(text, float("-inf")) + RETELL_SECONDS:
            events.append(Event(when, text, True))
        told[text] = when
    return events


def _text_of(trouble: Trouble) -> str:
    if trouble.recipe:
        return f"On the machine of {trouble.name}, recipe {trouble.recipe} {trouble.cause}"
    return f"{trouble.name or 'Somebody'} was turned away: {trouble.cause}"


def _parting(gone: Departed) -> str:
    if gone.cause:
        return f"crashed: {gone.cause}" if gone.has_crashed else f"was lost: {gone.cause}"
    return "left for the new recipe" if gone.is_upgrading else "finished and left" if gone.has_finished else "left"


def _change_of(before: PeerStatus | None, after: PeerStatus) -> str:
    if before is None:
        return (
            "" if after.is_helper or after.role == "silent" else "is joining" if after.state == "joining" else "joined"
        )
    if before.role == "silent" != after.role and before.name is None and after.name and not after.is_helper:
        return "joined"  # only now is there a name to tell
    if (before.role == "silent") != (after.role == "silent"):
        return "does not answer" if after.role == "silent" else "answers again"
    if after.alone and not before.alone:
        return f"trains alone, because {after.alone}"
    if before.state != after.state and after.state == "behind":
        return "has fallen behind, and sits out"
    return "has loaded the run's state" if (before.state, after.state) == ("joining", "training") else ""


def label_of(peer: PeerStatus | Departed) -> str:
    return peer.name or f"A peer with no name ({peer.id})"


def with_names(events: Iterable[Event], peers: Iterable[PeerStatus]) -> list[Event]:
    """The causes that peers give know each other only by id."""
    names = {peer.id: peer.name for peer in peers if peer.name}
    return [
        replace(each, text=re.sub(r"\w{40,}", lambda word: names.get(word[0], word[0]), each.text)) for each in events
    ]
