"""Turns a state that an earlier release saved into one of today's format."""

import ast
import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from averaging.replica import names, schedule
from averaging.replica.replica import Replica
from averaging.strategies import Batch, DiLoCo, Strategy
from averaging.strategies.anchored import Anchored, steps_before
from averaging.strategies.outer_rules import ORIGINAL
from averaging.transfer.state import State

Part = dict[str, Any]

_BY_TENSOR = ("anchors", "velocities", "gradient_sums", "round")


def from_version_1(metadata: Part, unsent: Part) -> tuple[Part, Part]:
    """There, the settings were the strategy's `repr`, and each strategy kept its own counters."""
    unwrapped = names.unwrapper(metadata["names"])
    metadata = {**metadata, "names": list(map(unwrapped, metadata["names"]))}
    name, values = _parsed(metadata["settings"])
    shared = _renamed(dict(metadata["strategy"]), unwrapped)
    unsent = _renamed(unsent, unwrapped)
    counters: Part = {}
    own: Part = {"batch": Batch().to_dict(), "strategy": {}, "is_in_round": False, "compression": None}
    if "gradient_sums" in unsent:  # SyncGradients
        counters = {key: shared.pop(key) for key in ("next_check", "check_interval")}
        if saved := shared.pop("schedule"):  # the scheduler itself was wherever the loop had left it
            groups = [{**group, **rates} for group, rates in zip(metadata["groups"], saved["groups"], strict=False)]
            metadata |= {"scheduler": saved["scheduler"], "groups": groups + metadata["groups"][len(groups) :]}
        own["strategy"] = {"batch": unsent["tally"], "gradient_sums": unsent["gradient_sums"]}
    elif "tallies" in unsent:  # DiLoCo
        until_round, until_merge = unsent["countdowns"]
        own["is_in_round"] = unsent["round"] is not None
        own["strategy"] = {"batches": unsent["tallies"], "sent": unsent["round"] or {}}
        gap = steps_before(shared["fragment"], values["every"], values["fragments"])
        steps = values["delay"] - until_merge if own["is_in_round"] else gap - until_round
        counters = {"steps_since_round": max(0, steps)}
        del shared["countdown"]
    else:  # LocalSGD
        counters = {"steps_since_round": max(0, values["every"] - shared.pop("countdown"))}
        own["batch"] = unsent["tally"]
    settings = {"name": name, "version": 1, "values": values}
    samples, rounds, digest = metadata["position"]
    position = [samples, rounds, digest, "", metadata["step"] if rounds else int(samples)]  # of no known origin
    return {**metadata, "settings": settings, "strategy": shared, "counters": counters, "position": position}, own


def with_its_outer_step(state: State, own: Strategy) -> State:
    """In formats 1 and 2 the outer step was fixed. A run that had the defaults of that time goes on with them."""
    if not isinstance(own, Anchored) or "outer_step" in state.strategy:
        return state
    values, old_defaults = state.settings.values, {"outer_lr": ORIGINAL.rate, "outer_momentum": ORIGINAL.momentum}
    if isinstance(own, DiLoCo) and own.outer_lr is None and old_defaults.items() <= values.items():
        values = values | dict.fromkeys(old_defaults)
    strategy = state.strategy | {"outer_step": ORIGINAL.state_dict()}  # which explicit settings ignore
    return replace(state, settings=replace(state.settings, values=values), strategy=strategy)


def with_the_models_names(state: State, replica: Replica) -> tuple[State, Callable[[Any], Any] | None]:
    """Formats 1 and 2 knew the model only from `model=`. Return the state, and what renames its tensors, if anything.

    Without the model they numbered the parameters, and held none of its other tensors. Those stay as they are.
    """
    given = state.optimizer
    if given.loose is not None:
        return state, None
    listed = list(replica.listed_parameters())
    renames = {
        name: listed[place] if name == f"parameter {place}" and place < len(listed) else replica.view.unwrapped(name)
        for place, name in enumerate(given.names)
    }
    tensors = dict(zip(renames.values(), given.tensors, strict=True))
    if all(name.startswith("extra tensor ") for name in given.names[sum(given.group_sizes) :]):
        tensors |= {
            name: each.detach()
            for name, each in replica.shared_extras().items()
            if name not in tensors and not name.startswith("extra tensor ")
        }
    theirs, own = schedule.parts_of(state.schedule), schedule.parts_of(replica.schedule.entries())
    if 0 < len(theirs) < len(own):  # the Lightning callback knew only the first scheduler
        state = replace(state, schedule=schedule.joined(theirs + own[len(theirs) :]))
    state = replace(state, optimizer=replace(given, names=list(tensors), tensors=list(tensors.values())))
    if not (changed := sorted((name for name in renames if renames[name] != name), key=len, reverse=True)):
        return state, None
    pattern = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, changed))})(?!\w)")

    def rename(value: Any) -> Any:
        if isinstance(value, dict):
            return {rename(key): rename(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(rename, value))
        return pattern.sub(lambda found: renames[found[0]], value) if isinstance(value, str) else value

    rounds = [replace(each, means=rename(each.means)) for each in state.rounds]
    return replace(state, strategy=rename(state.strategy), rounds=rounds), rename


def _renamed(part: Part, rename: Callable[[str], str]) -> Part:
    """Tensors were known by names that had the model's wrappers in them."""
    return {
        key: {rename(name): each for name, each in value.items()} if key in _BY_TENSOR and value else value
        for key, value in part.items()
    }


def _parsed(text: str) -> tuple[str, Part]:
    name, bracket, arguments = text.partition("(")
    call = ast.parse(f"_{bracket}{arguments}", mode="eval").body
    assert isinstance(call, ast.Call)
    values = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    return name.rpartition(".")[2], {key: list(each) if type(each) is tuple else each for key, each in values.items()}
