"""What a peer starts from: a saved state, or what the script sets up between `attach` and its first step."""

from typing import NamedTuple

from averaging.data.sampler import DataShares
from averaging.protocol.run.positions import Position
from averaging.replica import param_groups
from averaging.replica.joint import members_of
from averaging.replica.replica import PARAMETERS_PART
from averaging.replica.source import steps_taken
from averaging.torch_glue.surroundings import Surroundings
from averaging.training import resuming
from averaging.training.joining import Joining
from averaging.training.late_work import LateWork
from averaging.training.parts import Parts
from averaging.transfer.state import Tail


class _Entry(NamedTuple):
    """How the replica was as it entered the run."""

    weights: bytes
    optimizer_steps: int
    installs: int
    groups: list[param_groups.Group]


class Start:
    """Its methods run on the training thread."""

    def __init__(
        self,
        parts: Parts,
        joining: Joining,
        late_work: LateWork,
        data: DataShares,
        run: str,
        trained_steps: int | None,
        *,
        may_declare: bool,
    ) -> None:
        self._session, self._historian, self._worker, _, self._common = parts
        self._joining = joining
        self._late_work = late_work
        self._data = data
        self._run = run
        self._trained_steps = trained_steps
        self._may_declare = may_declare
        self._at_entry: _Entry | None = None  # until the first step

    def on_entered(self, own: Position) -> None:
        """:param own: where this peer was before it met anyone."""
        replica, installs = self._worker.replica, self._joining.installs
        weights = replica.fingerprint() if installs else own.id
        self._at_entry = _Entry(
            weights, steps_taken(replica.optimizer), installs, param_groups.options_of(replica.optimizer)
        )

    def find_late_schedulers(self) -> None:
        """A script may make its scheduler after `attach`. What was loaded there is then loaded into that."""
        replica, schedule = self._worker.replica, self._worker.replica.schedule
        if not self._at_entry or schedule.schedulers:
            return
        if replica.has_ranks or "initial_lr" not in replica.optimizer.param_groups[0]:
            return
        with self._session.lock:
            loaded, groups = schedule.unclaimed, self._at_entry.groups
            schedule.adopt(Surroundings(members_of(replica.optimizer)).schedulers(), self._session.lock)
            if loaded and schedule.schedulers:
                replica.install_tail(Tail(self._historian.view.progress, groups, dict(loaded), {}))
            elif not self._joining.installs:
                self._worker.script.note()

    def load(self, saved: resuming.Resume) -> bool:
        """Return whether the state was saved in the middle of a round."""
        try:
            state, unsent = resuming.read(saved, self._worker, self._run, self._session.compression)
            position = state.progress.position
            if objection := self._historian.ask(lambda history: history.catch_up.objection(position, is_entering=True)):
                raise ValueError(objection)
            self._joining.install(state, unsent)
        except ValueError as error:
            raise ValueError(f"This state cannot be loaded, and nothing changed: {error}") from error
        self._late_work.begin(is_known=False)
        self._session.arrears.tensors = unsent.arrears.tensors
        if unsent.data is not None:
            self._data.load(unsent.data)
        return unsent.is_in_round

    def notice_new_weights(self) -> bool:
        """Weights that the user has loaded since `enter` start a history of their own. Return whether there are any."""
        self._historian.check_alive()
        entry, self._at_entry = self._at_entry, None
        if entry is None or entry.installs != self._joining.installs:
            return False
        if self._worker.replica.fingerprint()[:PARAMETERS_PART] == entry.weights[:PARAMETERS_PART]:
            return False
        # An optimizer's state that came from a donor says nothing about these weights.
        is_restored = steps_taken(self._worker.replica.optimizer) != entry.optimizer_steps
        is_own = is_restored or not self._historian.view.has_met_others
        progress = resuming.first_progress(
            self._worker.replica,
            self._trained_steps if is_own else self._trained_steps or 0,
            may_declare=self._may_declare,
            is_loaded=True,
        )
        with self._session.replacing_state():
            self._worker.strategy = self._worker.fresh_strategy()
            self._common.on_installed(progress)
            self._joining.move_to(progress)
        self._late_work.begin(is_known=False)
        return True
