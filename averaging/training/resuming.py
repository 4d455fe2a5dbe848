"""Where a peer starts from: its own weights, or whatever `resume=` names."""

import contextlib
import os
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from msgspec import convert
from msgspec.structs import replace

from averaging.protocol.run.positions import Position
from averaging.protocol.run.progress import Progress
from averaging.replica import names
from averaging.replica.replica import Replica
from averaging.replica.source import steps_taken
from averaging.rounds.compression import Compression
from averaging.strategies import Batch
from averaging.training import saved_state
from averaging.training.saved_state import Unsent
from averaging.training.worker import Worker
from averaging.transfer import shelf, stored
from averaging.transfer.state import LooseState, State, as_value_error
from averaging.transfer.weights import Weights

_LACKS_BULK = "lacks_bulk"


Resume = Mapping[str, Any] | State | Weights


def first_progress(
    replica: Replica, trained_steps: int | None, *, may_declare: bool, is_loaded: bool = False
) -> Progress:
    """Without `trained_steps`, a restored optimizer or scheduler tells how far the weights have come."""
    prior = 0 if trained_steps is not None else max(steps_taken(replica.optimizer), replica.schedule.epochs)
    fingerprint = replica.fingerprint()
    is_declared = bool(trained_steps) and may_declare and not _is_restored(replica.optimizer)
    position = Position(0.0, 0, fingerprint, steps=trained_steps or prior, is_loaded=is_loaded, is_declared=is_declared)
    return Progress(position, steps=trained_steps or 0, prior_steps=prior, groups=replica.first_groups)


def _is_restored(optimizer: torch.optim.Optimizer) -> bool:
    """That marks a restart. SGD counts no steps, but has no state before its first."""
    return steps_taken(optimizer) > 0 or any(
        "momentum_buffer" in each for each in optimizer.state.values() if isinstance(each, dict)
    )


def opened(resume: str | os.PathLike[str] | Mapping[str, Any], run: str) -> Resume:
    """Raises FileNotFoundError, or ValueError if the file holds none of our formats."""
    if isinstance(resume, Mapping):
        return resume
    if not isinstance(resume, str | os.PathLike):
        raise TypeError(f"resume must be a path or a state_dict(), not {type(resume).__name__}")
    path = Path(os.path.expanduser(resume))
    if not (os.fspath(resume) and path.exists()):
        raise FileNotFoundError(f"resume: there is no file or folder {str(resume)!r}. Leave it out to start afresh.")
    try:
        return State.read(shelf.load_from(path, run)[1]) if path.is_dir() else _from_file(path)
    except ValueError as error:
        raise ValueError(f"Cannot resume from {path}: {error}.") from error


def read(saved: Resume, worker: Worker, run: str, compression: Compression | None) -> tuple[State, Unsent]:
    """Return it as a state to install. Raises ValueError if it is malformed."""
    with as_value_error():
        if isinstance(saved, State):
            state, unsent = saved, Unsent(Batch(), None)
        elif isinstance(saved, Weights):
            state, unsent = _with_own_optimizer(saved, worker), Unsent(Batch(), None)
        else:
            state, unsent = saved_state.from_checkpoint(saved, compression)
            state = _with_own_bulk(state, worker) if saved.get(_LACKS_BULK) else state
        progress = state.progress
        position = progress.position
        if state.run not in (None, run):
            # In this run it has no past, and a round of the other's must not bring that back.
            position = Position(
                0.0,
                0,
                position.id,
                steps=position.steps,
                is_loaded=True,
                is_foreign=True,
                is_declared=position.is_trained,
            )
            state = replace(state, rounds=[])
            progress = replace(progress, next_check=0)
        elif not position.is_trained:
            position = replace(position, is_loaded=True)
        return replace(state, progress=replace(progress, position=position)), unsent


def without_bulk(saved: Mapping[str, Any], parameters: Iterable[torch.Tensor]) -> dict[str, Any]:
    """Leave out the parameters and the optimizer's state, for a framework that restores those before `attach`."""
    restored = {each.data_ptr() for each in parameters}
    tensors = [None if each.data_ptr() in restored else each for each in saved["tensors"]]
    return {**saved, "tensors": tensors, "metadata": {**saved["metadata"], "state": {}, "more": {}}, _LACKS_BULK: True}


def _with_own_bulk(state: State, worker: Worker) -> State:
    own, saved = worker.replica.export(), state.optimizer
    by_name = dict(zip(own.names, own.tensors, strict=True))
    tensors = [by_name[name] if each is None else each for name, each in zip(saved.names, saved.tensors, strict=True)]
    return replace(state, optimizer=replace(saved, tensors=tensors, state=own.state, more=own.more))


def _from_file(path: Path) -> Resume:
    with path.open("rb") as file:
        head = file.read(len(stored.MAGIC))
    if head == stored.MAGIC:
        return State.read(stored.StoredImage.open(path).load())
    if head[8:9] == b"{":
        return Weights.load(path)
    with contextlib.suppress(pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError):
        saved = torch.load(path, "cpu", weights_only=True)
        if isinstance(saved, Mapping) and saved.get(_LACKS_BULK):
            raise ValueError("it is one part of a Trainer's checkpoint. Pass its folder as resume_from_checkpoint")
        if isinstance(saved, Mapping) and "version" in saved and {"unsent", "is_on_rank_0"} & saved.keys():
            return saved
    raise ValueError(
        "it is not a whole state_dict() of an attachment, a keeper's file or a file of `peermean checkpoint`. "
        "Load any other checkpoint into the model yourself, and pass trained_steps="
    )


def _with_own_optimizer(weights: Weights, worker: Worker) -> State:
    replica = worker.replica
    unwrapped = names.unwrapper(weights.tensors)
    tensors = {unwrapped(name): each for name, each in weights.tensors.items()}
    own = list(map(replica.view.unwrapped, replica.full_names()))
    numbered = {f"parameter {place}": name for place, name in enumerate(replica.listed_parameters())}
    if numbered.keys() <= tensors.keys():  # a file of the first format, from a run that was not given its model
        kept = dict(zip(own, replica.shared_tensors().values(), strict=True))
        tensors = kept | {numbered.get(name, name): each for name, each in tensors.items()}
    if odd := sorted(set(own) ^ tensors.keys()):
        raise ValueError(f"only one of the file and this peer has {odd[0]}. Pass the same model= as the run did")
    position = replace(weights.position, id=weights.fingerprint(), is_loaded=True)
    state = saved_state.export(worker, Progress(position, steps=weights.step, order=weights.order), weights.run)
    groups = weights.schedule.get("groups", state.optimizer.groups)
    optimizer = replace(state.optimizer, tensors=[tensors[name] for name in own], state={}, groups=groups)
    if "loose" in weights.schedule:
        optimizer = replace(optimizer, loose=convert(weights.schedule["loose"], LooseState))
    schedule = state.schedule | {key: weights.schedule[key] for key in ("scheduler", "pace") if key in weights.schedule}
    return replace(state, optimizer=optimizer, schedule=schedule, script=weights.schedule.get("script"))
