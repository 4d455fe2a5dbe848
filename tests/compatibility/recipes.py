"""The small runs behind the stored files. They use only public names, so every release can run them."""

import torch
from torch import nn

import averaging

RUN, SAVED_AT, LAST_STEP = "pinned", 7, 16

# At step 7 the target has gradients waiting, and the streaming strategy is in the middle of a round.
STRATEGIES = {
    "sync": averaging.SyncGradients(max_grad_norm=0.5),
    "target": averaging.SyncGradients(target_batch_size=12),
    "local": averaging.LocalSGD(every=3, statistics=["exp_avg_sq"], statistics_every=6),
    "diloco": averaging.DiLoCo(every=3),
    "streaming": averaging.DiLoCo(every=6, outer_lr=0.5, fragments=2, delay=2),
}


def network(seed):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()
    for index, parameter in enumerate(model.parameters()):
        parameter.data = wave(seed + index, *parameter.shape)
    return model


def wave(phase, *shape):
    """Unlike a random generator, this gives the same values in every release of torch."""
    return (1.7 * torch.arange(torch.Size(shape).numel(), dtype=torch.float64) ** 1.5 + phase).sin().view(shape)


def loss_of(model, inputs):
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


class Trainer:
    def __init__(self, node, strategy, seed, **options):
        self.model = network(seed)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.05, eps=1e-3)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)
        options |= {"run": RUN, "node": node, "model": self.model, "scheduler": self.scheduler}
        self.averager = averaging.attach(self.optimizer, strategy=strategy, **options)

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            loss_of(self.model, wave(step, 4, 3)).backward()
            self.averager.record(samples=4)
            self.optimizer.step()
            self.scheduler.step()

    def values(self):
        return {"steps": self.averager.steps, **{name: each.clone() for name, each in self.model.state_dict().items()}}


def fit_with_lightning(node, seed, epochs, checkpoint=None):
    import lightning

    from averaging.integrations.lightning import PeermeanCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(seed)

        def training_step(self, inputs):
            return loss_of(self.net, inputs)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05, eps=1e-3)

    callback = PeermeanCallback(run=RUN, strategy=averaging.DiLoCo(every=2), node=node)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer, module = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[callback], **quiet), Module()
    batches = torch.utils.data.DataLoader([wave(step, 4, 3) for step in range(5)], batch_size=None)
    trainer.fit(module, batches, ckpt_path=checkpoint)
    return trainer, {"steps": callback.averager.steps, **module.state_dict()}
