"""An attached peer's whole state, as it goes to a joiner or into a checkpoint."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from dataclasses import MISSING
from typing import Any

import msgspec
import numpy as np
import platformdirs
import torch
from msgspec.structs import replace

from averaging.data.sampler import SavedPlaces
from averaging.protocol.run.progress import Progress
from averaging.replica import optimizer_state
from averaging.rounds.arrears import Arrears
from averaging.rounds.compression import Compression
from averaging.settings import settings_of
from averaging.strategies import Batch, Strategy
from averaging.tensors import trees
from averaging.training import migrations
from averaging.training.common import for_storing
from averaging.training.worker import Worker
from averaging.transfer.state import State, StrategySettings, as_value_error
from peers import files

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3


@dataclasses.dataclass
class Unsent:
    """What a checkpoint holds beyond what a joiner gets."""

    batch: Batch
    strategy: dict[str, Any] | None
    is_in_round: bool = False
    compression: Compression | None = None
    data: Any = None  # where its samplers are
    arrears: Arrears = dataclasses.field(default_factory=Arrears)


def export(worker: Worker, progress: Progress, run: str) -> State:
    replica = worker.replica
    optimizer, schedule = replica.export(), replica.schedule.entries()
    settings = _settings_of(worker.settings)
    return State(
        optimizer,
        schedule,
        progress,
        settings,
        worker.strategy.state_dict(),
        run,
        replica.full_names(),
        script=worker.script.entries,
    )


def check_sendable(worker: Worker) -> None:
    """Raise TypeError now, and not when somebody joins."""
    trees.pack([worker.replica.export().entries(), worker.replica.schedule.entries()], [])


def fitted(worker: Worker, state: State, unsent: Unsent | None = None, *, may_convert: bool = True) -> State:
    """Return it as this peer would load it. Raises ValueError if it is not one for this peer.

    :param may_convert: whether our strategy's settings replace those of a state that no live run has.
    """
    with as_value_error():
        state, rename = migrations.with_the_models_names(state, worker.replica)
        state = migrations.with_its_outer_step(state, worker.settings)
        if unsent and unsent.strategy and rename:
            unsent.strategy = rename(unsent.strategy)
        if unsent and unsent.compression and rename:
            unsent.compression = unsent.compression.restored(rename(unsent.compression.state_dict()))
        state = worker.script.adapted(state, is_return=_is_return(state, unsent))
        if is_converted(worker, state):
            state = _converted(worker, state, unsent, is_allowed=may_convert)
        optimizer_state.validate(worker.replica, state.optimizer)  # its tensors may be on the meta device
    return state


def is_converted(worker: Worker, state: State) -> bool:
    """Return whether it has other settings than ours. One that is newer than the state had its default then."""
    theirs = migrations.with_its_outer_step(state, worker.settings).settings
    values = _defaults(worker.settings) | theirs.values
    return str(replace(theirs, values=values)) != str(_settings_of(worker.settings))


@contextlib.contextmanager
def under(earlier: StrategySettings, worker: Worker) -> Iterator[None]:
    """Let the block load a state under those settings, and then convert what it has left to ours."""
    own, before = worker.settings, worker.strategy
    worker.settings = copy.copy(own)
    vars(worker.settings).update(values := _defaults(own) | earlier.values)
    try:
        worker.strategy = worker.fresh_strategy()
        yield
    except BaseException:
        worker.strategy = before
        raise
    finally:
        worker.settings = own
    shared, worker.strategy = worker.strategy.state_dict(), worker.fresh_strategy()
    worker.strategy.load_state_dict(worker.strategy.convert(values, shared, None)[0])
    worker.strategy.load_unsent_state(None)


def _converted(worker: Worker, state: State, unsent: Unsent | None, *, is_allowed: bool) -> State:
    theirs, own = state.settings, _settings_of(worker.settings)
    values = _defaults(worker.settings) | theirs.values
    theirs = replace(theirs, values=values) if theirs.name == own.name else theirs
    difference = f"it runs {theirs}, and this peer runs {own}"
    if (theirs.name, theirs.version) != (own.name, own.version):
        raise ValueError(
            f"{difference}. A run keeps its kind of strategy. To go on with another, save the weights with "
            "`peermean checkpoint`, and pass that file as resume= under a new name for the run"
        )
    if not _is_return(state, unsent):
        raise ValueError(f"{difference}. To change that for the run, publish a new recipe, or stop all its trainers")
    if not is_allowed:
        raise ValueError(
            f"{difference}. Only the organiser can change that: with `peermean publish`, with a trainer that has the "
            "organiser's key, or by ending the old script with `peermean control --stop`"
        )
    try:
        shared, kept = worker.fresh_strategy().convert(
            values, dict(state.strategy), unsent.strategy if unsent else None
        )
    except ValueError as error:
        raise ValueError(f"{difference}. {error}") from error
    if unsent:
        unsent.strategy = kept
    return replace(state, settings=own, strategy=shared)


def _is_own(unsent: Unsent | None) -> bool:
    return unsent is not None and unsent.strategy is not None


def _is_return(state: State, unsent: Unsent | None) -> bool:
    """Return whether it comes from a file or a keeper, and not from a live run."""
    return _is_own(unsent) or (state.progress.electorate.voters is None and state.progress.position.is_trained)


def install(worker: Worker, state: State, unsent: Unsent | None) -> None:
    """Load a `fitted` state whole, or raise ValueError and change nothing. With no `unsent`, our own work stays."""
    with as_value_error():
        _load_strategy(worker.fresh_strategy(), state, unsent)
        edits = worker.script.edits_to(state, is_return=_is_return(state, unsent))
        worker.replica.install(state.optimizer, state.schedule, is_own=_is_own(unsent))
        worker.script.on_loaded(state, edits, is_return=_is_return(state, unsent))
    worker.rewrites.forget()
    _load_strategy(worker.strategy, state, unsent)
    if unsent:
        worker.restart(unsent.batch)


def to_checkpoint(state: State, unsent: Unsent) -> dict[str, Any]:
    own = {
        "batch": unsent.batch.to_dict(),
        "strategy": unsent.strategy,
        "is_in_round": unsent.is_in_round,
        "compression": unsent.compression and unsent.compression.state_dict(),
        "data": unsent.data,
        "arrears": dict(unsent.arrears.tensors),
    }
    metadata, tensors = state.with_progress(for_storing).contents()
    return {"version": FORMAT_VERSION, "metadata": _without_numpy(metadata), "tensors": tensors, "unsent": own}


def set_aside(worker: Worker, progress: Progress, run: str) -> None:
    """Save a state whose rounds the run has gone on without, before it is replaced. Raises OSError."""
    position = progress.position
    path = platformdirs.user_state_path("peermean") / "set-aside" / f"step-{position.steps}-{position.label}.pt"
    saved = to_checkpoint(
        export(worker, progress, run), Unsent(worker.unapplied, worker.strategy.unsent_state(), data={})
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as draft, draft.open("wb") as file:
            torch.save(saved, file)
    except (OSError, RuntimeError) as error:  # torch reports a short write as the latter
        raise OSError(
            f"this peer has rounds that the run lacks, and cannot save them first in {path.parent}: "
            f"{getattr(error, 'strerror', None) or error}. Make room there, or set XDG_STATE_HOME"
        ) from error
    logger.warning("The run has gone on without this peer's last rounds. Its state is saved in %s.", path)


def from_checkpoint(saved: Mapping[str, Any], compression: Compression | None) -> tuple[State, Unsent]:
    """Read a checkpoint of any released version. Raises ValueError if it is malformed."""
    with as_value_error():
        if isinstance(saved, Mapping) and saved.get("is_on_rank_0"):
            raise ValueError("it is the state_dict() of a rank other than 0, which holds nothing. Save that of rank 0")
        if not isinstance(saved, Mapping) or not {"version", "metadata", "tensors", "unsent"} <= saved.keys():
            raise ValueError("it is not the state_dict() of an attached optimizer")
        if saved["version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"it has format version {saved['version']!r}. Upgrade peermean to load it")
        metadata, own = copy.deepcopy((saved["metadata"], saved["unsent"]))
        if saved["version"] == 1:
            metadata, own = migrations.from_version_1(metadata, own)
        unsent = Unsent(
            Batch.from_dict(own["batch"]),
            dict(own["strategy"]),
            bool(own["is_in_round"]),
            compression and compression.restored(own["compression"]),
            msgspec.convert(own.get("data", {}), SavedPlaces),
            Arrears(own.get("arrears", {})),
        )
        return State.read((metadata, list(saved["tensors"]))), unsent


def _settings_of(strategy: Strategy) -> StrategySettings:
    return StrategySettings(strategy.name, strategy.version, settings_of(strategy))


def _load_strategy(strategy: Strategy, state: State, unsent: Unsent | None) -> None:
    strategy.load_state_dict(dict(state.strategy))
    if unsent:
        strategy.load_unsent_state(None if unsent.strategy is None else dict(unsent.strategy))


def _defaults(strategy: Strategy) -> dict[str, Any]:
    if not dataclasses.is_dataclass(strategy):
        return {}
    defaults = {field.name: field.default for field in dataclasses.fields(strategy)}
    return {name: defaults[name] for name in strategy.settings() if defaults.get(name, MISSING) is not MISSING}


def _without_numpy(value: Any) -> Any:
    """A strategy may keep NumPy's scalars, and `weights_only` refuses them."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    if type(value) is dict:
        return {key: _without_numpy(each) for key, each in value.items()}
    return value.item() if isinstance(value, np.generic) else value
