"""A callback for Lightning's `Trainer`. Install `peermean[lightning]`."""

import dataclasses
import types
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size

from averaging.strategies import Strategy, SyncGradients
from averaging.training.attachment import Attachment, attach


class PeermeanCallback(Callback):
    """Attaches the optimizer for the length of `fit`, and ends it on one model. It takes the arguments of `attach`.

    Each batch counts with its size and loss. With `SyncGradients`, `gradient_clip_val` applies to the mean gradient.

    :ivar averager: the `Attachment`, once training has started.
    """

    def __init__(self, *, run: str, strategy: Strategy, **options: Any) -> None:
        self.averager: Attachment | None = None
        self._strategy = strategy
        self._options = {"run": run, **options}
        self._saved: dict[str, Any] | None = None
        self._clip_value: float | None = None
        self._batch_size = 1
        self._planned_steps = float("inf")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(trainer.optimizers) != 1 or trainer.world_size != 1:
            raise ValueError("PeermeanCallback needs one optimizer and one device. Run a peer for each device.")
        strategy = self._strategy
        self._clip_value = trainer.gradient_clip_val
        if isinstance(strategy, SyncGradients) and self._clip_value and trainer.gradient_clip_algorithm != "value":
            strategy = dataclasses.replace(strategy, max_grad_norm=strategy.max_grad_norm or self._clip_value)
            trainer.gradient_clip_val = None
        scheduler: Any = None
        for config in trainer.lr_scheduler_configs[:1]:
            scheduler = config.scheduler
            if config.interval != "step":  # joiners get its state, but it must not follow swarm steps
                scheduler = types.SimpleNamespace(
                    state_dict=scheduler.state_dict, load_state_dict=scheduler.load_state_dict
                )
        self._planned_steps = trainer.estimated_stepping_batches
        optimizer = trainer.optimizers[0]
        options = {"model": pl_module, "scheduler": scheduler, **self._options}
        if self._saved:
            options |= {"resume": self._saved, "trained_steps": None}
        elif trainer.global_step and "resume" not in options:  # from a checkpoint that was saved without us
            options.setdefault("trained_steps", trainer.global_step)
        self.averager = attach(optimizer, strategy=strategy, **options)
        self._saved = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.averager:
            self.averager.record(0)  # a batch that training_step skips weighs nothing
        try:
            self._batch_size = extract_batch_size(batch)
        except Exception:  # Lightning has no type of its own for a batch that it cannot measure
            self._batch_size = 1

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if self.averager:  # Lightning has already divided the loss for accumulation
            self.averager.record(self._batch_size, loss=loss.detach().mean() * trainer.accumulate_grad_batches)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if (
            self.averager
            and self.averager.steps > trainer.global_step
            and self.averager.steps >= self._planned_steps > 0
        ):
            trainer.should_stop = True  # a late peer ends with the others, and not past its schedule

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        try:
            if self.averager:
                self.averager.flush()
        finally:
            self._detach(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._detach(trainer)

    def state_dict(self) -> dict[str, Any]:
        return self.averager.state_dict() if self.averager else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def _detach(self, trainer: Trainer) -> None:
        if self.averager:
            self.averager.shutdown()
        trainer.gradient_clip_val = trainer.gradient_clip_val or self._clip_value
