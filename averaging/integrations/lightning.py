"""A callback for Lightning's `Trainer`. Install `peermean[lightning]`."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.data import extract_batch_size

from averaging.integrations.attached import AttachingCallback
from averaging.overriding import override
from averaging.strategies import Strategy, SyncGradients
from averaging.training.attachment import attach
from averaging.training.entering import companions


class PeermeanCallback(AttachingCallback, Callback):
    """Attaches the optimizers for the length of `fit`, and ends it on one model. It takes the arguments of `attach`.

    Each batch counts with its size and loss. With `SyncGradients`, `gradient_clip_val` applies to the mean gradient.

    :ivar averager: the `Attachment`, once training has started.
    """

    def __init__(self, *, run: str, strategy: Strategy, **options: Any) -> None:
        super().__init__(run=run, strategy=strategy, **options)
        self._saved: dict[str, Any] | None = None
        self._batch_size = 1
        self._group: dict[str, Any] = {}
        self._uncounted = 0  # samples since the last step, in batches that had no backward pass of Lightning's
        self._planned_steps = float("inf")
        self._steps = 0  # the run's, after the last batch
        self._is_late = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._cleanup.close()
        self._cleanup.callback(self._order.close)
        self._group = self._ranks(trainer.world_size)
        # Lightning starts to read its loaders before any hook sees them, and gives those of several ranks new samplers.
        self._cleanup.callback(override(trainer._data_connector, "_prepare_dataloader", self._adopt))  # noqa: SLF001

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        strategy = self._strategy
        clip_value = trainer.gradient_clip_val
        if isinstance(strategy, SyncGradients) and clip_value and trainer.gradient_clip_algorithm != "value":
            strategy = dataclasses.replace(strategy, max_grad_norm=strategy.max_grad_norm or clip_value)
            self._cleanup.callback(setattr, trainer, "gradient_clip_val", clip_value)
            trainer.gradient_clip_val = None
        self._planned_steps = trainer.estimated_stepping_batches
        options = {"model": pl_module, "scheduler": _schedulers_of(trainer, strategy), **self._options, **self._group}
        if self._saved:
            options |= {"resume": self._saved, "trained_steps": None}
        elif trainer.global_step and "resume" not in options:  # from a checkpoint that was saved without us
            options.setdefault("trained_steps", trainer.global_step // len(trainer.optimizers))
        token = companions.set(_weight_averages(trainer))
        try:
            self.averager = self._cleanup.enter_context(attach(trainer.optimizers, strategy=strategy, **options))
        finally:
            companions.reset(token)
        # Other callbacks may stop the run or write to the weights after ours has had its turn.
        self._cleanup.callback(override(trainer, "save_checkpoint", functools.partial(self._save, trainer)))
        self._cleanup.callback(override(trainer.strategy, "on_train_end", functools.partial(self._end, trainer)))
        self._saved = None
        self._needs_flush = True
        self._steps = self.averager.steps
        self._is_late = False
        self._skip(trainer, max(0, self._steps - trainer.global_step // len(trainer.optimizers)))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._order.warn_if_shared()
        self._needs_flush = True
        if self.averager:
            self.averager.record(0)  # a batch that training_step skips weighs nothing
        try:
            self._batch_size = extract_batch_size(batch)
        except Exception:  # Lightning has no type of its own for a batch that it cannot measure
            self._batch_size = 1
        self._uncounted += self._batch_size

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self._uncounted = 0
        if self.averager:  # Lightning has already divided the loss for accumulation, and scaled it
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            factor = trainer.accumulate_grad_batches / (scaler.get_scale() if scaler else 1)
            self.averager.record(self._batch_size, loss=loss.detach().float().mean() * factor)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        uncounted, self._uncounted = self._uncounted, 0
        if self.averager and not pl_module.automatic_optimization:  # the gradients were set by hand
            self.averager.record(uncounted)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not self.averager:
            return
        steps = self.averager.steps
        if self._strategy.accumulates():
            _set_global_step(trainer, steps)
        elif steps - self._steps not in (0, 1):
            self._skip(trainer, steps - self._steps - 1)
        self._steps = steps
        if self._is_late and steps >= self._planned_steps > 0:
            trainer.should_stop = True  # a late peer ends with the others, and not past its schedule
        if _is_ending(trainer):
            self._flush()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _is_ending(trainer):
            self._flush()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._flush()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._cleanup.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._cleanup.close()

    def state_dict(self) -> dict[str, Any]:
        return self.averager.state_dict() if self.averager else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def _skip(self, trainer: Trainer, steps: int) -> None:
        """So that what the module computes from `global_step`, such as a warm-up, follows the run."""
        self._is_late |= steps > 0
        _set_global_step(trainer, max(0, trainer.global_step + steps * len(trainer.optimizers)))

    def _save(self, trainer: Trainer, save_checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _is_ending(trainer):
            self._flush()
        return save_checkpoint(*args, **kwargs)

    def _end(self, trainer: Trainer, on_train_end: Callable[[], None]) -> None:
        on_train_end()
        self._needs_flush |= bool(_weight_averages(trainer)) and not self._flush_error
        self._finish()

    def _adopt(self, prepare: Callable[..., Any], loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        prepared = prepare(loader, shuffle=shuffle, mode=mode)
        if mode is RunningStage.TRAINING:
            self._order.adopt(prepared)
        return prepared


def _schedulers_of(trainer: Trainer, strategy: Strategy) -> list[Any] | None:
    is_manual = not trainer.lightning_module.automatic_optimization  # and then the interval means nothing
    found: list[Any] = []
    for config in trainer.lr_scheduler_configs:
        each = config.scheduler
        if (config.interval == "step" and config.frequency == 1) or (is_manual and not strategy.accumulates()):
            found.append(each)
        else:  # joiners get its state, but it must not follow swarm steps
            found.append(types.SimpleNamespace(state_dict=each.state_dict, load_state_dict=each.load_state_dict))
    return found or None


def _weight_averages(trainer: Trainer) -> list[torch.nn.Module]:
    """Return the copies of the model in `StochasticWeightAveraging`, `WeightAveraging` and their kin."""
    held = (getattr(each, "_average_model", None) for each in trainer.callbacks)  # type: ignore[attr-defined]
    return [each for each in held if isinstance(each, torch.nn.Module)]


def _set_global_step(trainer: Trainer, steps: int) -> None:
    """So `max_steps` and checkpoints count swarm steps, as they count real steps under Lightning's own accumulation."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = steps
    else:
        loop.manual_optimization.optim_step_progress.total.completed = steps


def _is_ending(trainer: Trainer) -> bool:
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    is_stopped = trainer.should_stop and not (trainer.min_epochs or trainer.min_steps)
    return is_stopped or 0 <= trainer.max_steps <= trainer.global_step or (is_last_epoch and trainer.is_last_batch)
