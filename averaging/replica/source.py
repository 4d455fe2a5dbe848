"""An optimizer's parameters, gradients and statistics as slots."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from averaging.limits import MAX_NAME
from averaging.replica.joint import name_of
from averaging.replica.state_template import StateTemplates, template_of
from averaging.tensors.slots import AVERAGED, Floor, Kind, Slot, absent_slot, as_real, slot_for
from averaging.tensors.snapshot import is_finite

logger = logging.getLogger(__name__)

# The names that torch's optimizers give to sums of squares and to other statistics that are never negative.
_NON_NEGATIVE = re.compile(r"(^|_)(sq|square|squared|var|variance)(_|$)|^(sum|acc_delta|exp_inf)$")


@dataclass
class Selection:
    parameters: bool
    gradients: bool
    statistics: tuple[str, ...]
    statistics_are_due: bool = True
    statistics_may_be_absent: bool = False
    groups: int | None = None  # how many of the optimizer's take part
    extras_are_due: bool = True
    iterates: tuple[str, ...] = ()  # statistics that are weights too, and so are always due


class OptimizerSource:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        selection: Selection,
        extra_tensors: Iterable[torch.Tensor],
        names: Iterable[object] | None = None,
    ) -> None:
        self.optimizer = optimizer
        self.selection = selection
        self._extras = {f"extra tensor {index}": tensor for index, tensor in enumerate(extra_tensors)}
        self.first_groups = len(optimizer.param_groups)  # the later ones are added while it trains
        self.has_trained = False  # so an empty state means that the optimizer keeps none
        self._names_seen: set[str] = set()
        self._names = [] if names is None else [str(name) for name in names]
        if names is not None and len(self._names) != len(self.parameters()):
            raise ValueError(
                f"parameter_names has {len(self._names)} names for the optimizer's {len(self.parameters())} parameters"
            )

    def note_step(self) -> None:
        self.has_trained = self.has_trained or any(each.grad is not None for each in self.parameters())

    def averaged_extras(self) -> dict[str, torch.Tensor]:
        return self._extras

    def shared_extras(self) -> dict[str, torch.Tensor]:
        """Return what a joiner receives besides the optimizer's tensors."""
        return self._extras

    def shared_tensors(self) -> dict[str, torch.Tensor]:
        return {**self.listed_parameters(), **self.shared_extras()}

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def may_resize(self, name: str) -> bool:
        """Return whether a donor's tensor of this name may have another shape than ours."""
        return False

    def receivers_for(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        """Return what would take the tensors of a state that has these names."""
        return self.shared_tensors()

    def listed_parameters(self, groups: int | None = None) -> dict[str, torch.Tensor]:
        """Return them in the optimizer's order, by which it numbers its state."""
        named: dict[str, torch.Tensor] = {}
        for group in self.optimizer.param_groups[:groups]:
            for position, parameter in enumerate(group["params"]):
                index = len(named)
                name = self._name_of(parameter, index, group["param_names"][position] if "param_names" in group else "")
                named[f"{name} ({index})" if name in named else name] = parameter
        return named

    def named_parameters(self, groups: int | None = None) -> dict[str, torch.Tensor]:
        """Return them in the order of a round."""
        return self.listed_parameters(groups)

    def _name_of(self, parameter: torch.Tensor, index: int, listed: str) -> str:
        return (self._names[index] if index < len(self._names) else listed or f"parameter {index}")[-MAX_NAME // 2 :]

    def slots(self) -> list[Slot]:
        selection = self.selection
        named = self.named_parameters(selection.groups)
        slots = []
        if selection.parameters:
            slots += [slot_for(name, each, active=each.requires_grad) for name, each in named.items()]
        if selection.gradients:
            for each in named.values():
                if each.grad is not None and each.grad.is_conj():
                    each.grad = each.grad.resolve_conj()
            slots += [_slot_of(each, f"{name}.grad", each.grad, Kind.GRADIENT) for name, each in named.items()]
        for statistic in self._statistics:
            slots += self._statistic_slots(statistic, named)
        extras = self.averaged_extras().items()
        return slots + [
            slot_for(name, each, active=selection.extras_are_due, floor=Floor.IF_NON_NEGATIVE) for name, each in extras
        ]

    @property
    def _statistics(self) -> list[str]:
        return list(dict.fromkeys([*self.selection.statistics, *self.selection.iterates]))

    def template(self) -> bytes:
        is_needed = self.selection.iterates or (self.selection.statistics and self.selection.statistics_are_due)
        return template_of(list(self.named_parameters().values()), self.optimizer.state) if is_needed else b""

    @torch.inference_mode(False)
    @torch.no_grad()
    def adopt(self, values: dict[str, torch.Tensor], templates: Sequence[bytes]) -> None:
        if not values:
            return
        donors = StateTemplates(templates)
        groups = [group for group in self.optimizer.param_groups for _ in group["params"]]
        for index, (name, parameter) in enumerate(self.named_parameters().items()):
            if (gradient := values.get(f"{name}.grad")) is not None:
                parameter.grad = _copy_for(parameter, gradient)
            adopted = {key: values[f"{name}.{key}"] for key in self._statistics if f"{name}.{key}" in values}
            if not adopted:
                continue
            home = scalar_device(parameter, groups[index])
            if not self.optimizer.state.get(parameter):
                if (blank := donors.blank_state(index, parameter, home)) is None:
                    logger.warning("%s gets no statistics yet: the other peers' optimizer state is too unusual", name)
                    continue
                _mend_harmful_zeros(blank, adopted.get("exp_avg", adopted.get("grad_avg")), groups[index])
                self.optimizer.state[parameter] = blank
            for key, value in adopted.items():
                copy = value.to(home, copy=True) if key == "step" else _copy_for(parameter, value)
                self.optimizer.state[parameter][key] = copy

    def heal(self) -> None:
        for state in _parameter_states(self.optimizer):
            for value in state.values():
                if type(value) is torch.Tensor and value.dtype in AVERAGED and not is_finite(value):
                    value.zero_()

    def _statistic_slots(self, statistic: str, named: dict[str, torch.Tensor]) -> list[Slot]:
        states = {name: self.optimizer.state.get(each, {}) for name, each in named.items()}
        known = sorted({str(key) for state in states.values() for key in state})
        self._names_seen.update(known)
        is_absent = statistic not in self._names_seen and (known or self.has_trained)
        if is_absent and not (self.selection.statistics_may_be_absent or statistic in self.selection.iterates):
            raise ValueError(
                f"{name_of(self.optimizer)} keeps no statistic named {statistic!r}. "
                f"Its state has: {', '.join(known) or 'nothing'}."
            )
        slots = []
        for name, parameter in named.items():
            slot = _slot_of(parameter, f"{name}.{statistic}", states[name].get(statistic), Kind.STATISTIC)
            if slot.tensor is None and statistic == "step":
                slot.shape = torch.Size()
                slot.dtype = torch.float32
            slot.active &= self.selection.statistics_are_due or statistic in self.selection.iterates
            slot.floor = Floor.ALWAYS if _NON_NEGATIVE.search(statistic) else Floor.NONE
            slots.append(slot)
        return slots


def _mend_harmful_zeros(state: dict[str, Any], first_moment: torch.Tensor | None, group: dict[str, Any]) -> None:
    """A first moment over a second moment of zero is a huge step, and Rprop never recovers from a step size of zero."""
    for key, value in state.items():
        if not isinstance(value, torch.Tensor):
            continue
        if key == "step_size":
            value.fill_(group["lr"])
        elif first_moment is not None and value.shape == first_moment.shape and _NON_NEGATIVE.search(key):
            value.copy_(first_moment.abs() if key == "exp_inf" else first_moment.square())


def _slot_of(parameter: torch.Tensor, name: str, tensor: torch.Tensor | None, kind: Kind) -> Slot:
    """Describe a tensor that belongs to `parameter` and may not exist yet."""
    if tensor is None:
        return absent_slot(name, parameter, kind)
    return slot_for(name, tensor, active=parameter.requires_grad, kind=kind)


def _copy_for(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Fused optimizers need the parameter's memory format."""
    copy = torch.empty_like(parameter, dtype=value.dtype.to_complex() if parameter.is_complex() else value.dtype)
    as_real(copy).copy_(value)
    return copy


def scalar_device(parameter: torch.Tensor, group: dict[str, Any]) -> torch.device:
    return parameter.device if group.get("capturable") or group.get("fused") else torch.device("cpu")


def steps_taken(optimizer: torch.optim.Optimizer) -> int:
    return max((int(state.get("step", 0)) for state in _parameter_states(optimizer)), default=0)


def _parameter_states(optimizer: torch.optim.Optimizer) -> list[dict[Any, Any]]:
    return [state for state in optimizer.state.values() if isinstance(state, dict)]
