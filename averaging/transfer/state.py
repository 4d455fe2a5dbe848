"""An attached peer's state as types. It travels and is stored as nested plain values, which only this module reads."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Self

from msgspec import Meta, Struct, ValidationError, convert
from msgspec.structs import asdict, replace

from averaging.limits import MAX_SEATS
from averaging.protocol.run.progress import Progress, progress_entries, progress_in
from averaging.protocol.wire.fields import Amount, Count
from averaging.settings import describe
from averaging.transfer.image import Contents

Options = list[dict[Any, Any]]  # of each parameter group


class LooseState(Struct):
    """What a model holds besides the tensors of its `state_dict`, by name."""

    tensors: dict[str, Any] = {}
    extras: dict[str, Any] = {}


class OptimizerState(Struct):
    """The model's tensors, and what the optimizer knows of them. A tensor may stand as its hash or its shape."""

    tensors: list[Any]
    names: list[str]
    optimizer: str  # its class
    state: dict[Any, Any]
    groups: Options
    group_sizes: list[int]
    more: Any = {}  # what else its state_dict holds
    attributes: Any = {}
    loose: LooseState | None = None  # None in the first two formats, and where no model is known

    @classmethod
    def read(cls, contents: Contents) -> Self:
        with as_value_error():
            return convert({**contents[0], "tensors": contents[1]}, cls)

    def entries(self) -> dict[str, Any]:
        entries = {key: value for key, value in asdict(self).items() if key != "tensors"}
        return entries | {"loose": self.loose and asdict(self.loose)}


class StrategySettings(Struct):
    name: str
    version: Count
    values: dict[str, Any]

    def __str__(self) -> str:
        return describe(self.name, self.version, self.values)


class Sealed(Struct):
    """What all members hold alike, listed for a keeper, which has no model to tell by."""

    trained: list[Count]  # places among the tensors
    frozen: list[Count]
    entries: list[str]  # "strategy", and "state" where the optimizer's is alike too


class LoggedRound(Struct):
    progress: Progress  # that it leads to
    samples: Amount
    means: Any  # as `recording` writes them
    templates: list[bytes]
    groups: Options = []  # that a synchronous step was taken with
    averaged_groups: Count = 0
    periods: Amount = 1.0
    clips: bytes = b""  # that its mean gradient got
    round_id: bytes = b""
    gaps: dict[str, bytes] = {}  # by member, a bit for each chunk that lacks its values
    void: list[str] = []  # members that are in no chunk
    peers: Annotated[float, Meta(ge=1, le=MAX_SEATS)] = 1.0
    is_final: bool = False
    codec: str = ""  # of its means


class Tail(Struct):
    """What no round carries. A joiner takes it last."""

    progress: Progress
    groups: Options
    schedule: dict[str, Any]
    tensors: dict[str, Any]
    extras: dict[str, Any] = {}


class Replay(Struct):
    """A donor's answer to a peer that asks for the rounds since its position."""

    rounds: list[LoggedRound] = []
    is_level: bool = False  # the donor is at that position
    is_head: bool = True  # it has no later rounds
    rate: Amount = 0.0  # bytes a second that its log grows by
    changing_bytes: Count = 0
    tail: Tail | None = None

    @classmethod
    def read(cls, contents: Contents) -> Self:
        with as_value_error():
            tail = contents[0].get("tail")
            return convert({**contents[0], "rounds": _rounds_in(contents[0]), "tail": tail and _parsed(tail)}, cls)

    def contents(self) -> Contents:
        return asdict(self) | {"rounds": list(map(_plain, self.rounds)), "tail": self.tail and _plain(self.tail)}, []


class State(Struct):
    """All that a joiner, a keeper or a checkpoint needs to go on from one point of a run."""

    optimizer: OptimizerState
    schedule: dict[str, Any]
    progress: Progress
    settings: StrategySettings
    strategy: dict[Any, Any]
    run: str | None = None  # None in the first format
    full_names: list[str] | None = None  # of the tensors, as the model spells them
    rounds: list[LoggedRound] = []  # that have committed since, and that the donor had yet to apply
    sealed: Sealed | None = None
    passes: dict[str, Any] = {}  # what the run has read of its datasets
    script: dict[str, Any] | None = None  # the options and schedule as the run's script first set them

    @property
    def latest(self) -> Progress:
        """Where it leads, with its rounds."""
        return self.rounds[-1].progress if self.rounds else self.progress

    def with_progress(self, change: Callable[[Progress], Progress]) -> Self:
        rounds = [replace(each, progress=change(each.progress)) for each in self.rounds]
        return replace(self, progress=change(self.progress), rounds=rounds)

    @classmethod
    def read(cls, contents: Contents) -> Self:
        """Raises ValueError if it is malformed."""
        entries = contents[0]
        progress = progress_in(entries)
        with as_value_error():
            schedule = {"scheduler": entries["scheduler"], "pace": entries.get("pace")}
            parts = {"optimizer": OptimizerState.read(contents), "schedule": schedule, "progress": progress}
            return convert({**entries, **parts, "rounds": _rounds_in(entries)}, cls)

    def contents(self) -> Contents:
        entries = {
            **self.optimizer.entries(),
            **progress_entries(self.progress),
            "run": self.run,
            "full_names": self.full_names,
            "settings": asdict(self.settings),
            "strategy": self.strategy,
            "passes": self.passes,
            "script": self.script,
            **self.schedule,
        }
        if self.sealed:
            entries |= {"sealed": asdict(self.sealed), "rounds": list(map(_plain, self.rounds))}
        return entries, self.optimizer.tensors


@contextlib.contextmanager
def as_value_error() -> Iterator[None]:
    """A malformed state can trip a scheduler or a user's strategy in any way."""
    try:
        yield
    except ValidationError as error:
        raise ValueError(f"it is malformed ({error})") from error
    except ValueError:
        raise
    except KeyError as error:
        raise ValueError(f"it lacks the entry {error}") from error
    except Exception as error:
        raise ValueError(f"it is malformed ({type(error).__name__}: {error})") from error


def _rounds_in(entries: Mapping[str, Any]) -> list[dict[str, Any]]:
    return list(map(_parsed, entries.get("rounds", [])))


def _parsed(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {**entries, "progress": progress_in(entries["progress"])}


def _plain(part: LoggedRound | Tail) -> dict[str, Any]:
    return asdict(part) | {"progress": progress_entries(part.progress)}
