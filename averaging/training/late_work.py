"""Lets a peer's own training survive a catch-up, as its contribution to the next round that it reaches."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from averaging.limits import MAX_STALE_ROUNDS
from averaging.strategies import Batch
from averaging.tensors.devices import HOST, copy_all, moved
from averaging.tensors.snapshot import is_finite
from averaging.training.common import Tensors
from averaging.training.parts import Parts

logger = logging.getLogger(__name__)


class LateWork:
    """Its methods run on the training thread."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._worker = parts.worker
        self._missed = 0  # rounds, since this peer's work began
        self._is_known = False  # not after a checkpoint, whose work a later round may have taken
        self._doubted: tuple[Tensors, float] | None = None  # the parameters and samples that a round may have taken

    def begin(self, *, is_known: bool = True) -> None:
        """All work so far has been taken by a round, or is void."""
        self._missed = 0
        self._is_known = is_known and not self._worker.strategy.is_synchronous
        self._doubted = None

    def on_doubt(self) -> None:
        """No sample may count twice, so only the work from here on can survive a catch-up."""
        if self._is_known:
            self._doubted = self._minus(dict.fromkeys(self._trained(), torch.zeros(()))), self._worker.unapplied.samples

    @contextlib.contextmanager
    def carried(self) -> Iterator[None]:
        """Add this peer's own change to whatever the block loads."""
        historian, worker = self._parts.historian, self._worker
        base, doubted_samples = self._doubted or (self._parts.common.tensors(), 0.0)
        samples = worker.unapplied.samples - doubted_samples if self._is_known else 0.0
        if worker.rewrites.any_pending():  # the run has been rewritten too, or will be
            samples = 0.0
        batch = Batch(samples, steps=worker.unapplied.steps, unrecorded=min(samples, worker.unapplied.unrecorded))
        before, missed = historian.view.progress.position, self._missed
        change = self._minus(base) if samples > 0 else {}
        try:
            yield
        finally:
            if (after := historian.view.progress.position) != before:
                self.begin()
                if change and after.is_after(before) and after.generation == before.generation:
                    self._put_back(change, batch, missed + max(0, after.rounds - before.rounds))

    @torch.no_grad()
    def _put_back(self, change: Tensors, batch: Batch, missed: int) -> None:
        worker = self._worker
        if missed > MAX_STALE_ROUNDS * worker.strategy.final_rounds():
            logger.warning(
                "This peer has missed %d rounds, so its %g samples are too old to count", missed, batch.samples
            )
        elif all(map(is_finite, change.values())) and worker.strategy.take_late_work(batch):
            with self._parts.session.lock:
                common, live = self._parts.common.tensors(), self._trained()
                names = [name for name in change if name in common and name in live]
                sums = (change[name].add_(common[name].to(HOST)).to(live[name].dtype) for name in names)
                copy_all([live[name] for name in names], sums)
                self._parts.safepoints.touch()
            worker.restart(batch)
            self._missed = missed

    def _trained(self) -> Tensors:
        replica = self._worker.replica
        replica.lend(["parameters"])
        return {name: each for name, each in replica.named_parameters().items() if each.requires_grad}

    @torch.no_grad()
    def _minus(self, base: Tensors) -> Tensors:
        live = {name: each for name, each in self._trained().items() if name in base}
        return {
            name: each.to(torch.promote_types(each.dtype, torch.float32)) - base[name].to(HOST)
            for name, each in zip(live, moved(live.values(), HOST), strict=True)
        }
