"""The options in an optimizer's parameter groups: which of them the run shares, and how they travel."""

import copy
import math
from collections.abc import Iterator, MutableMapping
from typing import Any

import msgspec
import torch

from averaging.limits import MAX_OPTIONS_BYTES
from averaging.replica import portable

LOCAL_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable")  # they suit one machine, not the run
_ALWAYS_NUMBERS = ("lr", "weight_decay", "momentum", "dampening")

Group = dict[str, Any]
Numbers = list[dict[str, float | tuple[float, ...]]]  # by group


def options_of(optimizer: torch.optim.Optimizer, groups: list[Group] | None = None) -> list[Group]:
    """Return a copy that can be sent, of `groups` or else the live ones. Functions and devices are each peer's own."""
    shared = [
        {
            key: value
            for key, value in group.items()
            if not (key in LOCAL_OPTIONS or callable(value) or isinstance(value, torch.device))
        }
        for group in groups or optimizer.param_groups
    ]
    package = portable.package_of(optimizer)
    return copy.deepcopy([portable.encode(each, "The optimizer's group", package) for each in shared])


def decoded(optimizer: torch.optim.Optimizer, options: list[Group]) -> list[Group]:
    plain = portable.decode(options, portable.package_of(optimizer))
    return [{key: value for key, value in group.items() if key not in LOCAL_OPTIONS} for group in plain]


def set_options(optimizer: torch.optim.Optimizer, options: list[Group]) -> None:
    """Groups that this peer has added before the others keep their own."""
    if len(options) > len(optimizer.param_groups):
        raise ValueError("its optimizer has other parameter groups")
    for group, theirs in zip(optimizer.param_groups, decoded(optimizer, options), strict=False):
        for key, value in theirs.items():
            set_option(group, key, value)


def set_option(group: Group, key: str, value: Any) -> None:
    own: Any = group.get(key)
    if _is_scalar(own) and (isinstance(value, float | int) or _is_scalar(value)):
        own.fill_(float(value))  # a captured graph reads this very tensor
    elif isinstance(own, tuple) and isinstance(value, tuple) and len(own) == len(value):
        parts = dict(enumerate(own))
        for index, part in enumerate(value):
            set_option(parts, index, part)  # type: ignore[arg-type]
        group[key] = tuple(parts.values())
    else:
        group[key] = value


class GroupView(MutableMapping[str, Any]):
    """A group with other parameters. Its options are the live ones, also to write to."""

    def __init__(self, optimizer: torch.optim.Optimizer, index: int, parameters: list[torch.Tensor]) -> None:
        self._optimizer = optimizer
        self._index = index
        self._parameters = parameters

    @property
    def _live(self) -> dict[str, Any]:
        return self._optimizer.param_groups[self._index]

    def __getitem__(self, key: str) -> Any:
        return self._parameters if key == "params" else self._live[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "params":
            self._live[key] = value

    def __delitem__(self, key: str) -> None:
        del self._live[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._live)

    def __len__(self) -> int:
        return len(self._live)


class ScaledRates:
    """Scales the learning rates for the length of one step, so that a scheduler never sees it."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._changed: list[tuple[int, float, float]] = []  # a group, its own rate, and the scaled one

    def apply(self, scale: float, others: Numbers) -> None:
        """`others` has the rates that stand in for the groups' own, if any do."""
        self.undo()  # after a step that raised
        for index, group in enumerate(self._optimizer.param_groups if scale != 1 or others else ()):
            if isinstance(rate := _number("lr", group.get("lr")), float):
                wanted: Any = others[index].get("lr", rate) if index < len(others) else rate
                set_option(group, "lr", wanted * scale)
                self._changed.append((index, rate, float(group["lr"])))

    def undo(self) -> None:
        for index, rate, scaled in self._changed:
            group = self._optimizer.param_groups[index]
            if float(group["lr"]) == scaled:  # or else somebody has set another since
                set_option(group, "lr", rate)
        self._changed = []


def numbers_of(optimizer: torch.optim.Optimizer) -> Numbers:
    """Return what a schedule may move: rates, betas, decay and the like."""
    numbers = [{key: _number(key, value) for key, value in group.items()} for group in optimizer.param_groups]
    return [{key: value for key, value in group.items() if value is not None} for group in numbers]


def rates_in(numbers: Numbers) -> Numbers:
    return [{key: value for key, value in group.items() if key == "lr"} for group in numbers]


def highest_rate(optimizer: torch.optim.Optimizer) -> float:
    rates = (_number("lr", group.get("lr")) for group in optimizer.param_groups)
    return max((each for each in rates if isinstance(each, float) and 0 <= each < math.inf), default=0.0)


def pack(numbers: Numbers) -> bytes:
    choices = (msgspec.msgpack.encode(each) for each in (numbers, rates_in(numbers)))
    return next((each for each in choices if len(each) <= MAX_OPTIONS_BYTES), b"")


def differences(own: Numbers, packed: bytes) -> Numbers:
    """Return another peer's numbers where they differ from ours and could stand in for them."""
    try:
        theirs = msgspec.msgpack.decode(packed, type=Numbers)
    except msgspec.DecodeError:
        return []
    if len(theirs) != len(own):
        return []
    return [
        {key: value for key, value in other.items() if key in ours and ours[key] != value and _fits(ours[key], value)}
        for ours, other in zip(own, theirs, strict=True)
    ]


def _fits(own: float | tuple[float, ...], theirs: float | tuple[float, ...]) -> bool:
    if isinstance(own, tuple) and isinstance(theirs, tuple):
        return len(own) == len(theirs) and all(map(_fits, own, theirs))
    return isinstance(own, float) and isinstance(theirs, float) and math.isfinite(theirs) and own * theirs >= 0


def _number(key: object, value: object) -> float | tuple[float, ...] | None:
    """Whole numbers are counters and sizes, except for a rate or a decay that a script gives as 0 or 1."""
    if not isinstance(key, str) or key in LOCAL_OPTIONS:
        return None
    parts: Any = value if isinstance(value, tuple | list) else [value]
    if not any(isinstance(each, float | torch.Tensor) for each in parts) and key not in _ALWAYS_NUMBERS:
        return None
    if not all(isinstance(each, float | int) or _is_scalar(each) for each in parts):
        return None
    floats = tuple(float(each) for each in parts)
    return floats if parts is value else floats[0]


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_floating_point()
