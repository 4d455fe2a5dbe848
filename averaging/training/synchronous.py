"""A strategy whose rounds come before the optimizer's step, so that every peer takes the same one."""

import logging

from msgspec.structs import replace

from averaging.limits import UNLIKE_CHECK_INTERVAL
from averaging.protocol.run.positions import Claim, RoundRecord
from averaging.replica import param_groups
from averaging.replica.replica import Replica
from averaging.replica.script import Script
from averaging.strategies import Batch, Outcome, Payload, Strategy, StrategyHost
from averaging.torch_glue import clipping
from averaging.torch_glue.gradients import Hidden
from averaging.training.round_tensors import RoundTensors
from averaging.training.worker import Worker
from peers.text import printable

logger = logging.getLogger(__name__)


class SynchronousWorker(Worker):
    def __init__(self, replica: Replica, strategy: Strategy, host: StrategyHost, script: Script) -> None:
        super().__init__(replica, strategy, host, script)
        self.is_stepping = False  # a round has brought samples for this step
        self._had_round = False
        self._seed = b""
        self._clips = b""  # that the loop has asked for at its last step
        self._hidden = Hidden()
        self._own_numbers: param_groups.Numbers = []  # that the swarm's stand in for, during this step
        self._warnings: set[str] = set()

    def take_over(self) -> None:
        """Weights that a script has written are the same on all peers, or are found to have drifted."""

    def hand_back(self, *, has_stepped: bool = False) -> None:
        pass

    def begin_step(self, batch: Batch, *, is_local: bool, clips: bytes = b"") -> None:
        self._hidden.forget()
        self.is_stepping = False
        self._had_round = False
        self._seed = b""
        if is_local:
            self.is_stepping = True
            return
        self._clips = clips if batch.samples else self._clips
        self.restart(Batch())  # the gradients of earlier batches are gone
        super().begin_step(batch, is_local=False)

    def step_seed(self) -> bytes | None:
        return self._seed if self.is_stepping else None

    def cancel_step(self) -> None:
        self._hidden.restore()

    def end_step(self, *, is_local: bool) -> bool:
        if is_local:
            return False
        self._clean_up()
        self.replica.schedule.after_step(has_stepped=self.is_stepping, had_round=self._had_round)
        return self.is_stepping

    def contribute(self, groups: int) -> tuple[RoundTensors, Batch]:
        tensors, batch = super().contribute(0)  # every peer adds a group at the same step
        if not batch.samples:  # so whatever gradients there are do not belong to this step
            self._hidden.hide(self.replica.parameters())
        return tensors, batch

    def completed(self, claim: Claim) -> Claim:
        options = param_groups.pack(param_groups.numbers_of(self.replica.optimizer))
        return replace(
            claim, options=options, arithmetic=self.replica.arithmetic(), new_samples=claim.samples, clips=self._clips
        )

    def apply(self, tensors: RoundTensors, outcome: Outcome, seed: bytes, clips: bytes) -> None:
        clipping.clip(list(self.replica.named_parameters().values()), clips if outcome.samples else b"")
        super().apply(tensors, outcome, seed, clips)
        self.is_stepping = bool(outcome.samples)
        self._seed = seed
        self._had_round = True

    def begin_idle_step(self) -> None:
        self.begin_step(Batch(), is_local=False)

    def end_idle_step(self, lr_scale: float) -> bool:
        has_stepped = self.is_stepping
        if has_stepped:
            self.rates.apply(lr_scale)
            self.replica.step(self._seed)
            self.rates.undo()
            self.replica.note_step()
        self._clean_up()
        if has_stepped:
            self.replica.schedule.after_idle_step()
        # A replay may be part of a step of the user's, which has yet to get its round.
        self.is_stepping = False
        self._had_round = False
        return has_stepped

    def agree_on_step(self, record: RoundRecord, me: str) -> None:
        """For the length of this step, use the rates and the like of the round's guide."""
        self.rates.on_round(record, me, holds=False)
        claims = record.claims
        if len(record.arithmetics) > 1:
            self._warn_once(
                "arithmetic",
                f"The peers' optimizers are {' and '.join(sorted(record.arithmetics))}, which round differently. "
                f"Their weights are made equal only every {UNLIKE_CHECK_INTERVAL} rounds, and by flush().",
            )
        if not self.is_stepping or claims[record.guide].options == claims[me].options:
            return
        own = param_groups.numbers_of(self.replica.optimizer)
        theirs = param_groups.differences(own, claims[record.guide].options)
        self._own_numbers = [{key: ours[key] for key in other} for ours, other in zip(own, theirs, strict=False)]
        self._write(theirs)
        for ours, other in zip(own, () if claims[me].is_flushing else theirs, strict=False):
            for key, value in other.items():
                self._warn_once("options", f"This peer's {key} is {ours[key]}, but it steps with the swarm's, {value}")

    def _spares(self, payload: Payload, groups: int | None) -> None:
        return None

    def _clean_up(self) -> None:
        self._write(self._own_numbers)
        self._own_numbers = []
        self._hidden.restore()
        self.tell_of_step()

    def _write(self, numbers: param_groups.Numbers) -> None:
        for group, values in zip(self.replica.optimizer.param_groups, numbers, strict=False):
            for key, value in values.items():
                param_groups.set_option(group, key, value)

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warnings:
            self._warnings.add(topic)
            logger.warning("%s", printable(text))
