"""Rank 0's replica of a model that lies on several ranks. It gathers what is used, and hands out what was changed."""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import optim

from averaging.errors import RankError
from averaging.ranks import messages
from averaging.ranks.channel import Link
from averaging.ranks.holdings import Holdings, Key, Part, Write, entries
from averaging.ranks.layouts import is_sharded, local, part_of, reshard
from averaging.ranks.mirror import Mirror
from averaging.replica import optimizer_state, param_groups
from averaging.replica.joint import members_of
from averaging.replica.replica import Belongings, Replica
from averaging.replica.schedule import Arguments
from averaging.tensors.buffers import unshared_empty
from averaging.transfer.state import OptimizerState, Tail

_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adagrad,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
)

_NAMED_PARTS = {"parameters": Part.PARAMETERS, "gradients": Part.GRADIENTS, "state": Part.STATE}

_Mark = tuple[weakref.ref[torch.Tensor], int] | None


class SpreadReplica(Replica):
    """Its tensors are the live ones where those are whole, and otherwise a mirror's.

    :param modules: FSDP2's.
    :param ranks: the global rank of each, this one first.
    """

    has_ranks = True

    def __init__(
        self,
        live: Replica,
        belongings: Belongings,
        modules: list[Any],
        links: list[Link],
        ranks: list[int],
    ) -> None:
        self._live = live
        self._modules = modules
        self._links = links
        self._ranks = ranks
        self._mirror = Mirror(live.optimizer) if any(map(is_sharded, live.shared_tensors().values())) else None
        optimizer = self._mirror.optimizer if self._mirror else live.optimizer
        whole = self._mirror.whole if self._mirror else lambda tensor: tensor
        super().__init__(optimizer, belongings, whole)
        self.schedule.on_call = self._relay
        self._calls: list[tuple[list[param_groups.Group], str, Arguments]] = []
        self._held = Part(0)  # for these, our tensors are right and the ranks' may be stale
        self._marks: dict[Key, _Mark] = {}  # of those, as they were fetched
        self._is_final = False  # the mirror is whole, and no call has begun since

    def begin_call(self) -> None:
        self._is_final = False
        with self.lock:
            if self._mirror and self._mirror.follow_structure():
                self._gather(Part.PARAMETERS | Part.REMAINDER)

    def export(self) -> OptimizerState:
        self._refresh()
        return super().export()

    def install(self, state: OptimizerState, schedule: Mapping[str, Any], *, is_own: bool) -> None:
        self.fetch(Part.SAVED)
        super().install(state, schedule, is_own=is_own)

    def install_tail(self, tail: Tail) -> None:
        self.fetch(Part.PARAMETERS)
        super().install_tail(tail)

    def lend(self, uses: Collection[str] | None) -> None:
        self.fetch(Part.UNKNOWN if uses is None else Part(sum(_NAMED_PARTS[name].value for name in set(uses))))

    def refresh(self) -> None:
        self._live.view.refresh()
        super().refresh()

    def heal(self) -> None:
        self.fetch(Part.STATE)
        super().heal()

    def fingerprint(self) -> bytes:
        self.fetch(Part.KEPT)
        return super().fingerprint()

    def fingerprint_of_remainder(self) -> bytes:
        self.fetch(Part.REMAINDER)
        return super().fingerprint_of_remainder()

    def fetch(self, parts: Part) -> None:
        """The training thread is about to read or write these."""
        if parts in self._held:
            return
        with self.lock:
            self._gather(parts & ~self._held)
            if Part.PARAMETERS in parts:
                parts |= Part.REMAINDER  # which seldom changes, but a round may write to what is frozen here
            self._marks |= {key: _mark(value) for key, value in entries(self, parts & ~self._held)}
            self._held |= parts

    def _refresh(self) -> None:
        """Any thread is about to read all that a checkpoint holds."""
        with self.lock:
            try:
                if self._mirror:
                    self._mirror.follow_structure()
                self._gather(Part.SAVED & ~self._held)
            except RankError as error:
                if not self._is_final:
                    remedy = "For a last checkpoint, call flush() first, or state_dict() on every rank before shutdown."
                    raise RankError(f"{error} {remedy}") from None

    def keep_whole(self) -> None:
        """The other ranks may exit next, and a checkpoint should still be possible."""
        self._refresh()
        self._is_final = True

    def publish(self, kept: Part | None = None) -> bool:
        """Hand out what has changed, and let go of all but `kept`. Return whether that wrote to any weights."""
        with self.lock:
            current = dict(entries(self, self._held))
            suspect = Part.UNKNOWN if Part.UNSEEN in self._held else Part(0)
            if Part.GLOBAL_STATE in self._held:
                suspect |= Part.STATE  # loading those casts it
            changed = {
                key: value
                for key, value in current.items()
                if key.part in suspect or not _is_as_marked(value, self._marks.get(key))
            }
            self._hand_out(changed, [key for key in self._marks if key not in current])
            self._held &= kept or Part(0)
            self._marks = {key: _mark(value) for key, value in current.items() if key.part in self._held}
            return any(key.part is not Part.GRADIENTS for key in changed)

    def check_ranks(self) -> None:
        for link in self._links:
            link.orders.check()

    def step(self, seed: bytes) -> None:
        with self.lock:
            self.publish(kept=Part.GRADIENTS)
            self.send(messages.Step(seed))
            self._live.step(seed)
            self._await_answers()

    def arithmetic(self) -> str:
        """A step that sums over a tensor does so in another order on shards."""
        is_elementwise = all(type(each) in _ELEMENTWISE for each in members_of(self.optimizer))
        if self._mirror and not is_elementwise:
            return f"{super().arithmetic()} in {len(self._ranks)} shards"
        return super().arithmetic()

    def own_parameters(self) -> list[torch.Tensor]:
        return [
            local(each).detach().requires_grad_(each.requires_grad) if is_sharded(each) else each
            for each in self._live.parameters()
        ]

    def own_tensors(self) -> Iterable[torch.Tensor]:
        return map(local, self._live.shared_tensors().values())

    def send(self, order: messages.Order) -> None:
        for link in self._links:
            link.orders.send(order)

    def _await_answers(self) -> None:
        for link in self._links:
            link.orders.receive()

    @contextlib.contextmanager
    def _relay(self, name: str, arguments: Arguments) -> Iterator[None]:
        options = param_groups.options_of(self.optimizer)
        yield
        self._calls.append((options, name, arguments))

    def _hand_out(self, changed: dict[Key, Any], gone: list[Key]) -> None:
        """One tensor at a time, so that no rank holds more than its own part of it."""
        shared = [Write(key, is_gone=True) for key in gone]
        if Part.GLOBAL_STATE in self._held:
            shared.insert(0, Write(Key(Part.GLOBAL_STATE), (optimizer_state.global_state(self), self.loose.export())))
        calls, self._calls = self._calls, []
        self.send(messages.Update(calls, param_groups.options_of(self.optimizer), len(shared) + len(changed)))
        if not (shared or changed):
            return
        own = Holdings(self._live)
        for write in shared:
            self.send(write)
            if self._mirror:
                own.write(write)
        for key, value in changed.items():
            for link, rank in zip(self._links, self._ranks[1:], strict=True):
                link.orders.send(own.write_for(rank, key, value))
            if self._mirror:
                own.write(own.write_for(self._ranks[0], key, value))
        reshard(self._modules)
        self._await_answers()

    @torch.no_grad()
    def _gather(self, parts: Part) -> None:
        if not (self._mirror and parts):
            return
        if Part.GLOBAL_STATE in parts:
            self._mirror.copy_attributes()
        own = dict(entries(self._live, parts))
        mirrored = Holdings(self)
        for key in dict(entries(self, parts)).keys() - own.keys():
            mirrored.drop(key)
        wholes = {}
        for key, value in own.items():
            if is_sharded(value) and value.shape != mirrored.get(Key(Part.PARAMETERS, key.name)).shape:
                raise TypeError(f"Under FSDP2, the optimizer's {key.statistic} must have the shape of {key.name}.")
            if is_sharded(value) and hasattr(local(value), "__tensor_flatten__"):
                raise TypeError(
                    f"Under FSDP2, {key.statistic or key.name} must not be quantised. Use DDP, or full precision."
                )
            if is_sharded(value):
                wholes[key] = _room_for(value, mirrored.get(key))
            if key.part in Part.GRADIENTS | Part.STATE:
                mirrored.put(key, wholes.get(key, value))
        places = [[part_of(wholes[key], own[key], rank) for key in wholes] for rank in self._ranks]
        for link in self._links:
            link.shards.send(list(wholes))
        is_torn = False
        for position, key in enumerate(wholes):
            shards = [local(own[key]), *(link.shards.receive() for link in self._links)]
            for place, shard in zip(places, shards, strict=True):
                if shard is None or shard.numel() != place[position].numel():
                    is_torn = True
                elif shard.numel():
                    place[position].copy_(shard)
        if is_torn:
            raise RuntimeError("The ranks hold different tensors. Every rank must use every parameter in each step.")


def _room_for(tensor: torch.Tensor, earlier: object) -> torch.Tensor:
    if isinstance(earlier, torch.Tensor) and (earlier.shape, earlier.dtype) == (tensor.shape, tensor.dtype):
        return earlier
    return unshared_empty(tensor.shape, tensor.dtype)


def _mark(value: object) -> _Mark:
    return (
        (weakref.ref(value), value._version) if isinstance(value, torch.Tensor) and not value.is_inference() else None
    )


def _is_as_marked(value: Any, mark: _Mark) -> bool:
    return mark is not None and mark[1] == getattr(value, "_version", None) and mark[0]() is value
