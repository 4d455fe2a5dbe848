"""A callback for the `Trainer` of transformers. Install `peermean[transformers]`."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from averaging.strategies import Strategy, SyncGradients
from averaging.training.attachment import Attachment, attach
from averaging.training.source import steps_taken


class PeermeanCallback(TrainerCallback):
    """Attaches the optimizer for the length of `train`, and ends it on one model. It takes the arguments of `attach`.

    A batch counts with its tokens, or its examples. With `SyncGradients`, `max_grad_norm` applies to the mean gradient.

    :ivar averager: the `Attachment`, once training has started.
    """

    def __init__(self, *, run: str, strategy: Strategy, **options: Any) -> None:
        self.averager: Attachment | None = None
        self._strategy = strategy
        self._options = {"run": run, **options}
        self._cleanup = contextlib.ExitStack()
        self._tokens = self._loss = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._cleanup.close()  # Trainer has no callback for a `train` that raised
        if args.world_size != 1 or args.n_gpu > 1:
            raise ValueError("PeermeanCallback needs one device. Run a peer for each device.")
        strategy = self._strategy
        model = parts["model"]
        if isinstance(strategy, SyncGradients) and args.max_grad_norm:
            strategy = dataclasses.replace(strategy, max_grad_norm=strategy.max_grad_norm or args.max_grad_norm)
            self._cleanup.callback(setattr, args, "max_grad_norm", args.max_grad_norm)
            args.max_grad_norm = 0.0
        options = {"model": model, "scheduler": parts["lr_scheduler"], **self._options}
        if state.global_step and "resume" not in options:  # its own count includes steps that only accumulated
            options.setdefault("trained_steps", steps_taken(parts["optimizer"]) or state.global_step)
        self.averager = self._cleanup.enter_context(attach(parts["optimizer"], strategy=strategy, **options))
        self._cleanup.callback(model.register_forward_hook(self._count, with_kwargs=True).remove)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.averager:
            self.averager.record(self._tokens, loss=self._loss)
        self._tokens = self._loss = 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.averager and self.averager.steps >= state.max_steps:
            control.should_training_stop = True  # a late peer ends with the others, and not past its schedule

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        with self._cleanup:
            if self.averager:
                self.averager.flush()

    def _count(self, model: torch.nn.Module, _: object, inputs: dict[str, Any], outputs: Any) -> None:
        if not (self.averager and model.training and torch.is_grad_enabled()):
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        metrics = {} if loss is None else {"loss": loss.detach().mean().item()}
        if (tokens := inputs.get("num_items_in_batch")) is not None:
            # It counts all the batches of this step, and each loss is that batch's share of their mean.
            self._tokens = float(tokens)
            self._loss = self._loss + metrics.get("loss", float("nan"))
        else:
            sizes = (len(each) for each in inputs.values() if isinstance(each, torch.Tensor) and each.ndim)
            self.averager.record(next(sizes, 1), **metrics)
