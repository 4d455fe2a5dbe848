"""The parts of hivemind's `Optimizer` that scripts read."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from averaging.compat.optimizer.accumulator import Accumulator
from averaging.compat.optimizer.epochs import Epochs
from averaging.protocol.run.positions import best_of
from averaging.protocol.wire.messages import AveragingMode
from averaging.training.trainer import Trainer
from peers import Node
from peers.transport.hivemind_parts import HivemindDHT, PeerID, PerformanceEMA

_DRIVEN = """
    accumulate_grads_ load_accumulators_into_averager_ notify_used_averaged_gradients pause_updates
    report_local_progress schedule_step shutdown step update_epoch use_averaged_gradients
""".split()  # noqa: SIM905


@dataclass
class GlobalProgress:
    epoch: int
    samples_accumulated: int
    target_batch_size: float
    num_peers: int
    num_clients: int
    eta_next_epoch: float  # as `time.time()` counts
    next_fetch_time: float


@dataclass
class LocalProgress:
    peer_id: bytes
    epoch: int
    samples_accumulated: int
    samples_per_second: float
    time: float
    client_mode: bool


class _Part:
    """Each of these is a thread or a process in hivemind. Here they live and end with the optimizer."""

    _trainer: Callable[[], Trainer]

    @property
    def dht(self) -> Node | HivemindDHT:
        return self._trainer().node

    @property
    def peer_id(self) -> PeerID:
        return self._trainer().peer_id

    @property
    def mode(self) -> AveragingMode:
        return self._trainer().session.mode

    @property
    def client_mode(self) -> bool:
        return self.mode is AveragingMode.CLIENT

    @property
    def bandwidth(self) -> float | None:
        return self._trainer().session.bandwidth

    @property
    def allow_state_sharing(self) -> bool:
        return bool(self._trainer().session.sharing.allowed)

    @allow_state_sharing.setter
    def allow_state_sharing(self, allowed: bool) -> None:
        self._trainer().session.sharing.allowed = bool(allowed)

    def is_alive(self) -> bool:
        return not self._trainer().session.failure

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """It is ready once the optimizer has been made."""

    def __getattr__(self, name: str) -> Any:
        if name in _DRIVEN:
            raise AttributeError(
                f"{name} drives hivemind's rounds by hand, and here only Optimizer.step and shutdown do. "
                "For rounds of your own, use TrainingAverager."
            )
        return object.__getattribute__(self, name)


class GradAverager(Accumulator, _Part):
    def __init__(self, trainer: Callable[[], Trainer], parameters: Sequence[torch.Tensor], reuse: bool) -> None:
        super().__init__(parameters, reuse)
        self._trainer = trainer


class Tracker(_Part):
    """:param local: returns the epoch of the model's weights, and the samples that this peer has for the next."""

    def __init__(self, trainer: Callable[[], Trainer], local: Callable[[], tuple[int, float]], alpha: float) -> None:
        self.performance_ema = PerformanceEMA(alpha=alpha)
        self._trainer = trainer
        self._local = local

    @property
    def target_batch_size(self) -> float:
        return epochs_of(self._trainer()).target_batch_size

    @property
    def global_epoch(self) -> int:
        return self.global_progress.epoch

    @property
    def ready_to_update_epoch(self) -> bool:
        return self.global_progress.samples_accumulated >= self.target_batch_size

    @property
    def estimated_next_update_time(self) -> float:
        return self.global_progress.eta_next_epoch

    @property
    def local_progress(self) -> LocalProgress:
        trainer = self._trainer()
        epoch, samples = self._local()
        rate = self.performance_ema.samples_per_second
        is_client = trainer.session.mode is AveragingMode.CLIENT
        return LocalProgress(trainer.peer_id.to_bytes(), epoch, int(samples), rate, time.time(), is_client)

    @property
    def global_progress(self) -> GlobalProgress:
        trainer = self._trainer()
        local = self.local_progress
        own = trainer.historian.view.progress.position
        others = trainer.historian.view.statuses.values()
        best = best_of([own, *(each.position for each in others if not each.is_loading)])
        ahead = best.rounds - own.rounds if best.descends_from(own) else max(best.rounds, best.steps - own.steps)
        samples = sum(each.samples for each in others if each.position == best)
        if best == own:
            samples += local.samples_accumulated
        links = list(roster.links.values()) if (roster := trainer.session.roster) else []
        clients = local.client_mode + sum(not each.profile.listens for each in links)
        rate = local.samples_per_second * (1 + len(others))  # the others' rates do not travel
        left = max(0.0, self.target_batch_size - samples) / rate if rate else math.inf
        epoch = epochs_of(trainer).epoch + ahead
        return GlobalProgress(
            epoch, int(samples), self.target_batch_size, 1 + len(others), clients, local.time + left, local.time
        )


@dataclass
class StateAverager(_Part):
    _trainer: Callable[[], Trainer]
    optimizer: torch.optim.Optimizer
    scheduler: Any
    main_parameters: tuple[torch.Tensor, ...]
    extra_tensors: tuple[torch.Tensor, ...]
    load_state_from_peers: Callable[..., bool]
    _set_epoch: Callable[[int], None]
    _tracker: Tracker

    @property
    def local_epoch(self) -> int:
        return self._tracker.local_progress.epoch

    @local_epoch.setter
    def local_epoch(self, epoch: int) -> None:
        self._set_epoch(epoch)

    @property
    def parameter_names(self) -> tuple[int, ...]:
        return tuple(range(len(self.main_parameters)))

    @property
    def averaging_in_progress(self) -> bool:
        return self._trainer().historian.view.has_round


def epochs_of(trainer: Trainer) -> Epochs:
    assert isinstance(trainer.strategy, Epochs)
    return trainer.strategy
