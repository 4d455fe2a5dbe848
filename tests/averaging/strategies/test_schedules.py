"""A scheduler stays as far along as the weights, through catch-ups, flushes and checkpoints."""

import copy
import dataclasses
import pickle

import accelerate
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

from averaging import DiLoCo, LocalSGD, SchemaMismatchError, SyncGradients
from tests.averaging.strategies.trainee import Trainee, assert_one_model, batch, decaying, team, through_a_file
from tests.helpers import all_same, small_model, together

pytestmark = pytest.mark.simulated


def one_cycle(optimizer):
    return schedules.OneCycleLR(optimizer, 0.1, total_steps=10)


def rates(trainee):
    return {key: trainee.optimizer.param_groups[0][key] for key in ("lr", "betas")}


@pytest.mark.parametrize("donor_stops_between_its_two_steps", [False, True])
@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(2), DiLoCo(2)], ids=lambda each: each.name)
def test_after_a_catch_up_each_step_has_the_rate_of_its_number(run, strategy, donor_stops_between_its_two_steps):
    reference = Trainee(scheduler=one_cycle)
    expected = [(rates(reference), reference.train([step]))[0] for step in range(10)]
    donor = Trainee(scheduler=one_cycle).attach(run, strategy)
    stale = copy.deepcopy(donor.handle.state_dict())
    donor.train(range(5))
    if donor_stops_between_its_two_steps:
        donor.scheduler = None
    donor.train([5])

    late = Trainee(scheduler=one_cycle).attach(run, strategy, min_matchmaking_time=0.1)
    late.handle.load_state_dict(stale)
    late.train([0])
    donor.handle.shutdown()
    assert late.handle.steps in (6, 7)
    for step in range(late.handle.steps, 10):
        assert rates(late) == expected[step]
        late.train([step])
    assert late.scheduler.last_epoch == late.handle.steps == 10


def test_a_checkpoint_from_on_round_has_the_scheduler_s_step_too(run):
    saved = []
    trainee = Trainee(scheduler=decaying)
    trainee.attach(run, SyncGradients(), on_round=lambda _: saved.append(through_a_file(trainee.handle.state_dict())))
    trainee.train(range(6))
    trainee.handle.shutdown()
    resumed = Trainee(scheduler=decaying).attach(run, SyncGradients(), resume=saved[2])
    resumed.train(range(3, 6))
    assert_one_model([resumed, trainee])


def test_a_scheduler_that_goes_by_epoch_is_not_stepped_for_a_joiner(run):
    donor, joiner = Trainee(), Trainee()
    schedulers = [decaying(each.optimizer) for each in (donor, joiner)]
    run.attach(donor.optimizer, LocalSGD(2), scheduler=schedulers[0])
    for _ in range(2):
        donor.train(range(3))
        schedulers[0].step()
    donor.train([0])
    run.attach(joiner.optimizer, LocalSGD(2), scheduler=schedulers[1])
    assert schedulers[1].last_epoch == 2 and rates(joiner) == rates(donor)


@pytest.mark.parametrize("is_given", [True, False])
def test_a_peer_that_flushes_early_steps_with_all_the_scheduled_options(run, caplog, is_given):
    trainees = team(run, SyncGradients(), 2, scheduler=one_cycle if is_given else None)
    for each in trainees:
        each.scheduler = each.scheduler or one_cycle(each.optimizer)
    together(lambda each: (each.train(range([3, 10][each.rank])), each.handle.flush()), trainees)
    reference = Trainee(scheduler=one_cycle)
    for step in range(10):
        reference.step(torch.cat([batch(rank, step) for rank in ([0, 1] if step < 3 else [1])]))
    assert_one_model(trainees, reference)
    assert trainees[0].scheduler.last_epoch == 10 and "drifted" not in caplog.text


def test_accelerate_s_wrappers_follow_swarm_steps(run):
    trainee, reference = Trainee(scheduler=one_cycle), Trainee(scheduler=one_cycle)
    trainee.optimizer, trainee.scheduler = accelerate.Accelerator(cpu=True).prepare(
        trainee.optimizer, trainee.scheduler
    )
    trainee.attach(run, SyncGradients(target_batch_size=8))
    for step in range(10):
        trainee.train([step, step]), reference.train([step])
        assert rates(trainee) == rates(reference)
    assert_one_model([trainee], reference)


def test_accelerate_with_a_grad_scaler_keeps_the_optimizer_from_steps_that_only_accumulate(run):
    accelerate.Accelerator(cpu=True)
    trainee, reference, scaler, real_steps = Trainee(), Trainee(), torch.amp.GradScaler("cpu"), []
    trainee.optimizer.register_step_post_hook(lambda *_: real_steps.append(None))
    trainee.optimizer = accelerate.optimizer.AcceleratedOptimizer(trainee.optimizer, scaler=scaler)
    trainee.attach(run, SyncGradients(target_batch_size=2))
    for step in [0, 0, 1, 1, 2, 2]:
        trainee.optimizer.zero_grad()
        scaler.scale(trainee.loss(batch(0, step))).backward()
        trainee.optimizer.step()
    reference.train(range(3))
    assert_one_model([trainee], reference)
    assert len(real_steps) == 3


def test_a_loop_that_says_where_the_schedule_is_keeps_it(run):
    trainee = Trainee()
    scheduler = schedules.CosineAnnealingWarmRestarts(trainee.optimizer, 4)
    run.attach(trainee.optimizer, SyncGradients(target_batch_size=2), scheduler=scheduler)
    for step in range(6):
        trainee.train([step])
        scheduler.step(step / 4)
    trainee.train([0, 0])
    assert scheduler.T_cur == 1.25


