import copy
import threading
import time

import pytest
import pytorch_optimizer
import torch
from torch import nn

from averaging import NoGroupError, SyncGradients
from tests.averaging.strategies.trainee import Trainee, assert_one_model, batch, decaying, momentum_sgd, team
from tests.helpers import all_same, copies, small_model, together

pytestmark = pytest.mark.simulated


def pooled(step, sizes):
    return torch.cat([batch(rank, step, size) for rank, size in enumerate(sizes)])


def test_every_step_equals_one_process_on_the_pooled_batch(run):
    sizes = [[3, 9, 1], [0, 5, 2], [0, 0, 0], [7, 7, 0]]
    trainees, reference = team(run, SyncGradients(), 3, scheduler=decaying), Trainee(scheduler=decaying)
    for step, counts in enumerate(sizes * 2):
        together(lambda each, step=step, counts=counts: each.train([step], counts[each.rank]), trainees)
        if sum(counts):
            loss = reference.step(pooled(step, counts))
            assert [each.handle.last_round.metrics["loss"] for each in trainees] == pytest.approx([loss] * 3)
        else:
            reference.scheduler.step()
        assert trainees[0].handle.last_round.weights == {each.handle.peer_id: counts[each.rank] for each in trainees}
        assert_one_model(trainees, reference)
    assert trainees[0].handle.steps == 6


def test_accumulation_and_clipping_apply_to_the_pooled_gradient(run):
    trainees = team(run, SyncGradients(max_grad_norm=0.05), 2, optimizer=momentum_sgd)
    reference, sizes = Trainee(optimizer=momentum_sgd), [6, 12]

    def train(each):
        for step in range(4):
            each.optimizer.zero_grad()
            for part in batch(each.rank, step, sizes[each.rank]).chunk(3):
                (each.loss(part) / 3).backward()
                each.handle.record(samples=len(part))
            each.optimizer.step()

    together(train, trainees)
    for step in range(4):
        reference.optimizer.zero_grad()
        reference.loss(pooled(step, sizes)).backward()
        assert nn.utils.clip_grad_norm_(reference.weights, 0.05) > 0.05
        reference.optimizer.step()
    assert_one_model(trainees, reference)


def test_a_private_branch_a_thawed_head_a_new_group_and_an_ema_copy(run):
    def build(seed):
        model = nn.ModuleDict(
            {name: small_model(seed + index) for index, name in enumerate(["head", "branch", "late"])}
        )
        model["head"][2].requires_grad_(False)
        return model

    def train(each, ranks):
        teacher = copy.deepcopy(each.model)
        for step in range(6):
            if step == 2:
                each.model["head"].requires_grad_(True)
            if step == 4:
                each.optimizer.add_param_group({"params": each.model["late"].parameters(), "lr": 0.1})
            each.model.zero_grad()
            for rank in ranks:
                used = ["head", "late", "branch"][: 2 + rank]
                (sum(each.model[name](batch(rank, step)) for name in used).square().mean() / len(ranks)).backward()
            each.optimizer.step()
            for slow, fast in zip(teacher.parameters(), each.weights, strict=True):
                slow.data.lerp_(fast.data, 0.1)
        return teacher.parameters()

    details = {"model": build, "optimizer": lambda parameters: torch.optim.AdamW(list(parameters)[:8], 0.02)}
    trainees, reference = team(run, SyncGradients(), 2, **details), Trainee(**details)
    teachers = together(lambda each: train(each, [each.rank]), trainees)
    train(reference, [0, 1])
    assert_one_model(trainees, reference)
    assert all_same(teachers)


