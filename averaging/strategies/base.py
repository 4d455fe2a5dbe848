"""What a strategy decides, and all that it can see. The built-in ones use nothing else."""

import abc
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch

from averaging.codecs.base import Codec
from averaging.settings import Named
from averaging.strategies.batch import Batch

Part = dict[str, Any]  # of a saved state


class StrategyHost(Protocol):
    """A strategy's view of the peer that it runs on."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The one that is attached. Several appear as one, whose `members` they are."""

    @property
    def scheduler(self) -> Any:
        """The optimizer's scheduler, a list if it has several, or None."""

    @property
    def device(self) -> torch.device:
        """Where to keep tensors that are as large as the model. `attach(work_on=)` chooses it."""

    @property
    def rounds(self) -> int:
        """How many rounds the run has applied."""

    @property
    def steps_since_round(self) -> int:
        """The optimizer steps since the last round began."""

    @property
    def is_flushing(self) -> bool:
        """Whether this peer has stopped training, and only takes part in the last rounds."""

    def parameters(self) -> dict[str, torch.Tensor]:
        """Return the optimizer's parameters, by names that are the same on every peer."""

    def has_gathered(self, samples: float, target: float) -> bool:
        """Tell the swarm how many samples wait here, and return whether it is time for a round of `target` in all."""

    def has_trained_for(self, seconds: float) -> bool:
        """Return whether it is time for a round that comes after this much training, here or on another peer."""


@dataclass(frozen=True)
class Payload:
    """What a peer brings to a round. The model's float buffers and `extra_tensors` take part too.

    :ivar tensors: the strategy's own, whose means come back in `Outcome.means`. Every peer must give the same names,
        shapes and dtypes. One on the meta device counts as zeros, and has no mean if it is so on every peer.
    :ivar parameters: average the parameters in place. What training has changed meanwhile is kept.
    :ivar gradients: replace the gradients with their mean.
    :ivar statistics: names in the optimizer's state to average in place.
    :ivar statistics_are_due: with False they are only listed, and are averaged if another member asks for it.
    :ivar statistics_may_be_absent: whether an optimizer that keeps no such statistic is fine.
    :ivar batch: what this peer weighs as. The default is all that was recorded since its last round.
    :ivar origins: for some of `tensors`, what to subtract them from. That difference is averaged, in the origin's
        dtype. Neither is copied, so leave both as they are until `apply` or `abort`.
    :ivar buffers_are_due: like `statistics_are_due`, for the model's buffers and `extra_tensors`.
    """

    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    parameters: bool = False
    gradients: bool = False
    statistics: Sequence[str] = ()
    statistics_are_due: bool = True
    statistics_may_be_absent: bool = False
    batch: Batch | None = None
    origins: Mapping[str, torch.Tensor] = field(default_factory=dict)
    buffers_are_due: bool = True


@dataclass(frozen=True)
class Outcome:
    """A round that this peer has applied.

    :ivar means: of `Payload.tensors`, with the same bits on every member. Copy what you keep past `apply`.
    :ivar samples: those of all members together. With none, the members counted alike.
    :ivar is_excluded: whether this peer's values were left out, because they held NaN or infinity.
    :ivar periods: how many times as long as usual the members have trained since the last round, as after an outage.
        It is 0 in a round of a flush that only delivers what slow members still owe.
    :ivar peers: how many equal members would give so steady a mean. Four with equal weights count as 4, and a light
        one adds little. It is at least 1.
    :ivar is_final: whether every member is in `flush`, so that nobody may train on from this round.
    """

    means: dict[str, torch.Tensor]
    samples: float
    is_excluded: bool
    periods: float = 1.0
    peers: float = 1.0
    is_final: bool = False


