"""This peer's copy of the run: the optimizer, the model around it and the scheduler."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import blake3
import torch
from msgspec.structs import astuple, replace
from torch import nn

from averaging.limits import MAX_NAME
from averaging.replica import optimizer_state, param_groups, portable, randomness
from averaging.replica.loose import Loose
from averaging.replica.model import ModelView, Tensors, plain_parts
from averaging.replica.schedule import Schedules
from averaging.replica.source import OptimizerSource, Selection
from averaging.tensors import trees
from averaging.tensors.buffers import bytes_to_read
from averaging.tensors.checksums import checksums
from averaging.tensors.devices import HOST, common_device, moved
from averaging.tensors.slots import checked_slots, slot_for
from averaging.transfer.state import LooseState, OptimizerState, Tail

PARAMETERS_PART = 8  # bytes at the start of a fingerprint


@dataclass(frozen=True)
class Belongings:
    """What goes with an optimizer."""

    model: nn.Module | None = None
    schedulers: Sequence[Any] = ()
    extra_tensors: Sequence[torch.Tensor] = ()
    local_buffers: Sequence[str] = ()
    companions: Sequence[nn.Module] = ()  # copies of the model that joiners get, and that rounds do not average
    works_on_device: bool = True
    were_schedulers_given: bool = True  # or else found


class Replica(OptimizerSource):
    """A subclass gathers and hands out the tensors where they lie on several ranks.

    :param whole: gives the tensor that stands for one of the model's, where that is sharded.
    """

    has_ranks = False

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        belongings: Belongings,
        whole: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    ) -> None:
        super().__init__(optimizer, Selection(False, False, ()), map(whole, belongings.extra_tensors))
        self.device = common_device(self.parameters()) if belongings.works_on_device else HOST  # where rounds work
        self.view = ModelView(belongings.model, belongings.local_buffers, whole)
        self.loose = Loose(self.view.model, belongings.companions, self.view.unwrapped)
        self.schedule = Schedules(belongings.schedulers, were_given=belongings.were_schedulers_given)
        self.lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()  # the session's, once there is one
        self._known = {each: (place, name) for place, (name, each) in enumerate(self.view.parameters.items())}
        self._named: dict[tuple[int, ...], tuple[Tensors, Tensors]] = {}  # listed and ordered, by the groups
        self._frozen_checksums: dict[torch.Tensor, tuple[tuple[int, int], bytes]] = {}
        self._loose_as_loaded = b""  # its hash there, which stands for ours until we train. Our caches may differ.

    def check(self) -> None:
        """Raise now for a tensor that no round could take."""
        for name, parameter in self.named_parameters().items():
            slot_for(name, parameter, active=parameter.requires_grad)
        checked_slots(self)
        for name, tensor in self.shared_tensors().items():
            portable.check_tensor(tensor, name)

    def refresh(self) -> None:
        """See what the script has done to the model. Raises if that has cut the optimizer off from it."""
        self.view.refresh()
        now = self.view.parameters
        for name, parameter in self.listed_parameters().items():
            is_replaced = parameter in self._known and now.get(name, parameter) is not parameter
            if is_replaced and parameter.requires_grad and now[name].requires_grad:
                raise RuntimeError(
                    f"The model's {name} was replaced, as by load_state_dict(assign=True), and the optimizer still "
                    "holds the old tensor. Load it without assign, or before you make the optimizer."
                )

    def note_step(self) -> None:
        super().note_step()
        self._loose_as_loaded = b""

    def export(self) -> OptimizerState:
        """Return the live tensors and the optimizer's state. Any thread that holds `lock` may call it."""
        self.view.refresh()
        return replace(optimizer_state.export(self), loose=self.loose.export())

    def install(self, state: OptimizerState, schedule: Mapping[str, Any], *, is_own: bool) -> None:
        """Load a state that has passed `optimizer_state.validate` whole, or raise and change nothing."""
        before, extras = self.schedule.entries(), self.loose.export().extras
        loose = state.loose or LooseState()
        try:
            self.schedule.load(schedule)
            self.loose.install(LooseState(extras=loose.extras))
            optimizer_state.install(self, state)
        except Exception:
            self.schedule.load(before)
            self.loose.install(LooseState(extras=extras))
            raise
        if not self.has_ranks:
            self.view.prune_like(state.names)
        optimizer_state.install_tensors(self, state, () if is_own else set(filter(self.view.is_local, state.names)))
        self.loose.install(LooseState(loose.tensors))
        self._loose_as_loaded = _hash_of_loose(state.loose) if state.loose else b""
        self.schedule.resume(schedule)

    def install_tail(self, tail: Tail) -> None:
        own = self.remainder()
        if not all(name in own and optimizer_state.fits(self, name, own[name], t) for name, t in tail.tensors.items()):
            raise ValueError("its buffers do not fit this model")
        self.schedule.load(tail.schedule)
        param_groups.set_options(self.optimizer, tail.groups)
        self.schedule.resume(tail.schedule)
        self.loose.install(LooseState(extras=tail.extras))
        optimizer_state.overwrite([own[name] for name in tail.tensors], list(tail.tensors.values()))

    def lend(self, uses: Collection[str] | None) -> None:
        """A strategy is about to read or write what it has named in `uses`. With None, that may be anything."""

    def check_ranks(self) -> None:
        """Raise if one has gone."""

    def step(self, seed: bytes) -> None:
        """Take an optimizer step that the user's loop has not asked for."""
        with randomness.step_scope(seed, self.optimizer):
            self.optimizer.step()

    def arithmetic(self) -> str:
        """Return what decides the last bits of a step."""
        form = "fused" if any(group.get("fused") for group in self.optimizer.param_groups) else "unfused"
        devices = {randomness.generator_of(self.optimizer, each) for each in {p.device for p in self.own_parameters()}}
        return f"{form} on {'+'.join(sorted(devices))}"[:MAX_NAME]

    def own_parameters(self) -> list[torch.Tensor]:
        """Return what this very process trains."""
        return self.parameters()

    def own_tensors(self) -> Iterable[torch.Tensor]:
        return self.shared_tensors().values()

    def may_resize(self, name: str) -> bool:
        """Observers of quantisation-aware training, and caches, get their shapes at the first batch."""
        buffer = self.view.buffers().get(name)
        return buffer is not None and buffer.numel() <= 1

    def receivers_for(self, names: Collection[str]) -> Tensors:
        """The other peer may have pruned more layers than this one, or fewer."""
        self.view.refresh()
        if self.has_ranks:
            return self.shared_tensors()
        undone = set(self.view.pruning_masks()).difference(names)
        own = self.shared_tensors() | self.view.masks_for(names)
        return {name: each for name, each in own.items() if name not in undone}

    def listed_parameters(self, groups: int | None = None) -> Tensors:
        return dict(self._both_orders(groups)[0])

    def named_parameters(self, groups: int | None = None) -> Tensors:
        return dict(self._both_orders(groups)[1])

    def averaged_extras(self) -> Tensors:
        return {**self.view.averaged_buffers(), **super().averaged_extras()}

    def shared_extras(self) -> Tensors:
        return {**self.other_parameters(), **self.view.buffers(), **super().averaged_extras()}

    def other_parameters(self) -> Tensors:
        """Return those of the model that the optimizer does not hold."""
        held = set(self._both_orders(None)[0].values())
        parts = (part for pair in self.view.parameters.items() for part in plain_parts(*pair))
        return {name: each for name, each in parts if each not in held}

    def full_names(self) -> list[str]:
        """Return the shared tensors' names as the model spells them. In a round, long ones are cut."""
        uncut = {each: name for name, each in self.view.parameters.items()}
        return [self.view.spelled.get(uncut.get(each, name), name) for name, each in self.shared_tensors().items()]

    def fingerprint(self) -> bytes:
        """Return what a history knows this model by, before any round. Its start depends only on the parameters."""
        self.view.refresh()
        parameters = _hash_of({**self.named_parameters(), **self.other_parameters()}.values())
        buffers = [each for name, each in self.view.buffers().items() if not self.view.is_local(name)]
        rest = blake3.blake3(parameters + _hash_of(buffers) + _hash_of_loose(self.loose.export()))
        return parameters[:PARAMETERS_PART] + rest.digest(PARAMETERS_PART)

    def checksum(self) -> bytes:
        """Of the optimizer's parameters, for the check of each round. A frozen one is read once."""
        parameters = list(self.named_parameters().values())
        frozen = [
            each for each in parameters if not (each.requires_grad or each.grad is not None or each.is_inference())
        ]
        marks = {each: (each._version, each.data_ptr()) for each in frozen}
        kept = {each: digest for each, (mark, digest) in self._frozen_checksums.items() if marks.get(each) == mark}
        stale = [each for each in parameters if each not in kept]
        digests = kept | dict(zip(stale, checksums(stale), strict=True))
        self._frozen_checksums = {each: (mark, digests[each]) for each, mark in marks.items()}
        return blake3.blake3(b"".join(digests[each] for each in parameters)).digest(16)

    def remainder(self) -> Tensors:
        """Return the tensors that a joiner receives, that rounds do not average, and that `flush` makes equal."""
        frozen = {name: each for name, each in self.named_parameters().items() if not each.requires_grad}
        averaged = self.averaged_extras()
        extras = self.shared_extras().items()
        return frozen | {name: each for name, each in extras if not (name in averaged or self.view.is_local(name))}

    def fingerprint_of_remainder(self) -> bytes:
        tensors = [each for _, each in sorted(self.remainder().items())]
        loose = self._loose_as_loaded or _hash_of_loose(self.loose.export())
        return blake3.blake3(_hash_of(tensors) + loose).digest(16)

    def _name_of(self, parameter: torch.Tensor, index: int, listed: str) -> str:
        name = self._known[parameter][1] if parameter in self._known else self.view.unwrapped(listed)
        return super()._name_of(parameter, index, name)

    def _both_orders(self, groups: int | None) -> tuple[Tensors, Tensors]:
        """Within a group, rounds take the parameters in the model's order, so a script may list them in any."""
        lists = [group["params"] for group in self.optimizer.param_groups[:groups]]
        key = tuple(id(each) for listed in lists for each in listed)
        if (found := self._named.get(key)) is None:
            self.view.refresh()
            for name, each in self.view.parameters.items():
                self._known.setdefault(each, (len(self._known), name))
            real = super().listed_parameters(groups)
            listed = {name: next(plain_parts(name, each))[1] for name, each in real.items()}
            names = {each: name for name, each in real.items()}
            order = (sorted(each, key=lambda one: self._known.get(one, [len(self._known)])[0]) for each in lists)
            found = self._named[key] = listed, {names[each]: listed[names[each]] for group in order for each in group}
        return found


def _hash_of(tensors: Iterable[torch.Tensor]) -> bytes:
    hashes = [blake3.blake3(bytes_to_read(each)).digest() for each in moved(tensors, HOST)]
    return blake3.blake3(b"".join(hashes)).digest(16)


def _hash_of_loose(state: LooseState) -> bytes:
    tensors: list[torch.Tensor] = []
    return blake3.blake3(trees.pack(astuple(state), tensors) + _hash_of(tensors)).digest(16)
