"""One training run: peers join, train and flush through a storm of faults, and must end level once it is over."""

from averaging.protocol.history import Rules
from tests.simulation.trainer import SimulatedTrainer
from tests.simulation.world import CLIENT, FAULTS, NODE, PROGRESS_SECONDS, World

RUN_FAULTS = [*FAULTS, "join", "drift"]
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
            checks_drift=self.delays is None,
        )
        self._download_seconds, self._download_failures = rng.choice([0.01, 0.5, 8]), rng.choice([0, 0, 0.5])

    def think_time(self):
        if self.is_stormy:
            return self.rng.choice([0.01, 0.1, 0.6])
        return max(0, self.faults_end - self.clock.now) / 3 + self.rng.uniform(1, 1.1)

    def download_time(self):
        return self.rng.uniform(0, self._download_seconds)

    def download_fails(self):
        return self.is_stormy and self.rng.random() < self._download_failures

    def new_id(self):
        return self.rng.randbytes(16)

    def inject(self, kind, victim, seconds):
        if kind not in ("join", "drift"):
            return super().inject(kind, victim, seconds)
        self.faults[kind] += 1
        self.judge.note(victim.name, f"FAULT: {kind}")
        if kind == "join":
            self.add()
        else:
            victim.drift = self.new_id().hex()[:4]

    def _calm(self):
        self._end_storm()
        self.rules.timeout = None
        self.clock.run(max(self.clock.now, self.faults_end) + 1)
        for _ in range(3):  # a newcomer gives up if its download fails
            self._fill_up()
            self.clock.run(self.clock.now + 10, self._is_connected)
        self.judge.note("-", "everyone flushes")
        self.is_ending = True

        def waiting():
            return [peer.name for peer in self.live if not peer.has_finished]

        self.clock.run(self.clock.now + 2 * PROGRESS_SECONDS, lambda: not waiting())
        self.judge.require(not waiting(), f"not level: the flush of {' '.join(waiting())} never ended")
        ends = {(peer.model.fingerprint, peer.history.progress.position.samples) for peer in self.live}
        self.judge.require(len(ends) == 1, f"not level: the peers ended on {ends}")

    def _is_connected(self):
        """Every peer has heard from all that it can reach, over links that will last."""
        return all(
            other.name in peer.history.others.latest and not peer.links[other.name].is_cut
            for peer in self.live
            for other in self.live
            if other is not peer and NODE in (peer.mode, other.mode)
        )
