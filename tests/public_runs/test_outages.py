"""A run has one history: a server or a volunteer that is away costs nobody's work."""

import itertools
import re
import time

import pytest
import torch

from averaging import AveragingError, DiLoCo, LocalSGD, NoGroupError, SparseLoCo, SyncGradients, attach
from averaging.limits import MAX_STALE_ROUNDS
from averaging.roles.helper import Helper
from averaging.timeouts import LAST_RESORT_SECONDS
from averaging.training import display
from peers.admission.invitations import Organiser
from tests.averaging.strategies.trainee import Trainee, assert_one_model, finish, team
from tests.helpers import all_same, copies, copies_in, eventually, history_of, session_of, together, wait_for_links
from tests.public_runs.month import RUN, Month, Volunteer

pytestmark = pytest.mark.simulated

LOCAL = {
    "local": LocalSGD(4),
    "diloco": DiLoCo(4),
    "streaming": DiLoCo(8, fragments=2, delay=1),
    "sparse": SparseLoCo(4),
}


@pytest.fixture
def month(swarm, tmp_path):
    with Month(swarm, tmp_path) as run:
        yield run


def assert_all_work_is_credited(month):
    month.finish()
    assert_one_model(month.team)
    assert month.team[0].progress.credit == {each.name: 4 * each.taken for each in month.team}


@pytest.mark.parametrize("fault", ["kill", "freeze", "stop"])
@pytest.mark.parametrize("strategy", LOCAL)
def test_volunteers_train_on_without_the_server_and_its_first_round_has_all_their_work(month, caplog, strategy, fault):
    volunteers = month.volunteers(3, LOCAL[strategy])
    getattr(month.server, fault)()
    time.sleep(15)
    before = [(each.taken, len(each.rounds)) for each in volunteers]
    volunteers[2].pace = 0.3
    time.sleep(45)
    volunteers[2].pace = 0.5
    for each, (taken, rounds) in zip(volunteers, before, strict=True):
        assert each.taken > taken + 80 and len(each.rounds) == rounds
        assert display.line_for(session_of(each.handle).report(), 0, 0).startswith("cut off, alone because")
    assert caplog.text.count("It trains on, and keeps its work") == 3
    month.server.come_back()
    month.wait_for_all()
    first = volunteers[0].rounds[before[0][1]]
    assert len(first) == 3 and min(first.weights.values()) > 4 * 80
    slow, _, fast = volunteers
    time.sleep(1)  # the step that has applied the round ends, and then skips ahead
    assert abs(slow.handle.steps - fast.handle.steps) < 10 and fast.taken - slow.taken > 30
    assert_all_work_is_credited(month)


def test_under_sync_gradients_they_wait_for_the_server_however_long_it_takes(month, caplog):
    volunteers = month.volunteers(3, SyncGradients())
    month.server.kill()
    time.sleep(5)
    steps = [each.handle.steps for each in volunteers]
    time.sleep(1.2 * LAST_RESORT_SECONDS)
    assert [each.handle.steps for each in volunteers] == steps and "has gone. It waits." in caplog.text
    month.server.come_back()
    month.wait_for_all()
    month.finish()
    assert_one_model(volunteers)
    assert not volunteers[0].progress.position.breaks


@pytest.mark.parametrize("after", range(3))
def test_a_server_that_dies_as_it_confirms_a_round_counts_no_sample_twice(month, after):
    volunteers = month.volunteers(3)
    month.swarm.kill(month.server.node, at="commit", after=after).result(30)
    time.sleep(20)
    month.server.come_back()
    month.wait_for_all()
    assert_all_work_is_credited(month)
    assert not volunteers[0].progress.position.breaks


def test_a_fast_volunteer_who_was_offline_catches_up_and_erases_nothing(month, caplog):
    first, _, fast = month.volunteers(3)
    month.swarm.freeze(fast.node)
    fast.pace = 0.05
    time.sleep(60)
    fast.pace, before = 0.5, first.progress
    assert fast.taken > 3 * first.taken
    month.swarm.resume(fast.node)
    month.wait_for_all()
    assert first.progress.position.is_after(before.position) and "too old to count" in caplog.text
    month.finish()
    assert_one_model(month.team)
    assert first.progress.credit["v0"] == 4 * first.taken and first.progress.credit["v2"] < 4 * first.taken


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, 0.05)


