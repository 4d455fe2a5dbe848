"""The weights as the last round left them on every member, while this peer trains on from there."""

from collections.abc import Mapping
from typing import Any

import torch
from msgspec.structs import replace

from averaging.protocol.run.electorate import NOBODY_YET
from averaging.protocol.run.progress import Progress
from averaging.replica import param_groups
from averaging.replica.joint import members_of
from averaging.strategies.anchored import Anchored
from averaging.tensors.buffers import unshared_empty
from averaging.tensors.devices import copy_all
from averaging.tensors.slots import as_real
from averaging.training.rewrites import frozen_weights
from averaging.training.worker import Worker
from averaging.transfer.donor import BusyError
from averaging.transfer.loans import Loans
from averaging.transfer.state import OptimizerState, Options, State

Tensors = dict[str, torch.Tensor]

# Optimizers that keep only moving averages. Others may keep weights, or sums that stand for a schedule.
SHORT_LIVED = ("Adam", "AdamW", "Muon", "SGD")


class Common:
    """It copies to the host what the strategy does not keep itself. The caller holds the session's lock.

    Under a synchronous strategy it keeps nothing, because the live weights are the common ones.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._is_needed = not worker.strategy.is_synchronous
        self.loans = Loans()
        self.has_anchors = isinstance(worker.strategy, Anchored)
        self._copies: Tensors = {}
        self._is_exact = True  # otherwise the parameters are those of one peer, in the middle of a period
        self._at_start: tuple[dict[str, Any], Options] | None = None  # the schedule, as the running round began
        self._schedule: tuple[dict[str, Any], Options] | None = None

    def tensors(self) -> Tensors:
        return {**self._copies, **self._worker.strategy.common_parameters()}

    def steady_tensors(self) -> list[torch.Tensor]:
        """Return those that a snapshot may borrow."""
        strategy = self._worker.strategy
        return strategy.steady_tensors() if isinstance(strategy, Anchored) else []

    def on_round_started(self) -> None:
        if self._is_needed:
            replica = self._worker.replica
            self._at_start = replica.schedule.entries(), param_groups.options_of(replica.optimizer)

    def on_round(self, means: Mapping[str, torch.Tensor]) -> None:
        """`means` are those of a round that is about to be applied, live or replayed."""
        if self._is_needed:
            self.loans.recall()
            self._worker.on_means(dict(means))
            frozen = frozen_weights(self._worker.replica).keys() - self._worker.replica.named_parameters().keys()
            elsewhere = frozen | self._worker.strategy.common_parameters().keys()
            self._copies = {name: each for name, each in self._copies.items() if name not in elsewhere}
            self._keep({name: each for name, each in means.items() if name not in elsewhere})
            self._is_exact = True
            self._schedule, self._at_start = self._at_start, None

    def on_installed(self, progress: Progress) -> None:
        if not self._is_needed:
            return
        kept = self._worker.strategy.common_parameters()
        self._copies = {}
        self._schedule = self._at_start = None
        self._is_exact = bool(kept) or progress.prior_steps + progress.steps <= progress.position.steps
        if progress.position.rounds:
            self.begin()

    def begin(self) -> None:
        """Take the weights as they are to be the common ones, unless those are known."""
        if self._is_needed and not self.tensors():
            self._worker.replica.lend(["parameters"])
            named = self._worker.replica.named_parameters().items()
            self._keep({name: as_real(each.detach()) for name, each in named if each.requires_grad})

    def state_from(self, live: State) -> State:
        """Return it without this peer's own steps since the last round. The optimizer's statistics stay its own."""
        if not (self._is_needed and live.latest.position.rounds):
            return live.with_progress(for_storing)
        common, schedule = self.tensors(), self._schedule
        if live.rounds and self._worker.round and not live.strategy:  # that round's means are all that it changes
            common |= self._shaped(self._worker.round.means())
            live, schedule = replace(live, progress=live.latest, rounds=[]), self._at_start
        elif not self._is_exact:
            raise BusyError("it has been in no round since it loaded its state")
        own = live.optimizer
        entries, groups = schedule or (live.schedule, own.groups)
        optimizer = replace(_with_tensors(own, common), groups=groups + own.groups[len(groups) :])
        return replace(live, optimizer=optimizer, schedule=entries).with_progress(_at_its_round)

    def lightened(self, state: State) -> State:
        """Return it with the anchors for its weights, and without moments that a few steps bring back."""
        if not self.has_anchors:
            return state
        own = _with_tensors(state.optimizer, self.tensors())
        kinds = {type(each) for each in members_of(self._worker.replica.optimizer)}
        is_short_lived = all(
            each.__module__.startswith("torch.optim.") and each.__name__ in SHORT_LIVED for each in kinds
        )
        return replace(state, optimizer=replace(own, state={}) if is_short_lived else own)

    def _shaped(self, means: Mapping[str, torch.Tensor]) -> Tensors:
        """Return those of the model's own tensors, which travel as real numbers."""
        live = self._worker.replica.shared_tensors()
        fitting = {
            name: each for name, each in means.items() if name in live and as_real(live[name]).shape == each.shape
        }
        return {
            name: torch.complex(*each.unbind(-1)) if live[name].is_complex() else each for name, each in fitting.items()
        }

    @torch.no_grad()
    def _keep(self, means: Mapping[str, torch.Tensor]) -> None:
        shaped = self._shaped(means)
        for name, mean in shaped.items():
            if name not in self._copies or self._copies[name].shape != mean.shape:
                self._copies[name] = unshared_empty(mean.shape, mean.dtype)
        copy_all([self._copies[name] for name in shaped], shaped.values())


def _with_tensors(own: OptimizerState, common: Tensors) -> OptimizerState:
    tensors = [
        common[name].to(each.dtype) if name in common and common[name].shape == each.shape else each
        for name, each in zip(own.names, own.tensors, strict=True)
    ]
    return replace(own, tensors=tensors)


def for_storing(progress: Progress) -> Progress:
    return replace(progress, electorate=NOBODY_YET)


def _at_its_round(progress: Progress) -> Progress:
    steps = max(0, progress.position.steps - progress.prior_steps)
    return replace(for_storing(progress), steps=steps, steps_since_round=0, owes_round=False)
