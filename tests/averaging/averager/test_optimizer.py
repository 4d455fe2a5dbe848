"""`Optimizer` against plain PyTorch, and against hivemind's own class."""

import inspect
import io

import hivemind
import pytest
import torch
from hivemind import compression

import averaging
from averaging.codecs.builtin import CODECS
from averaging.codecs.choosing import codec_for
from tests.averaging.strategies.trainee import Trainee, adam, batch, decaying, momentum_sgd
from tests.helpers import all_same, copies, eventually, history_of, output_of, small_model, start_script, together

pytestmark = pytest.mark.simulated


class Script(Trainee):
    def __init__(self, run, rank=0, seed=0, dtype=torch.float64, **options):
        self.rank, self.model = rank, small_model(seed).to(dtype)
        usual = {"target_batch_size": 8, "batch_size_per_step": 4, "optimizer": adam, "scheduler": decaying}
        self.opt = averaging.Optimizer(
            dht=next(run._nodes), run_id=run.prefix, params=self.model.parameters(), **usual | options
        )
        run.averagers.append(self.opt)

    def step(self, inputs):
        self.loss(inputs.to(self.weights[0].dtype)).backward()
        self.opt.step(batch_size=len(inputs))
        if not (self.opt.grad_averager and self.opt.grad_averager.reuse_grad_buffers):
            self.opt.zero_grad()


def reference_after(epochs, **details):
    reference = Trainee(scheduler=decaying, **details)
    for epoch in range(epochs):
        reference.step(torch.cat([batch(0, 2 * epoch), batch(0, 2 * epoch + 1)]))
    return reference


def meet(*scripts):
    eventually(
        lambda: all(len(history_of(each.opt._attachment).known.others.present) == len(scripts) - 1 for each in scripts)
    )


def test_it_takes_all_of_hivemind_s_arguments():
    ours, theirs = (inspect.signature(each.Optimizer).parameters for each in (averaging, hivemind))
    assert list(ours) == list(theirs) and len(ours) == 32
    assert all(ours[name].default == each.default for name, each in theirs.items() if "compression" not in name)


@pytest.mark.parametrize("options", [{}, {"offload_optimizer": False}, {"reuse_grad_buffers": True}], ids=str)
def test_an_epoch_is_one_step_on_the_target_batch(run, options):
    script = Script(run, **options)
    script.train(range(7))
    torch.testing.assert_close(script.weights, reference_after(3).weights)
    assert (script.opt.local_epoch, script.opt.tracker.global_epoch) == (3, 3)
    assert script.opt.local_progress.samples_accumulated == script.opt.grad_averager.local_samples_accumulated == 4
    assert script.opt.param_groups[0]["lr"] == pytest.approx(0.02 * 0.9**3)


def test_peers_weigh_by_their_batches_and_a_joiner_takes_over_epoch_and_schedule(run):
    extras = [torch.zeros(1), torch.zeros(1)]
    first = Script(run, extra_tensors=extras[:1], average_state_every=2)
    first.train(range(4))
    second = Script(run, 1, seed=5, extra_tensors=extras[1:], average_state_every=2, client_mode=True)
    assert second.opt.local_epoch == 2 and second.opt.is_synchronized_with_peers()
    meet(first, second)
    assert (first.opt.tracker.global_progress.num_peers, first.opt.tracker.global_progress.num_clients) == (2, 1)
    reference = reference_after(2)
    extras[1] += 4
    for epoch, expected in [(3, [0, 4]), (4, [3, 3])]:
        seen = together(lambda each: until_epoch(each, epoch, 4 + 8 * each.rank), [first, second])  # noqa: B023
        reference.step(torch.cat([*seen[0], *seen[1]]))
        torch.testing.assert_close(first.weights, reference.weights)
        share = len(torch.cat(seen[1])) / len(torch.cat([*seen[0], *seen[1]]))
        assert [each.item() for each in extras] == pytest.approx([4 * share] * 2 if epoch == 4 else expected)
    assert all_same([first.weights, second.weights])


