"""The tensors of one round of an attached peer: the strategy's own, and then the replica's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from averaging.limits import MAX_NAME
from averaging.replica.replica import Replica
from averaging.replica.schedule_free import iterates_of
from averaging.replica.source import Selection
from averaging.strategies import Payload
from averaging.tensors.buffers import empty_on
from averaging.tensors.devices import moved
from averaging.tensors.slots import Kind, Slot, absent_slot, as_real, change_from, slot_for, strategys_name

Means = dict[str, torch.Tensor]


class Spares(NamedTuple):
    """Weights that a local strategy's rounds list, and average only after a script has rewritten them."""

    tensors: Mapping[str, torch.Tensor]
    due: Collection[str]
    voids_changes: bool = False  # the strategy's own tensors measure from weights that are gone


class RoundTensors:
    """A `Source`. A round writes the replica's tensors in place, and returns the means of the strategy's by name."""

    def __init__(self, replica: Replica, payload: Payload, groups: int | None, spares: Spares | None = None) -> None:
        replica.selection = Selection(
            payload.parameters,
            payload.gradients,
            tuple(payload.statistics),
            payload.statistics_are_due,
            payload.statistics_may_be_absent,
            groups,
            payload.buffers_are_due,
            iterates_of(replica.optimizer) if spares else (),
        )
        self._spares = spares or Spares({}, ())
        self._replica = replica
        self._slots = {
            name: _slot_for(name, tensor, payload.origins.get(name)) for name, tensor in payload.tensors.items()
        }
        if spares and spares.voids_changes:
            self._slots = {name: replace(each, tensor=None, active=False) for name, each in self._slots.items()}
        self._names = {slot.name: name for name, slot in self._slots.items()}
        self._complex = {name for name, each in payload.tensors.items() if each.is_complex()}
        self._devices = {
            name: replica.device if each.is_meta else payload.origins.get(name, each).device
            for name, each in payload.tensors.items()
        }

    def slots(self) -> list[Slot]:
        return [*self._slots.values(), *self._replicas_slots()]

    def _replicas_slots(self) -> list[Slot]:
        slots = {slot.name: slot for slot in self._replica.slots()}
        for name, tensor in self._spares.tensors.items():
            if name not in slots:
                slots[name] = slot_for(name[-MAX_NAME:], tensor, active=name in self._spares.due)
                slots[name].is_spare = True
            elif name in self._spares.due:
                slots[name].active = True
        return list(slots.values())

    def template(self) -> bytes:
        return self._replica.template()

    def adopt(self, values: dict[str, torch.Tensor], templates: Sequence[bytes]) -> None:
        self._replica.adopt(values, templates)

    def heal(self) -> None:
        self._replica.heal()

    def own_changes(self) -> Means:
        """Return the strategy's values by slot, which are the means of a round that has no other member."""
        own = {name: slot.tensor for name, slot in self._slots.items() if slot.tensor is not None}
        means = {}
        for name, value in zip(own, moved(own.values(), map(self._devices.__getitem__, own)), strict=True):
            slot = self._slots[name]
            means[slot.name] = empty_on(value.device, slot.shape, slot.dtype)
            means[slot.name].copy_(value.detach() if slot.origin is None else change_from(slot.origin, value.detach()))
            slot.tensor = None
        return means

    def in_place(self) -> Means:
        """Return the replica's part of those means."""
        return {slot.name: slot.tensor for slot in self._replicas_slots() if slot.active and slot.tensor is not None}

    def name_of(self, slot: Slot) -> str:
        """Return what the strategy or the replica calls it."""
        return self._names.get(slot.name, slot.name)

    @property
    def is_rewritten(self) -> bool:
        return bool(self._spares.due)

    def as_given(self, changes: Means) -> Means:
        """Turn means by slot into what the strategy expects: by its own names, and on its own devices."""
        own = {name: changes[slot.name] for name, slot in self._slots.items() if slot.name in changes}
        means = zip(own, moved(own.values(), map(self._devices.__getitem__, own)), strict=True)
        return {name: torch.complex(*mean.unbind(-1)) if name in self._complex else mean for name, mean in means}


def _slot_for(name: str, tensor: torch.Tensor, origin: torch.Tensor | None) -> Slot:
    label = strategys_name(name)
    if isinstance(tensor, torch.Tensor) and tensor.is_meta:
        return absent_slot(label, tensor, Kind.CHANGE)
    slot = slot_for(label, tensor, kind=Kind.CHANGE)
    if not slot.active:
        raise TypeError(f"{label} has dtype {tensor.dtype}, and only floats can be averaged")
    if origin is not None:
        slot.origin = as_real(origin.detach())
        slot.dtype = slot.origin.dtype
        if slot.origin.shape != slot.shape or torch.promote_types(tensor.dtype, origin.dtype) != origin.dtype:
            raise TypeError(f"{label} needs an origin of its own shape, and of a dtype that is no narrower")
    return slot
