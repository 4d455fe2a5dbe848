"""A callback for the `Trainer` of transformers. Install `peermean[transformers]`."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from averaging.integrations.attached import AttachingCallback
from averaging.limits import MAX_BATCHES_A_STEP
from averaging.overriding import override
from averaging.replica.source import steps_taken
from averaging.strategies import Strategy, SyncGradients
from averaging.training.attachment import attach
from averaging.training.resuming import without_bulk

STATE_FILE = "peermean.pt"  # in each checkpoint


class PeermeanCallback(AttachingCallback, TrainerCallback):
    """Attaches the optimizer for the length of `train`, and ends it on one model. It takes the arguments of `attach`.

    A batch counts with its tokens, or its examples. With `SyncGradients`, `max_grad_norm` applies to the mean gradient.

    :ivar averager: the `Attachment`, once training has started.
    """

    def __init__(self, *, run: str, strategy: Strategy, **options: Any) -> None:
        super().__init__(run=run, strategy=strategy, **options)
        self._trainer: Any = None
        self._samples = 0.0  # of this step
        self._loss: float | torch.Tensor = 0.0
        self._steps_before = 0
        self._batches_read = 0
        self._draw: Callable[[], Any] = tuple  # the batches of one more step

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._cleanup.close()  # Trainer has no callback for a `train` that raised
        if args.n_gpu > 1:
            raise ValueError("PeermeanCallback needs one device a process. Start it with `peermean launch --ranks N`.")
        self._trainer, checkpoint = _calling_trainer()
        strategy = self._strategy
        options = {"model": parts["model"], "scheduler": parts["lr_scheduler"], **self._options}
        options |= self._ranks(args.world_size)
        self._batches_read = 0
        if checkpoint and (path := Path(checkpoint, STATE_FILE)).exists():
            saved = torch.load(path, "cpu", weights_only=True)
            options |= {"resume": saved, "trained_steps": None}
            self._batches_read = 0 if args.ignore_data_skip else saved["batches_read"]
        elif state.global_step and "resume" not in options:  # an older release counted steps that only accumulated
            options.setdefault("trained_steps", steps_taken(parts["optimizer"]) or state.global_step)
        moves_clipping = isinstance(strategy, SyncGradients) and args.max_grad_norm
        if isinstance(strategy, SyncGradients) and moves_clipping:
            strategy = dataclasses.replace(strategy, max_grad_norm=strategy.max_grad_norm or args.max_grad_norm)
        self.averager = self._cleanup.enter_context(attach(parts["optimizer"], strategy=strategy, **options))
        self._needs_flush = True
        if moves_clipping:
            self._cleanup.callback(setattr, args, "max_grad_norm", args.max_grad_norm)
            args.max_grad_norm = 0.0
        self._order.adopt(parts["train_dataloader"])
        self._cleanup.callback(self._order.close)
        self._cleanup.callback(override(self._trainer, "training_step", self._count))
        self._cleanup.callback(override(self._trainer, "save_model", self._save))
        if strategy.accumulates():
            self._read_without_end(parts["train_dataloader"])

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._order.warn_if_shared()
        self._record()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """With a target, train on until the swarm has stepped. Each of Trainer's steps is then a real one."""
        if not (self.averager and self._strategy.accumulates()):
            return
        trainer = self._trainer
        for _ in range(MAX_BATCHES_A_STEP):
            if self.averager.steps != self._steps_before:
                return
            trainer.model.zero_grad()
            batches, tokens = self._draw()
            for inputs in batches:
                trainer.training_step(trainer.model_wrapped, inputs, tokens)
            self._record()
            trainer.optimizer.step()

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.averager and self.averager.steps >= state.max_steps:
            control.should_training_stop = True  # a late peer ends with the others, and not past its schedule
            control.should_save |= args.save_strategy == "steps"
        if control.should_training_stop:
            self._flush()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if control.should_training_stop or state.epoch >= state.num_train_epochs:
            self._flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._needs_flush &= not (args.load_best_model_at_end and state.best_model_checkpoint)
        self._finish()

    def _count(self, training_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        tokens = kwargs.get("num_items_in_batch", args[0] if args else None)  # of all the batches of this step
        settings = self._trainer.args
        sharers = settings.world_size if settings.average_tokens_across_devices else 1
        self._samples = self._samples + _examples_in(inputs) if tokens is None else float(tokens) / sharers
        loss = training_step(model, inputs, *args, **kwargs)
        self._loss = self._loss + loss.detach().mean()  # each is its batch's share of the step's mean
        return loss

    def _record(self) -> None:
        if self.averager:
            self.averager.record(self._samples, loss=self._loss)
            self._steps_before = self.averager.steps
        self._samples = 0.0
        self._loss = 0.0
        self._needs_flush = True

    def _save(self, save_model: Callable[..., Any], output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Our state comes first, because taking it may let a round finish."""
        trainer = self._trainer
        is_checkpoint = output_dir and Path(output_dir).name == f"checkpoint-{trainer.state.global_step}"
        if is_checkpoint and trainer.control.should_training_stop:
            self._flush()
        if self.averager and output_dir and is_checkpoint and not trainer.args.save_only_model:
            saved = self.averager.state_dict()
            if trainer.args.process_index == 0:
                saved = without_bulk(saved, trainer.model.parameters())
                Path(output_dir).mkdir(parents=True, exist_ok=True)
                torch.save({**saved, "batches_read": self._batches_read}, Path(output_dir, STATE_FILE))
        return save_model(output_dir, *args, **kwargs)

    def _read_without_end(self, loader: Any) -> None:
        """A step takes any number of batches, so Trainer's epochs no longer match the loader's."""
        batches = self._batches(loader)

        def draw(get_batch_samples: Callable[..., Any], _: object, *args: Any, **kwargs: Any) -> Any:
            self._draw = lambda: get_batch_samples(batches, *args, **kwargs)
            return self._draw()

        self._cleanup.callback(override(self._trainer, "get_batch_samples", draw))

    def _batches(self, loader: Any) -> Iterator[Any]:
        try:
            first_epoch, skipped = divmod(self._batches_read, len(loader))
        except TypeError:  # a stream has no length
            first_epoch, skipped = 0, self._batches_read
        for epoch in itertools.count(first_epoch):
            getattr(loader, "set_epoch", int)(epoch)
            is_empty = True
            for batch in loader:
                is_empty = False
                skipped -= 1
                if skipped < 0:
                    self._batches_read += 1
                    yield batch
            if is_empty:
                return


def _calling_trainer() -> tuple[Trainer, str | None]:
    """Return it and the checkpoint that it resumes from. A callback is told neither."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(frame.f_locals.get("self"), Trainer) and "resume_from_checkpoint" in frame.f_locals:
            return frame.f_locals["self"], frame.f_locals["resume_from_checkpoint"]
    raise TypeError("PeermeanCallback works only within Trainer.train. In a loop of your own, call attach.")


def _examples_in(inputs: Any) -> int:
    values = inputs.values() if isinstance(inputs, Mapping) else inputs
    return next((len(each) for each in values if isinstance(each, torch.Tensor) and each.ndim), 1)
