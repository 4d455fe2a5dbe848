import collections
import itertools

import pytest

from averaging.protocol.run import news
from averaging.protocol.run.contact import Contact
from averaging.protocol.run.positions import Position, Status
from averaging.protocol.run.progress import Rules
from tests.simulation.run import RUN_FAULTS, Run
from tests.simulation.shortcuts import SHORTCUTS, first_violation
from tests.simulation.world import AUX, CLIENT, FAULTS, NODE, World


def test_random_faults_never_break_agreement_and_progress_returns():
    worlds = (World(seed).run() for seed in range(1000))
    faults, kinds, mixed = set(), collections.Counter(), 0
    for world in worlds:
        faults.update(world.faults), kinds.update(world.judge.kinds)
        mixed += len({verdict is None for _, verdict in world.judge.verdicts.values()}) == 2
    assert faults == set(FAULTS) and mixed > 100 and len(kinds) == 3 and min(kinds.values()) > 20


@pytest.mark.timeout(600)
def test_runs_never_seat_peers_that_differ_never_go_back_and_end_level():
    runs = [Run(seed).run() for seed in range(30)]
    assert len(set().union(*(run.faults for run in runs))) >= len(RUN_FAULTS) - 1
    assert all(len(run.ledger.rounds) > 2 for run in runs) and sum(run.installs for run in runs) > 40


def test_peers_with_the_keeper_s_copy_wait_for_a_silent_member_that_may_be_ahead():
    contact, kept = Contact("me", Rules()), Position(8.0, 2, b"kept", b"origin")
    for peer, position in [("joiner", kept), ("ahead", Position(12.0, 3, b"later", b"origin"))]:
        contact.on_news(news.Linked(peer, False, True, False, True))
        contact.on_news(news.StatusHeard(peer, Status(position)))
    contact.on_news(news.Unlinked("ahead"))
    assert "no link to 1 of the last round's 1 voter(s), such as ahead" in contact.problem(contact.founders(kept))
    contact.on_news(news.Gone("ahead"))
    assert not contact.problem(contact.founders(kept))


@pytest.mark.parametrize("kind", [World, Run])
def test_a_seed_fixes_the_whole_schedule(kind):
    assert kind(7).run().transcript() == kind(7).run().transcript() != kind(8).run().transcript()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("rule", SHORTCUTS)
def test_each_shortcut_is_caught_with_its_seed_and_a_transcript(rule):
    violation = first_violation(rule, range(10_000 if SHORTCUTS[rule][1] is World else 100))
    assert violation and violation.reason.startswith(SHORTCUTS[rule][-1])
    assert f"--seed {violation.seed}" in str(violation) and "FAULT" in str(violation)


class Scripted(World):
    """One fault, just before the nth message that the first peer sends."""

    def __init__(self, seed, modes, target_size, kind=None, nth=None):
        super().__init__(seed)
        self.target_size, self.struck_at = target_size, None
        self._kind, self._nth, self._sent = kind, nth, itertools.count()
        for mode in modes:
            self.add(mode)

    def think_time(self):
        return 0.05

    def before_send(self, sender, send):
        if sender is self.peers[0] and next(self._sent) == self._nth:
            self.struck_at = self.clock.now
            self.inject(self._kind, sender, 1000)


@pytest.mark.parametrize(("kind", "seconds"), [("crash", 3), ("freeze", 15)])
@pytest.mark.parametrize("modes", [[NODE] * 3, [NODE] * 4, [CLIENT, NODE, NODE], [NODE, NODE, AUX, CLIENT]], ids=len)
def test_survivors_go_on_together_soon_and_at_full_speed(kind, seconds, modes):
    for seed, nth in itertools.product(range(4), range(len(modes), 36)):
        world = Scripted(seed, modes, len(modes), kind, nth)
        survivors = world.peers[1:]
        assert world.clock.run(10, lambda world=world: world.struck_at is not None)
        world.clock.run(world.struck_at + seconds, lambda s=survivors: _all_done(s))
        assert _all_done(survivors), world.judge.transcript()
        world.clock.run(
            world.clock.now + 10 * (kind == "freeze"), lambda s=survivors: all("A" not in p.links for p in s)
        )
        before = len(survivors[0].commits)
        world.clock.run(world.clock.now + 0.7)
        assert len(survivors[0].commits) >= before + 4, world.judge.transcript()
        assert len({tuple(plan.round_id for _, plan in peer.commits[:before]) for peer in survivors}) == 1


def _all_done(survivors):
    return all(any(len(plan.seats) == len(survivors) for _, plan in peer.commits) for peer in survivors)


@pytest.mark.parametrize("size", [3, 4])
def test_with_one_broken_link_both_of_its_ends_still_get_rounds(size):
    for seed in range(10):
        world = Scripted(seed, [NODE] * size, size)
        world.clock.run(0.3)
        world.network.block(*world.peers[:2], 1000, silently=seed % 2)
        world.clock.run(10)
        before = [len(peer.commits) for peer in world.peers]
        world.clock.run(40)
        assert all(len(peer.commits) >= count + 3 for peer, count in zip(world.peers, before, strict=True))
