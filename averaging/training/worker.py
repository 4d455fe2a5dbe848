"""A strategy at work on a replica: its steps, what it sends, and what it makes of a mean."""

import copy
from collections.abc import Sequence

import torch
from msgspec.structs import replace

from averaging.limits import MAX_NAME
from averaging.protocol.run.positions import Claim, RoundRecord
from averaging.replica.param_groups import ScaledRates
from averaging.replica.replica import Part, Replica, parts_named
from averaging.replica.source import Selection
from averaging.strategies import Batch, Outcome, Payload, Strategy, StrategyHost
from averaging.tensors.buffers import empty_on
from averaging.tensors.devices import copy_all, moved
from averaging.tensors.slots import Kind, Slot, absent_slot, as_real, change_from, slot_for

_HOOKS = {"uses", "is_due", "before_step", "after_step", "contribute", "apply"}


class RoundTensors:
    """One round's `Source`: the strategy's own tensors, which it does not write to, and then the replica's."""

    def __init__(self, replica: Replica, payload: Payload, groups: int | None) -> None:
        replica.selection = Selection(
            payload.parameters,
            payload.gradients,
            tuple(payload.statistics),
            payload.statistics_are_due,
            payload.statistics_may_be_absent,
            groups,
            payload.buffers_are_due,
        )
        self.means: dict[str, torch.Tensor] = {}
        self._replica = replica
        self._slots = {
            name: _slot_for(name, tensor, payload.origins.get(name)) for name, tensor in payload.tensors.items()
        }
        self._complex = {name for name, each in payload.tensors.items() if each.is_complex()}
        self._devices = {
            name: replica.device if each.is_meta else payload.origins.get(name, each).device
            for name, each in payload.tensors.items()
        }

    def slots(self) -> list[Slot]:
        # A snapshot empties our own slots, so their means come to `adopt`.
        return [*self._slots.values(), *self._replica.slots()]

    def template(self) -> bytes:
        return self._replica.template()

    def adopt(self, values: dict[str, torch.Tensor], templates: Sequence[bytes]) -> None:
        own = {name: values[slot.name] for name, slot in self._slots.items() if slot.name in values}
        means = moved(own.values(), (self._devices[name] for name in own))
        self.means = {name: self._as_given(name, mean) for name, mean in zip(own, means, strict=True)}
        self._replica.adopt(values, templates)

    def heal(self) -> None:
        self._replica.heal()

    def average_alone(self) -> None:
        """With no other member, the means are our own values."""
        own = {name: slot for name, slot in self._slots.items() if slot.tensor is not None}
        values = moved(
            (slot.tensor for slot in own.values() if slot.tensor is not None), map(self._devices.__getitem__, own)
        )
        for (name, slot), value in zip(own.items(), values, strict=True):
            mean = empty_on(value.device, slot.shape, slot.dtype)
            mean.copy_(value.detach() if slot.origin is None else change_from(slot.origin, value.detach()))
            self.means[name] = self._as_given(name, mean)
        for slot in own.values():
            slot.tensor = None

    def held(self) -> dict[str, torch.Tensor]:
        """Return the means of a round that this peer has held alone, by slot."""
        own = {self._slots[name].name: as_real(mean) for name, mean in self.means.items()}
        return own | {
            slot.name: slot.tensor for slot in self._replica.slots() if slot.active and slot.tensor is not None
        }

    def replace_with(self, means: dict[str, torch.Tensor], templates: Sequence[bytes]) -> None:
        """Take the means of a round that this peer was not in."""
        live = {slot.name: slot.tensor for slot in self._replica.slots() if slot.tensor is not None}
        names = [name for name in live if name in means]
        copy_all([live[name] for name in names], (means[name] for name in names))
        self.adopt({name: mean for name, mean in means.items() if name not in live}, templates)

    def _as_given(self, name: str, mean: torch.Tensor) -> torch.Tensor:
        return torch.complex(*mean.unbind(-1)) if name in self._complex else mean


