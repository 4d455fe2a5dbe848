"""A `History` on top of a `Participant`, with a model of the training loop, the weights and the download."""

import contextlib
import math
from dataclasses import dataclass, replace

import msgspec

from averaging.errors import AveragingError
from averaging.protocol.round import events
from averaging.protocol.run import actions, flush
from averaging.protocol.run.catch_up import DownloadFailure, Fetched
from averaging.protocol.run.history import History
from averaging.protocol.run.positions import Position, RoundRecord, best_of
from averaging.protocol.run.progress import Progress
from averaging.protocol.wire.messages import Notice, Offer
from tests.simulation.peer import SimulatedPeer


@dataclass(frozen=True)
class Model:
    """Weights, named by how they came about. The history machine sees only their fingerprint."""

    lineage: str  # the last round that the whole swarm shared, or the peer whose random start this is
    noise: str = ""  # drift, or training that no round has spread yet

    @property
    def fingerprint(self):
        return f"{self.lineage}{self.noise}".encode()[-32:]


@dataclass(frozen=True)
class Wake:
    pass


@dataclass(frozen=True)
class AskState:
    download: int
    after: Position | None


@dataclass(frozen=True)
class StateSent:
    download: int
    end: Fetched | DownloadFailure
    progress: Progress | None = None
    model: Model | None = None


