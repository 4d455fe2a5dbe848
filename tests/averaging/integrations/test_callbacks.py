"""Two real trainers, each in a process, against one trainer that sees both of their batches."""

import pytest
import torch

from averaging import SyncGradients
from averaging.testing import LocalSwarm
from tests.helpers import all_same, random, small_model

pytestmark = pytest.mark.timeout(400)


def fit_with_lightning(peer, folder):
    import lightning

    from averaging.integrations.lightning import PeermeanCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_model(0).double()

        def training_step(self, inputs):
            return (self.net(inputs) - 1).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            scheduler = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}
            return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def fit(rows, callbacks, epochs, checkpoint=None):
        module, quiet = Module(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.5,
            callbacks=callbacks,
            **quiet,
        )
        batches = [random(8, 6, seed=step).double()[rows] for step in range(6)]
        trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=checkpoint)
        return trainer, [each.detach() for each in module.parameters()]

    def callback():
        return PeermeanCallback(run="fit", strategy=SyncGradients(), node=peer.node, min_peers=2)

    rows, path = [slice(0, 2), slice(2, 8)][peer.rank], folder / f"{peer.rank}.ckpt"
    fit(rows, [callback()], 1)[0].save_checkpoint(path)
    peer.barrier()
    _, weights = fit(rows, [resumed := callback()], 2, path)
    return (
        weights,
        fit(slice(0, 8), [], 2)[1],
        resumed.averager.steps,
        sorted(resumed.averager.last_round.weights.values()),
    )


def test_lightning_with_accumulation_clipping_and_a_restart(tmp_path):
    with LocalSwarm(2, processes=True) as swarm:
        (weights, reference, steps, samples), (other, *_) = swarm.run(fit_with_lightning, tmp_path, timeout=380)
    assert all_same([weights, other]) and (steps, samples) == (6, [4, 12])
    torch.testing.assert_close(weights, reference)


def train_with_transformers(peer, folder):
    import transformers

    from averaging.integrations.transformers import PeermeanCallback

    tokens = torch.randint(50, (4, 12), generator=torch.Generator().manual_seed(0))
    labels = tokens.clone()
    labels[:, 0] = labels[0, 3:] = -100  # the peers have unequal numbers of tokens

    def train(rows, callbacks):
        torch.manual_seed(0)
        sizes = {"n_positions": 12, "n_embd": 8, "n_layer": 1, "n_head": 1}
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=50, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **sizes)
        )
        arguments = transformers.TrainingArguments(
            str(folder / str(peer.rank)),
            max_steps=4,
            optim="sgd",
            learning_rate=0.5,
            max_grad_norm=0.2,
            per_device_train_batch_size=len(rows) // 2,
            gradient_accumulation_steps=2,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
        )
        data = [{"input_ids": tokens[row], "labels": labels[row]} for row in rows]
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
        trainer.train()
        return [each.detach() for each in model.parameters()], trainer.state.log_history[-2]["loss"]

    callback = PeermeanCallback(run="train", strategy=SyncGradients(), node=peer.node, min_peers=2)
    weights, _ = train(range(2 * peer.rank, 2 * peer.rank + 2), [callback])
    return weights, callback.averager.last_round.metrics["loss"], *train(range(4), [])


def test_transformers_weighs_by_tokens_and_clips_the_mean(tmp_path):
    with LocalSwarm(2, processes=True) as swarm:
        (weights, loss, reference, pooled_loss), (other, *_) = swarm.run(train_with_transformers, tmp_path, timeout=380)
    assert all_same([weights, other]) and loss == pytest.approx(pooled_loss, abs=1e-3)
    torch.testing.assert_close(weights, reference)
