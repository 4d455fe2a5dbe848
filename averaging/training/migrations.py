"""Turns a state that an earlier release saved into one of today's format."""

import ast
from collections.abc import Callable
from typing import Any

from averaging.replica import names
from averaging.strategies import Batch
from averaging.strategies.anchored import steps_before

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
        if schedule := shared.pop("schedule"):  # the scheduler itself was wherever the loop had left it
            groups = [{**group, **rates} for group, rates in zip(metadata["groups"], schedule["groups"], strict=False)]
            metadata |= {"scheduler": schedule["scheduler"], "groups": groups + metadata["groups"][len(groups) :]}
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