@pytest.mark.parametrize("strategy", [DiLoCo(2, 1, 0), LocalSGD(2, max_delay=0)], ids=lambda each: each.name)
@pytest.mark.parametrize("missed", [1, MAX_STALE_ROUNDS, MAX_STALE_ROUNDS + 1])
def test_late_work_is_added_to_the_run_s_weights_unless_it_is_too_old(run, shared_swarm, strategy, missed):
    late, *others = trainees = team(run, strategy, 3, options={"min_peers": 1}, optimizer=plain_sgd)
    together(lambda each: each.train(range(2)), trainees)
    start = copies(late.weights)
    shared_swarm.partition(0)
    wait_for_links([late.handle], 0), time.sleep(5)
    late.train(range(2, 9))
    change = [now - before for now, before in zip(copies(late.weights), start, strict=True)]
    together(lambda each: each.train(range(2, 2 + 2 * missed)), others)
    common = copies(others[0].weights)
    shared_swarm.heal()
    wait_for_links([each.handle for each in trainees])
    eventually(lambda: history_of(late.handle).catch_up.donors())
    assert late.handle._trainer.catch_up(), "before the others' flush holds one more round"
    finish(trainees, [])
    is_kept = missed <= MAX_STALE_ROUNDS
    expected = [each + is_kept * own for each, own in zip(common, change, strict=True)]
    assert_one_model(trainees)
    torch.testing.assert_close(late.weights, expected, rtol=0, atol=1e-12)
    assert history_of(late.handle).known.progress.credit == {"anonymous": 4 * (6 + 4 * missed + 7 * is_kept)}


def test_the_outer_momentum_sees_one_period_of_a_long_outage(run, shared_swarm):
    def step(gradient):
        weight.grad = torch.full([1], gradient, dtype=torch.float64)
        optimizer.step()

    with Helper(shared_swarm.nodes[4], run.prefix):
        optimizer = torch.optim.SGD([weight := torch.zeros(1, dtype=torch.float64, requires_grad=True)], 1)
        handle = run.attach(optimizer, DiLoCo(2, 1, 0.5))
        step(0), step(0)
        shared_swarm.partition(0)
        wait_for_links([handle], 0), time.sleep(5)
        [step(1) for _ in range(19)]
        shared_swarm.heal(), wait_for_links([handle], 1)
        step(1)
        assert weight.item() == pytest.approx(-18 - 2 * 1.5)
        step(0), step(0)
        assert weight.item() == pytest.approx(-21 - 2 * 0.25)


def test_the_server_waits_for_the_only_holder_of_a_round_and_then_goes_on_for_good(swarm, tmp_path, caplog):
    with Month(swarm, tmp_path, keep_every=3600) as month:
        (asleep,) = month.volunteers(1, pace=2)
        eventually(lambda: len(asleep.rounds) > 5, 100)
        swarm.freeze(asleep.node)
        asleep.pace = 50
        time.sleep(10)
        month.team.append(heir := Volunteer(month, 1, DiLoCo(4), 2).start())
        time.sleep(0.9 * LAST_RESORT_SECONDS)
        assert not heir.rounds and "those who would hold it are out of reach" in str(month.status()["failures"])
        eventually(lambda: heir.rounds, LAST_RESORT_SECONDS)
        assert heir.progress.position.rounds < asleep.progress.position.rounds
        swarm.resume(asleep.node)
        asleep.pace = 2
        month.wait_for_all()
        month.finish()
        assert_one_model(month.team)
        assert asleep.progress.position.breaks and "Its state is saved in" in caplog.text


