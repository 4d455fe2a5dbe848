"""One training run: peers join, train and flush through a storm of faults, and must end level once it is over."""

from averaging.protocol.run.positions import best_of
from averaging.protocol.run.progress import Rules
from tests.simulation.judge import went_back
from tests.simulation.trainer import SimulatedKeeper, SimulatedTrainer
from tests.simulation.world import CLIENT, FAULTS, NODE, PROGRESS_SECONDS, World

RUN_FAULTS = [*FAULTS, "join", "drift", "exodus"]
DELAYS = [None, None, (0, 0), (0, float("inf")), (1, 1)]  # synchronous, blocking, in the background, streaming


class Run(World):
    peer_class, fault_kinds, outsider_modes, sizes = SimulatedTrainer, RUN_FAULTS, [CLIENT], [2, 2, 3, 3, 3, 4]

    def __init__(self, seed):
        super().__init__(seed)
        rng = self.rng
        self.is_ending, self.delays = False, rng.choice(DELAYS)
        in_groups = self.delays == DELAYS[3] and rng.random() < 0.5
        self.rules = Rules(
            min_peers=rng.choice([1, 1, 2]),
            target_group_size=2 if in_groups else None,
            timeout=rng.choice([None, None, 1, 12]),
            needs_one_group=not in_groups,
            is_synchronous=self.delays is None,
        )
        self._download_seconds, self._download_failures = rng.choice([0.01, 0.5, 8]), rng.choice([0, 0, 0.5])
        self.log_rounds = rng.choice([2, 100])
        if rng.random() < 0.3:
            self.add(kind=SimulatedKeeper)

    @property
    def trainers(self):
        return [peer for peer in self.live if not self.is_keeper(peer.name)]

    def named(self, name):
        return next(peer for peer in self.peers if peer.name == name)

    def is_keeper(self, name):
        return name == "A" and isinstance(self.peers[0], SimulatedKeeper)

    def prior_steps(self):
        """Some peers come from a plain checkpoint."""
        return self.rng.choice([0] * 8 + [2, 400])

    def think_time(self):
        if self.is_stormy:
            return self.rng.choice([0.01, 0.1, 0.6])
        return max(0, self.faults_end - self.clock.now) / 3 + self.rng.uniform(1, 1.1)

    def download_time(self):
        return self.rng.uniform(0, self._download_seconds)

    def download_fails(self):
        return self.is_stormy and self.rng.random() < self._download_failures

    def shares_old_snapshot(self):
        """A donor gives further joiners the copy that it made for an earlier one."""
        return self.is_stormy and self.rng.random() < 0.1

    def new_id(self):
        return self.rng.randbytes(16)

    def inject(self, kind, victim, seconds):
        if kind not in ("join", "drift", "exodus"):
            return super().inject(kind, victim, seconds)
        self.faults[kind] += 1
        self.judge.note(victim.name, f"FAULT: {kind}")
        if kind == "join":
            self.add()
        elif kind == "exodus":
            for peer in self.trainers:
                self.kill(peer)
            self.clock.after(seconds, self.add)
            self.faults_end = max(self.faults_end, self.clock.now + seconds)
        else:
            victim.drift = self.new_id().hex()[:4]

    def _calm(self):
        self._end_storm()
        self.rules.timeout = None
        self.clock.run(max(self.clock.now, self.faults_end) + 1)
        for _ in range(10):  # a newcomer gives up if its download fails
            while len(self.trainers) < 2 or not any(peer.mode is NODE for peer in self.trainers):
                self.add()
            before = self.trainers
            if self.clock.run(self.clock.now + 40, self._is_connected) and self.trainers == before:
                break
        kept = [peer.history.progress.position for peer in self.live]
        self.judge.note("-", "everyone flushes")
        self.is_ending = True

        def waiting():
            return [peer.name for peer in self.live if not peer.has_finished]

        self.clock.run(self.clock.now + 2 * PROGRESS_SECONDS, lambda: not waiting())
        self.judge.require(not waiting(), f"not level: the flush of {' '.join(waiting())} never ended")
        ends = {(peer.model.fingerprint, peer.history.progress.position.samples) for peer in self.trainers}
        self.judge.require(len(ends) == 1, f"not level: the peers ended on {ends}")
        final, best = self.trainers[0].history.progress.position, best_of(kept)
        # An origin that has forked has no one count of steps, and peers that see only one fork judge by that one.
        has_fork_ahead = any(each.origin == final.origin != best.origin and each.steps >= best.steps for each in kept)
        self.judge.require(
            has_fork_ahead or not went_back(best, final), f"went back: the run ended at {final}, and had reached {best}"
        )

    def _is_connected(self):
        """Every peer has heard from all that it can reach, over links that will last."""
        return all(
            other.name in peer.links
            and not peer.links[other.name].is_cut
            and (other.name in peer.history.others.latest or peer.history.others.keepers.get(other.name))
            and (self.is_keeper(peer.name) or peer.has_entered)
            for peer in self.live
            for other in self.live
            if other is not peer and NODE in (peer.mode, other.mode)
        )
