"""The averager under an attached optimizer. It knows where it stands in the run's history, and can catch up."""

import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import msgspec
import torch

from averaging.collective import cards, record
from averaging.collective.cards import Position, Status
from averaging.collective.record import StrategyState
from averaging.collective.replica import Replica
from averaging.compat.decentralized import DecentralizedAverager
from averaging.engine.futures import StepFuture
from averaging.engine.rounds.result import RoundResult
from averaging.engine.state.image import Image, State
from averaging.errors import AveragingError, NoGroupError, SchemaMismatchError
from averaging.limits import MAX_GROUP, MAX_NAME
from averaging.protocol.messages import SETTING, Notice
from averaging.tensors.slots import Source
from averaging.training.safepoints import Safepoints
from averaging.training.source import steps_taken
from peers.text import printable

logger = logging.getLogger(__name__)

FIRST_NOTICES_SECONDS = 2.0
QUIET_POST_SECONDS = 0.25  # a status that has not changed is posted this often, as a sign of training
POLL_SECONDS = 0.005
MAX_DOWNLOADS = 6
MAX_SPLITS = 3
READERS_A_SECOND = 32  # of a status that has not changed


class TooManyPeersError(NoGroupError):
    def __init__(self, settings: str, limit: int) -> None:
        super().__init__(
            f"{settings.partition('(')[0]} needs one mean over all peers, so this run takes at most {limit} peers "
            f"(target_group_size, at most {MAX_GROUP}). Use fewer peers, or LocalSGD, which averages in groups."
        )


