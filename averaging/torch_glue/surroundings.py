"""Finds what belongs to an optimizer and was not passed to `attach`. Nothing on a parameter leads to its model."""

import gc
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from averaging.objects import instances_of
from averaging.torch_glue.hooks import stepping_part


class Surroundings:
    """:param parameters: the model's, if the optimizers do not hold those."""

    def __init__(self, optimizers: Collection[torch.optim.Optimizer], parameters: Iterable[torch.Tensor] = ()) -> None:
        self._optimizers = list(optimizers)
        self.parameters = {each: place for place, each in enumerate(parameters or _parameters_of(optimizers))}
        self._found: list[Any] = instances_of(nn.Module, torch.optim.Optimizer, LRScheduler, ReduceLROnPlateau)

    def modules(self) -> list[nn.Module]:
        """Return every module that holds one of the optimizers' parameters, however deep."""
        return _holders(self._found, self.parameters.keys())

    def model(self) -> nn.Module | None:
        """Return the outermost module around the parameters, short of one that another optimizer trains too."""
        own = [each for each in self.parameters if isinstance(each, nn.Parameter)]
        if own and gc.get_freeze_count() and not self.modules() and own[0] not in set(instances_of(nn.Parameter)):
            raise ValueError("After gc.freeze(), attach cannot find the optimizer's model. Pass model= and scheduler=.")
        rivals = (
            each for each in self._found if isinstance(each, torch.optim.Optimizer) and "param_groups" in vars(each)
        )
        foreign = {each for each in _parameters_of(rivals) if each.requires_grad and each not in self.parameters}
        candidates = set(self.modules()).difference(_holders(self._found, foreign))
        roots = candidates.difference(child for each in candidates for child in each.children())
        held = {
            root: [self.parameters[each] for each in root.parameters() if each in self.parameters] for root in roots
        }
        chosen: list[nn.Module] = []
        covered: set[int] = set()
        for root in sorted(roots, key=lambda root: (-len(held[root]), -len(list(root.modules())), min(held[root]))):
            if not covered.issuperset(held[root]):
                chosen.append(root)
                covered.update(held[root])
        return nn.ModuleList(chosen) if len(chosen) > 1 else next(iter(chosen), None)

    def schedulers(self) -> list[Any]:
        """Return those that set the optimizers' rates, without the ones that are part of another."""
        found: list[Any] = [each for each in self._found if isinstance(each, LRScheduler | ReduceLROnPlateau)]
        owners = {each: stepping_part(getattr(each, "optimizer", None)) for each in found}
        ours = [each for each in found if any(owners[each] is optimizer for optimizer in self._optimizers)]
        inner = {part for each in ours for part in _parts_of(each)}
        outer = [each for each in ours if each not in inner]
        return sorted(outer, key=lambda each: (self._optimizers.index(owners[each]), type(each).__name__))  # type: ignore[arg-type]


def _parameters_of(optimizers: Iterable[torch.optim.Optimizer]) -> list[torch.Tensor]:
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return [each for group in groups for each in group["params"]]


def _holders(found: list[Any], parameters: Collection[torch.Tensor]) -> list[nn.Module]:
    """Another thread may be building one of the modules, so each dict is copied before it is read."""
    modules = [each for each in found if isinstance(each, nn.Module) and "_modules" in vars(each)] if parameters else []
    parents: dict[int, list[nn.Module]] = {}
    for module in modules:
        for child in list(vars(module)["_modules"].values()):
            parents.setdefault(id(child), []).append(module)
    unseen = [each for each in modules if any(own in parameters for own in list(vars(each)["_parameters"].values()))]
    holders: dict[int, nn.Module] = {}
    while unseen:
        if id(module := unseen.pop()) not in holders:
            holders[id(module)] = module
            unseen += parents.get(id(module), ())
    return list(holders.values())


def _parts_of(scheduler: object) -> list[object]:
    values = (
        each for value in vars(scheduler).values() for each in (value if type(value) in (list, tuple) else [value])
    )
    return [each for each in values if isinstance(each, LRScheduler | ReduceLROnPlateau)]
