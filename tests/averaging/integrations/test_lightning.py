"""One peer with the callback must end where Lightning alone does."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.precision import MixedPrecision

from averaging import DiLoCo, SyncGradients
from averaging.integrations.lightning import PeermeanCallback
from tests.helpers import all_same, random, small_model, together

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = random(64, 6, seed=0)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.norms, self.seen = small_model(0), [], []

    def loss(self, rows):
        self.seen += rows[:, 0].tolist()
        return (self.net(rows) - 1).square().mean()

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

    module, reference = fit(callback(SyncGradients()), **half(), **clipping), fit(**half(), **clipping)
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
