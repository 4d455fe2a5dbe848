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
from averaging.training.doubt import Doubt
from averaging.training.parts import Parts
from averaging.training.running_round import RunningRound
from averaging.transfer.state import LoggedRound

logger = logging.getLogger(__name__)


class LateWork:
    """Its methods run on the training thread."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._worker = parts.worker
        self._missed = 0  # rounds, since this peer's work began
        self._is_known = False  # not after a checkpoint, whose work a later round may have taken
        self._doubt: Doubt | None = None

    def begin(self, *, is_known: bool = True) -> None:
        """All work so far has been taken by a round, or is void."""
        self._missed = 0
        self._is_known = is_known and not self._worker.strategy.is_synchronous
        self._doubt = None

    @torch.no_grad()
    def on_doubt(self, running: RunningRound) -> None:
        """That round may commit without this peer. The strategy has yet to hear that it is over."""
        if self._is_known and running.work and running.work.last_attempt:
            common, is_exact = self._parts.common.tensors(), self._worker.strategy.allows_gaps
            samples = (self._worker.sent if is_exact else self._worker.unapplied).samples
            self._doubt = Doubt(running, samples, self._minus(common), common if is_exact else None, self._doubt)

    @contextlib.contextmanager
    def carried(self, next_round: LoggedRound | None) -> Iterator[None]:
        """Add this peer's own change to whatever the block loads. `next_round` is the first that it replays, if any."""
        historian, session, worker = self._parts.historian, self._parts.session, self._worker
        own, doubt = worker.unapplied, self._doubt
        # After a rewrite, the run has been rewritten too, or will be.
        samples = own.samples if self._is_known and not worker.rewrites.any_pending() else 0.0
        change = self._minus(self._parts.common.tensors()) if samples > 0 else {}
        taken = doubt.taken(next_round, str(session.node.peer_id)) if doubt else []
        samples -= doubt.take_out(change, taken) if doubt else 0.0
        batch = Batch(samples, steps=own.steps, unrecorded=own.unrecorded * samples / own.samples if samples > 0 else 0)
        before, missed = historian.view.progress.position, self._missed
        try:
            yield
        finally:
            if (after := historian.view.progress.position) != before:
                self.begin()
                missed += max(0, after.rounds - before.rounds)
                follows = after.is_after(before) and after.generation == before.generation
                if not follows or self._is_stale(missed):
                    session.arrears.tensors = {}
                elif doubt:
                    session.arrears.settle(doubt.slots, taken)
                if change and samples > 0 and follows:
                    self._put_back(change, batch, missed)

    def _is_stale(self, missed: int) -> bool:
        return missed > MAX_STALE_ROUNDS * self._worker.strategy.final_rounds()

    @torch.no_grad()
    def _put_back(self, change: Tensors, batch: Batch, missed: int) -> None:
        worker = self._worker
        if self._is_stale(missed):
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
            name: each.to(torch.promote_types(each.dtype, torch.float32)).sub(base[name].to(HOST)).contiguous()
            for name, each in zip(live, moved(live.values(), HOST), strict=True)
        }