@pytest.mark.parametrize("form", ["two calls", "closure"])
def test_sam_ascends_locally_and_averages_only_the_second_gradient(run, form):
    def sam(parameters):
        return pytorch_optimizer.SAM(parameters, torch.optim.SGD, rho=0.3, lr=0.1, momentum=0.9)

    def train(each):
        for step in range(3):

            def closure(step=step):
                each.optimizer.zero_grad()
                each.loss(batch(each.rank, step)).backward()

            with each.handle.no_sync():
                closure()
            if form == "closure":
                each.optimizer.step(closure)
            else:
                each.optimizer.first_step()
                closure()
                each.optimizer.second_step()

    trainees = team(run, SyncGradients(), 2, optimizer=sam)
    together(train, trainees)

    reference = Trainee(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9))
    for step in range(3):
        gradients = []
        for rank in range(2):
            probe = copy.deepcopy(reference)
            ascent = torch.autograd.grad(probe.loss(batch(rank, step)), probe.weights)
            for weight, direction in zip(probe.weights, ascent, strict=True):
                weight.data += 0.3 * direction / torch.cat([each.flatten() for each in ascent]).norm()
            gradients.append(torch.autograd.grad(probe.loss(batch(rank, step)), probe.weights))
        for weight, one, other in zip(reference.weights, *gradients, strict=True):
            weight.grad = (one + other) / 2
        reference.optimizer.step()
    assert_one_model(trainees)
    torch.testing.assert_close(trainees[0].weights, reference.weights, rtol=1e-5, atol=1e-6)
    assert trainees[0].handle.steps == 3


@pytest.mark.parametrize("forward_inside", [False, True])
def test_no_sync_keeps_a_step_local(run, forward_inside):
    (trainee, _), alone = team(run, SyncGradients(), 2), Trainee()
    loss = None if forward_inside else trainee.loss(batch(0, 0))
    with trainee.handle.no_sync():
        (loss or trainee.loss(batch(0, 0))).backward()
        trainee.optimizer.step()
    alone.train([0])
    assert all_same([trainee.weights, alone.weights]) and trainee.handle.last_round is None


def test_a_closure_runs_once_and_its_loss_is_returned(run):
    def train(each):
        losses = []

        def closure():
            each.optimizer.zero_grad()
            losses.append(each.loss(batch(each.rank, len(losses))))
            losses[-1].backward()
            return losses[-1]

        assert each.optimizer.step(closure) is losses[0] and each.optimizer.step(closure=closure) is losses[1]
        return len(losses)

    trainees, reference = team(run, SyncGradients(), 2), Trainee()
    assert together(train, trainees) == [2, 2]
    for step in range(2):
        reference.step(pooled(step, [4, 4]))
    assert_one_model(trainees, reference)


def test_a_subclass_that_calls_super_syncs_once(run):
    class Wrapping(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    torch.optim.SGD([torch.zeros(1)], 0.1)  # which hooks the base class too
    trainees = team(run, SyncGradients(), 2, optimizer=lambda parameters: Wrapping(parameters, 0.1))
    together(lambda each: each.train(range(2)), trainees)
    assert trainees[0].handle.state_dict()["metadata"]["position"][:2] == [16, 2]


@pytest.mark.parametrize("fused", [False, True])
def test_scales_may_differ_and_a_peer_that_overflows_takes_the_others_step(run, fused):
    def make(parameters):
        return torch.optim.Adam(parameters, 0.02, eps=1e-2, fused=fused)

    def train(each):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (4 + 8 * each.rank))
        for step in range(4):
            each.optimizer.zero_grad()
            overflows = step == 3 or (step, each.rank) == (1, 0)
            scaler.scale(each.loss(batch(each.rank, step)) * (torch.inf if overflows else 1)).backward()
            scaler.step(each.optimizer)
            scaler.update()
        return scaler.get_scale()

    trainees, reference = team(run, SyncGradients(), 2, optimizer=make), Trainee(optimizer=make)
    assert together(train, trainees) == [4, 2048]
    for inputs in (pooled(0, [4, 4]), batch(1, 1), pooled(2, [4, 4])):
        reference.step(inputs)
    assert_one_model(trainees, reference)


def test_batchnorm_statistics_are_averaged(run):
    trainees = team(run, SyncGradients(), 2, model=lambda seed: nn.Sequential(nn.BatchNorm1d(6), small_model(seed)))
    together(lambda each: each.train([0], 4 + 4 * each.rank), trainees)
    torch.testing.assert_close(trainees[0].model[0].running_mean, 0.1 * pooled(0, [4, 8]).mean(0))
    assert all_same(each.model.buffers() for each in trainees)


def test_drift_is_noticed_and_the_majority_repairs_it(run, caplog):
    trainees, reference = team(run, SyncGradients(), 3), Trainee()
    together(lambda each: each.train([0]), trainees)
    trainees[0].weights[0].data[0, 0] += 1e-13
    together(lambda each: each.train([1, 2]), trainees)
    for step in range(3):
        reference.step(pooled(step, [4, 4, 4]))
    assert_one_model(trainees, reference)
    assert caplog.text.count("have drifted") == 1


