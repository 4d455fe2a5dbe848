"""This peer's copy of the run: the optimizer, the model around it and the scheduler."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import blake3
import torch
from torch import nn

from averaging.limits import MAX_NAME
from averaging.replica import names, optimizer_state, param_groups, portable, randomness
from averaging.replica.schedule import Schedules
from averaging.replica.source import OptimizerSource, Selection
from averaging.tensors.buffers import bytes_to_read
from averaging.tensors.checksums import checksums
from averaging.tensors.devices import HOST, common_device, moved
from averaging.tensors.slots import AVERAGED, checked_slots, slot_for
from averaging.tensors.snapshot import is_finite
from averaging.transfer.state import OptimizerState, Tail


class Replica(OptimizerSource):
    """A subclass gathers and hands out the tensors where they lie on several ranks.

    :param whole: gives the tensor that stands for one of the model's, where that is sharded.
    """

    has_ranks = False

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module | None,
        schedulers: Sequence[Any],
        extra_tensors: Iterable[torch.Tensor],
        works_on_device: bool,
        whole: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    ) -> None:
        super().__init__(optimizer, Selection(False, False, ()), map(whole, extra_tensors))
        self.device = common_device(self.parameters()) if works_on_device else HOST  # where rounds work
        self.model = model
        self.scheduler = list(schedulers) if len(schedulers) > 1 else next(iter(schedulers), None)
        self.schedule = Schedules(schedulers)
        self.lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()  # the session's, once there is one
        parameters: dict[str, torch.Tensor] = {}
        buffers: dict[str, torch.Tensor] = {}
        if model is not None:
            parameters = {name: whole(each) for name, each in model.named_parameters()}
            saved = model.state_dict(keep_vars=True)
            buffers = {name: each for name, each in model.named_buffers() if name in saved}
        self.unwrapped = names.unwrapper([*parameters, *buffers])
        self.known_names = {parameter: name for name, parameter in parameters.items()}
        self._model_parameters = {self.unwrapped(name): each for name, each in parameters.items()}
        self._shared_buffers = list(buffers)
        self._averaged_buffers = [name for name, each in buffers.items() if self._can_average(name, each)]
        self._frozen_checksums: dict[torch.Tensor, tuple[tuple[int, int], bytes]] = {}

    def check(self) -> None:
        """Raise now for a tensor that no round could take."""
        for name, parameter in self.named_parameters().items():
            slot_for(name, parameter, active=parameter.requires_grad)
        checked_slots(self)
        for name, tensor in self.shared_tensors().items():
            portable.check_tensor(tensor, name)

    def export(self) -> OptimizerState:
        """Return the live tensors and the optimizer's state. Any thread that holds `lock` may call it."""
        return optimizer_state.export(self)

    def install(self, state: OptimizerState, schedule: Mapping[str, Any]) -> None:
        """Load a state that has passed `optimizer_state.validate` whole, or raise and change nothing."""
        before = self.schedule.entries()
        try:
            self.schedule.load(schedule)
            optimizer_state.install(self, state)
        except Exception:
            self.schedule.load(before)
            raise
        self.schedule.resume(schedule)

    def install_tail(self, tail: Tail) -> None:
        own = self.remainder()
        if not all(name in own and optimizer_state.fits(self, name, own[name], t) for name, t in tail.tensors.items()):
            raise ValueError("its buffers do not fit this model")
        self.schedule.load(tail.schedule)
        param_groups.set_options(self.optimizer, tail.groups)
        self.schedule.resume(tail.schedule)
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
        return f"{form} on {'+'.join(sorted({each.device.type for each in self.own_parameters()}))}"

    def own_parameters(self) -> list[torch.Tensor]:
        """Return what this very process trains."""
        return self.parameters()

    def own_tensors(self) -> Iterable[torch.Tensor]:
        return self.shared_tensors().values()

    def may_resize(self, name: str) -> bool:
        """Observers of quantisation-aware training, and caches, get their shapes at the first batch."""
        buffer = self._buffers(self._shared_buffers).get(name)
        return buffer is not None and buffer.numel() <= 1

    def averaged_extras(self) -> dict[str, torch.Tensor]:
        return {**self._buffers(self._averaged_buffers), **super().averaged_extras()}

    def shared_extras(self) -> dict[str, torch.Tensor]:
        return {**self._other_parameters(), **self._buffers(self._shared_buffers), **super().averaged_extras()}

    def full_names(self) -> list[str]:
        """Return the shared tensors' names as the model spells them. In a round, long ones are cut."""
        spelled = {self.model.get_buffer(name): name for name in self._shared_buffers if self.model is not None}
        spelled |= self.known_names
        return [spelled.get(each, name) for name, each in self.shared_tensors().items()]

    def fingerprint(self) -> bytes:
        """Return what a history knows these weights by, before any round."""
        return _hash_of({**self.named_parameters(), **self._other_parameters()}.values())

    def checksum(self) -> bytes:
        """Of the optimizer's parameters, for the check of each round. A frozen one is read once."""
        parameters = self.parameters()
        frozen = [
            each for each in parameters if not (each.requires_grad or each.grad is not None or each.is_inference())
        ]
        marks = {each: (each._version, each.data_ptr()) for each in frozen}
        kept = {each: digest for each, (mark, digest) in self._frozen_checksums.items() if marks.get(each) == mark}
        stale = [each for each in parameters if each not in kept]
        digests = kept | dict(zip(stale, checksums(stale), strict=True))
        self._frozen_checksums = {each: (mark, digests[each]) for each, mark in marks.items()}
        return blake3.blake3(b"".join(digests[each] for each in parameters)).digest(16)

    def remainder(self) -> dict[str, torch.Tensor]:
        """Return the tensors that a joiner receives and rounds do not average."""
        frozen = {name: each for name, each in self.named_parameters().items() if not each.requires_grad}
        averaged = self.averaged_extras()
        return {**frozen, **{name: each for name, each in self.shared_extras().items() if name not in averaged}}

    def fingerprint_of_remainder(self) -> bytes:
        return _hash_of(self.remainder().values())

    def _other_parameters(self) -> dict[str, torch.Tensor]:
        trained = set(self.parameters())
        return {name: each for name, each in self._model_parameters.items() if each not in trained}

    def _can_average(self, name: str, buffer: torch.Tensor) -> bool:
        """One that starts out infinite is a mask or a bound, and would get this peer excluded from every round.

        A quantiser's scale goes with its integer zero point, so neither is averaged.
        """
        assert self.model is not None
        is_quantiser = hasattr(self.model.get_submodule(name.rpartition(".")[0]), "calculate_qparams")
        return buffer.dtype in AVERAGED and not is_quantiser and is_finite(buffer)

    def _buffers(self, paths: list[str]) -> dict[str, torch.Tensor]:
        # Looked up anew, because modules replace their buffers.
        return {
            self.unwrapped(name)[-MAX_NAME:]: self.model.get_buffer(name) for name in paths if self.model is not None
        }


def _hash_of(tensors: Iterable[torch.Tensor]) -> bytes:
    hashes = [blake3.blake3(bytes_to_read(each)).digest() for each in moved(tensors, HOST)]
    return blake3.blake3(b"".join(hashes)).digest(16)