def until_epoch(script, epoch, size):
    seen = []
    while script.opt.local_epoch < epoch:
        assert len(seen) < 100_000
        seen.append(batch(script.rank, 100 * epoch + len(seen), size))
        script.step(seen[-1])
    return seen


def test_offloaded_bfloat16_weights_add_up_steps_that_are_too_small_for_them(run):
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    options = {"params": [weight], "optimizer": lambda params: torch.optim.SGD(params, 1e-3)}
    run.averagers.append(
        opt := averaging.Optimizer(dht=next(run._nodes), run_id=run.prefix, target_batch_size=1, **options)
    )
    with torch.no_grad():
        weight.fill_(2)  # as a checkpoint would
    for _ in range(125):
        weight.grad = torch.ones_like(weight)
        opt.step(batch_size=1)
    assert weight.item() == 1.875


@pytest.mark.parametrize("flag", ["delay_optimizer_step", "delay_grad_averaging"])
@pytest.mark.parametrize("reuses", [False, True])
def test_a_delayed_update_arrives_at_a_later_step_and_stale_gradients_count(run, flag, reuses):
    script = Script(run, reuse_grad_buffers=reuses, **{flag: True})
    start = copies(script.weights)
    script.train(range(2))
    assert all_same([script.weights, start]) and script.opt.local_epoch == 0
    eventually(lambda: not script.opt._delayed.is_running)
    script.train(range(2, 4))
    reference = reference_after(1)
    torch.testing.assert_close(script.weights, reference.weights)
    script.opt.shutdown()
    stale = Trainee()
    (stale.loss(batch(0, 2)) / 2).backward()
    reference.optimizer.zero_grad()
    (reference.loss(batch(0, 3)) / 2).backward()
    for weight, old in zip(reference.weights, stale.weights, strict=True):
        weight.grad += old.grad
    reference.optimizer.step()
    torch.testing.assert_close(script.weights, reference.weights)
    assert script.opt.local_epoch == 2


@pytest.mark.parametrize("options", [{}, {"offload_optimizer": True, "delay_optimizer_step": True}], ids=str)
def test_local_updates_step_every_time_and_schedule_by_epoch(run, options):
    script, reference = Script(run, use_local_updates=True, **options), Trainee()
    schedule = decaying(reference.optimizer)
    for step in range(5):
        script.train([step]), reference.train([step])
        script.opt.state_dict()  # which waits for a delayed step
        if step % 2:
            schedule.step()
    torch.testing.assert_close(script.weights, reference.weights)
    assert script.opt.local_epoch == 2


def test_local_updates_average_parameters_and_statistics_in_every_second_epoch(run):
    options = {"use_local_updates": True, "delay_state_averaging": False, "average_state_every": 2}
    pair = [Script(run, rank, average_opt_statistics=["exp_avg_sq"], **options) for rank in range(2)]
    meet(*pair)
    for epoch in (1, 2):
        together(lambda each: until_epoch(each, epoch, 4), pair)  # noqa: B023
        moments = [[each.opt.opt.state[each.weights[0]]["exp_avg_sq"]] for each in pair]
        assert all_same(each.weights for each in pair) == all_same(moments) == (epoch == 2)


def test_a_delayed_step_writes_extra_tensors_only_within_a_later_step(run):
    extras = [torch.zeros(1), torch.zeros(1)]
    pair = [Script(run, rank, extra_tensors=[extras[rank]], delay_grad_averaging=True) for rank in range(2)]
    extras[1] += 4
    meet(*pair)
    for each in pair:
        each.step(batch(0, 0, 8))
    eventually(lambda: not any(each.opt._delayed.is_running for each in pair))
    assert [each.item() for each in extras] == [0, 4]
    for each in pair:
        each.step(batch(0, 1, 1))
    assert [each.item() for each in extras] == [2, 2]


