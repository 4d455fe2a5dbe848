"""hivemind's `Optimizer`."""

import contextlib
import copy
import logging
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from averaging import arguments
from averaging.codecs.choosing import codec_for
from averaging.compat.optimizer import grad_scaler as scaling
from averaging.compat.optimizer.accumulator import Accumulator
from averaging.compat.optimizer.delayed import DelayedStep
from averaging.compat.optimizer.epochs import AveragedGradients, Epochs, LocalUpdates
from averaging.compat.optimizer.masters import Masters, groups_of
from averaging.compat.optimizer.options import session_options
from averaging.compat.optimizer.views import GradAverager, LocalProgress, StateAverager, Tracker, epochs_of
from averaging.errors import AveragingError
from averaging.protocol.run.progress import Rules
from averaging.replica.param_groups import GroupView
from averaging.replica.source import steps_taken
from averaging.roles.member import SessionOptions
from averaging.rounds.result import RoundResult
from averaging.tensors.snapshot import first_non_finite
from averaging.tensors.sources import as_tuple
from averaging.training.attachment import Attachment, trainer_of, undo_clipping
from averaging.training.entering import Entry, Setup
from averaging.training.trainer import Trainer
from peers.node import Node, never_listens
from peers.transport.hivemind_parts import HivemindDHT

logger = logging.getLogger(__name__)