def test_hardware_that_always_drifts_is_repaired_ever_more_rarely(run, caplog):
    def train(each):
        for step in range(40):
            each.train([step])
            each.weights[0].data += 1e-13 * each.rank
        each.handle.flush()

    trainees = team(run, SyncGradients(), 2)
    together(train, trainees)
    assert_one_model(trainees)
    assert 3 <= caplog.text.count("have drifted") <= 7


def test_peers_whose_learning_rates_differ_still_take_one_step(run, caplog):
    trainees = team(run, SyncGradients(), 2)
    trainees[1].optimizer.param_groups[0]["lr"] = 0.5
    together(lambda each: each.train(range(3)), trainees)
    assert_one_model(trainees)
    assert "steps with the swarm's" in caplog.text and "drifted" not in caplog.text


def test_a_timeout_leaves_the_step_untaken(run):
    trainee = Trainee().attach(run, SyncGradients(), min_peers=2, timeout=0.2)
    before = copies(trainee.weights)
    with pytest.raises(NoGroupError):
        trainee.train([0])
    assert all_same([before, trainee.weights]) and not trainee.optimizer.state


def test_with_a_target_a_slow_peer_contributes_and_every_step_is_exact(run):
    trainees = team(
        run, SyncGradients(target_batch_size=48), 3, scheduler=decaying, options={"min_matchmaking_time": 30}
    )
    batches, lock = {}, threading.Lock()

    def train(each):
        for number in range(10_000):
            if each.handle.steps >= 8:
                return each.handle.flush()
            time.sleep(0.1 if each.rank == 2 else 0.02)
            with lock:
                batches.setdefault(each.handle.steps, []).append((each.rank, batch(each.rank, number)))
            each.step(batch(each.rank, number))

    together(train, trainees)

    reference = Trainee(scheduler=decaying)
    for step in range(8):
        ranks = [rank for rank, _ in batches[step]]
        assert len(ranks) >= 12 and 2 in ranks
        reference.step(torch.cat([inputs for _, inputs in batches[step]]))
    assert_one_model(trainees, reference)
    everything = [rank for step in batches.values() for rank, _ in step]
    assert everything.count(0) > everything.count(2), "the fast peers do not keep the slow one's pace"


def test_alone_with_a_target_it_accumulates_and_flush_steps_on_the_rest(run):
    trainee = Trainee(scheduler=decaying).attach(run, SyncGradients(target_batch_size=8))
    trainee.train(range(5))
    trainee.handle.flush()
    reference = Trainee(scheduler=decaying)
    for steps in ([0, 1], [2, 3], [4]):
        reference.step(torch.cat([batch(0, step) for step in steps]))
    assert_one_model([trainee], reference)
    assert trainee.scheduler.last_epoch == trainee.handle.steps == 3


def test_a_target_works_with_a_finite_schedule_and_an_optimizer_that_counts_in_its_groups(run):
    details = {
        "optimizer": lambda each: pytorch_optimizer.AdaBelief(each, 0.01),
        "scheduler": lambda each: torch.optim.lr_scheduler.OneCycleLR(each, 0.02, total_steps=5),
    }
    trainee, reference = Trainee(**details).attach(run, SyncGradients(target_batch_size=8)), Trainee(**details)
    trainee.train(range(10))
    for first in range(0, 10, 2):
        reference.step(torch.cat([batch(0, first), batch(0, first + 1)]))
    assert_one_model([trainee], reference)
    assert trainee.scheduler.last_epoch == 5


def test_a_joiner_never_gets_sam_s_trial_weights(run):
    def sam(parameters):
        return pytorch_optimizer.SAM(parameters, torch.optim.SGD, rho=0.3, lr=0.0)

    donor = Trainee(optimizer=sam).attach(run, SyncGradients(), min_matchmaking_time=0.1)
    donor.loss(batch(0, 0)).backward()
    donor.optimizer.step(lambda: donor.loss(batch(0, 0)).backward())
    real = copies(donor.weights)
    donor.optimizer.first_step()
    finishing = threading.Timer(1.5, donor.optimizer.second_step)
    finishing.start()
    assert all_same([Trainee(seed=1, optimizer=sam).attach(run, SyncGradients()).weights, real])
    finishing.join()
