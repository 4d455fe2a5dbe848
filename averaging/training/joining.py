"""How an attached peer fetches what a donor gives, and makes it its own."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import msgspec
import torch

from averaging.futures import LoopFuture
from averaging.protocol.run.actions import StartDownload
from averaging.protocol.run.catch_up import DownloadFailure, Fetched
from averaging.protocol.run.orders import NO_ORDER
from averaging.protocol.run.positions import Position
from averaging.protocol.run.progress import Progress, progress_in
from averaging.protocol.wire.fields import Amount, Count
from averaging.replica import optimizer_state, param_groups
from averaging.replica.replica import Part
from averaging.roles.member import Session
from averaging.rounds import recording
from averaging.strategies import Batch, Outcome
from averaging.timeouts import DONOR_STALL_SECONDS, LEAST_STALL_SECONDS
from averaging.training import saved_state
from averaging.training.historian import Controller
from averaging.training.safepoints import Safepoints
from averaging.training.saved_state import Unsent, as_value_error
from averaging.training.worker import Worker
from averaging.transfer.download import DownloadRequest, NoStateError
from averaging.transfer.image import State
from peers.text import printable

logger = logging.getLogger(__name__)


class _Round(msgspec.Struct):
    progress: dict[str, Any]
    samples: Amount
    means: Any
    templates: list[bytes]
    groups: list[dict[str, Any]]
    averaged_groups: Count = 0


class _Tail(msgspec.Struct):
    progress: dict[str, Any]
    groups: list[dict[str, Any]]
    schedule: dict[str, Any]
    tensors: dict[str, Any]


class _Replay(msgspec.Struct):
    rounds: list[_Round] = []
    is_level: bool = False
    is_head: bool = True
    rate: Amount = 0.0
    changing_bytes: Count = 0
    tail: _Tail | None = None


class Joining:
    """Its methods run on the training thread."""

    def __init__(
        self,
        session: Session,
        controller: Controller,
        worker: Worker,
        safepoints: Safepoints,
        on_installed: Callable[[], None],
    ) -> None:
        self._session = session
        self._controller = controller
        self._worker = worker
        self._safepoints = safepoints
        self._on_installed = on_installed
        self._download: LoopFuture[State] | None = None
        self._request: DownloadRequest | None = None

    def start(self, action: StartDownload, timeout: float | None) -> None:
        objections: list[ValueError] = []

        def validate(state: State) -> None:
            try:
                with as_value_error():
                    _fetched(state, action.after, 0)
                    if action.after is None:
                        saved_state.validate(self._worker, state)
            except ValueError as error:
                objections.append(error)
                raise

        def report(download: Future[State]) -> None:
            if download.cancelled():
                return
            end: Fetched | DownloadFailure
            if (error := download.exception()) is None:
                end = _fetched(download.result(), action.after, request.fetched_bytes)
                request.image = None
            elif objections:
                end = _unfit(objections[0])
            elif isinstance(error, NoStateError):
                end = DownloadFailure(str(error), is_busy=error.is_busy, distrusted=error.distrusted)
            else:
                end = DownloadFailure(str(error))
            with self._controller.history() as history:
                if download is self._download:
                    history.catch_up.on_download_ended(end)

        def note_believed() -> None:
            with self._controller.history() as history:
                history.catch_up.on_believed()

        request = self._request = DownloadRequest(
            validate,
            self._session.state_limit(sum(each.nbytes for each in self._worker.replica.shared_tensors().values())),
            stall_seconds=min(DONOR_STALL_SECONDS, max(LEAST_STALL_SECONDS, timeout or DONOR_STALL_SECONDS)),
            donors=action.donors,
            query=msgspec.msgpack.encode(action.after) if action.after else b"",
            own_tensors=tuple if action.after else self._own_tensors,
            is_witnessed=self._session.audits,
            on_believed=note_believed,
            image=self._request.image if self._request else None,  # what a download that broke had brought
        )
        self._download = self._session.download(request)
        self._download.add_done_callback(report)

    def drop(self) -> None:
        if self._download:
            self._download.cancel()
        self._download = None

    def forget(self) -> None:
        """Let go of a download that was never finished."""
        self._request = None

    def install_download(self, keeps_work: bool) -> None:
        assert self._download is not None and self._request is not None
        state = self._download.result()
        try:
            if self._request.query:
                self._replay(msgspec.convert(state[0], _Replay))
            else:
                self.install(state, None if keeps_work else Unsent(Batch(), None))
                logger.info("Loaded the swarm's state at step %d", state[0]["step"])
        except ValueError as error:
            with self._controller.history() as history:
                history.catch_up.on_download_ended(_unfit(error))

    def install(self, state: State, unsent: Unsent | None) -> None:
        """Load a whole state, or raise ValueError and change nothing. With no `unsent`, this peer's own work stays."""
        self._worker.replica.fetch(Part.SAVED)
        with self._session.replacing_state(unsent.compression if unsent else self._session.compression):
            with as_value_error():
                replay = msgspec.convert({"rounds": state[0].get("rounds", [])}, _Replay)
            saved_state.install(self._worker, state, unsent)
            self._move_to(state[0])
        try:
            self._replay(replay)
        except ValueError as error:
            logger.warning("The state was loaded without the last round that it holds: %s", printable(error))

    def _own_tensors(self) -> Iterator[torch.Tensor]:
        yield from self._worker.replica.shared_tensors().values()

    def _replay(self, replay: _Replay) -> None:
        """Each round is applied whole, so one that does not fit leaves this peer at the round before."""
        with as_value_error():
            for each in replay.rounds:
                with self._session.lock:
                    self._replay_round(each)
            if replay.tail and replay.is_level:
                with self._session.lock:
                    self._install_tail(replay.tail)

    def _replay_round(self, logged: _Round) -> None:
        worker = self._worker
        compression = self._session.compression
        worker.strategy.load_unsent_state(None)
        worker.restart(Batch())
        worker.begin_idle_step()
        try:
            tensors, _ = worker.contribute(logged.averaged_groups)
            means = recording.means_in(logged.means, tensors.slots(), compression.codec if compression else None)
        except BaseException:
            worker.abort()
            worker.cancel_step()
            raise
        tensors.replace_with(means, logged.templates)
        worker.apply(Outcome(tensors.means, logged.samples, is_excluded=False))
        if logged.groups:
            param_groups.set_options(worker.replica.optimizer, logged.groups)
        worker.seed_step(progress_in(logged.progress).position.id)
        has_stepped = worker.end_idle_step(self._checked(logged.progress).order.lr_scale)
        self._move_to({**logged.progress, "step": logged.progress["step"] + has_stepped})

    def _install_tail(self, tail: _Tail) -> None:
        replica = self._worker.replica
        replica.fetch(Part.PARAMETERS)
        own = replica.remainder()
        if not all(
            name in own and optimizer_state.fits(replica, name, own[name], each) for name, each in tail.tensors.items()
        ):
            raise ValueError("its buffers do not fit this model")
        replica.schedule.load(tail.schedule)
        param_groups.set_options(replica.optimizer, tail.groups)
        replica.schedule.resume(tail.schedule)
        optimizer_state.overwrite([own[name] for name in tail.tensors], list(tail.tensors.values()))
        self._move_to(tail.progress)

    def _move_to(self, progress: dict[str, Any]) -> None:
        self._on_installed()
        checked = self._checked(progress)
        with self._controller.history() as history:
            history.on_installed(checked)
        self._safepoints.touch()

    def _checked(self, entries: dict[str, Any]) -> Progress:
        """An order counts only if this run's organiser has signed it."""
        progress = progress_in(entries)
        is_genuine = self._session.is_genuine(progress.order)
        return progress if is_genuine else msgspec.structs.replace(progress, order=NO_ORDER)


def _unfit(error: ValueError) -> DownloadFailure:
    return DownloadFailure(printable(error), is_unfit=True, is_early=isinstance(error, optimizer_state.MoreGroupsError))


def _fetched(state: State, after: Position | None, nbytes: int) -> Fetched:
    replay = msgspec.convert(state[0] if after else {"rounds": state[0].get("rounds", [])}, _Replay)
    positions = [progress_in(each.progress).position for each in replay.rounds]
    if replay.tail and replay.is_level and progress_in(replay.tail.progress).position != after:
        raise ValueError("it answered for another position")
    start = progress_in(state[0]).position if after is None else after if replay.is_level else None
    return Fetched(positions[-1] if positions else start, nbytes, replay.is_head, replay.rate, replay.changing_bytes)
