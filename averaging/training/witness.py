"""What an attached peer can testify to, when a joiner or a keeper checks another member's state."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from averaging.background import finished_before_exit
from averaging.limits import MAX_SEALS
from averaging.protocol.run.positions import Position
from averaging.protocol.wire.state_messages import AskSeal, Testimony
from averaging.timeouts import POLL_SECONDS, WITNESS_LAG_SECONDS
from averaging.training.donation import Donation, mark_of
from averaging.training.parts import Parts
from averaging.training.round_log import Entry
from averaging.training.safepoints import sample_of
from averaging.transfer import seals
from averaging.transfer.donor import BusyError
from averaging.transfer.image import hash_of_tensor
from averaging.transfer.state import State


@dataclass
class _Memory:
    """Of one position. Hashing is slow, so the digests are taken only while somebody may ask for them."""

    state: list[bytes] | None = None
    next_position: Position | None = None
    next_round: bytes | None = None


class Witness:
    def __init__(self, parts: Parts, donation: Donation) -> None:
        self._donation = donation
        self._safepoints = parts.safepoints
        self._lock = parts.session.lock
        self._historian = parts.historian
        self._memories: dict[Position, _Memory] = {}
        self._has_anchors = parts.common.has_anchors
        self._strategy: tuple[Position | None, dict[Any, Any]] = None, {}
        self._frozen: dict[str, tuple[object, bytes]] = {}  # hashes by name, for as long as the mark holds

    def before_round(self, before: Position, after: Position, entry: Entry | None, *, seals_state: bool) -> None:
        """The training thread is about to apply a round, and holds the lock."""
        memory = self._memories.setdefault(before, _Memory())
        memory.next_position = after
        memory.next_round = seals.round_digest(entry.round) if entry else None
        if seals_state and memory.state is None:
            memory.state = self._digests(self._donation.snapshot())[1]
        self._memories.setdefault(after, _Memory())
        while len(self._memories) > MAX_SEALS:
            del self._memories[next(iter(self._memories))]

    def testify(self, question: AskSeal) -> Testimony:
        """Runs on a background thread."""
        with self._lock:
            generation = max((each.generation for each in self._memories), default=-1)
        if generation < question.position.generation or self._historian.ask(
            lambda history: history.may_have_missed_rounds
        ):
            return Testimony(question)  # it has been in no round there, so it would only repeat another's word
        deadline = time.monotonic() + WITNESS_LAG_SECONDS
        while (rounds := self._rounds_from(question.position, question.rounds)) is None:
            if time.monotonic() > deadline:
                is_long_ago = self._is_long_ago(question.position)
                would_know = self._historian.ask(lambda history: history.is_needed_for_rounds)
                return Testimony(question, is_long_ago) if is_long_ago or would_know else Testimony(question)
            time.sleep(POLL_SECONDS)
        state = self._state_at(question.position) if question.has_state else []
        if state is None or None in rounds:
            return Testimony(question, True)
        return Testimony(question, True, (*state, seals.chain_of([each for each in rounds if each])))

    def _rounds_from(self, position: Position, count: int) -> list[bytes | None] | None:
        """Return their digests, or None if this peer has not seen that stretch of history."""
        with self._lock:
            view = self._historian.view
            applied, shared = view.progress, view.shared
            if position not in self._memories and position not in (applied.position, shared.position):
                return None
            digests: list[bytes | None] = []
            while len(digests) < count:
                memory = self._memories.get(position, _Memory())
                if memory.next_position:
                    digests.append(memory.next_round)
                    position = memory.next_position
                elif position == applied.position and (pending := self._donation.pending(view)):
                    digests.append(seals.round_digest(pending.round))
                    position = shared.position
                else:
                    return None
            return digests

    def _state_at(self, position: Position) -> list[bytes] | None:
        if self._historian.view.progress.position == position:  # afresh, because its frozen weights may have changed
            with contextlib.suppress(BusyError):
                found, digests = self._safepoints.read(self._donation.snapshot, self._digests)
                if found == position:
                    return digests
        with self._lock:
            return self._memories.get(position, _Memory()).state

    def _is_long_ago(self, position: Position) -> bool:
        """A position from before our memory may be true, and nobody can confirm it."""
        with self._lock:
            oldest = next(iter(self._memories))
        return oldest.descends_from(position) and position.rounds < oldest.rounds and position.samples <= oldest.samples

    @finished_before_exit()
    def _digests(self, state: State) -> tuple[Position, list[bytes]]:
        tensors = state.optimizer.tensors
        hashed = list(tensors)
        for index in state.sealed.frozen if state.sealed else ():
            name = state.optimizer.names[index]
            mark = *mark_of(tensors[index]), hash_of_tensor(sample_of(tensors[index]))  # `.data` leaves no version
            if name not in self._frozen or self._frozen[name][0] != mark:
                self._frozen[name] = mark, hash_of_tensor(tensors[index])
            hashed[index] = self._frozen[name][1]
        hashed_state = replace(state, optimizer=replace(state.optimizer, tensors=hashed))
        if self._has_anchors:  # which only a round changes, so many joiners cost one pass
            if self._strategy[0] != state.progress.position:
                self._strategy = state.progress.position, seals.with_hashes(state.strategy)
            hashed_state.strategy = self._strategy[1]
        return state.progress.position, seals.state_digests(hashed_state)
