"""How an attached peer fetches what a donor gives, and makes it its own."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future

import msgspec
import torch
from msgspec.structs import replace

from averaging.codecs.sparse import codec_described_as
from averaging.data.sampler import DataShares, SavedPlaces
from averaging.futures import LoopFuture
from averaging.limits import LEAST_LENT_BYTES
from averaging.protocol.run import news
from averaging.protocol.run.actions import StartDownload
from averaging.protocol.run.news import DownloadFailure, Fetched
from averaging.protocol.run.orders import NO_ORDER
from averaging.protocol.run.positions import Position
from averaging.protocol.run.progress import Progress, Rules
from averaging.replica import optimizer_state, param_groups
from averaging.roles.orders import check_generation
from averaging.rounds import recording
from averaging.settings import description_of
from averaging.strategies import Batch, Outcome
from averaging.tensors.slots import write_means
from averaging.timeouts import DONOR_STALL_SECONDS, LEAST_STALL_SECONDS
from averaging.training import saved_state
from averaging.training.late_work import LateWork
from averaging.training.parts import Parts
from averaging.training.round_log import RoundLog
from averaging.training.saved_state import Unsent
from averaging.transfer.download import DownloadRequest, NoStateError
from averaging.transfer.image import Contents
from averaging.transfer.state import LoggedRound, Replay, State, as_value_error
from peers.text import printable

logger = logging.getLogger(__name__)


class Joining:
    """Its methods run on the training thread."""

    def __init__(
        self, parts: Parts, log: RoundLog, late_work: LateWork, data: DataShares, run: str, rules: Rules
    ) -> None:
        self.installs = 0  # how often the weights have been replaced
        self.is_replaying = False
        self._session, self._historian, self._worker, self._safepoints, self._common = parts
        self._late_work = late_work
        self._data = data
        self._run = run
        self._log = log
        self._is_trusted_script = bool(rules.recipe) or not rules.is_volunteer
        self._download: tuple[int, LoopFuture[State | Replay]] | None = None  # with its number
        self._request: DownloadRequest[State | Replay] | None = None

    def start(self, action: StartDownload, timeout: float | None) -> None:
        objections: list[ValueError] = []

        def read(contents: Contents) -> State | Replay:
            try:
                return _replay_after(action.after, contents) if action.after else self._state_in(contents)
            except ValueError as error:
                objections.append(error)
                raise

        def report(download: Future[State | Replay]) -> None:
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
            self._historian.post(news.DownloadEnded(action.number, end))

        own_bytes = sum(each.nbytes for each in self._own_tensors())
        request = self._request = DownloadRequest(
            read,
            self._session.state_limit(own_bytes),
            stall_seconds=min(DONOR_STALL_SECONDS, max(LEAST_STALL_SECONDS, timeout or DONOR_STALL_SECONDS)),
            donors=action.donors,
            after=action.after,
            is_light=True,
            is_large=own_bytes >= LEAST_LENT_BYTES,
            own_tensors=tuple if action.after else self._own_tensors,
            is_witnessed=self._session.audits,
            on_believed=lambda: self._historian.post(news.DonorBelieved()),
            image=self._request.image if self._request else None,  # what a download that broke had brought
        )
        self._download = action.number, self._session.download(request)
        self._download[1].add_done_callback(report)

    def drop(self) -> None:
        if self._download:
            self._download[1].cancel()
        self._download = None

    def forget(self) -> None:
        """Let go of a download that was never finished."""
        self._request = None

    def install_download(self, keeps_work: bool) -> None:
        assert self._download is not None
        number, download = self._download
        before = self._historian.view.progress
        try:
            found = download.result()
            with self._late_work.carried(found.rounds[0] if isinstance(found, Replay) and found.rounds else None):
                if isinstance(found, Replay):
                    self._replay(found)
                    self._worker.script.on_replayed()
                else:
                    if found.latest.position.abandons((own := self._historian.view.progress).position):
                        saved_state.set_aside(self._worker, own, self._run)
                    self.install(found, None if keeps_work else Unsent(Batch(), None))
                    logger.info("Loaded the swarm's state at step %d", found.progress.steps)
        except ValueError as error:
            self._historian.post(news.DownloadEnded(number, _unfit(error)))
        except OSError as error:
            self._historian.post(news.DownloadEnded(number, DownloadFailure(str(error))))
        after = self._historian.view.progress
        self._worker.rates.on_skipped(after.prior_steps + after.steps - before.prior_steps - before.steps)

    def install(self, state: State, unsent: Unsent | None) -> None:
        """Load a whole state, or raise ValueError and change nothing. With no `unsent`, this peer's own work stays."""
        worker, before = self._worker, state.settings
        is_converted = saved_state.is_converted(worker, state)
        if is_converted and state.rounds:
            # Others have applied that round under its own settings, so those change only after it.
            saved_state.fitted(worker, state)
            with self._session.lock, saved_state.under(before, worker):
                self._install(state, unsent)
        else:
            self._install(state, unsent)
        if is_converted:
            logger.warning(
                "The state was trained with %s, and goes on with %s.", before, description_of(worker.settings)
            )

    def _install(self, state: State, unsent: Unsent | None) -> None:
        state = saved_state.fitted(self._worker, state, unsent)
        with as_value_error():
            passes = msgspec.convert(state.passes, SavedPlaces)
        with self._session.replacing_state(unsent.compression if unsent else self._session.compression):
            saved_state.install(self._worker, state, unsent)
            self._common.on_installed(state.progress)
            self.move_to(state.progress)
        self._data.read_on(passes)
        try:
            self._replay(Replay(state.rounds))
        except ValueError as error:
            logger.warning("The state was loaded without the last round that it holds: %s", printable(error))

    def move_to(self, progress: Progress) -> None:
        """The weights are those of this point now. The caller holds the session's lock."""
        self.installs += 1
        self._worker.round = None
        self._log.clear()
        self._historian.post(news.StateInstalled(self._checked(progress)))
        self._safepoints.touch()

    def _state_in(self, contents: Contents) -> State:
        state = State.read(contents)
        may_convert = (
            self._is_trusted_script
            or self._historian.view.status.has_contributed
            or state.latest.order.state == "stopped"
        )
        saved_state.fitted(self._worker, state, may_convert=may_convert)
        check_generation(state.latest, self._session.invitation)
        return state

    def _own_tensors(self) -> Iterator[torch.Tensor]:
        yield from self._worker.replica.shared_tensors().values()

    def _replay(self, replay: Replay) -> None:
        """Each round is applied whole, so one that does not fit leaves this peer at the round before."""
        self.is_replaying = True
        try:
            with as_value_error():
                for each in replay.rounds:
                    with self._session.lock:
                        self._replay_round(each)
                if replay.tail and replay.is_level:
                    with self._session.lock:
                        self._worker.replica.install_tail(replay.tail)
                        self.move_to(replay.tail.progress)
        finally:
            self.is_replaying = False

    def _replay_round(self, logged: LoggedRound) -> None:
        worker = self._worker
        codec = self._session.compression.codec if self._session.compression else None
        if logged.codec and logged.codec != (codec and description_of(codec)):  # it is from before an upgrade
            codec = codec_described_as(logged.codec)
        worker.strategy.load_unsent_state(None)
        worker.restart(Batch())
        worker.begin_idle_step()
        try:
            worker.rewrites.forget()
            tensors, _ = worker.contribute(logged.averaged_groups)
            slots = {slot.name: slot for slot in tensors.slots()}
            means = recording.means_in(logged.means, slots, codec)
        except BaseException:
            worker.abort()
            worker.cancel_step()
            raise
        self._common.on_round(means)
        changes = write_means(tensors, slots, means, logged.templates)
        outcome = Outcome(changes, logged.samples, False, logged.periods, logged.peers, logged.is_final)
        worker.apply(tensors, outcome, logged.progress.position.id, logged.clips)
        param_groups.set_options(worker.replica.optimizer, logged.groups)
        has_stepped = worker.end_idle_step(self._checked(logged.progress).order.lr_scale)
        self.move_to(replace(logged.progress, steps=logged.progress.steps + has_stepped))

    def _checked(self, progress: Progress) -> Progress:
        """An order counts only if this run's organiser has signed it."""
        if self._session.is_genuine(progress.order):
            return progress
        position = replace(progress.position, generation=0) if self._session.invitation else progress.position
        return replace(progress, position=position, order=NO_ORDER)


def _unfit(error: ValueError) -> DownloadFailure:
    return DownloadFailure(printable(error), is_unfit=True, is_early=isinstance(error, optimizer_state.MoreGroupsError))


def _replay_after(position: Position, contents: Contents) -> Replay:
    replay = Replay.read(contents)
    if replay.tail and replay.is_level and replay.tail.progress.position != position:
        raise ValueError("it answered for another position")
    return replay


def _fetched(found: State | Replay, after: Position | None, nbytes: int) -> Fetched:
    if isinstance(found, State):
        return Fetched(found.latest.position, nbytes)
    position = found.rounds[-1].progress.position if found.rounds else after if found.is_level else None
    return Fetched(position, nbytes, found.is_head, found.rate, found.changing_bytes)