def test_a_schedule_by_epoch_is_refused_if_it_is_passed_to_follow_swarm_steps_and_works_if_it_is_not(run):
    passed, left_out = Trainee(), Trainee()
    schedulers = [decaying(each.optimizer) for each in (passed, left_out)]
    with run.attach(passed.optimizer, SyncGradients(target_batch_size=2), scheduler=schedulers[0]):
        passed.train(range(5))
        with pytest.raises(ValueError, match=r"only now and then.*Leave out scheduler="):
            schedulers[0].step()
    run.attach(left_out.optimizer, SyncGradients(target_batch_size=2))
    for _ in range(3):
        left_out.train(range(5)), schedulers[1].step()
    assert rates(left_out)["lr"] == pytest.approx(0.02 * 0.9**3)


def test_the_scheduler_and_the_optimizer_stay_ordinary_objects(run):
    trainee = Trainee(scheduler=decaying)
    keys, step = set(trainee.scheduler.state_dict()), trainee.optimizer.step
    trainee.attach(run, SyncGradients(target_batch_size=8)).train(range(4))
    twin = pickle.loads(pickle.dumps(trainee.scheduler))
    twin.step()
    assert (type(twin), twin.last_epoch, trainee.scheduler.last_epoch) == (schedules.StepLR, 3, 2)
    assert set(trainee.scheduler.state_dict()) == keys
    trainee.handle.shutdown()
    assert type(trainee.scheduler) is schedules.StepLR and trainee.optimizer.step is step


@pytest.mark.parametrize("form", ["taken before attach", "scheduler made after attach", "compiled"])
def test_any_way_to_call_step_accumulates(run, form):
    trainee, reference = Trainee(), Trainee()
    step = trainee.optimizer.step
    trainee.attach(run, SyncGradients(target_batch_size=2))
    if form == "compiled":
        step = torch.compile(lambda: trainee.optimizer.step(), backend="eager")
    elif form == "scheduler made after attach":
        decaying(trainee.optimizer)
        step = trainee.optimizer.step
    for number in [0, 0, 1, 1]:
        trainee.optimizer.zero_grad()
        trainee.loss(batch(0, number)).backward()
        step()
    reference.train(range(2))
    torch.testing.assert_close(trainee.weights, reference.weights, rtol=1e-6, atol=1e-6)


@dataclasses.dataclass
class Settings:
    peak: float
    calls: int = 0


class Configured(schedules.LRScheduler):
    def __init__(self, optimizer):
        self.settings = Settings(0.1)
        super().__init__(optimizer)

    def get_lr(self):
        self.settings.calls += 1
        return [self.settings.peak / self.settings.calls]


def test_a_joiner_takes_a_scheduler_s_settings_and_ignores_a_key_of_another_release(run):
    donor = Trainee(scheduler=Configured)
    donor.scheduler.verbose = False
    donor.attach(run, LocalSGD(100)).train(range(3))
    joiner = Trainee(scheduler=Configured).attach(run, LocalSGD(100))
    assert joiner.scheduler.settings == Settings(0.1, 4) and not hasattr(joiner.scheduler, "verbose")
    with pytest.raises(SchemaMismatchError, match="scheduler is of another kind"):
        Trainee(scheduler=decaying).attach(run, LocalSGD(100))


def in_two_parts(seed):
    return nn.Sequential(small_model(seed), nn.Linear(3, 3, bias=False).requires_grad_(False))


def growing_team(run, **options):
    def build(seed):
        model = in_two_parts(seed)
        nn.init.eye_(model[1].weight)
        return model

    details = {"model": build, "optimizer": lambda each: torch.optim.Adam(list(each)[:4], 0.02)}
    return team(run, LocalSGD(2, **options), 2, options={"min_matchmaking_time": 1}, **details)


def grow(trainee):
    trainee.optimizer.add_param_group({"params": trainee.model[1].requires_grad_(True).parameters()})


@pytest.mark.parametrize("last_step", [6, 10])
def test_peers_may_add_a_group_rounds_apart_and_no_work_is_dropped(run, caplog, last_step):
    trainees, samples = growing_team(run, max_delay=0), []

    def train(each):
        for step in range(last_step):
            if step == [2, last_step // 2 + 3][each.rank] - 1:
                grow(each)
            each.train([step])
        samples.append(each.handle.state_dict()["metadata"]["position"][0])
        each.handle.flush()

    together(train, trainees)
    assert samples == [2 * 4 * last_step] * 2 and "loads the swarm" not in caplog.text
    assert_one_model(trainees)
    assert not torch.equal(trainees[0].model[1].weight, torch.eye(3).double())


@pytest.mark.parametrize("grown", ["donor", "laggard"])
def test_a_peer_catches_up_with_one_that_has_a_group_more_or_less(run, caplog, grown):
    donor, laggard = trainees = growing_team(run, max_delay=0)
    stale = through_a_file(laggard.handle.state_dict())
    together(lambda each: each.train(range(4)), trainees)
    laggard.handle.load_state_dict(stale)
    if grown == "donor":
        grow(donor)
        laggard.train([0])
        assert "more parameter groups" in caplog.text and laggard.handle.steps == 1
    grow(laggard)
    if grown == "laggard":
        laggard.train([0])
        assert all_same([laggard.weights, donor.weights]) and laggard.handle.steps == 4
        grow(donor)
    together(lambda each: each.handle.flush(), trainees)
    assert_one_model(trainees)
    assert laggard.handle.steps == 4 and "goes on without" not in caplog.text