class Optimizer(torch.optim.Optimizer):
    """Trains with the peers of a run in epochs. One ends when they have `target_batch_size` samples between them.

    :param dht: a running `hivemind.DHT`, or a `peers.Node`.
    :param run_id: the name of the run.
    :param target_batch_size: the samples of one epoch, from all peers together.
    :param batch_size_per_step: the samples behind each `step`, unless that is told.
    :param optimizer: a PyTorch optimizer, or a function that makes one from `params`.
    :param params: the parameters or their groups, for that function.
    :param scheduler: a scheduler, or a function that makes one from the optimizer. It steps once in each epoch.
    :param matchmaking_time: the least wait for a peer that is late for a round.
    :param reuse_grad_buffers: gradients add up in `.grad`, which saves memory. Never call `zero_grad` then.
    :param offload_optimizer: train float32 copies on the host. It is the default with `params` and no local updates.
    :param delay_optimizer_step: the inner optimizer steps in the background, and a later `step` updates the model.
    :param delay_grad_averaging: the round runs in the background too.
    :param delay_state_averaging: with local updates, training goes on while the parameters are averaged.
    :param average_state_every: average the extra tensors, and with local updates the rest, in every so many epochs.
    :param use_local_updates: every `step` is a real one, and epochs average parameters instead of gradients.
    :param client_mode: accept no connections and reduce nothing. The default is the DHT's mode.
    :param auxiliary: bring no samples. Each `step` follows the run, and helps with its rounds.
    :param grad_compression: one of hivemind's codecs, or what `attach` takes as `compression`.
    :param state_averaging_compression: the same, for local updates.
    :param average_opt_statistics: names in the optimizer's state that local updates average too.
    :param extra_tensors: other tensors to average and to give to joiners.
    :param averager_opts: `access_key`, `open`, `aggregator`, `bandwidth` and `max_state_bytes`, as for `attach`, and
        `allow_state_sharing`.
    :param performance_ema_alpha: the weight of the newest batch in `tracker.performance_ema`.
    :param shutdown_timeout: the seconds that `shutdown` waits for a delayed step.
    :param verbose: log each epoch to the `averaging` logger, as a warning so that it shows.

    The other arguments tune hivemind's rounds, and change nothing here.
    """

    def __init__(
        self,
        *,
        dht: Node | HivemindDHT,
        run_id: str,
        target_batch_size: int,
        batch_size_per_step: int | None = None,
        optimizer: torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer],
        params: Iterable[Any] | None = None,
        scheduler: Any = None,
        matchmaking_time: float | None = 15.0,
        averaging_timeout: float | None = 60.0,
        allreduce_timeout: float | None = None,
        next_chunk_timeout: float | None = None,
        load_state_timeout: float = 600.0,
        reuse_grad_buffers: bool = False,
        offload_optimizer: bool | None = None,
        delay_optimizer_step: bool | None = None,
        delay_grad_averaging: bool = False,
        delay_state_averaging: bool = True,
        average_state_every: int = 1,
        use_local_updates: bool = False,
        client_mode: bool | None = None,
        auxiliary: bool = False,
        grad_compression: object = None,
        grad_averager_factory: object = None,
        state_averaging_compression: object = None,
        load_state_compression: object = None,
        average_opt_statistics: Sequence[str] = (),
        extra_tensors: Sequence[torch.Tensor] = (),
        averager_opts: Mapping[str, Any] | None = None,
        tracker_opts: Mapping[str, Any] | None = None,
        performance_ema_alpha: float = 0.1,
        shutdown_timeout: float = 5,
        verbose: bool = False,
    ) -> None:
        made: Any = optimizer
        is_factory = not hasattr(optimizer, "param_groups")
        self.dht = dht
        self.run_id = arguments.run_name(run_id, "run_id")
        self.target_batch_size = target_batch_size
        self.batch_size_per_step = batch_size_per_step
        self.matchmaking_time = 15.0 if matchmaking_time is None else matchmaking_time
        self.averaging_timeout = averaging_timeout
        self.shutdown_timeout = shutdown_timeout
        self.use_local_updates = bool(use_local_updates)
        self.use_gradient_averaging = not use_local_updates
        self.offload_optimizer = (
            is_factory and not use_local_updates if offload_optimizer is None else offload_optimizer
        )
        self.delay_optimizer_step = delay_grad_averaging if delay_optimizer_step is None else delay_optimizer_step
        self.delay_grad_averaging = delay_grad_averaging
        self.delay_state_averaging = delay_state_averaging
        self.average_state_every = arguments.count(average_state_every, "average_state_every")
        self.client_mode = bool(dht.client_mode if client_mode is None else client_mode)
        self.auxiliary = auxiliary
        self.allreduce_timeout = averaging_timeout if allreduce_timeout is None else allreduce_timeout
        self.next_chunk_timeout = next_chunk_timeout
        self.load_state_timeout = load_state_timeout
        self.scheduled_grads = self.scheduled_state = None  # no round is arranged ahead of its time
        self._step_supports_amp_scaling = reuse_grad_buffers  # so that torch's scaler shows itself, and is refused
        self._check_choices(is_factory, params, scheduler, reuse_grad_buffers)
        if grad_averager_factory is not None:
            raise ValueError(
                "grad_averager_factory cannot be honoured, because its averagers speak hivemind's protocol. "
                "Leave it out, and pass grad_compression to send fewer bytes."
            )

        groups = groups_of(params or ()) if is_factory else made.param_groups
        extras = as_tuple(extra_tensors, "extra_tensors")
        self._masters = Masters(
            groups, extras, are_offloaded=self.offload_optimizer, are_apart=self.delay_optimizer_step
        )
        self.opt: Any = made(self._masters.groups) if is_factory else made
        self._scheduler = scheduler(self.opt) if callable(scheduler) else scheduler
        state = self._scheduler.state_dict() if self._scheduler else None
        self._first_schedule = copy.deepcopy((state, [each["lr"] for each in self._rated_groups()]))
        self._statistics = arguments.names(average_opt_statistics)
        self._options = SessionOptions(
            compression=codec_for(state_averaging_compression)
            if use_local_updates
            else codec_for(grad_compression, "GRADIENT"),
            client_mode=self.client_mode or never_listens(dht),
            **session_options(averager_opts or {}),
        )
        self.status_loglevel = logging.WARNING if verbose else logging.DEBUG
        self._delayed = DelayedStep()
        self._epoch = 0
        parameters = self._masters.parameters
        self.grad_averager = None if use_local_updates else GradAverager(self._trainer, parameters, reuse_grad_buffers)
        self.tracker = Tracker(self._trainer, lambda: (self._epoch, self._samples()), performance_ema_alpha)
        self.state_averager = StateAverager(
            self._trainer,
            self.opt,
            self._scheduler,
            self._masters.parameters,
            extras,
            self.load_state_from_peers,
            self._set_epoch,
            self.tracker,
        )
        self._attach(0, shares=(averager_opts or {}).get("allow_state_sharing") is not False)

    def step(
        self, closure: Callable[[], Any] | None = None, batch_size: int | None = None, grad_scaler: Any = None
    ) -> Any:
        """Count one batch, and take part in the end of the epoch if that is due. Return what `closure` returns.

        :param batch_size: its samples, in place of `batch_size_per_step`.
        :param grad_scaler: `averaging.GradScaler` passes itself.
        """
        size = self.batch_size_per_step if batch_size is None else batch_size
        if grad_scaler is not None and not isinstance(grad_scaler, scaling.GradScaler):
            raise ValueError("With reuse_grad_buffers=True, use averaging.GradScaler in place of torch's.")
        if self.auxiliary and (closure, batch_size, grad_scaler) != (None, None, None):
            raise ValueError("An auxiliary peer has no batches, so call step() with no arguments.")
        if size is None and not self.auxiliary:
            raise ValueError("Pass batch_size to step(), or batch_size_per_step to the constructor.")
        if failure := self._trainer().session.failure:
            raise AveragingError(f"This peer has left the run: {failure}")
        samples = arguments.amount(size or 0, "batch_size")
        self._collect(None if self.use_local_updates else 0)
        with torch.enable_grad():
            loss = closure() if closure else None
        undo_clipping(self._attachment)
        if samples:
            self.tracker.performance_ema.update(samples)
        if self.grad_averager:
            self._accumulate(self.grad_averager, samples, grad_scaler)
        else:
            self._update_locally(samples, grad_scaler)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the model's gradients."""
        if self.grad_averager and self.grad_averager.reuse_grad_buffers:
            raise ValueError("With reuse_grad_buffers=True the gradients add up in .grad, so never call zero_grad.")
        for parameter in self._masters.parameters:
            parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.detach().zero_()

    @property
    def local_epoch(self) -> int:
        """The epochs that led to the model's weights."""
        self._trainer().on_steps_read()
        return self._epoch

    @property
    def local_progress(self) -> LocalProgress:
        """This peer's epoch, its samples towards the next, and its rate."""
        return self.tracker.local_progress

    @property
    def param_groups(self) -> tuple[GroupView, ...]:  # type: ignore[override]
        """The inner optimizer's groups, with the model's parameters. A rate that is set here takes effect."""
        parameters = iter(self._masters.parameters)
        held = [[next(parameters) for _ in group["params"]] for group in self.opt.param_groups]
        return tuple(GroupView(self.opt, index, each) for index, each in enumerate(held))

    @property
    def state(self) -> dict[Any, Any]:  # type: ignore[override]
        """The inner optimizer's state, and `local_epoch`."""
        return {**self.opt.state, "local_epoch": self._epoch}

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The inner optimizer's."""
        return dict(self.opt.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Raise, as in hivemind. `attach` allows it."""
        raise ValueError("Optimizer takes all its parameter groups at the start. To add some later, use attach.")

    def is_synchronized_with_peers(self) -> bool:
        """Return whether this peer is at most one epoch behind the others."""
        return self._epoch >= self.tracker.global_epoch - 1

    def is_alive(self) -> bool:
        """Return whether this peer is still in the run."""
        return self.state_averager.is_alive()

    def load_state_from_peers(self, **_: object) -> bool:
        """Load the run's state if this peer is behind, and return whether it did. `step` does that by itself."""
        self._collect(None)
        self._masters.read_model()
        has_loaded = self._trainer().catch_up()
        self._show_results()
        return has_loaded

    def state_dict(self) -> dict[str, Any]:
        """Return the inner optimizer's, with `local_epoch` in its state, as hivemind does. Save the model beside it."""
        self._collect(None)
        saved = self.opt.state_dict()
        return {**saved, "state": {**saved["state"], "local_epoch": self._epoch}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict()` gave, here or in hivemind. If the run has moved on since, this peer catches up."""
        state = dict(state_dict["state"])
        epoch = arguments.count(state.pop("local_epoch", self._epoch), "its local_epoch", least=0)
        if [len(each["params"]) for each in state_dict["param_groups"]] != [
            len(each["params"]) for each in self.param_groups
        ]:
            raise ValueError("This state has other parameter groups than the optimizer, and nothing was loaded.")
        shares = self.state_averager.allow_state_sharing
        self.shutdown()
        try:
            self.opt.load_state_dict({**state_dict, "state": state})
        except Exception:
            self._attach(self._epoch, shares=shares)
            raise
        loaded = [dict(group) for group in self.opt.param_groups]
        self._rewind_scheduler_to(epoch)
        for group, options in zip(self.opt.param_groups, loaded, strict=True):
            group.update(options)
        if self.grad_averager:
            self.grad_averager.reset_accumulated_grads_()
        self._attach(epoch, shares=shares)

    def shutdown(self) -> None:
        """Leave the run. The DHT goes on. A second call does nothing."""
        with contextlib.suppress(AveragingError):
            try:
                self._collect(self.shutdown_timeout)
            finally:
                self._attachment.shutdown()
            self._collect(None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(prefix={self.run_id}, epoch={self._epoch})"

    def _set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            saved = self.state_dict()
            self.load_state_dict({**saved, "state": {**saved["state"], "local_epoch": epoch}})

    def _check_choices(self, is_factory: bool, params: object, scheduler: object, reuse_grad_buffers: bool) -> None:
        is_delayed = self.delay_optimizer_step
        mistakes = {
            "optimizer is a function, so pass params for it too": is_factory and params is None,
            "optimizer is a function, so scheduler must be one too": is_factory
            and scheduler
            and not callable(scheduler),
            "To offload or delay it, pass optimizer as a function of params": self.offload_optimizer and not is_factory,
            "delay_optimizer_step needs offload_optimizer": is_delayed and not self.offload_optimizer,
            "delay_grad_averaging needs delay_optimizer_step": self.delay_grad_averaging and not is_delayed,
            "use_local_updates averages no gradients, so it goes with neither reuse_grad_buffers nor "
            "delay_grad_averaging": self.use_local_updates and (reuse_grad_buffers or self.delay_grad_averaging),
            "An auxiliary peer must accept connections": self.auxiliary and self.client_mode,
            "An auxiliary peer has no batch_size_per_step": self.auxiliary and self.batch_size_per_step is not None,
        }
        if mistake := next((text for text, is_made in mistakes.items() if is_made), None):
            raise ValueError(f"{mistake}.")

    def _attach(self, epoch: int, *, shares: bool = True) -> None:
        scheduler = self._scheduler
        shared = arguments.positive(self.target_batch_size, "target_batch_size"), self.average_state_every, epoch
        strategy: Epochs
        if self.grad_averager:
            on_taken = self._delayed.release if self.delay_grad_averaging else lambda: None
            strategy = AveragedGradients(*shared, self.grad_averager, self._masters.of, on_taken, self._delayed.release)
        else:
            strategy = LocalUpdates(*shared, self._statistics, self.delay_state_averaging, self._step_scheduler)
            # Joiners get its state, but it must not follow local steps.
            scheduler = scheduler and types.SimpleNamespace(
                state_dict=scheduler.state_dict, load_state_dict=scheduler.load_state_dict
            )
        rules = Rules(
            straggler_wait=arguments.amount(self.matchmaking_time, "matchmaking_time"), declares_weights=False
        )
        steps = max(epoch, steps_taken(self.opt)) if self.use_local_updates else epoch
        masters, work_on = self._masters, "host" if self.offload_optimizer else "device"
        masters.read_model()
        self._attachment = Attachment(
            Setup(self.opt, masters.model, scheduler, masters.extras, work_on, copies=masters.copies),
            Entry(self.run_id, strategy, rules, self._options, node=self.dht, trained_steps=steps or None),
            self._log_round,
        )
        self.state_averager.allow_state_sharing = shares
        self._show_results()

    def _accumulate(self, accumulator: Accumulator, samples: float, scaler: scaling.GradScaler | None) -> None:
        if samples and not accumulator.add(samples, scaling.scale_of_gradients(scaler)):
            return scaling.report(scaler, is_finite=False)
        if self._delayed.is_running and accumulator.local_samples_accumulated < self.target_batch_size:
            return None
        self._collect(None)
        self._step_inside(samples)
        if not accumulator.local_times_accumulated:
            scaling.report(scaler, is_finite=True)

    @torch.no_grad()
    def _update_locally(self, samples: float, scaler: scaling.GradScaler | None) -> None:
        gradients = {each: each.grad for each in self._masters.parameters if each.grad is not None and samples}
        is_finite = scaler is None or first_non_finite(list(gradients.values())) is None
        scale = scaling.scale_of_gradients(scaler)
        scaling.report(scaler, is_finite=is_finite)
        if not is_finite:
            return
        for parameter in self._masters.parameters:
            master = self._masters.of(parameter)
            gradient = gradients.get(parameter)
            master.grad = None if gradient is None else gradient.to(master, copy=master is not parameter)
            if master.grad is not None and scale != 1:
                master.grad.div_(scale)
        self._step_inside(samples)

    def _step_inside(self, samples: float) -> None:
        def step() -> None:
            if self.use_local_updates:
                self._delayed.release()
            self._attachment.record(samples)
            self.opt.step()

        self._masters.read_model()
        if not self.delay_optimizer_step:
            step()
            self._show_results()
        elif not self._delayed.start(step):
            self._collect(None)

    def _collect(self, timeout: float | None) -> None:
        if self._delayed.finish(timeout):
            self._show_results()

    def _show_results(self) -> None:
        epoch = epochs_of(self._trainer()).epoch
        self._masters.write_model(has_stepped=self.use_local_updates or epoch != self._epoch)
        self._epoch = epoch
        if self.grad_averager and self.grad_averager.is_void:
            self.grad_averager.reset_accumulated_grads_()

    def _trainer(self) -> Trainer:
        trainer = trainer_of(self._attachment)
        assert isinstance(trainer, Trainer)
        return trainer

    def _samples(self) -> float:
        return (
            self.grad_averager.local_samples_accumulated if self.grad_averager else epochs_of(self._trainer()).samples
        )

    def _step_scheduler(self) -> None:
        if self._scheduler:
            vars(self.opt)["_opt_called"] = True  # or it warns, on a peer that has only replayed the epoch
            self._scheduler.step()

    def _rewind_scheduler_to(self, epoch: int) -> None:
        """hivemind's checkpoints hold no scheduler."""
        if self._scheduler:
            state, rates = copy.deepcopy(self._first_schedule)
            self._scheduler.load_state_dict(state)
            for group, rate in zip(self._rated_groups(), rates, strict=True):
                group["lr"] = rate
            for _ in range(epoch):
                self._step_scheduler()

    def _rated_groups(self) -> list[dict[str, Any]]:
        return [group for group in self.opt.param_groups if "lr" in group]

    def _log_round(self, result: RoundResult) -> None:
        samples = sum(result.weights.values())
        logger.log(
            self.status_loglevel,
            "%s: an epoch has ended, with %g samples from %d peer(s)",
            self.run_id,
            samples,
            len(result),
        )
