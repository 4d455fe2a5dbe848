import logging
import time

import pytest
import torch
from msgspec.structs import replace

from averaging import AveragingError, DiLoCo, LocalSGD, SparseLoCo, SyncGradients
from averaging.protocol.round import audit
from averaging.protocol.run.news import StateInstalled
from averaging.rounds.audit.auditor import Auditor
from averaging.testing.liars import corrupt
from tests.averaging.strategies.trainee import Trainee, assert_one_model, batch, finish
from tests.helpers import (
    all_same,
    copies,
    copies_in,
    eventually,
    history_of,
    random,
    roster_of,
    together,
    wait_for_company,
    wait_for_links,
)

pytestmark = pytest.mark.simulated

NAMES = ["Ada", "Bob", "Cy", "Eve"]


def wide_model(seed):
    """Large enough for every peer to reduce a shard."""
    model = torch.nn.Sequential(torch.nn.Linear(6, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 3))
    for index, parameter in enumerate(model.parameters()):
        parameter.data = random(*parameter.shape, seed=100 * seed + index) / 30
    return model


WIDE = {"model": wide_model}


@pytest.fixture
def public(among_servers):
    """Only a member that accepts connections reduces, and can lie about a mean."""
    return among_servers


def train_beside(liars, honest, steps):
    """The liars train until they are left out, and are then shut down."""

    def work(trainee):
        try:
            trainee.train(steps)
        except Exception:
            assert trainee in liars
        if trainee in honest:
            for liar in liars:
                liar.handle._trainer.session.close()

    together(work, [*liars, *honest])


def assert_named(caplog, liars):
    named = {each.args[0] for each in caplog.records if "left out for good" in each.msg}
    assert named == {str(each.handle.peer_id) for each in liars}


@pytest.mark.parametrize("options", [{}, {"compression": "int2"}, {"aggregator": "clip"}], ids=str)
def test_a_false_mean_is_never_applied_and_its_reducer_is_named_and_left_out(public, caplog, options):
    *honest, liar = public.team(SyncGradients(), NAMES, WIDE, min_peers=3, min_matchmaking_time=10, **options)
    public.swarm.corrupt(liar.handle.node)
    train_beside([liar], honest, range(2))
    assert_named(caplog, [liar])
    assert all(set(each.handle.last_round) == {one.handle.peer_id for one in honest} for each in honest)
    reference = Trainee(**WIDE)
    for step in range(2):
        reference.step(torch.cat([batch(each.rank, step) for each in honest]))
    assert_one_model(honest, None if options else reference)


def test_a_liar_stays_out_under_a_new_peer_id_after_everyone_has_restarted(public, tmp_path, monkeypatch):
    options = {"min_matchmaking_time": 10, "min_peers": 2}
    keys = [public.invite(name) for name in NAMES[:3]]
    team = [public.join("", SyncGradients(), 0, Trainee(**WIDE), access_key=key, **options) for key in keys]
    wait_for_company([each.handle for each in team])
    public.swarm.corrupt(team[2].handle.node)
    train_beside(team[2:], team[:2], [0])
    [each.handle.shutdown() for each in team], public.serve(assists=False)
    assert public.join("", SyncGradients(), 0, Trainee(**WIDE), access_key=keys[0]).handle.steps == 0
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "the liar's machine"))
    with pytest.raises(AveragingError, match="has sent a false mean"):
        public.join("", SyncGradients(), 0, Trainee(**WIDE), access_key=keys[2])


@pytest.mark.parametrize(("factor", "spot_checks"), [(1.001, 1 << 60), (1 + 1e-9, 1)], ids=["sketch", "spot check"])
def test_a_small_lie_is_caught(public, caplog, monkeypatch, factor, spot_checks):
    *honest, liar = public.team(SyncGradients(), NAMES, WIDE, min_peers=3, min_matchmaking_time=10)
    corrupt(liar.handle.node.host, lambda mean: mean.mul_(factor))
    monkeypatch.setattr(audit, "SPOT_CHECKS", spot_checks)
    train_beside([liar], honest, [0])
    assert_named(caplog, [liar])