class Member(DecentralizedAverager):
    strategy: StrategyState

    def __init__(self, replica: Replica, on_counted: Callable[[RoundResult], None], **options: Any) -> None:
        self.replica = replica
        self.on_counted = on_counted
        self.position = self._start_position()
        self.steps = 0  # optimizer steps in this history
        self.seniority = 0
        self._weights_at_entry: bytes | None = None
        self.has_met_others = self.has_shared_a_round = False
        self._splits = 0
        super().__init__((), start=False, **options)
        self._min_peers, self._target_size = self._sizes
        self._in_one_group = True
        self._sharing.allowed = True  # even on a client, whose model may be the one that goes on
        self.lock = self._queue.lock
        self.telemetry = self._telemetry
        self.telemetry.weights_are_samples = False  # every step is counted instead
        self.safepoints = Safepoints(self.lock, self._shared_tensors)
        self._status = Status(self.position)
        self._posted_at = 0.0
        self._posting = threading.Lock()
        self._is_catching_up = False
        self._round: StepFuture | None = None
        self._unfit: set[str] = set()
        self._read: dict[str, tuple[bytes, Status | None]] = {}

    def enter(self, strategy: StrategyState, *, in_one_group: bool) -> None:
        """Join the run, and take the model of whoever is already there."""
        self.strategy = strategy
        self._in_one_group = in_one_group
        if in_one_group:
            self._settings = dataclasses.replace(self._settings, group_sizes=None)
        self._agreed += (
            (f"{SETTING}strategy", strategy.settings()[:MAX_NAME]),
            (f"{SETTING}optimizer", type(self.replica.optimizer).__name__),
        )
        self.check_tensors()
        self.run_in_background()
        gossip = self._parts()[0].gossip
        # With no status yet, two peers that enter at once cannot each take the other's model.
        gossip.post(Notice(b"", hold=True))
        deadline = time.monotonic() + FIRST_NOTICES_SECONDS
        while None in gossip.read().values() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if in_one_group and len(gossip.read()) >= self._largest_group:
            raise TooManyPeersError(strategy.settings(), self._largest_group)
        if present := {peer: status for peer, (status, _) in self.statuses().items()}:
            best = max(status.position for status in present.values())
            donors = [peer for peer, status in present.items() if status.position == best]
            is_late = self._min_peers == 1 and any(present[peer].has_stepped for peer in donors)
            is_new = self.position not in [status.position for status in present.values()] or best.rounds
            if best.samples >= self.position.samples and (is_new or is_late):
                self.catch_up(donors)
        self._weights_at_entry = self.replica.fingerprint(whole_model=True) if self.has_met_others else self.position.id
        self.post(force=True)

    def can_use(self, result: RoundResult) -> bool:
        """Where one mean is needed and the swarm was split, newcomers raise, and the others try again without them."""
        self._splits = self._splits + 1 if result.is_partial and self._in_one_group else 0
        if self._splits > (MAX_SPLITS if self.has_shared_a_round else 0):
            self.discard_results()
            raise TooManyPeersError(self.strategy.settings(), self._largest_group)
        return not self._splits

    @property
    def _largest_group(self) -> int:
        return min(MAX_GROUP, self._target_size or MAX_GROUP)

    def begin(self) -> bool:
        """Weights that the user has loaded since `enter` start a history of their own. Return whether that lost."""
        at_entry, self._weights_at_entry = self._weights_at_entry, None
        if at_entry is not None and (start := self._start_position()).id != at_entry:
            self.position = start
            self.steps = 0
            self.post()
            return self.catch_up()
        return False

    def _start_position(self) -> Position:
        """An optimizer that was restored from a checkpoint outranks an untrained one."""
        return Position(float(steps_taken(self.replica.optimizer)), 0, self.replica.fingerprint(whole_model=True))

    def least_group(self) -> int:
        """Return `min_peers`, except that a flush does not wait for peers that have left or finished."""
        if not (self._status.is_flushing and self.has_met_others):
            return self._min_peers
        finished = sum(status.has_flushed for status, _ in self.statuses().values())
        return max(1, min(self._min_peers, 1 + len(self._parts()[0].gossip.read()) - finished))

    @property
    def is_alone(self) -> bool:
        return self.least_group() == 1 and not self._parts()[0].gossip.read()

    def start_round(self, least_group: int, card: bytes, weight: float, **options: Any) -> StepFuture:
        self._sizes = least_group, None if self._status.is_flushing else self._target_size
        future: StepFuture = self.step(card, weight=weight, wait=False, **options)
        self._round = future
        self.post()
        # A background round ends long before the trainer looks, and a flushing peer must not think it still open.
        future.add_done_callback(lambda _: self.post())
        return future

    @property
    def why_stopped(self) -> str:
        return str((self._host and self._host.failure) or "It was shut down.")

    @property
    def least_patience(self) -> float:
        return self._straggler_wait

    def statuses(self) -> dict[str, tuple[Status, float]]:
        """Return each other peer's status, and how many seconds old it is."""
        now = time.monotonic()
        found = {}
        cache = {}
        for peer, posted in self._parts()[0].gossip.read().items():
            if posted:
                body = posted[0].body
                known = self._read.get(peer)
                _, status = cache[peer] = known if known and known[0] is body else (body, cards.read(body, Status))
                if status:
                    found[peer] = status, now - posted[1]
        self._read = cache
        return found

    def is_anyone_catching_up(self) -> bool:
        return any(posted and posted[0].hold for posted in self._parts()[0].gossip.read().values())

    def post(self, *, force: bool = False, period: float | None = None, **changes: Any) -> None:
        with self._posting:
            is_meeting = self._round is not None and not self._round.done()
            facts = {"position": self.position, "has_stepped": self.steps > 0, "is_meeting": is_meeting}
            status = msgspec.structs.replace(self._status, **facts, **changes)
            quiet = max(QUIET_POST_SECONDS, len(self._read) / READERS_A_SECOND)
            is_due = force or status != self._status or time.monotonic() - self._posted_at > quiet
            self._status = (
                status if period is None else msgspec.structs.replace(status, period=period, has_flushed=False)
            )
            if is_due and not self._is_catching_up and (running := self._running):
                self._posted_at = time.monotonic()
                running[0].gossip.post(Notice(msgspec.msgpack.encode(self._status), hold=False))

    @property
    def period(self) -> float:
        return self._status.period

    def advance(self, samples: float, digest: bytes | None, start: Position | None = None) -> None:
        """Move on by one round. One taken alone has no digest."""
        start = start or self.position
        self.position = Position(min(start.samples + samples, 1e308), start.rounds + 1, digest or os.urandom(16))
        self.seniority += 1

    def peers_ahead(self) -> list[str]:
        positions = {peer: status.position for peer, (status, _) in self.statuses().items()}
        self._unfit &= self._parts()[0].gossip.read().keys()
        fit = {peer: position for peer, position in positions.items() if peer not in self._unfit}
        best = max(fit.values(), default=self.position)
        is_behind = best > self.position and not self.position.keeps_up_with(best)
        return [peer for peer, position in fit.items() if position == best and is_behind]

    def catch_up(self, donors: Collection[str] = ()) -> bool:
        """Load the state of `donors`, and then of whoever is still ahead. Return whether anything was loaded.

        The others hold their next round meanwhile. Otherwise a slow download would always be out of date.
        """
        donors = donors or self.peers_ahead()
        loaded = False
        if not donors:
            return False
        with self._posting:
            self._is_catching_up = True
            self._parts()[0].gossip.post(Notice(b"", hold=True))
        try:
            for _ in range(MAX_DOWNLOADS):
                loaded |= self._load_from(donors)
                if not (donors := self.peers_ahead()):
                    return loaded
            if not loaded:
                raise AveragingError("This peer is behind the swarm and cannot load its state. The log says why.")
            return loaded
        finally:
            self._is_catching_up = False
            self.post(force=True)

    def export(self) -> State:
        return record.export(self.replica, self.strategy, self.position, self.steps)

    def install(self, state: State) -> None:
        with self.lock, self._queue.bookkeeping:
            header = record.install(self.replica, self.strategy, state)
            self._drop_rounds()
            self.position = header.position
            self.steps = header.step
            self.seniority = 0
            self._weights_at_entry = None
            self.safepoints.touch()

    def check_tensors(self) -> None:
        """Raise what a round would, so that a peer that is alone does not first find out when another joins."""
        self._queue.slots()

    def discard_results(self) -> None:
        self._queue.discard_all("The round did not count, because its members were not in step.")

    def get_current_state(self) -> tuple[Any, Sequence[torch.Tensor], Any]:
        return *self.export(), None

    def _load_from(self, donors: Collection[str]) -> bool:
        objections: list[str] = []

        def validate(state: State) -> None:
            try:
                record.validate(self.replica, self.strategy, state)
            except ValueError as error:
                objections.append(printable(error))
                raise

        if state := self._download(None, validate, lambda _, state: state, donors).wait():
            try:
                self.install(state)
                self.has_met_others = True
                logger.info("Loaded the swarm's state at step %d", self.steps)
                return True
            except ValueError as error:
                objections.append(printable(error))
        if objections and not self.has_met_others:
            raise SchemaMismatchError(f"This peer cannot take over the run's model: {objections[0]}.")
        if objections:  # a stranger with another model must not stop a working swarm
            self._unfit.update(donors)
        return False

    def _make_source(self, tensors: Iterable[torch.Tensor]) -> Source:
        return self.replica

    def _shared_tensors(self) -> list[torch.Tensor]:
        return [*self.replica.parameters(), *self.replica.shared_extras().values()]

    def _progress(self) -> tuple[int, int]:
        return self.position.rounds, 0

    def _current_step(self) -> int:
        return self.steps

    def _capture_state(self) -> Image:
        return self.safepoints.capture(self.get_current_state)
