import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import averaging
from averaging import DiLoCo, LocalSGD, SyncGradients
from averaging.roles.observer import Observer
from tests.averaging.cli.test_timeline import Board
from tests.averaging.strategies.trainee import Trainee, batch, finish
from tests.helpers import PATIENCE, all_same, copies, copies_in, eventually, small_model, together

pytestmark = pytest.mark.simulated


def follow(public, model, **options):
    options = {"access_key": public.key, "initial_peers": public.swarm.initial_peers, **options}
    return averaging.follow(model, run=public.prefix, **options)


@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(3, max_delay=0), DiLoCo(3)], ids=lambda each: each.name)
def test_it_has_each_round_s_common_weights_and_ends_with_the_last(public, tmp_path, strategy):
    public.serve(keep_dir=tmp_path)
    common, seen, model = {}, {}, small_model(9).double()
    team = public.team(strategy, ["Ada", "Bob"])

    def train(trainee):
        for step in range(12):
            before = trainee.handle.last_round
            trainee.train([step]), time.sleep(2)
            if trainee.handle.last_round is not before:
                assert len(trainee.handle.last_round) == 2, "the follower has no seat"
                common[trainee.handle.steps] = copies(trainee.weights)
        trainee.handle.flush(), trainee.handle.shutdown()

    def evaluate():
        with follow(public, model) as follower:
            for step in follower:
                seen.setdefault(step, copies(model.parameters()))
                follower.record(score=step / 2, broken=float("nan"))

    with ThreadPoolExecutor() as pool, public.watcher() as watcher:
        evaluator = pool.submit(evaluate)
        together(train, team), evaluator.result(PATIENCE)
        curves = Board(watcher).story["measured"]
    assert len(seen) >= 4 and all(all_same([seen[step], common[step]]) for step in seen if step < 12)
    assert all_same([model.parameters(), team[0].weights])
    assert {name: [(each[3], each[1]) for each in curve["points"]] for name, curve in curves.items()} == {
        "score": [(step, step / 2) for step in sorted(seen)]
    }


def test_it_follows_a_rollback_and_a_volunteer_s_curves_bear_its_name(public, tmp_path):
    public.serve(keep_dir=tmp_path)
    key = public.invite("Ada")
    ada, model = public.join("Ada", SyncGradients(), access_key=key), small_model(9).double()
    ada.train([0]), eventually(lambda: copies_in(tmp_path))
    first = copies(ada.weights)
    ada.train(range(1, 5))
    with follow(public, torch.nn.DataParallel(model), access_key=key) as follower, public.watcher() as watcher:
        board = Board(watcher)
        assert next(follower) == 5
        follower.record(score=1)
        eventually(lambda: list(board.story["measured"]) == ["score (Ada)"])
        assert public.command("control", "--rollback", 3).exit_code == 0
        assert next(follower) == 1 and all_same([model.parameters(), first])
        assert board.story["measured"]["score (Ada)"]["points"] == []


def test_it_downloads_neither_the_optimizer_nor_what_it_has(public):
    def build(seed):
        torch.manual_seed(0)
        base = torch.nn.Linear(6, 100_000).requires_grad_(False)
        return torch.nn.Sequential(base, torch.nn.Linear(100_000, 3))

    ada = public.join("Ada", SyncGradients(), trainee=Trainee(model=build))
    ada.step(batch(0, 0))
    with follow(public, model := build(0).double()) as follower:
        assert next(follower) == 1 and all_same([model.parameters(), ada.weights])
        assert isinstance(observer := follower._observer, Observer)
        assert observer.roster.total_traffic()[1] < 1.1 * model[1].weight.nbytes


def test_mistakes_say_why(public):
    with follow(public, small_model(0), timeout=5) as follower:
        with pytest.raises(averaging.AveragingError, match="none yet"):
            follower.record(score=1)
        with pytest.raises(averaging.NoGroupError, match="No update"):
            next(follower)
    finish([public.join("Ada", SyncGradients())], [0])
    other = torch.nn.Sequential(torch.nn.Linear(6, 9))
    before = copies(other.parameters())
    with (
        follow(public, other) as follower,
        pytest.raises(averaging.SchemaMismatchError, match=r"0.bias is \(9,\) here"),
    ):
        next(follower)
    assert all_same([other.parameters(), before])
    with pytest.raises(averaging.AveragingError, match="another access key"):
        follow(public, other, access_key="a wrong passphrase")
