"""One peer with the callback must end where Lightning alone does."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins.precision import MixedPrecision

from averaging import DiLoCo, SyncGradients
from averaging.integrations.lightning import PeermeanCallback
from averaging.roles.helper import Helper
from tests.helpers import all_same, random, small_model, together

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = random(64, 6, seed=0)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.norms, self.seen, self.losses = small_model(0), [], [], []

    def loss(self, rows):
        self.seen += rows[:, 0].tolist()
        loss = (self.net(rows) - 1).square().mean()
        self.losses.append(loss.item()), self.log("seen", float(len(self.seen)))
        return loss

    def training_step(self, rows):
        return self.loss(rows)

    def on_before_optimizer_step(self, optimizer):
        self.norms.append(self.net[0].weight.grad.norm().item())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class ByHand(Module):
    automatic_optimization = False

    def training_step(self, rows):
        parameters = list(self.parameters())
        for each, gradient in zip(parameters, torch.autograd.grad(self.loss(rows), parameters), strict=True):
            each.grad = gradient
        self.optimizers().step()


def fit(*callbacks, kind=Module, loader=None, **options):
    module = kind()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_steps": 6, "enable_checkpointing": False, **quiet, **options}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **options)
    trainer.fit(module, loader or torch.utils.data.DataLoader(ROWS, 4))
    return module


@pytest.fixture
def callback(run, shared_swarm):
    nodes = iter(shared_swarm.nodes)
    return lambda strategy, **options: PeermeanCallback(run=run.prefix, strategy=strategy, node=next(nodes), **options)


def assert_alike(module, reference):
    torch.testing.assert_close(list(module.parameters()), list(reference.parameters()))


@pytest.mark.parametrize("clipping", [{}, {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}])
def test_hooks_and_clipping_see_unscaled_gradients(callback, clipping):
    def half():
        return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))]}

    module, reference = fit(ours := callback(SyncGradients()), **half(), **clipping), fit(**half(), **clipping)
    assert ours.averager.last_round.metrics["loss"] == pytest.approx(reference.losses[-1])
    assert module.norms == pytest.approx(reference.norms)
    assert_alike(module, reference)


def test_gradients_that_are_set_by_hand_count_with_their_batch(callback):
    assert_alike(fit(ours := callback(SyncGradients()), kind=ByHand), fit(kind=ByHand))
    assert list(ours.averager.last_round.weights.values()) == [4]


def test_max_steps_counts_swarm_steps(callback):
    assert_alike(fit(callback(SyncGradients(target_batch_size=16))), fit(accumulate_grad_batches=4))


@pytest.mark.parametrize("end", [{"max_steps": 5}, {"max_steps": 100, "max_epochs": 1}])
def test_the_last_checkpoint_holds_the_final_model(callback, tmp_path, end):
    saver = ModelCheckpoint(tmp_path)
    module = fit(callback(DiLoCo(3)), saver, enable_checkpointing=True, **end)
    assert all_same([torch.load(saver.best_model_path, weights_only=False)["state_dict"].values(), module.parameters()])


def test_after_early_stopping_the_last_checkpoint_holds_the_final_model(callback, tmp_path):
    savers = [EarlyStopping("seen", patience=1), ModelCheckpoint(tmp_path, save_last=True)]
    module = fit(callback(DiLoCo(5)), *savers, enable_checkpointing=True, max_steps=100)
    assert len(module.losses) == 32
    assert all_same(
        [torch.load(tmp_path / "last.ckpt", weights_only=False)["state_dict"].values(), module.parameters()]
    )


class TwoOptimizers(ByHand):
    def training_step(self, rows):
        self.zero_grad(), self.manual_backward(self.loss(rows))
        [each.step() for each in [*self.optimizers(), *self.lr_schedulers()]]

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(self.net[0].parameters(), 0.1), torch.optim.Adam(self.net[2].parameters(), 0.1)]
        return optimizers, [
            torch.optim.lr_scheduler.ExponentialLR(*each) for each in zip(optimizers, (0.9, 0.5), strict=True)
        ]


class WarmingUp(Module):
    def on_before_optimizer_step(self, optimizer):
        optimizer.param_groups[0]["lr"] = 0.001 * (1 + self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(("kind", "optimizers"), [(TwoOptimizers, 2), (WarmingUp, 1)])
def test_a_late_peer_goes_on_at_the_run_s_global_step_and_rates(
    callback, shared_swarm, run, tmp_path, kind, optimizers
):
    with Helper(shared_swarm.nodes[-1], run.prefix, None, assists=False, keep_dir=tmp_path):
        fit(callback(SyncGradients()), kind=kind, max_steps=16 * optimizers)
        late = fit(callback(SyncGradients()), kind=kind, max_steps=20 * optimizers)
    assert len(late.losses) == 4
    assert_alike(late, fit(kind=kind, max_steps=20 * optimizers))


def test_peers_end_on_one_weight_average(callback):
    def train(rank):
        averaging = StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=1, device="cpu")
        loader = torch.utils.data.DataLoader(ROWS[32 * rank :][:32], 8)
        return fit(callbacks[rank], averaging, kind=WarmingUp, loader=loader, max_epochs=3, max_steps=-1).parameters()

    callbacks = [callback(DiLoCo(3), min_peers=2, target_group_size=2) for _ in range(2)]
    assert all_same(together(train, [0, 1]))


def shuffling(workers=0):
    generator = torch.Generator().manual_seed(0)
    return torch.utils.data.DataLoader(ROWS, 4, shuffle=True, generator=generator, num_workers=workers)


def test_a_lone_peer_keeps_its_seeded_order(callback):
    loader = shuffling(workers=1)
    assert fit(callback(SyncGradients()), loader=loader).seen == fit(loader=shuffling(workers=1)).seen
    assert type(loader.sampler) is torch.utils.data.RandomSampler


@pytest.mark.parametrize("is_shuffled", [True, False])
def test_peers_with_one_seed_draw_their_own_batches_or_are_warned(callback, caplog, is_shuffled):
    callbacks = [callback(SyncGradients(), min_peers=2, target_group_size=2) for _ in range(2)]
    one, other = together(lambda each: fit(each, loader=shuffling() if is_shuffled else None, max_steps=16), callbacks)
    assert sorted(one.seen) == sorted(other.seen) == sorted(ROWS[:, 0].tolist())
    assert (one.seen != other.seen, caplog.text.count("the same batches")) == (is_shuffled, 0 if is_shuffled else 2)