def test_an_assistant_checks_the_one_trainer_that_reduces_beside_it(public, caplog):
    with public.serve():
        nodes = [public.swarm.add_node(client_mode=rank < 2) for rank in range(3)]
        options = {"min_peers": 2, "min_matchmaking_time": 10}
        *honest, liar = [
            public.join(NAMES[rank], SyncGradients(), 0, Trainee(rank, **WIDE), node=node, **options)
            for rank, node in enumerate(nodes)
        ]
        wait_for_links([each.handle for each in honest], 2)
        together(lambda each: each.train(range(2)), [*honest, liar])
        public.swarm.corrupt(liar.handle.node)
        train_beside([liar], honest, [2])
    assert_named(caplog, [liar])
    assert_one_model(honest)


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        (SyncGradients(), {}),
        (SyncGradients(), {"compression": "int8", "aggregator": "clip"}),
        (LocalSGD(1, max_delay=0), {"compression": "int4"}),
        (DiLoCo(1), {"compression": "bf16"}),
        (SparseLoCo(1), {}),
    ],
    ids=["plain", "clip", "local", "diloco", "sparse"],
)
def test_honest_peers_pass_every_sketch_and_every_second_reduction(public, caplog, monkeypatch, strategy, options):
    team = public.team(strategy, NAMES[:3], WIDE, **options)
    compare, compared = Auditor._compare, []
    monkeypatch.setattr(Auditor, "_compare", lambda *arguments: compared.append(compare(*arguments)))
    monkeypatch.setattr(audit, "SPOT_CHECKS", 1 << 60)
    together(lambda each: each.train(range(4)), team)
    assert bool(compared) == ("aggregator" in options)
    monkeypatch.setattr(audit, "SPOT_CHECKS", 1)
    finish(team, range(4, 8))
    assert_one_model(team)
    assert compared and not [each for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize("strategy", [SyncGradients(), DiLoCo(1)], ids=lambda each: each.name)
def test_a_false_state_at_the_true_position_is_refused(public, caplog, strategy):
    *honest, liar = team = public.team(strategy, NAMES[1:])
    together(lambda each: each.train(range(3)), team)
    trainer = liar.handle._trainer
    state = trainer.strategy.state_dict().get("anchors") or liar.optimizer.state[liar.weights[0]]
    list(state.values())[-1].add_(1)
    trainer.session.sharing.priority = 1.0
    joiner = public.join("Ada", strategy, 3)
    assert f"The state of {liar.handle.peer_id} is refused" in caplog.text
    torch.testing.assert_close(joiner.handle.state_dict()["tensors"], honest[0].handle.state_dict()["tensors"])
    torch.testing.assert_close(
        joiner.handle._trainer.strategy.state_dict(), honest[0].handle._trainer.strategy.state_dict()
    )


def test_a_member_that_claims_to_be_ahead_sets_no_model_of_a_peer_a_joiner_or_a_keeper(public, caplog, tmp_path):
    *honest, liar = team = public.team(SyncGradients(), NAMES, min_peers=3, min_matchmaking_time=10)
    together(lambda each: each.train(range(2)), team)
    liar.weights[0].data.fill_(7)
    trainer = liar.handle._trainer
    trainer.safepoints.touch()
    progress = trainer.historian.view.progress
    trainer.historian.post(
        StateInstalled(replace(progress, position=replace(progress.position, samples=1e9, id=bytes(16))))
    )
    eventually(lambda: all(history_of(each.handle).catch_up.donors() for each in honest))
    before = copies(honest[0].weights)
    honest.append(public.join("Di", SyncGradients(), 3, min_peers=4))
    assert all_same([before, honest[-1].weights])
    together(lambda each: each.train([2]), honest)
    assert_one_model(honest)
    assert honest[0].handle.steps == 3 and f"goes on without {liar.handle.peer_id}" in caplog.text
    with public.serve(assists=False, keep_dir=tmp_path, keep_every=0.2):
        assert {each.position.steps for each in eventually(lambda: copies_in(tmp_path))} == {3}


@pytest.mark.parametrize("strategy", [SyncGradients(), DiLoCo(2, delay=1), LocalSGD(2)], ids=lambda each: each.name)
def test_an_honest_donor_is_believed_while_the_run_goes_on(public, caplog, strategy):
    team = public.team(strategy, NAMES[:3], WIDE)
    public.swarm.shape(slow := public.swarm.add_node(), mbit=40)
    late, stop = Trainee(3, **WIDE), []

    def work(trainee):
        if trainee is late:
            public.join("Di", strategy, 0, late, node=slow)
        while not stop:
            trainee.train([trainee.handle.steps])
            late is trainee and len(late.handle.last_round or ()) == 4 and stop.append(True)
            trainee is late or time.sleep(0.15)
        trainee.handle.flush()

    together(work, [*team, late])
    assert_one_model([*team, late])
    assert "refused" not in caplog.text and "goes on without" not in caplog.text
    assert len(roster_of(late.handle).links) == 4  # with the server


def test_frozen_weights_that_the_loop_moves_through_data_do_not_look_false(public):
    def with_teacher(seed):
        model = wide_model(seed)
        model.teacher = torch.nn.Parameter(torch.zeros(4), requires_grad=False)
        return model

    team = public.team(SyncGradients(), NAMES[:3], {"model": with_teacher})
    for step in range(2):
        together(lambda each, step=step: (each.train([step]), each.model.teacher.data.add_(1)), team)
        joiner = public.join("Di", SyncGradients(), trainee=Trainee(model=with_teacher))
        assert joiner.model.teacher.tolist() == [step + 1] * 4
        joiner.handle.shutdown()