class Strategy(Named, abc.ABC):
    """Says when a round is due, what to contribute, and how to apply the mean. Pass an instance as `strategy=`.

    `attach` works on a shallow copy, so one instance can serve several optimizers. Every method is called on the
    training thread.

    :cvar name: what peers and saved states know it by. The default is the name of its class.
    :cvar version: raise it when its rounds or its saved state change their meaning.
    :cvar is_synchronous: rounds come before the optimizer's step, which is skipped unless one has brought samples.
        The weights must then stay the same on all peers, and that is checked. Otherwise rounds come after the step.
    :cvar needs_one_group: with False, a swarm that is too large for one round averages in groups.
    :cvar allows_gaps: a round need not wait for a slow member. Each value is then the mean of those who delivered it,
        and a member adds what it still owes, its own value less that mean, to the same tensor in its next round.
    :cvar work_on: the default for `attach(work_on=)`.
    :ivar host: the peer, from `setup` on.
    """

    is_synchronous: ClassVar[bool] = False
    needs_one_group: ClassVar[bool] = True
    allows_gaps: ClassVar[bool] = False
    work_on: ClassVar[str] = "device"
    host: StrategyHost

    def setup(self) -> None:
        """Make this peer's state. It may be called on more than one copy, and must change nothing else."""

    # When

    def interval(self) -> int:
        """Return the optimizer steps from the start of the last round to the next."""
        return 1

    def is_due(self) -> bool:
        """Return whether to start a round now. It is asked at every step at which none is running."""
        return self.is_synchronous or self.host.steps_since_round >= self.interval()

    def accumulates(self) -> bool:
        """Return whether most of the loop's steps only add up gradients. The scheduler then follows the real ones."""
        return False

    def steps_at_own_pace(self) -> bool:
        """Return whether peers take unequal numbers of steps. `steps` and the scheduler then follow the fastest."""
        return False

    def delays(self) -> tuple[int, float]:
        """Return the least and the most steps from a round's start until it is applied. Training goes on meanwhile."""
        return 0, 0

    def final_rounds(self) -> int:
        """Return how many rounds without training make the peers' models one."""
        return 1

    def uses(self, in_round: bool) -> Collection[str]:
        """Return which of "parameters", "gradients" and "state" it reads or writes: in a round, or else at each step.

        A peer with several ranks moves only those between them. Without this method, it moves them all.
        """
        return "parameters", "gradients", "state"

    # A step

    def before_step(self, batch: Batch) -> None:
        """The gradients of `batch` are ready, and the optimizer has not used them."""

    def after_step(self) -> None:
        """The optimizer has stepped, or has been kept from it."""

    # A round

    def codec(self) -> Codec | None:
        """Return a codec that is part of the method. It replaces `compression=`, even on a peer that is alone."""
        return None

    @abc.abstractmethod
    def contribute(self) -> Payload:
        """Return what to average. It is copied at once. `apply` or `abort` follows."""

    def apply(self, outcome: Outcome) -> None:
        """Use the means. What this does to the shared state must depend only on that state and on `outcome`."""

    def rebase(self, parameters: Mapping[str, torch.Tensor]) -> None:
        """Make these the common weights. Define it if the strategy measures changes from weights that it keeps.

        It comes before `apply`, in a round after a script has rewritten weights between two steps, as by merging an
        adapter. Such a round averages all parameters in place, and `Outcome.means` lacks those members' tensors.
        """

    def abort(self) -> None:
        """The round was not applied. The next one should carry its work."""

    # State

    def state_dict(self) -> dict[str, Any]:
        """Return the state that all peers share, for joiners and checkpoints: tensors and plain values.

        It may be called from another thread, between two steps.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over `state`, tensors and all. It is tried on a fresh copy first, so raise if it does not fit."""

    def convert(self, settings: Part, state: Part, unsent: Part | None) -> tuple[Part, Part | None]:
        """Return a `state_dict` and an `unsent_state` that were saved under other `settings`, to load under these.

        It comes when a run goes on with a changed script. The default refuses the change with ValueError.
        """
        raise ValueError(f"{self.name} does not define convert(), so its settings cannot change within a run")

    def common_parameters(self) -> Mapping[str, torch.Tensor]:
        """Return the parameters as the last round left them, if it keeps such copies. Backups then hold those."""
        return {}

    def take_late_work(self, batch: Batch) -> bool:
        """This peer has caught up. Return True to have its own change added to the parameters again, and count `batch`.

        That needs parameters that rounds average in place, or that `common_parameters` gives.
        """
        return False

    def unsent_state(self) -> dict[str, Any]:
        """Return this peer's own work that no round has applied, for checkpoints."""
        return {}

    def load_unsent_state(self, state: dict[str, Any] | None) -> None:
        """Take over that work after `load_state_dict`. None voids it, because the weights are another's."""