class SimulatedTrainer(SimulatedPeer):
    def __init__(self, world, name, mode):
        super().__init__(world, name, mode)
        self.model = Model(name)
        start = Position(0.0, 0, self.model.fingerprint.ljust(16), steps=world.prior_steps())
        self._log, self._batch_size = [], world.rng.choice([1.0, 1.0, 50.0])
        self.history = History(world.rules, Progress(start, prior_steps=start.steps), self._clock.now)
        self._past = [(self.history.progress, self.model)]
        self.drift = ""  # which strikes at its next step
        self.has_entered = self.has_finished = False
        self._script, self._status = self._train(), None
        self._wake_at = math.inf
        self._unsent = self._sent = 0.0
        self._sent_noise = ""
        self._download, self._donor, self._downloaded = 0, None, None

    def step(self):
        self.receive(None, Wake())

    def _train(self):
        history, world = self.history, self._world
        try:
            yield from history.enter()
        except AveragingError:
            return world.kill(self)
        self.has_entered = True
        while not world.is_ending:
            yield from self._compute(world.think_time())
            with contextlib.suppress(AveragingError):  # the user goes on
                if world.is_stormy and world.rng.random() < 0.05:
                    yield from flush.flush(history, history.now + world.rng.choice([1, 20]))
                else:
                    yield from self._optimizer_step()
        try:
            yield from flush.flush(history, math.inf)
        except AveragingError as error:
            self._judge.require(False, f"not level: the flush of {self.name} failed after the healing: {error}")
        self.has_finished = True

    def _compute(self, seconds):
        until = self.history.now + seconds
        while self.history.now < until:
            yield actions.Wait(until)

    def _optimizer_step(self):
        history, delays = self.history, self._world.delays
        history.on_batch(1.0)
        self.model, self.drift = replace(self.model, noise=self.drift or self.model.noise), ""
        if delays is None:
            self._unsent = self._batch_size
            yield from history.synchronous_step()
        else:
            self._unsent += self._batch_size
            self.model = replace(self.model, noise=f"{self.name}{history.progress.steps}")
            history.on_step()
            yield from history.local_step(*delays)

    def _take(self, link, item):
        others = self.history.others
        match item:
            case AskState(download, after) if link not in self.closed:
                answer = StateSent(download, *self._serve(after))
                seconds = self._world.download_time() * (1 if after is None else 0.2)
                self._clock.after(seconds, lambda: link.send(self, answer, bulk=True))
            case StateSent(download, end) if download == self._download and link not in self.closed:
                self._judge.note(self.name, item)
                self._downloaded, self._donor = item, None
                self.history.catch_up.on_download_ended(end)
            case Wake() | AskState() | StateSent():
                pass
            case events.PeerUp(peer) if self._world.is_keeper(peer):
                self.links[peer] = link
            case events.PeerDown(peer) if self._world.is_keeper(peer):
                del self.links[peer]
                self.closed.add(link)
                self._clock.after(0.25, self._world.network.connect, *link.ends)
            case events.Received(peer) if self._world.is_keeper(peer):
                pass
            case _:
                super()._take(link, item)
        match item:
            case events.PeerUp(peer):
                others.on_up(peer, self._world.is_keeper(peer))
                self._gossip([peer] if self._status else [])
            case events.PeerDown(peer):
                others.on_down(peer, self._clock.now)
                if peer == self._donor:
                    self.history.catch_up.on_download_ended(DownloadFailure("the donor left"))
            case events.Received(peer, Notice(status)) if link not in self.closed:
                others.on_status(peer, status, self._clock.now)
        self._resume()

    def _serve(self, after):
        if self._world.download_fails():
            return [DownloadFailure("the donor failed")]
        progress, record = self.history.to_share(), self.history.committed
        if after is None and self._world.shares_old_snapshot():
            progress, model = self._world.rng.choice(self._past)
            return Fetched(progress.position, 1), progress, model
        known = [*self._log, self.history.progress.position, progress.position]
        if after is not None and after not in known:
            return [Fetched(None)]
        return Fetched(progress.position, 1), progress, self._model_after(record) if record else self.model

    def _resume(self):
        history, answer = self.history, None
        history.now = self._clock.now
        while self.is_alive:
            try:
                action = self._script.send(answer)
            except StopIteration:
                action = actions.Wait(math.inf)
            self._judge.on_progress(self.name, history.progress)
            if (status := history.status_to_post(history.now)) and self.is_alive:
                self._status = status
                self._gossip(self.links)
            if isinstance(action, actions.Wait):
                return self._wake(action.until)
            answer = self._perform(action)

    def _wake(self, time):
        self._judge.require(time > self._clock.now, f"{self.name} waits for a time that is already past")
        if time < math.inf and not self._clock.now < self._wake_at <= time:
            self._wake_at = time
            self._clock.at(time, self.step)

    def _gossip(self, peers):
        for peer in peers:
            self.links[peer].send(self, events.Received(self.name, Notice(self._status)))

    def _perform(self, action):
        if isinstance(action, actions.AskIfDue):
            return self._world.delays is None or self.history.progress.steps_since_round >= 2
        self._judge.note(self.name, action)
        match action:
            case actions.StartRound():
                self._start_round(action)
            case actions.ResizeRound(min_size):
                super()._take(None, events.Resize(min_size))
            case actions.EndSearch(donors):
                super()._take(None, events.Overtaken(donors))
            case actions.CancelRound():
                super()._take(None, events.Cancel())
            case actions.ApplyRound(record):
                self._apply(record)
            case actions.DropRound():
                self._unsent, self._sent = self._unsent + self._sent, 0.0
            case actions.StartDownload(donors, after):
                self._download += 1
                self._donor, self._is_replay = self._world.rng.choice(donors), after is not None
                self.links[self._donor].send(self, AskState(self._download, after))
            case actions.DropDownload():
                self._download += 1
                self._donor = None
            case actions.InstallDownload(keeps_work):
                keeps_drift = self._is_replay and self._world.delays is None
                self.model = (
                    replace(self._downloaded.model, noise=self.model.noise) if keeps_drift else self._downloaded.model
                )
                self._log = []
                self._unsent *= keeps_work
                self.history.on_installed(self._downloaded.progress)

    def _start_round(self, action):
        if self._world.delays is None and self.history.is_flushing:
            self._unsent = 0.0
        self._sent, self._unsent, self._sent_noise = self._unsent, 0.0, self.model.noise
        fingerprint = self.model.fingerprint if action.checks_weights else b""
        claim = msgspec.structs.replace(action.claim, samples=self._sent, fingerprint=fingerprint)
        self._snapshot = self.model
        if action.is_alone:
            return self.history.on_round_ended(RoundRecord({self.name: claim}, self._sent, self._world.new_id()))
        offer = Offer(self.mode, self._sent, claim=claim)
        sizes = action.min_size, action.target_size
        super()._take(None, events.Begin(offer, (), b"same", *sizes, action.straggler_wait, action.timeout))

    def _model_after(self, record):
        """A mean of gradients leaves drift as it is. A mean of weights keeps only the training since the snapshot."""
        name, noise = record.digest.hex(), self.model.noise
        if self._world.delays is not None and noise == self._sent_noise:
            noise = name if record.is_partial else ""
        if record.samples or (self._world.delays and self._judge.had_other_models(record.digest)):
            return Model(self.model.lineage if record.is_partial else name, noise)
        return self.model

    def _apply(self, record):
        is_logging = self.history.others.want_log(self._clock.now)
        self._log = [*self._log, self.history.progress.position][-self._world.log_rounds :] if is_logging else []
        self._past = [*self._past[-3:], (self.history.progress, self.model)]
        self.model = self._model_after(record)
        self._sent = 0.0
        self.history.on_applied(record)
        if self._world.delays is None and record.samples:
            self.history.on_step()

    def _carry_out(self, effect):
        match effect:
            case events.StartReduce(plan):
                self._judge.on_seated(self.name, plan, self._snapshot)
            case events.Committed(plan):
                claims = {seat.peer: seat.offer.claim for seat in plan.seats}
                samples = sum(claim.samples for claim in claims.values())
                self._end = RoundRecord(claims, samples, plan.round_id, plan.is_partial)
            case events.Failed(error):
                self._end = error
        super()._carry_out(effect)

    def _end_step(self):
        self._is_stepping, self._plan, self._deadline = False, None, math.inf
        self.history.on_round_ended(vars(self).pop("_end", None))


class SimulatedKeeper(SimulatedTrainer):
    """It gossips and serves as a trainer does, and copies the best state now and then."""

    def __init__(self, world, name, mode):
        super().__init__(world, name, mode)
        self.history.progress, self.has_finished = Progress(Position(0.0, 0, b"")), True

    def _train(self):
        history = self.history
        while True:
            yield from self._compute(self._world.think_time() * 3)
            for donor in history.others.ahead_of(history.progress.position)[:1]:
                _, *copy = self._world.named(donor)._serve(None)
                if copy and best_of([history.progress.position, copy[0].position]).is_trained:
                    best = best_of([history.progress.position, copy[0].position])
                    history.progress, self.model = copy if best == copy[0].position else (history.progress, self.model)
                    history.catch_up.is_loading = False
