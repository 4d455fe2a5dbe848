"""The callbacks and the example, on machines of two ranks."""

import contextlib
import io
import os
import re
import runpy
import sys
import uuid
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from averaging import SyncGradients
from averaging.training import attachment
from tests.averaging.ranks.machine import context, machine
from tests.helpers import PATIENCE, all_same, random, small_model
from tests.test_docs import SEVERAL_GPUS

pytestmark = [pytest.mark.timeout(400), pytest.mark.filterwarnings("ignore")]

ROWS = random(16, 6, seed=0).double()


def fit_with_lightning(where, folder):
    import lightning

    from averaging.integrations.lightning import PeermeanCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_model(0).double()

        def training_step(self, inputs):
            return (self.net(inputs) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def fit(epochs, checkpoint=None):
        ranks = 2 if where else 1
        callbacks = [PeermeanCallback(strategy=SyncGradients(), **where)] if where else []
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        strategy = "ddp" if where else "auto"
        trainer = lightning.Trainer(
            accelerator="cpu", devices=ranks, strategy=strategy, max_epochs=epochs, callbacks=callbacks, **quiet
        )
        trainer.fit(
            module := Module(), torch.utils.data.DataLoader(ROWS, 16 // ranks, shuffle=True), ckpt_path=checkpoint
        )
        return trainer, [each.detach() for each in module.parameters()], callbacks

    if not where:
        return fit(4)[1]
    fit(2)[0].save_checkpoint(folder / "ranks.ckpt")
    _, weights, (callback, *_) = fit(4, folder / "ranks.ckpt")
    return weights, callback.averager.steps, list(callback.averager.last_round.weights.values())


def train_with_transformers(where, folder):
    from averaging.integrations.transformers import PeermeanCallback
    from tests.averaging.integrations.test_transformers import trained, trainer

    if not where:
        return trained(trainer(folder, per_device_train_batch_size=24, max_steps=4))
    options = {
        "per_device_train_batch_size": 12,
        "max_steps": 4,
        "ddp_backend": "gloo",
        "save_strategy": "steps",
        "save_steps": 2,
    }
    trained(trainer(folder, PeermeanCallback(strategy=SyncGradients(), **where), **options))
    again = trainer(folder, callback := PeermeanCallback(strategy=SyncGradients(), **where), **options)
    weights = [each.detach() for each in trained(again, resume_from_checkpoint=str(folder / "checkpoint-2"))]
    return weights, callback.averager.steps, list(callback.averager.last_round.weights.values())


@pytest.mark.parametrize(("train", "samples"), [(fit_with_lightning, 16), (train_with_transformers, 96)])
def test_a_framework_s_ranks_are_one_peer_that_resumes(train, samples, shared_swarm, tmp_path):
    where = {"run": uuid.uuid4().hex, "initial_peers": shared_swarm.initial_peers}
    with machine(2, train, where, tmp_path) as results:
        expected = train(None, tmp_path / "alone")
        first, second = results()
    assert all_same([first[0], second[0]]) and first[1] == second[1] == 4
    assert first[2] == second[2] and first[2][0] in (samples, samples * 5 / 4)  # older releases count the first token
    torch.testing.assert_close(first[0], expected, rtol=0, atol=1e-5)


def run_the_example(layout, address, halfway, has_joined):
    """The first two peers pause in the middle of the run, until the third has joined."""
    dist.destroy_process_group() if layout == "plain" else None
    os.environ["PEERMEAN_INITIAL_PEERS"] = address
    sys.argv[1:] = ["--layout", layout, "--steps", "80"]
    record = attachment.Attachment.record

    def record_in_turn(self, **batch):
        if layout == "fsdp":
            has_joined.set()
        elif self.steps == 40:
            halfway.set()
            assert has_joined.wait(PATIENCE)
        record(self, **batch)

    assert layout != "fsdp" or halfway.wait(PATIENCE)
    with (
        mock.patch.object(attachment.Attachment, "record", record_in_turn),
        mock.patch.object(dist, "init_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(SEVERAL_GPUS))
    return printed.getvalue()


def test_the_example_ends_on_one_model_across_a_plain_a_ddp_and_a_late_fsdp2_peer(swarm):
    shared = swarm.initial_peers[0], context.Event(), context.Event()
    with contextlib.ExitStack() as stack:
        layouts = {"plain": 1, "ddp": 2, "fsdp": 2}
        machines = [
            stack.enter_context(machine(ranks, run_the_example, name, *shared)) for name, ranks in layouts.items()
        ]
        lines = [
            re.fullmatch(r"from step (\d+) with (\d) peers: loss (\S+), weights (\S+)\n", each()[0])
            for each in machines
        ]
    assert [each[1] for each in lines] == ["0", "0", "40"]
    ((peers, loss, _),) = {each.groups()[1:] for each in lines}
    assert peers == "3" and float(loss) < 0.5  # 2.56 by chance