def test_an_auxiliary_peer_follows_and_adds_nothing(run):
    trainer = Script(run)
    helper = Script(run, seed=4, auxiliary=True, batch_size_per_step=None)
    meet(trainer, helper)

    def help_out():
        return eventually(lambda: helper.opt.step() or helper.opt.local_epoch == 1)

    _, seen = together(lambda work: work(), [help_out, lambda: until_epoch(trainer, 1, 4)])
    reference = Trainee()
    reference.step(torch.cat(seen))
    torch.testing.assert_close(trainer.weights, reference.weights)
    assert all_same([trainer.weights, helper.weights])


@pytest.mark.parametrize("options", [{"reuse_grad_buffers": True}, {}], ids=str)
def test_the_scaler_holds_its_scale_through_an_epoch_and_drops_an_overflow(run, options):
    script = Script(run, optimizer=momentum_sgd, **options)
    scaler = averaging.GradScaler("cpu", init_scale=16.0, growth_interval=1)
    scales = []
    for step in (9, 0, 1, 2, 3):
        scaler.scale(script.loss(batch(0, step)) * (torch.inf if step == 9 else 1)).backward()
        assert scaler.unscale_(script.opt) == (not options)
        scaler.step(script.opt)
        scaler.update()
        scales.append(scaler.get_scale())
        options or script.opt.zero_grad()
    assert scales == [8, 8, 16, 16, 32]
    torch.testing.assert_close(script.weights, reference_after(2, optimizer=momentum_sgd).weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delay_grad_averaging": True, "delay_optimizer_step": False}, "needs delay_optimizer_step"),
        ({"use_local_updates": True, "reuse_grad_buffers": True}, "averages no gradients"),
        ({"auxiliary": True}, "no batch_size_per_step"),
        ({"target_batch_size": 0}, "target_batch_size must be above 0"),
    ],
)
def test_choices_that_do_not_go_together_are_refused(run, options, message):
    with pytest.raises(ValueError, match=message):
        Script(run, **options)


def test_hivemind_s_codecs_map_to_ours():
    half, byte = compression.Float16Compression(), compression.Uniform8BitQuantization()
    for codec, name in [
        (compression.ScaledFloat16Compression(), "fp16"),
        (compression.Quantile8BitQuantization(), "int8"),
        (compression.SizeAdaptiveCompression(1000, less=half, greater_equal=byte), "int8"),
        (compression.RoleAdaptiveCompression(gradient=byte, default=half), "int8"),
        (compression.PerTensorCompression([half, byte, half]), "fp16"),
    ]:
        assert codec_for(codec, "GRADIENT") is CODECS[name]


HIVEMIND_SCRIPT = """
import os, sys, hivemind, torch
from tests.averaging.strategies.trainee import batch, decaying, momentum_sgd
from tests.helpers import small_model
import averaging

for library in (hivemind, averaging):
    dht = hivemind.DHT(host_maddrs=["/ip4/127.0.0.1/tcp/0"], nat_port_map=False, auto_nat=False, start=True)
    model = small_model(0)
    opt = library.Optimizer(
        dht=dht, run_id="quick", batch_size_per_step=4, target_batch_size=8, params=model.parameters(),
        optimizer=momentum_sgd, scheduler=decaying, matchmaking_time=3.0,
    )
    seen = []
    while opt.local_epoch < 3:
        inputs = batch(0, len(seen)).float()
        (model(inputs) - inputs[:, :3].sin()).square().mean().backward()
        seen.append(opt.local_epoch)
        opt.step()
        opt.zero_grad()
    torch.save([model.state_dict(), opt.state_dict(), seen], f"{sys.argv[1]}/{library.__name__}.pt")
    opt.load_state_dict(opt.state_dict())
    opt.shutdown(), dht.shutdown()
"""


