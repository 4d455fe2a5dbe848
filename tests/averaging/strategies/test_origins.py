"""Whose model goes on when peers of different pasts meet."""

import contextlib
import re
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from averaging import AveragingError, DiLoCo, LocalSGD, NoGroupError, OriginError, SyncGradients, attach
from averaging.protocol.run.positions import Position, best_of
from tests.averaging.strategies.trainee import Trainee, adam, assert_one_model, decaying, finish, momentum_sgd, team
from tests.conftest import Run
from tests.helpers import all_same, copies, small_model, wait_for_links

pytestmark = pytest.mark.simulated

SYNC = SyncGradients()
small = st.integers(0, 3)
positions = st.builds(
    Position,
    small.map(float),
    small,
    st.binary(min_size=1, max_size=1),
    st.sampled_from([b"", b"ab", b"cd"]),
    small,
    st.booleans(),
    st.booleans(),
)


@given(st.lists(positions, min_size=1, max_size=6), st.randoms())
def test_everyone_picks_the_same_best_and_it_leads_its_own_origin(found, rng):
    best = best_of(found)
    assert best_of(rng.sample(found, len(found))) == best
    assert all(each.rank <= best.rank for each in found if each.lineage == best.lineage)


@pytest.mark.parametrize(
    ("details", "options"),
    [
        ({}, {}),
        ({"optimizer": momentum_sgd, "scheduler": decaying}, {}),
        ({"optimizer": momentum_sgd}, {"trained_steps": 30}),
    ],
    ids=["adam", "scheduler", "trained_steps"],
)
def test_restored_weights_far_ahead_of_a_fresh_run_neither_replace_it_nor_give_way(run, details, options):
    restored, fresh = Trainee(1, seed=1, **details), Trainee(**details).attach(run, SYNC)
    restored.train(range(30), size=1)
    fresh.train(range(5), size=100)
    before = copies(restored.weights + fresh.weights)
    with pytest.raises(OriginError, match=r"checkpoint of step 30, and the run, which is at step 5, has another"):
        restored.attach(run, SYNC, **options)
    fresh.handle.flush()
    assert all_same([before, restored.weights + fresh.weights]) and fresh.handle.steps == 5


@pytest.mark.parametrize("options", [{}, {"trained_steps": 4}], ids=str)
@pytest.mark.parametrize("optimizer", [adam, momentum_sgd])
def test_a_restored_optimizer_marks_a_restart_which_catches_up(run, optimizer, options):
    restarted, live = Trainee(1, seed=1, optimizer=optimizer), Trainee(optimizer=optimizer).attach(run, SYNC)
    restarted.train(range(4)), live.train(range(5))
    assert_one_model([live, restarted.attach(run, SYNC, **options)])
    assert restarted.handle.steps == 5


@pytest.mark.parametrize("steps", [1, 1000])
def test_declared_weights_never_give_way_and_never_undo_a_round(run, steps):
    declared, fresh = Trainee(seed=1), Trainee().attach(run, SYNC)
    fresh.train(range(3))
    before = copies(declared.weights + fresh.weights)
    with pytest.raises(OriginError, match="did not start from them"):
        declared.attach(run, SYNC, trained_steps=steps)
    assert all_same([before, declared.weights + fresh.weights])


def test_a_run_from_declared_weights_beats_a_longer_one_from_scratch_whose_state_is_saved(run, shared_swarm, caplog):
    fresh = Trainee().attach(run, SYNC)
    shared_swarm.partition(0)
    declared = Trainee(seed=1).attach(run, SYNC, trained_steps=1)
    fresh.train(range(20)), declared.train(range(2))
    winner, loser = copies(declared.weights), copies(fresh.weights)
    shared_swarm.heal()
    wait_for_links([fresh.handle, declared.handle])
    finish([fresh, declared], [])
    assert all_same([winner, fresh.weights, declared.weights])
    path = re.search(r"Its state is saved in (\S+)\.$", caplog.text, re.MULTILINE)[1]
    with Run(shared_swarm.nodes) as other:
        assert all_same([loser, Trainee(seed=2).attach(other, SYNC, resume=path).weights])


def test_a_peer_that_joins_the_run_that_began_with_its_own_checkpoint_is_not_warned(run, caplog):
    first = Trainee().attach(run, SYNC, trained_steps=100)
    first.train(range(2))
    late = Trainee().attach(run, SYNC, trained_steps=100)
    assert_one_model([first, late])
    assert late.handle.steps == 102 and "replaced" not in caplog.text


@pytest.mark.parametrize("seed", range(1, 5))
def test_weights_loaded_after_attach_beat_untouched_ones_whatever_their_hashes(run, seed):
    trainees, chosen = team(run, DiLoCo(2), 2), small_model(seed).double()
    trainees[1].model.load_state_dict(chosen.state_dict())
    finish(trainees, [])
    assert all_same([chosen.parameters(), *(each.weights for each in trainees)])


