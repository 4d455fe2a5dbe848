"""The averager for an optimizer."""

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from averaging import arguments
from averaging.compat.decentralized import DecentralizedAverager
from averaging.compat.futures import UserFuture
from averaging.compat.stepper import DataLock
from averaging.errors import AveragingError
from averaging.protocol.wire.fields import MOST_COUNT
from averaging.replica import optimizer_state
from averaging.replica.source import OptimizerSource, Selection, steps_taken
from averaging.tensors.slots import Source
from averaging.tensors.sources import as_tuple
from averaging.torch_glue.hooks import StepHooks, stepping_part
from averaging.training.safepoints import Safepoints
from averaging.transfer.donor import Wanted
from averaging.transfer.image import Contents, Image
from averaging.transfer.state import OptimizerState
from peers.text import printable

logger = logging.getLogger(__name__)


class _Loaded(NamedTuple):
    state: OptimizerState
    step: int
    optimizer_steps: int


class TrainingAverager(DecentralizedAverager):
    """Averages an optimizer's parameters, gradients or statistics with other peers.

    :param opt: the optimizer. It stays your own, and construction changes none of its tensors.
    :param average_parameters: average the parameters. One that is frozen on every member is skipped.
    :param average_gradients: average the gradients. A missing one counts as zero, unless every member lacks it.
    :param average_opt_statistics: names in the optimizer's state to average, such as `["exp_avg_sq"]`.
    :param extra_tensors: other tensors to average and to share with joiners, such as BatchNorm's statistics.
    :param parameter_names: a name for each parameter. Peers must agree on them, and errors use them.
    :param initialize_optimizer: has no effect, because missing statistics are taken from the other peers.
    :param kwargs: the arguments of `DecentralizedAverager`.
    :ivar local_step: the number of rounds applied, here or on the peer whose state was loaded.
    """

    def __init__(
        self,
        opt: torch.optim.Optimizer,
        *,
        average_parameters: bool,
        average_gradients: bool,
        average_opt_statistics: Sequence[str] = (),
        extra_tensors: Iterable[torch.Tensor] = (),
        parameter_names: Iterable[str] | None = None,
        initialize_optimizer: bool = True,
        **kwargs: Any,
    ) -> None:
        if not hasattr(opt, "param_groups"):
            raise TypeError(f"opt must be a torch.optim.Optimizer, not {type(opt).__name__}")
        self.opt = opt
        self.local_step = 0
        self.average_parameters = average_parameters
        self.average_gradients = average_gradients
        self.opt_statistics = arguments.names(average_opt_statistics)
        self.extra_tensors = as_tuple(extra_tensors, "extra_tensors")
        selection = Selection(average_parameters, average_gradients, self.opt_statistics)
        self._tensors = OptimizerSource(opt, selection, self.extra_tensors, parameter_names)
        self.parameter_names = tuple(self._tensors.named_parameters())
        self._optimizer_steps = steps_taken(opt)
        self._hooks: StepHooks | None = None
        start = kwargs.pop("start", True)
        super().__init__((), start=False, **kwargs)
        self._safepoints = Safepoints(self._session.lock, self._shared_tensors)
        if start:
            self.run_in_background()

    def run_in_background(self, await_ready: bool = True, timeout: float | None = None) -> None:
        """Join the run. From now on, a finished round is applied just after `opt.step()`."""
        if not self._hooks and not self._session.is_closed:
            self._add_hooks()
        try:
            super().run_in_background(await_ready, timeout)
        except BaseException:
            self._remove_hooks()
            raise

    def step(self, data_lock: DataLock | None = None, wait: bool = True, **kwargs: Any) -> Any:  # type: ignore[override]
        """Average once. The other arguments and the result are those of `DecentralizedAverager.step`.

        With `wait=False`, training may go on. What it changes meanwhile is added to the average, which is applied
        after the next `opt.step()`, in `result()` or in the next `step`. Gradients arrive in `result()`.

        :param data_lock: a lock that your training holds. The round is then applied under it, as soon as it is free.
        """
        if data_lock is not None and not hasattr(data_lock, "acquire"):
            raise TypeError(f"data_lock must be a lock, not {data_lock!r}. Pass the other arguments by name.")
        return self._step(data_lock, wait=wait, **kwargs)

    def local_tensors(self) -> Iterator[torch.Tensor]:
        """Yield the tensors that are averaged, with zeros for those that do not exist yet."""
        for slot in self._tensors.slots():
            yield torch.zeros(slot.shape, dtype=slot.dtype) if slot.tensor is None else slot.tensor

    def get_current_state(self) -> tuple[Any, Sequence[torch.Tensor], Any]:
        """Return the optimizer's state and the step count as metadata, then the parameters and extra tensors."""
        state = optimizer_state.export(self._tensors)
        steps = {"step": int(self.local_step), "optimizer_steps": self._optimizer_steps}
        return state.entries() | steps, state.tensors, None

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        """Take over a donor's parameters, optimizer state, extra tensors and step count, and return whether it did.

        Unfinished steps fail. With `wait=False` it returns a future, whose `result()` installs the state.
        """

        def finish(future: UserFuture[bool], state: _Loaded | None) -> bool:
            if state is not None:
                future.deliver = functools.partial(self._install, future, state)
            return state is not None

        future = self._download(timeout, self._read, finish)
        return future.wait() if wait else future

    def shutdown(self) -> None:
        """Leave the run and let go of the optimizer. A second call does nothing."""
        self._remove_hooks()
        super().shutdown()

    def _add_hooks(self) -> None:
        if stepping := stepping_part(self.opt):
            self._hooks = StepHooks(stepping, lambda _: self._safepoints.before_step(), self._after_optimizer_step)
        elif self.allow_state_sharing:
            self.allow_state_sharing = False
            logger.warning("%s has no step hooks, so its state is not shared with joiners", type(self.opt).__name__)

    def _remove_hooks(self) -> None:
        if self._hooks:
            self._hooks.remove()
        self._hooks = None

    def _after_optimizer_step(self) -> None:
        self._optimizer_steps += 1
        self._tensors.note_step()
        self._session.accept_values()
        self._safepoints.after_step()
        self._safepoints.park()

    def _read(self, contents: Contents) -> _Loaded:
        match contents[0]:
            case {"step": int(step), "optimizer": str(), **rest}:
                state = OptimizerState.read(contents)
                optimizer_state.validate(self._tensors, state)
                return _Loaded(state, step, steps if isinstance(steps := rest.get("optimizer_steps"), int) else 0)
        raise ValueError("its state is not that of a TrainingAverager")

    def _install(self, future: UserFuture[bool], loaded: _Loaded) -> None:
        with self._session.replacing_state():
            try:
                optimizer_state.validate(self._tensors, loaded.state)
                optimizer_state.install(self._tensors, loaded.state)
                optimizer_state.install_tensors(self._tensors, loaded.state)
            except ValueError as error:
                raise AveragingError(f"No state was loaded, and nothing changed: {printable(error)}") from error
            future.deliver = None
            self.local_step = loaded.step
            self._optimizer_steps = loaded.optimizer_steps

    def _shared_tensors(self) -> list[torch.Tensor]:
        return list(self._tensors.shared_tensors().values())

    def _make_source(self, tensors: Iterable[torch.Tensor]) -> Source:
        return self._tensors

    def _live_tensors(self) -> Sequence[torch.Tensor]:
        return tuple(self.local_tensors())

    def _on_round_applied(self) -> None:
        self.local_step += 1

    def _progress(self) -> tuple[int, ...]:
        return 0, max(0, min(MOST_COUNT, int(self.local_step))), max(0, min(MOST_COUNT, self._optimizer_steps))

    def _capture(self, wanted: Wanted) -> Image:
        return self._safepoints.capture(self.get_current_state)