def test_a_volunteer_waits_for_the_organiser_s_side_and_says_so(month, caplog):
    early = Volunteer(month, 0, SyncGradients(), 0.5)
    month.swarm.freeze(early.node)
    month.team.append(early.start())
    time.sleep(60)
    assert early.handle is None and "has met neither the run's server nor" in caplog.text
    month.swarm.resume(early.node)
    month.wait_for_all()


def test_an_invitation_of_another_organiser_is_refused_with_the_cause(month):
    stranger = Organiser(Organiser.generate()).invite(RUN, "Eve", [month.server.address]).text
    with pytest.raises(
        AveragingError, match=r"does not admit this peer: it uses another access key.*another organiser"
    ):
        attach(Trainee().optimizer, run=RUN, strategy=DiLoCo(4), access_key=stranger)


def test_a_volunteer_s_own_checkpoint_takes_the_run_s_model(public):
    ada, restored = public.join("Ada", SyncGradients()), Trainee(1, seed=1)
    ada.train(range(3)), restored.train(range(200))
    before = copies(ada.weights)
    public.join("Bob", SyncGradients(), 0, restored)
    assert all_same([before, ada.weights, restored.weights]) and restored.handle.steps == 3


def test_a_server_on_another_port_is_found_through_the_dht_and_status_warns_of_an_old_copy(month):
    month.volunteers(2)
    eventually(month.kept_steps)
    month.server.stop(), month.server.start(port=4000)
    month.server.address = str(month.server.node.get_visible_maddrs()[0])
    month.wait_for_all()  # the network in memory has a DHT that outlives the server
    for each in month.team:
        month.swarm.freeze(each.node)
    assert not month.status()["newest_copy"]["is_old"]
    time.sleep(90)
    assert "The copy is growing old" in " ".join(month.command("status").stdout.split())


@pytest.mark.parametrize("strategy", [SyncGradients(), DiLoCo(2)], ids=lambda each: each.name)
def test_when_most_peers_are_killed_the_last_goes_on_at_once(run, swarm, strategy):
    nodes = [swarm.add_node() for _ in range(4)]
    trainees = [Trainee(rank).attach(run, strategy, node=node) for rank, node in enumerate(nodes)]
    together(lambda each: each.train(range(2)), trainees)
    [swarm.kill(node) for node in nodes[1:]]
    began = time.monotonic()
    trainees[0].train(range(2, 6))
    position = history_of(trainees[0].handle).known.progress.position
    assert time.monotonic() < began + 2 and position.steps == 6 and not position.breaks


def test_with_no_organiser_a_minority_goes_on_after_a_long_wait_and_gives_way_to_the_quorum(run, shared_swarm, caplog):
    loner, *others = trainees = team(run, SyncGradients(), 3, options={"min_peers": 1})
    together(lambda each: each.train(range(2)), trainees)
    shared_swarm.partition(0)
    began = time.monotonic()
    loner.train(range(2, 30))
    assert time.monotonic() > began + LAST_RESORT_SECONDS and "In 10 min it goes on without them" in caplog.text
    together(lambda each: each.train(range(2, 5)), others)
    winner = copies(others[0].weights)
    shared_swarm.heal(), wait_for_links([each.handle for each in trainees])
    finish(trainees, [])
    assert all_same([winner, *(each.weights for each in trainees)])
    assert re.search(r"saved in \S+step-30-", caplog.text)


def test_a_voter_that_is_idle_lends_its_vote_and_then_cannot_go_on_alone(run, shared_swarm):
    idle = Trainee().attach(run, SyncGradients(), timeout=30)
    idle.train(range(2))
    busy = Trainee(1).attach(run, SyncGradients())
    busy.train([2])
    shared_swarm.partition(1), wait_for_links([idle.handle], 0)
    with pytest.raises(NoGroupError, match="a later round may have been committed"):
        idle.train([2])
    assert (idle.handle.steps, busy.handle.steps) == (2, 3)