@pytest.mark.real
def test_one_script_runs_on_both_libraries_and_hivemind_s_checkpoint_loads(run, tmp_path):
    output_of(start_script(HIVEMIND_SCRIPT, tmp_path))
    for library in ("averaging", "hivemind"):
        weights, saved, epochs = torch.load(io.BytesIO((tmp_path / f"{library}.pt").read_bytes()))
        reference = Trainee(optimizer=momentum_sgd, scheduler=decaying)
        for epoch in range(3):  # hivemind may end an epoch early, by the clock
            reference.step(torch.cat([batch(0, step) for step, each in enumerate(epochs) if each == epoch]))
        torch.testing.assert_close(list(weights.values()), reference.weights, check_dtype=False, rtol=0, atol=1e-6)
    fresh = Script(run, 1, seed=8, dtype=torch.float32, optimizer=momentum_sgd)
    script = Script(run, seed=5, dtype=torch.float32, optimizer=momentum_sgd)
    script.model.load_state_dict(weights)
    script.opt.load_state_dict(saved)
    eventually(lambda: not fresh.opt.is_synchronized_with_peers())
    assert fresh.opt.load_state_from_peers() and fresh.opt.local_epoch == 3
    script.opt.shutdown()
    reference.step(torch.cat(until_epoch(fresh, 4, 4)))
    torch.testing.assert_close(fresh.weights, reference.weights, check_dtype=False, rtol=0, atol=1e-6)
    assert fresh.opt.param_groups[0]["lr"] == pytest.approx(0.05 * 0.9**4)


@pytest.mark.parametrize("allowed", [False, True])
def test_the_choice_to_share_the_state_outlasts_loading_one(run, allowed):
    script = Script(run)
    script.train(range(2))
    script.opt.state_averager.allow_state_sharing = allowed
    script.opt.load_state_dict(script.opt.state_dict())
    assert script.opt.state_averager.allow_state_sharing is allowed
    script.opt.state_averager.local_epoch = 5
    assert script.opt.state_averager.allow_state_sharing is allowed


@pytest.mark.parametrize("options", [{}, {"offload_optimizer": False}, {"use_local_updates": True}], ids=str)
def test_a_rate_that_is_set_on_param_groups_takes_effect(run, options):
    script = Script(run, scheduler=None, optimizer=lambda weights: torch.optim.SGD(weights, 0.01), **options)
    script.opt.param_groups[0]["lr"] = 0.3
    script.train(range(2))
    reference = Trainee(optimizer=lambda weights: torch.optim.SGD(weights, 0.3))
    reference.train(range(2)) if "use_local_updates" in options else reference.step(
        torch.cat([batch(0, 0), batch(0, 1)])
    )
    torch.testing.assert_close(script.weights, reference.weights)


def test_clipping_in_the_loop_applies_to_the_epoch_s_mean(run):
    script, reference = Script(run, optimizer=momentum_sgd), Trainee(optimizer=momentum_sgd)
    for step in range(2):
        script.loss(batch(0, step)).backward()
        torch.nn.utils.clip_grad_norm_(script.weights, 0.1)
        script.opt.step(), script.opt.zero_grad()
    reference.loss(torch.cat([batch(0, 0), batch(0, 1)])).backward()
    torch.nn.utils.clip_grad_norm_(reference.weights, 0.1), reference.optimizer.step()
    torch.testing.assert_close(script.weights, reference.weights)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"grad_averager_factory": dict}, "grad_averager_factory cannot be honoured"),
        ({"averager_opts": {"averaging_alpha": 0.5}}, "would not hold one model"),
        ({"averager_opts": {"acces_key": "typo"}}, "has 'acces_key'"),
    ],
)
def test_an_argument_that_would_change_the_result_and_cannot_is_refused(run, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Script(run, **options)


def test_its_parts_live_as_long_as_it_does_and_say_what_they_lack(run):
    opt = Script(run, averager_opts={"request_timeout": 1}).opt
    parts = [opt, opt.tracker, opt.state_averager, opt.grad_averager]
    assert [each.is_alive() for each in parts] == [True] * 4
    with pytest.raises(AttributeError, match="drives hivemind's rounds by hand"):
        opt.grad_averager.schedule_step()
    opt.shutdown()
    assert [each.is_alive() for each in parts] == [False] * 4
