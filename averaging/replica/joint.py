"""Several optimizers that step after the same backward pass, seen as one."""

from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import torch

USUAL_ENTRIES = {"state", "param_groups"}  # of an optimizer's state_dict


class JointOptimizer(torch.optim.Optimizer):
    """It owns nothing: its groups and its state are its members'. A group that is added later comes last."""

    def __init__(self, members: Sequence[torch.optim.Optimizer]) -> None:
        self.members = tuple(members)
        self.places: list[tuple[int, int]] = []  # of each group: its member, and its index there
        self._owners: dict[torch.Tensor, torch.optim.Optimizer] = {}
        self._take_in_new_groups()

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        self._take_in_new_groups()
        return [self.members[member].param_groups[index] for member, index in self.places]

    @property
    def state(self) -> MutableMapping[torch.Tensor, Any]:  # type: ignore[override]
        self._take_in_new_groups()
        return _JointState(self._owners)

    def order_like(self, places: Iterable[Sequence[int]]) -> None:
        """List the groups as another peer does, which may have added some while it trained."""
        self._take_in_new_groups()
        theirs = {tuple(place): index for index, place in enumerate(places)}
        self.places = sorted(self.places, key=lambda place: theirs.get(place, len(theirs)))

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()

    def state_dict(self) -> dict[str, Any]:
        """Number the parameters as one optimizer would. What belongs to no parameter is under `members`."""
        saved = [member.state_dict() for member in self.members]
        numbers = self._numbers(saved)
        state: dict[int, Any] = {}
        rest = []
        for own, number in zip(saved, numbers, strict=True):
            state |= {number[key]: value for key, value in own["state"].items() if key in number}
            others = {key: value for key, value in own["state"].items() if key not in number}
            rest.append({**{key: own[key] for key in own if key not in USUAL_ENTRIES}, "state": others})
        groups = [saved[member]["param_groups"][index] for member, index in self.places]
        return {"state": state, "param_groups": groups, "members": rest, "places": list(self.places)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        numbers = self._numbers([member.state_dict() for member in self.members])
        groups = list(zip(self.places, state_dict["param_groups"], strict=True))
        for position, (member, rest) in enumerate(zip(self.members, state_dict["members"], strict=True)):
            theirs = state_dict["state"]
            state = {key: theirs[number] for key, number in numbers[position].items() if number in theirs}
            own_groups = [group for (owner, _), group in groups if owner == position]
            member.load_state_dict({**rest, "state": rest["state"] | state, "param_groups": own_groups})

    def _numbers(self, saved: list[dict[str, Any]]) -> list[dict[int, int]]:
        """Return, for each member, our number for each of its parameters' ids."""
        self._take_in_new_groups()
        for member, own in zip(self.members, saved, strict=True):
            if not own.keys() >= USUAL_ENTRIES:
                raise TypeError(f"{type(member).__name__} lays out its own state_dict, so it must be attached alone")
        ids = [(member, key) for member, index in self.places for key in saved[member]["param_groups"][index]["params"]]
        numbers: list[dict[int, int]] = [{} for _ in saved]
        for number, (position, key) in enumerate(ids):
            numbers[position][key] = number
        return numbers

    def _take_in_new_groups(self) -> None:
        if len(self.places) == sum(len(member.param_groups) for member in self.members):
            return
        known = set(self.places)
        for position, member in enumerate(self.members):
            for index, group in enumerate(member.param_groups):
                if any(self._owners.setdefault(each, member) is not member for each in group["params"]):
                    raise ValueError("Two of the optimizers hold the same parameter. Give each parameter to one.")
                if (position, index) not in known:
                    self.places.append((position, index))


class _JointState(MutableMapping[torch.Tensor, Any]):
    def __init__(self, owners: dict[torch.Tensor, torch.optim.Optimizer]) -> None:
        self._owners = owners

    def __getitem__(self, parameter: torch.Tensor) -> Any:
        return self._owners[parameter].state[parameter]

    def get(self, parameter: torch.Tensor, default: Any = None) -> Any:
        return self._owners[parameter].state.get(parameter, default)  # to look it up would make an entry

    def __setitem__(self, parameter: torch.Tensor, value: Any) -> None:
        self._owners[parameter].state[parameter] = value

    def __delitem__(self, parameter: torch.Tensor) -> None:
        del self._owners[parameter].state[parameter]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (parameter for parameter, owner in self._owners.items() if parameter in owner.state)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def joined(members: Sequence[torch.optim.Optimizer]) -> torch.optim.Optimizer:
    return members[0] if len(members) == 1 else JointOptimizer(members)


def members_of(optimizer: torch.optim.Optimizer) -> tuple[torch.optim.Optimizer, ...]:
    return optimizer.members if isinstance(optimizer, JointOptimizer) else (optimizer,)


def name_of(optimizer: torch.optim.Optimizer) -> str:
    return "+".join(type(member).__name__ for member in members_of(optimizer))
