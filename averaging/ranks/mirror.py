"""A sharded optimizer as one process would hold it, with whole tensors on rank 0's host."""

import collections

import torch

from averaging.ranks.layouts import is_sharded
from averaging.replica.joint import joined, members_of
from averaging.replica.param_groups import GroupView
from averaging.tensors.buffers import unshared_empty

_OWN_ATTRIBUTES = ("state", "param_groups")


class Mirror:
    """:ivar optimizer: of the same class as the live one, so that it saves and loads alike. It never steps."""

    def __init__(self, live: torch.optim.Optimizer) -> None:
        self._wholes: dict[torch.Tensor, torch.Tensor] = {}
        self._pairs = [(member, object.__new__(type(member))) for member in members_of(live)]
        for _, twin in self._pairs:
            vars(twin).update(state=collections.defaultdict(dict), param_groups=[])
        self.copy_attributes()
        self.follow_structure()
        self.optimizer = joined([twin for _, twin in self._pairs])

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_sharded(tensor):
            return tensor
        if tensor not in self._wholes:
            self._wholes[tensor] = unshared_empty(tensor.shape, tensor.dtype).requires_grad_(tensor.requires_grad)
        return self._wholes[tensor]

    def copy_attributes(self) -> None:
        for member, twin in self._pairs:
            vars(twin).update({key: value for key, value in vars(member).items() if key not in _OWN_ATTRIBUTES})

    def follow_structure(self) -> bool:
        """Take in new groups, and parameters that were frozen or thawed. Return whether there were any."""
        has_changed = False
        for member, twin in self._pairs:
            for index in range(len(twin.param_groups), len(member.param_groups)):
                wholes = [self.whole(each) for each in member.param_groups[index]["params"]]
                twin.param_groups.append(GroupView(member, index, wholes))  # type: ignore[arg-type]
                has_changed = True
        for tensor, whole in self._wholes.items():
            has_changed |= whole.requires_grad != tensor.requires_grad
            whole.requires_grad_(tensor.requires_grad)
        return has_changed
