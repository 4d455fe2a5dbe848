"""Keeps the user's schedulers as many steps along as the weights are, whoever took those steps."""

import collections
import contextlib
import copy
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from averaging.overriding import override
from averaging.replica import portable

_SEVERAL = "several"

Arguments = list[dict[str, Any]]  # for each scheduler


class _Pace(msgspec.Struct):
    kind: str = ""
    is_per_step: bool | None = None  # or else by epoch. None until a loop has shown it.
    is_due: bool = False  # the optimizer has stepped, and the loop is about to step the scheduler


class Schedules:
    """The schedulers of one peer, if it has any, moved together. It has the methods of `Schedule`.

    :ivar on_call: surrounds each call that changes them, so that other ranks can be told to `call` it too.
    """

    def __init__(self, schedulers: Sequence[Any], *, were_given: bool) -> None:
        self.on_call: Callable[[str, Arguments], contextlib.AbstractContextManager[None]]
        self.on_call = lambda name, arguments: contextlib.nullcontext()
        self.unclaimed: Mapping[str, Any] | None = None  # the last entries that came while there was no scheduler
        self._schedules = [Schedule(each) for each in schedulers]
        self._were_given = were_given

    @property
    def schedulers(self) -> list[Any]:
        return [each.scheduler for each in self._schedules]

    @property
    def is_per_step(self) -> bool:
        return any(each.is_per_step for each in self._schedules)

    @property
    def can_replay(self) -> bool:
        return all(each.can_replay for each in self._schedules)

    def adopt(self, schedulers: Sequence[Any], lock: contextlib.AbstractContextManager[Any]) -> None:
        """Follow those that the script has made after `attach`."""
        self._schedules = [Schedule(each) for each in schedulers]
        self.follow(lock, drives=False)

    def replay(self, entries: Mapping[str, Any]) -> None:
        """Start again from `entries`, and step to where the schedulers are now."""
        self._call_with_parts("replay", entries)

    @property
    def epochs(self) -> int:
        counts = [getattr(each.scheduler, "last_epoch", 0) for each in self._schedules]
        return max((each if type(each) is int else 0 for each in counts), default=0)

    def follow(self, lock: contextlib.AbstractContextManager[Any], *, drives: bool) -> None:
        """One that was only found may be stepped by epoch, so the loop's own calls must move it."""
        for each in self._schedules:
            each.follow(lock, drives=drives and self._were_given)

    def close(self) -> None:
        for each in self._schedules:
            each.close()

    def before_step(self) -> None:
        self._call_all("before_step")

    def after_step(self, *, has_stepped: bool, had_round: bool) -> None:
        self._call_all("after_step", has_stepped=has_stepped, had_round=had_round)

    def after_idle_step(self) -> None:
        self._call_all("after_idle_step")

    def skip(self, steps: int) -> None:
        self._call_all("skip", steps=steps)

    def entries(self) -> dict[str, Any]:
        return joined([each.entries() for each in self._schedules])

    def load(self, entries: Mapping[str, Any]) -> None:
        self.unclaimed = None if self._schedules or entries["scheduler"] is None else entries
        self._call_with_parts("load", entries)

    def resume(self, entries: Mapping[str, Any]) -> None:
        self._call_with_parts("resume", entries)

    def call(self, name: str, arguments: Arguments) -> None:
        with self.on_call(name, arguments):
            for schedule, own in zip(self._schedules, arguments, strict=True):
                getattr(schedule, name)(**own)

    def _call_all(self, name: str, **arguments: int) -> None:
        self.call(name, [arguments] * len(self._schedules))

    def _call_with_parts(self, name: str, entries: Mapping[str, Any]) -> None:
        if entries["scheduler"] is None or not self._schedules:
            return
        parts = parts_of(entries)
        if len(parts) != len(self._schedules):
            raise ValueError(f"it has {len(parts)} scheduler(s), and this peer has {len(self._schedules)}")
        self.call(name, [{"entries": each} for each in parts])