def soak(month, outage):
    volunteers = month.volunteers(4, pace=0.2)
    for fault in ("kill", "freeze"):
        getattr(month.server, fault)()
        time.sleep(outage)
        seen = len(volunteers[0].rounds)
        month.server.come_back()
        month.wait_for_all()
        assert len(volunteers[0].rounds[seen]) == 4
    for each in volunteers[:2]:
        month.swarm.freeze(each.node)
    time.sleep(outage)
    for each in volunteers[:2]:
        month.swarm.resume(each.node)
    month.wait_for_all()
    target = month.kept_steps()[1]
    assert f"back at step {target}," in month.command("control", "--rollback", target).stderr
    month.server.kill(), month.server.come_back()
    month.wait_for_all()
    month.finish()
    assert_one_model(volunteers)
    kept = max(copies_in(month.backups), key=lambda copy: copy.position.rank)
    assert all_same([kept.load()[1], volunteers[0].weights]) and kept.position.generation == 1
    for each in volunteers:
        for (before, earlier), (after, later) in itertools.pairwise(each.credits):
            assert after > before or (after == before and all(later[name] >= earlier[name] for name in earlier))


def test_a_soak_in_memory(month):
    soak(month, 25)


@pytest.mark.real
@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_a_soak_with_the_real_server(month):
    soak(month, 60)


def test_peers_that_have_met_need_a_majority_for_their_first_round_too(run, shared_swarm):
    loner, *others = team(run, DiLoCo(2), 3, options={"min_peers": 1})
    shared_swarm.partition(0), wait_for_links([loner.handle], 0)
    loner.train(range(20)), together(lambda each: each.train(range(2)), others)
    assert loner.handle.last_round is None and len(others[0].handle.last_round) == 2


def test_a_server_that_restarts_does_not_outvote_a_volunteer_who_has_counted_it_as_gone(month):
    dialable = Volunteer(month, 9, DiLoCo(4), 0.5)
    dialable.node = month.swarm.add_node(initial_peers=[month.server.address])
    month.team.append(dialable.start())
    _, *clients = month.volunteers(2)
    month.server.kill()
    time.sleep(0.4)
    month.swarm.freeze(dialable.node)
    month.server.come_back()
    time.sleep(2)
    rounds = [len(each.rounds) for each in month.team]
    time.sleep(60)
    assert len(dialable.rounds) > rounds[0] and [len(each.rounds) for each in clients] == rounds[1:]
    month.swarm.resume(dialable.node)
    month.wait_for_all()


def test_volunteers_of_a_server_that_does_not_assist_commit_nothing_until_it_does(month, caplog):
    month.server.stop(), month.server.options.update(assists=False), month.server.start()
    month.team += [Volunteer(month, rank, DiLoCo(4), 0.5).start() for rank in range(2)]
    time.sleep(60)
    assert all(each.taken > 40 and not each.rounds for each in month.team) and "needs --assist" in caplog.text
    month.server.stop(), month.server.options.update(assists=True), month.server.start()
    month.wait_for_all()
    month.finish()
    assert_one_model(month.team)


def test_a_state_that_cannot_be_set_aside_is_not_replaced(run, shared_swarm, caplog, monkeypatch, tmp_path):
    loner, *others = trainees = team(run, DiLoCo(2), 3, options={"min_peers": 1})
    together(lambda each: each.train(range(2)), trainees)
    shared_swarm.partition(0), wait_for_links([loner.handle], 0)
    loner.train(range(2, 4)), time.sleep(1.1 * LAST_RESORT_SECONDS), loner.train(range(4, 8))
    together(lambda each: each.train(range(2, 20)), others)
    own, blocked = copies(loner.weights), tmp_path / "state"
    blocked.touch(), monkeypatch.setenv("XDG_STATE_HOME", str(blocked))
    shared_swarm.heal(), eventually(lambda: history_of(loner.handle).catch_up.donors())
    assert not loner.handle._trainer.catch_up() and "cannot save them first in" in caplog.text
    assert all_same([own, loner.weights])
    blocked.unlink()
    finish(trainees, [])
    assert_one_model(trainees)
    assert len(list(blocked.glob("peermean/set-aside/*.pt"))) == 1