def saved_by(node, name, steps, path):
    trainee = Trainee(seed=3)
    with attach(trainee.optimizer, run=name, strategy=SYNC, model=trainee.model, node=node) as trainee.handle:
        trainee.train(range(steps), size=1)
        torch.save(trainee.handle.state_dict(), path)
    return trainee


@pytest.mark.parametrize("way", ["resume", "load_state_dict"])
def test_a_saved_state_starts_a_run_and_is_refused_by_one_of_another_origin(run, shared_swarm, tmp_path, way):
    def resume():
        if way == "resume":
            return Trainee(1).attach(run, SYNC, resume=path)
        (trainee := Trainee(1).attach(run, SYNC)).handle.load_state_dict(torch.load(path, weights_only=True))
        return trainee

    saved = saved_by(shared_swarm.nodes[4], run.prefix, 9, path := tmp_path / "peer.pt")
    finish(trainees := [Trainee().attach(run, SYNC), resume()], [])
    assert_one_model([*trainees, saved])
    assert trainees[0].handle.steps == 9
    [each.handle.shutdown() for each in trainees]

    Trainee().attach(run, SYNC).train(range(3), size=100)
    with pytest.raises((OriginError, ValueError), match="has another origin"):
        resume()


def test_another_run_s_state_may_start_an_empty_run_and_never_displaces_a_trained_one(run, shared_swarm, tmp_path):
    other = saved_by(shared_swarm.nodes[4], "another", 50, path := tmp_path / "peer.pt")
    live = Trainee().attach(run, SYNC, min_matchmaking_time=0.1)
    live.train(range(2))
    before = copies(live.weights)
    with pytest.raises(AveragingError, match=r"another run's name.*trained for 2 steps"):
        Trainee().attach(run, SYNC, resume=path)
    with Trainee().attach(run, SYNC).handle as mistaken, pytest.raises(ValueError, match="another run's name"):
        mistaken.load_state_dict(torch.load(path, weights_only=True))
    live.handle.flush()
    assert all_same([before, live.weights])
    live.handle.shutdown()

    blank, heir = Trainee().attach(run, SYNC), Trainee().attach(run, SYNC, resume=str(path))
    finish([blank, heir], [])
    assert_one_model([blank, heir, other])


def test_a_fresh_peer_that_was_cut_off_gives_way_to_a_run_with_more_steps(run, shared_swarm, caplog):
    young = Trainee().attach(run, LocalSGD(1))
    young.train(range(6), size=1)
    shared_swarm.partition(0)
    loner = Trainee(seed=1).attach(run, LocalSGD(1))
    loner.train(range(3), size=100)
    before = copies(young.weights)
    shared_swarm.heal()
    wait_for_links([young.handle, loner.handle])
    finish([young, loner], [])
    assert all_same([before, young.weights, loner.weights]) and "Its state is saved in" in caplog.text


def test_attach_finds_a_lone_peer_that_dials_at_the_same_moment(shared_swarm):
    for number in range(25):
        with contextlib.ExitStack() as stack:
            for seed, node in enumerate(shared_swarm.nodes[number % 2 :][:2]):
                trainee = Trainee(seed=seed)
                trainee.handle = stack.enter_context(
                    attach(trainee.optimizer, run=f"lone {number}", strategy=SYNC, node=node)
                )
                trainee.train(range(1 - seed))
            assert trainee.handle.steps == 1


def test_a_volunteer_waits_for_the_run_and_never_starts_it(run, shared_swarm):
    with pytest.raises(NoGroupError, match="start_run=False"):
        Trainee().attach(run, SYNC, start_run=False, timeout=0.2)
    volunteers, organiser = [Trainee(seed=seed) for seed in (1, 2)], Trainee(seed=3)
    before = copies(organiser.weights)
    threads = [
        threading.Thread(target=each.attach, args=[run, SYNC], kwargs={"start_run": False, "node": node}, daemon=True)
        for each, node in zip(volunteers, shared_swarm.nodes[3:], strict=True)
    ]
    for thread in threads:
        thread.start()
    threads[0].join(0.5)
    assert all(thread.is_alive() for thread in threads)
    organiser.attach(run, SYNC)
    for thread in threads:
        thread.join(60)
    assert all_same([before, *(each.weights for each in [organiser, *volunteers])])


def test_what_cannot_be_resumed_is_named_and_changes_nothing(run, tmp_path):
    trainee = Trainee()
    before = copies(trainee.weights)
    torch.save(trainee.model.state_dict(), tmp_path / "plain.pt")
    (tmp_path / "empty.pt").touch()
    for name, error, words in [
        ("missing.pt", FileNotFoundError, "missing.pt"),
        ("plain.pt", ValueError, "trained_steps="),
        ("empty.pt", ValueError, "empty.pt"),
        (".", ValueError, "no whole copy"),
    ]:
        with pytest.raises(error, match=words):
            trainee.attach(run, SYNC, resume=tmp_path / name)
    assert all_same([before, trainee.weights])