class Schedule:
    def __init__(self, scheduler: Any) -> None:
        # Accelerate's wrapper has no state of its own, and the loop may call either.
        is_wrapper = type(scheduler).__module__.startswith("accelerate.")
        self.scheduler = getattr(scheduler, "scheduler", scheduler) if is_wrapper else scheduler
        self._kind = type(self.scheduler).__name__
        self._lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self._step: Callable[..., Any] | None = None  # the real one, while it needs no arguments
        self._release: Callable[[], object] = lambda: None
        self._drives = False
        self._awaits_call = False  # since the last optimizer step
        self._drops_call = False
        self._was_loaded = False  # within this step, whose gradients are void then
        self._votes = 0  # steps that the loop followed with a call, less those that it did not
        self._is_per_step: bool | None = None
        self._skipped = 0
        self._was_real = False  # the last step

    @property
    def is_per_step(self) -> bool:
        return bool(self._drives or self._is_per_step)

    @property
    def can_replay(self) -> bool:
        return self._step is not None and type(getattr(self.scheduler, "last_epoch", None)) is int

    def replay(self, entries: Mapping[str, Any]) -> None:
        epochs = self.scheduler.last_epoch
        self.load(entries)
        vars(getattr(self.scheduler, "optimizer", self))["_opt_called"] = True  # or it warns that it is called first
        for _ in range(epochs - self.scheduler.last_epoch):
            self._advance()

    def follow(self, lock: contextlib.AbstractContextManager[Any], *, drives: bool) -> None:
        """Watch the loop's calls. With `drives`, they are dropped, and each step of the run makes one instead."""
        self._lock = lock
        if _steps_without_arguments(self.scheduler):
            self._drives = drives
            self._step = self.scheduler.step
            self._release = override(self.scheduler, "step", self._on_call)

    def close(self) -> None:
        self._release()

    def before_step(self) -> None:
        if self._awaits_call:
            self._vote(-1)
        self.skip(0)
        self._was_loaded = False
        self._drops_call = False

    def after_step(self, *, has_stepped: bool, had_round: bool) -> None:
        """A step whose round had no samples still counts for the loop, like one that GradScaler skips."""
        self._awaits_call = True
        self._was_real = has_stepped
        self._drops_call = not has_stepped and (self._was_loaded or not had_round)
        if self._drives and has_stepped:
            self._advance()

    def after_idle_step(self) -> None:
        """The optimizer has followed the others, with no loop around it."""
        if self._drives or self._is_per_step:
            self._advance()

    def skip(self, steps: int) -> None:
        """The run has taken steps that this peer has not. They wait until the loop has shown how it schedules."""
        self._skipped += steps
        while self._skipped and self._is_per_step is not None:
            self._skipped -= 1
            self.after_idle_step()

    def entries(self) -> dict[str, Any]:
        """Return its part of a saved state. Raises UnsendableError."""
        is_due = bool(self._awaits_call and self._is_per_step and not (self._drops_call or self._drives))
        return {
            "scheduler": copy.deepcopy(_saved(self.scheduler.state_dict(), "The scheduler's state")),
            "pace": msgspec.structs.asdict(_Pace(self._kind, self._is_per_step, is_due)),
        }

    def load(self, entries: Mapping[str, Any]) -> None:
        """Call `resume` once the optimizer's groups are loaded too."""
        is_same_kind = _pace_in(entries).kind == self._kind
        theirs = portable.decode(entries["scheduler"])
        self.scheduler.load_state_dict(_shaped_like(self.scheduler.state_dict(), theirs, is_same_kind))

    def resume(self, entries: Mapping[str, Any]) -> None:
        """Take the step that the donor's loop was about to, and drop the one that ours is."""
        self._was_loaded = True
        self._skipped = 0
        pace = _pace_in(entries)
        if self._is_per_step is None:
            self._is_per_step = pace.is_per_step
        if pace.is_due:
            self._advance()
        self._drops_call |= self._awaits_call and self._is_per_step is not False

    def _advance(self) -> None:
        if self._step:
            with self._lock:
                self._step()

    def _on_call(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._lock:  # or a joiner could copy half of the change
            if any(each is not None for each in (*args, *kwargs.values())):
                self._step = None  # the loop says where the schedule is
            if self._awaits_call:
                self._refuse_if_by_epoch()
                self._vote(1)
            is_dropped = self._step is not None and (self._drives or (self._drops_call and bool(self._is_per_step)))
            self._drops_call = False
            return None if is_dropped else step(*args, **kwargs)

    def _vote(self, vote: int) -> None:
        self._awaits_call = False
        self._votes += vote
        self._is_per_step = self._votes > 0

    def _refuse_if_by_epoch(self) -> None:
        """A loop may also call it only after the swarm's steps."""
        if self._drives and self._step and self._votes < -1 and not self._was_real:
            raise ValueError(
                "The loop steps its scheduler only now and then, but with target_batch_size a scheduler that is passed "
                "advances at every swarm step. Leave out scheduler= to keep it by epoch, or step it after each batch."
            )


def parts_of(entries: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the entries of each scheduler."""
    if entries.get("pace") == _SEVERAL:
        return list(entries["scheduler"])
    return [] if entries["scheduler"] is None else [{"scheduler": entries["scheduler"], "pace": entries.get("pace")}]


def joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    if len(parts) > 1:
        return {"scheduler": list(parts), "pace": _SEVERAL}
    return dict(parts[0]) if parts else {"scheduler": None}


def _pace_in(entries: Mapping[str, Any]) -> _Pace:
    return msgspec.convert(entries.get("pace") or {}, _Pace)


def _steps_without_arguments(scheduler: Any) -> bool:
    held = [scheduler, *getattr(scheduler, "__dict__", {}).values()]
    if not hasattr(scheduler, "step") or any(isinstance(each, ReduceLROnPlateau) for each in held):
        return False
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        return False
    return True


def _is_each_peer_s_own(value: object) -> bool:
    return callable(value) or isinstance(value, torch.optim.Optimizer | torch.device | logging.Logger)


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_record(value: object) -> bool:
    """Such as a dataclass of settings."""
    try:
        portable.encode(value, "")
    except portable.UnsendableError:
        return hasattr(value, "__dict__") and not isinstance(value, Mapping)
    return False


def _saved(value: Any, where: str) -> Any:
    if _is_each_peer_s_own(value):
        return None
    if _has_state(value):
        return _saved(value.state_dict(), where)
    if isinstance(value, Mapping):
        return {portable.encode(key, where): _saved(each, f"{where}[{key!r}]") for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_saved(each, where) for each in value)
    return portable.encode(vars(value) if _is_record(value) else value, where)


def _shaped_like(own: Any, theirs: Any, is_same_kind: bool) -> Any:
    """A scheduler copies its state into its attributes unchecked, so admit only what it already has."""
    if _is_each_peer_s_own(own):
        return own
    if _has_state(own):
        theirs = theirs.state_dict() if _has_state(theirs) else theirs
        own.load_state_dict(_shaped_like(own.state_dict(), theirs, is_same_kind))
        return own
    if isinstance(own, collections.Counter):
        return collections.Counter(theirs)
    if isinstance(own, dict):
        if not (isinstance(theirs, dict) and (is_same_kind or all(key in own for key in theirs if str(key)[0] != "_"))):
            raise ValueError("its scheduler is of another kind")
        return {
            key: _shaped_like(each, theirs[key], is_same_kind) if key in theirs else each for key, each in own.items()
        }
    if type(own) in (list, tuple) and type(theirs) is type(own) and len(own) == len(theirs):
        return type(own)(_shaped_like(*pair, is_same_kind) for pair in zip(own, theirs, strict=True))
    if _is_record(own):
        vars(own).update(_shaped_like(vars(own), theirs if isinstance(theirs, dict) else vars(theirs), is_same_kind))
        return own
    return theirs