class Worker:
    """For a strategy whose rounds come after the optimizer's step. Every method runs on the training thread."""

    def __init__(self, replica: Replica, strategy: Strategy, host: StrategyHost) -> None:
        self.replica = replica
        self.rates = ScaledRates(replica.optimizer)
        self.unsent = Batch()
        self._sent = Batch()  # in the round that runs
        self.settings = strategy  # as the user gave it
        self._host = host
        self.strategy = self.fresh_strategy()

    def fresh_strategy(self) -> Strategy:
        strategy = copy.copy(self.settings)
        object.__setattr__(strategy, "host", self._host)  # a user's may be a frozen dataclass
        strategy.setup()
        return strategy

    @property
    def unapplied(self) -> Batch:
        return self._sent + self.unsent

    def restart(self, unsent: Batch) -> None:
        """Forget the round that runs, and all samples but these."""
        self._sent = Batch()
        self.unsent = unsent

    def close(self) -> None:
        """Undo any change to the optimizer and the scheduler."""
        self.rates.undo()
        self.replica.schedule.close()

    # A step

    def begin_step(self, batch: Batch, *, is_local: bool) -> None:
        self.unsent += batch
        self.replica.fetch(self._used(in_round=False))
        self.strategy.before_step(batch)

    def step_seed(self) -> bytes | None:
        """No round will come before this step any more. Return None if it is skipped, or else its seed, if any."""
        return b""

    def cancel_step(self) -> None:
        """The optimizer will not be called."""

    def end_step(self, *, is_local: bool) -> bool:
        """Return whether the step counts as one of the run's."""
        self.tell_of_step()
        if not is_local:
            self.replica.schedule.after_step(has_stepped=True, had_round=True)
        return not is_local

    def tell_of_step(self) -> None:
        if type(self.strategy).after_step is not Strategy.after_step:
            self.replica.fetch(self._used(in_round=False))
        self.strategy.after_step()

    def begin_idle_step(self) -> None:
        """A round is about to be held or replayed with no `optimizer.step()` of the user's around it."""

    def end_idle_step(self, lr_scale: float) -> bool:
        """Return whether that took a step."""
        return False

    # A round

    def fetch_for_round(self) -> None:
        self.replica.fetch(Part.PARAMETERS | self._used(in_round=True))

    def contribute(self, groups: int) -> tuple[RoundTensors, Batch]:
        """`groups` of the optimizer's are averaged in place, or all if it is 0."""
        self.fetch_for_round()
        payload = self.strategy.contribute()
        if not isinstance(payload, Payload):
            raise TypeError(f"{self.strategy.name}.contribute must return a Payload, not {type(payload).__name__}")
        self._sent = self.unsent
        self.unsent = Batch()
        return RoundTensors(self.replica, payload, groups or None), payload.batch or self._sent

    def completed(self, claim: Claim) -> Claim:
        """Add what the members of a round must know of each other's optimizers and work."""
        return replace(claim, groups=len(self.replica.optimizer.param_groups), new_samples=self._sent.samples)

    def agree_on_step(self, record: RoundRecord, me: str) -> None:
        """Make the coming step the same as the other members'."""

    def seed_step(self, seed: bytes) -> None:
        """Other peers will take the coming step too, and must draw the same random numbers."""

    def apply(self, outcome: Outcome) -> None:
        self._sent = Batch()
        with torch.no_grad():
            self.strategy.apply(outcome)

    def abort(self) -> None:
        self.restart(self.unapplied)
        self.strategy.abort()

    def _used(self, *, in_round: bool) -> Part:
        """What a parent class says may not hold for its subclass."""
        kind = type(self.strategy)
        nearest = next(each for each in kind.__mro__ if _HOOKS & vars(each).keys())
        if nearest is not Strategy and "uses" in vars(nearest):
            return parts_named(self.strategy.uses(in_round))
        watches_steps = (kind.before_step, kind.after_step) != (Strategy.before_step, Strategy.after_step)
        return Part.UNKNOWN if in_round or watches_steps else Part(0)


def _slot_for(name: str, tensor: torch.Tensor, origin: torch.Tensor | None) -> Slot:
    label = f"the strategy's {name[-MAX_NAME * 3 // 4 :]}"
    if isinstance(tensor, torch.Tensor) and tensor.is_meta:
        return absent_slot(label, tensor, Kind.GRADIENT)
    slot = slot_for(label, tensor, kind=Kind.GRADIENT)
    if not slot.active:
        raise TypeError(f"{label} has dtype {tensor.dtype}, and only floats can be averaged")
    if origin is not None:
        slot.origin = as_real(origin.detach())
        slot.dtype = slot.origin.dtype
        if slot.origin.shape != slot.shape or torch.promote_types(tensor.dtype, origin.dtype) != origin.dtype:
            raise TypeError(f"{label} needs an origin of its own shape, and of a dtype that is no narrower")
    return slot
