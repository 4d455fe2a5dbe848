"""A strategy at work on a replica: its steps, what it sends, and what it makes of a mean."""

import copy
import dataclasses

import torch
from msgspec.structs import replace

from averaging.protocol.run.positions import Claim, RoundRecord
from averaging.replica import param_groups
from averaging.replica.replica import Replica
from averaging.replica.script import Script
from averaging.strategies import Batch, Outcome, Payload, Strategy, StrategyHost
from averaging.strategies.anchored import Anchored
from averaging.training.own_data import gradient_mark
from averaging.training.rates import Rates
from averaging.training.rewrites import Rewrites, is_plain_float
from averaging.training.round_tensors import Means, RoundTensors, Spares
from averaging.training.running_round import RunningRound

_HOOKS = {"uses", "is_due", "before_step", "after_step", "contribute", "apply"}
_USES = ("parameters", "gradients", "state")


class Worker:
    """For a strategy whose rounds come after the optimizer's step. Every method runs on the training thread."""

    def __init__(self, replica: Replica, strategy: Strategy, host: StrategyHost, script: Script) -> None:
        self.replica = replica
        self.script = script
        self.rates = Rates(replica)
        self.rewrites = Rewrites(replica)
        self.round: RunningRound | None = None  # until it is applied or dropped
        self.unsent = Batch()
        self.first_gradient = b""  # of the period, when the peers' own moments have yet to move them apart
        self._sent = Batch()  # in the round that runs
        self.settings = strategy  # as the user gave it
        self._host = host
        self.strategy = self.fresh_strategy()

    def fresh_strategy(self) -> Strategy:
        strategy = copy.copy(self.settings)
        object.__setattr__(strategy, "host", self._host)  # a user's may be a frozen dataclass
        strategy.setup()
        return strategy

    @property
    def sent(self) -> Batch:
        return self._sent

    @property
    def unapplied(self) -> Batch:
        return self._sent + self.unsent

    def restart(self, unsent: Batch) -> None:
        """Forget the round that runs, and all samples but these."""
        self._sent = Batch()
        self.unsent = unsent

    def close(self) -> None:
        """Undo any change to the optimizer and the scheduler."""
        self.rates.undo()
        self.replica.schedule.close()

    # A step

    def take_over(self) -> None:
        """The script has made a call, and may have written to the weights since its last."""
        self.rewrites.check()

    def hand_back(self, *, has_stepped: bool = False) -> None:
        self.rewrites.mark(has_stepped=has_stepped)

    def begin_step(self, batch: Batch, *, is_local: bool, clips: bytes = b"") -> None:
        if not self.unsent.steps and isinstance(self.strategy, Anchored):
            self.first_gradient = gradient_mark(self.replica)
        self.unsent += batch
        self._lend(in_round=False)
        self.strategy.before_step(batch)

    def step_seed(self) -> bytes | None:
        """No round will come before this step any more. Return None if it is skipped, or else its seed, if any."""
        return b""

    def cancel_step(self) -> None:
        """The optimizer will not be called."""

    def end_step(self, *, is_local: bool) -> bool:
        """Return whether the step counts as one of the run's."""
        self.tell_of_step()
        if not is_local:
            self.replica.schedule.after_step(has_stepped=True, had_round=True)
        return not is_local

    def tell_of_step(self) -> None:
        if type(self.strategy).after_step is not Strategy.after_step:
            self._lend(in_round=False)
        self.strategy.after_step()

    def begin_idle_step(self) -> None:
        """A round is about to be held or replayed with no `optimizer.step()` of the user's around it."""

    def end_idle_step(self, lr_scale: float) -> bool:
        """Return whether that took a step."""
        return False

    # A round

    def lend_for_round(self) -> None:
        self.replica.lend(["parameters"])
        self._lend(in_round=True)

    def contribute(self, groups: int) -> tuple[RoundTensors, Batch]:
        """`groups` of the optimizer's are averaged in place, or all if it is 0."""
        self.replica.refresh()
        self.lend_for_round()
        payload = self.strategy.contribute()
        if not isinstance(payload, Payload):
            raise TypeError(f"{self.strategy.name}.contribute must return a Payload, not {type(payload).__name__}")
        self._sent = self.unsent
        self.unsent = Batch()
        return RoundTensors(
            self.replica, payload, groups or None, self._spares(payload, groups or None)
        ), payload.batch or self._sent

    def completed(self, claim: Claim) -> Claim:
        """Add what the members of a round must know of each other's optimizers and work."""
        optimizer = self.replica.optimizer
        rates = param_groups.pack(param_groups.rates_in(param_groups.numbers_of(optimizer)))
        return replace(claim, groups=len(optimizer.param_groups), new_samples=self._sent.samples, options=rates)

    def agree_on_step(self, record: RoundRecord, me: str) -> None:
        """Make the coming steps like the other members'."""
        self.rates.on_round(record, me, holds=True)

    def on_means(self, means: Means) -> None:
        """`means` are those of the replica's tensors, in a round that is about to be applied."""
        named = self.replica.named_parameters() if self._can_rebase else {}
        if found := {name: mean for name, mean in means.items() if name in named}:
            complex_ = {name: torch.complex(*found[name].unbind(-1)) for name in found if named[name].is_complex()}
            self.strategy.rebase(found | complex_)

    def apply(self, tensors: RoundTensors, outcome: Outcome, seed: bytes, clips: bytes) -> None:
        """Let the strategy finish a round, live or replayed, whose means are in the replica's tensors.

        :param seed: for the coming step, which other peers take too. It is empty if none will.
        :param clips: for the mean gradient.
        """
        self._sent = Batch()
        self.rewrites.on_applied()
        with torch.no_grad():
            self.strategy.apply(dataclasses.replace(outcome, means=tensors.as_given(outcome.means)))

    def abort(self) -> None:
        self.restart(self.unapplied)
        self.strategy.abort()

    @property
    def _can_rebase(self) -> bool:
        return type(self.strategy).rebase is not Strategy.rebase

    def _spares(self, payload: Payload, groups: int | None) -> Spares | None:
        if not (payload.parameters or self._can_rebase):
            return None
        named = self.replica.named_parameters(groups)
        later = self.replica.named_parameters().keys() - named.keys()
        # Whether one of these is frozen, or in a group that is yet to count, may differ between the members.
        held = set(named.values())
        spares = named | {name: each for name, each in self.replica.view.parameters.items() if each not in held}
        spares = {name: each for name, each in spares.items() if is_plain_float(each)}
        changed = self.rewrites.for_round()
        if changed is None:
            return Spares(spares, ())
        due = {name for name, each in named.items() if each.requires_grad} | (changed - later)
        return Spares(spares, due, self._can_rebase)

    def _lend(self, *, in_round: bool) -> None:
        """What a parent class says that it uses may not hold for its subclass."""
        kind = type(self.strategy)
        nearest = next(each for each in kind.__mro__ if _HOOKS & vars(each).keys())
        if nearest is not Strategy and "uses" in vars(nearest):
            if odd := set(uses := self.strategy.uses(in_round)).difference(_USES):
                raise ValueError(f"uses() may name {', '.join(_USES)}, and not {odd.pop()!r}")
            self.replica.lend(uses)
        elif in_round or (kind.before_step, kind.after_step) != (Strategy.before_step, Strategy.after_step):
            self.replica.lend(None)
