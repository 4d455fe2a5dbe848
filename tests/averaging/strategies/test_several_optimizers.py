"""Muon for the matrices and AdamW for the rest, against one process that takes the pooled batches."""

import pytest
import torch

from averaging import DiLoCo, LocalSGD, SyncGradients, attach
from tests.averaging.strategies.trainee import Trainee, assert_one_model, batch, decaying, finish, through_a_file
from tests.helpers import all_same, eventually, history_of, small_model, together

pytestmark = pytest.mark.simulated

PAIR = {"min_peers": 2, "target_group_size": 2}


class Recipe(Trainee):
    """Odd ranks step their optimizers in the other order. Each is cleared and scheduled right after its step."""

    def __init__(self, rank=0, seed=0, matrices=torch.optim.Muon):
        self.rank, self.model, self.handle = rank, small_model(seed).double(), None
        self.optimizer = [matrices(self.weights[::2], 0.05), torch.optim.AdamW(self.weights[1::2], 0.02)]
        self.scheduler = [decaying(self.optimizer[0]), torch.optim.lr_scheduler.LinearLR(self.optimizer[1])]

    def step(self, inputs):
        self.loss(inputs).backward()
        if self.handle:
            self.handle.record(samples=len(inputs))
        for optimizer, scheduler in list(zip(self.optimizer, self.scheduler, strict=True))[:: (-1) ** self.rank]:
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()


def pooled(ranks, step):
    return torch.cat([batch(rank, step) for rank in ranks])


def test_one_round_a_step_in_either_order_and_a_joiner_gets_both_states(run):
    rounds = []
    first, reference = Recipe().attach(run, SyncGradients(), on_round=rounds.append), Recipe()
    first.train(range(3)), reference.train(range(3))
    second = Recipe(1, seed=7).attach(run, SyncGradients())
    eventually(lambda: history_of(first.handle).known.others.present)
    finish([first, second], range(3, 7))
    for step in range(3, 7):
        reference.step(pooled([0, 1], step))
    assert_one_model([first, second], reference)
    assert [len(each) for each in rounds] == [1] * 3 + [2] * 4 and second.handle.steps == 7
    assert [each.get_last_lr() for each in second.scheduler] == [each.get_last_lr() for each in reference.scheduler]


@pytest.mark.parametrize("strategy", [SyncGradients(10), LocalSGD(2), DiLoCo(2)], ids=repr)
def test_both_states_resume_together(run, strategy):
    whole = Recipe().attach(run, strategy)
    whole.train(range(4))
    saved = through_a_file(whole.handle.state_dict())
    whole.train(range(4, 9))
    whole.handle.shutdown()
    resumed = Recipe(seed=3).attach(run, strategy, resume=saved)
    resumed.train(range(4, 9))
    assert_one_model([whole, resumed])


def test_local_sgd_averages_the_statistics_of_the_optimizer_that_has_them(run):
    pair = [Recipe(rank).attach(run, LocalSGD(2, max_delay=0), **PAIR) for rank in range(2)]
    alone = [Recipe(rank) for rank in range(2)]
    together(lambda each: each.train(range(2)), pair + alone)
    moments = [[each.optimizer[1].state[each.weights[1]]["exp_avg_sq"]] for each in pair + alone]
    assert all_same(moments[:2]) and all_same(each.weights for each in pair)
    torch.testing.assert_close(moments[0][0], (moments[2][0] + moments[3][0]) / 2)


def test_a_group_that_is_added_to_the_first_optimizer_trains_on(run):
    def train(recipe):
        extra = torch.nn.Parameter(torch.ones(2, 2, dtype=torch.float64))
        recipe.train(range(3))
        recipe.optimizer[0].add_param_group({"params": [extra], "initial_lr": 0.05})
        for step in range(3, 6):
            extra.grad = torch.eye(2, dtype=torch.float64)
            recipe.train([step])
        return [*recipe.weights, extra]

    ours = Recipe().attach(run, DiLoCo(2, outer_lr=1, outer_momentum=0))
    torch.testing.assert_close(train(ours), train(Recipe()))
    ours.handle.load_state_dict(through_a_file(ours.handle.state_dict()))


@pytest.mark.parametrize("unscaled", [0, 1, 2])
def test_a_peer_whose_second_optimizer_overflows_takes_the_other_s_step(run, unscaled):
    pair = [Recipe(rank, matrices=torch.optim.SGD).attach(run, SyncGradients(), **PAIR) for rank in range(2)]
    reference = Recipe(matrices=torch.optim.SGD)

    def train(recipe):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0 + 60 * recipe.rank)
        for step in range(2):
            recipe.model.zero_grad()
            scaler.scale(recipe.loss(batch(recipe.rank, step))).backward()
            if (recipe.rank, step) == (1, 1):
                recipe.weights[1].grad[0] = torch.inf
            for optimizer in recipe.optimizer[:unscaled]:
                scaler.unscale_(optimizer)
            for optimizer in recipe.optimizer:
                scaler.step(optimizer)
            scaler.update()
            for scheduler in recipe.scheduler:
                scheduler.step()
        return scaler.get_scale()

    assert together(train, pair) == [4, 32]
    reference.step(pooled([0, 1], 0)), reference.step(batch(0, 1))
    assert_one_model(pair, reference)


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (lambda recipe: recipe.optimizer[0].step(), "Muon steps again, and AdamW has not"),
        (lambda recipe: recipe.weights[1].grad.clamp_(-1, 1), "gradients or rates of AdamW changed"),
        (lambda recipe: recipe.optimizer[1].param_groups[0].update(lr=1.0), "gradients or rates of AdamW changed"),
    ],
)
def test_a_loop_that_does_not_step_them_together_is_told(run, between, message):
    recipe = Recipe().attach(run, SyncGradients())
    recipe.loss(batch(0, 0)).backward()
    recipe.optimizer[0].step()
    with pytest.raises(RuntimeError, match=message):
        between(recipe)
        recipe.optimizer[1].step()


def test_the_user_s_hooks_run_once_a_step(run):
    recipe, calls = Recipe(), []
    for index, optimizer in enumerate(recipe.optimizer):
        optimizer.register_step_pre_hook(lambda *_, index=index: calls.append(index))
    recipe.attach(run, SyncGradients()).train(range(2))
    assert calls == [0, 1, 0, 1]


def test_lists_that_cannot_train_as_one_are_refused(run, shared_swarm):
    weights = list(small_model(0).parameters())
    one, other = torch.optim.SGD(weights, 0.1), torch.optim.Adam(weights[:1])
    for optimizers, message in [([one, other], "same parameter"), ([one, one], "listed twice"), ([], "a list of them")]:
        with pytest.raises((TypeError, ValueError), match=message):
            run.attach(optimizers, SyncGradients(), node=shared_swarm.nodes[0])


def test_two_attachments_in_one_process_stay_independent(run, shared_swarm):
    def train(rank):
        halves = [Trainee(rank, seed=seed) for seed in range(2)]
        for seed, each in enumerate(halves):
            options = {"run": f"{run.prefix} {seed}", "node": shared_swarm.nodes[rank], **PAIR}
            each.handle = attach(each.optimizer, strategy=SyncGradients(), **options)
            run.averagers.append(each.handle)
        for step in range(3):
            for each in halves:
                each.train([step])
        return halves

    for seed, trainees in enumerate(zip(*together(train, range(2)), strict=True)):
        reference = Trainee(seed=seed)
        for step in range(3):
            reference.step(pooled([0, 1], step))
        assert_one_model(trainees, reference)
