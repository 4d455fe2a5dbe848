"""One rank's tensors by name: how they are listed, and how rank 0's values are written into them."""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from averaging.ranks.layouts import is_sharded, local, part_of
from averaging.replica import optimizer_state, portable
from averaging.replica.replica import Replica
from averaging.replica.source import scalar_device
from averaging.tensors.devices import copy_all


class Part(enum.Flag):
    """Of a replica's tensors."""

    PARAMETERS = enum.auto()  # those that train, with the other tensors that rounds average
    REMAINDER = enum.auto()
    GRADIENTS = enum.auto()
    STATE = enum.auto()  # the optimizer's
    GLOBAL_STATE = enum.auto()  # what the optimizer keeps for no one parameter
    UNSEEN = enum.auto()  # they may be written through `.data`, which leaves no trace
    KEPT = PARAMETERS | REMAINDER | STATE
    SAVED = KEPT | GLOBAL_STATE
    UNKNOWN = PARAMETERS | GRADIENTS | STATE | UNSEEN


class Key(NamedTuple):
    part: Part
    name: str = ""
    statistic: Any = None


class Write(NamedTuple):
    key: Key
    value: Any = None  # this rank's part of a tensor, or anything else as `portable` encodes it
    shape: torch.Size | None = None  # of the whole tensor
    is_gone: bool = False


def entries(replica: Replica, parts: Part) -> Iterator[tuple[Key, Any]]:
    named = replica.named_parameters() if parts else {}
    if parts & (Part.PARAMETERS | Part.REMAINDER):
        remainder = replica.remainder()
        for name, tensor in replica.shared_tensors().items():
            if (part := Part.REMAINDER if name in remainder else Part.PARAMETERS) in parts:
                yield Key(part, name), tensor
    for name, parameter in named.items():
        if Part.GRADIENTS in parts and parameter.grad is not None:
            yield Key(Part.GRADIENTS, name), parameter.grad
        if Part.STATE in parts:
            for statistic, value in replica.optimizer.state.get(parameter, {}).items():
                yield Key(Part.STATE, name, statistic), value


class Holdings:
    """Make one for each batch of writes, because training replaces tensors."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._tensors = replica.shared_tensors()
        self._groups = {each: group for group in replica.optimizer.param_groups for each in group["params"]}

    def get(self, key: Key) -> Any:
        if (tensor := self._tensors.get(key.name)) is None:
            return None
        if key.part is Part.STATE:
            return self._replica.optimizer.state.get(tensor, {}).get(key.statistic)
        return tensor.grad if key.part is Part.GRADIENTS else tensor

    def put(self, key: Key, value: Any) -> None:
        if key.part is Part.GRADIENTS:
            self._tensors[key.name].grad = value
        else:
            self._replica.optimizer.state[self._tensors[key.name]][key.statistic] = value

    def drop(self, key: Key) -> None:
        if key.part is Part.GRADIENTS:
            self.put(key, None)
        elif key.part is Part.STATE:
            self._replica.optimizer.state[self._tensors[key.name]].pop(key.statistic, None)

    def write_for(self, rank: int, key: Key, value: Any) -> Write:
        """`value` is whole. All ranks lay their tensors out alike, so ours tell which part that global rank holds."""
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return Write(key, portable.encode(value, key.name, portable.package_of(self._replica.optimizer)))
        like = self._like(key, value.shape)
        return Write(key, part_of(value.detach(), like, rank) if is_sharded(like) else value, value.shape)

    @torch.no_grad()
    def write(self, write: Write) -> None:
        key = write.key
        if write.is_gone:
            self.drop(key)
        elif key.part is Part.GLOBAL_STATE:
            optimizer_state.load_global_state(self._replica, write.value[0])
            self._replica.loose.install(write.value[1])
        elif write.shape is None:
            package = portable.package_of(self._replica.optimizer)
            self.put(key, portable.decode(write.value, package, self._tensors[key.name].device))
        elif (target := self._target(key, write.shape, write.value.dtype)) is not write.value:
            copy_all([local(target)], [write.value])

    def _like(self, key: Key, shape: torch.Size) -> torch.Tensor | None:
        candidates = (self.get(key), self._tensors[key.name])
        return next((each for each in candidates if isinstance(each, torch.Tensor) and each.shape == shape), None)

    def _target(self, key: Key, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        own = self.get(key)
        if isinstance(own, torch.Tensor) and (own.shape, own.dtype) == (shape, dtype):
            return own
        if key.part in Part.PARAMETERS | Part.REMAINDER:
            return torch.Tensor.resize_(own, shape)  # a buffer that gets its shape at the first batch
        parameter = self._tensors[key.name]
        like = self._like(key, shape)
        if like is not None and (shape or key.statistic != "step"):
            made = torch.empty_like(like, dtype=dtype)
        elif shape:
            made = parameter.new_empty(shape, dtype=dtype)
        else:
            made = torch.empty((), dtype=dtype, device=scalar_device(parameter, self._groups[parameter]))
        self.put(key, made)
        return made
