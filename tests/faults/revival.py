"""All trainers of a run are killed, and it comes back from its keeper, again and again, among slow joiners."""

import hashlib
import logging
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import averaging
from averaging.testing import LocalSwarm
from tests.helpers import COMMAND, copies_in, eventually, random

RUN = "revival"
INPUTS = random(512, 16, seed=0)


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
    model.base = nn.Parameter(torch.randn(750_000), requires_grad=False)  # 3 s for a slow joiner
    return model


def loss_on(model, inputs):
    return (model(inputs) - inputs[:, :4].prod(1, keepdim=True).tanh() - inputs[:, 4:5].sin()).square().mean()


@torch.no_grad()
def score(model):
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in model[0].parameters())).hexdigest()
    return loss_on(model, INPUTS).item(), digest


def train(peer, strategy, starts_run):
    logging.getLogger("averaging").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    model = network(peer.rank)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    peer.report("ready"), peer.receive()
    with averaging.attach(
        optimizer, run=RUN, strategy=strategy, node=peer.node, model=model, start_run=starts_run
    ) as averager:
        for _ in range(1_000_000):
            peer.report((averager.steps, *score(model), len(averager.last_round or ())))
            time.sleep(0.04)
            optimizer.zero_grad()
            loss_on(model, torch.randn(64, 16)).backward()
            optimizer.step()


class Revival:
    def __init__(self, swarm, folder, strategy):
        self._swarm, self._folder, self._strategy = swarm, folder, strategy
        self._keeper, self._seen = self._start_keeper(), set()

    def close(self):
        self._keeper.kill(), self._keeper.wait()

    def generation(self, number):
        """Return the step and the loss that it began with, and the step that it had reached when it was killed."""
        reports = [[], [], []]
        trainers = [
            self._swarm.add_peer(
                train, self._strategy, number == rank == 0, on_report=lambda _, report, own=own: own.append(report)
            )
            for rank, own in enumerate(reports)
        ]
        eventually(lambda: all(reports), 300)
        expected = self._newest_copy()
        self._swarm.shape(trainers[2], mbit=8)
        trainers[0].send("go")
        eventually(lambda: reports[0][1:] or (trainers[0].outcome.done() and trainers[0].result()), 120)
        step, loss, digest, _ = reports[0][1]
        if number:
            assert (step, loss, digest) == expected, f"the run came back at {step}, {loss}, and the copy has {expected}"
            assert digest in self._seen, "no trainer ever had the keeper's weights"
        for trainer in trainers[1:]:
            trainer.send("go")
        eventually(lambda: reports[2][1:] and reports[2][-1][3] == 3, 120)
        self.close()  # perhaps in the middle of a copy
        self._keeper = self._start_keeper()
        reached = reports[0][-1][0]
        eventually(lambda: (self._newest_copy() or [0])[0] > reached, 120)
        time.sleep(0.4)
        for trainer in trainers:
            assert not trainer.outcome.done(), trainer.result()
            trainer.kill()
        time.sleep(1)
        self._seen = {report[2] for own in reports for report in own[1:]}
        return step, loss, reports[0][-1][0]

    def _start_keeper(self):
        options = ["--join", *self._swarm.initial_peers, "--keep", RUN, "--keep-dir", self._folder, "--keep-every", "1"]
        return subprocess.Popen([COMMAND, "node", *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def _newest_copy(self):
        if copy := max(copies_in(self._folder), key=lambda each: each.position.rank, default=None):
            metadata, tensors = copy.load()
            model = network(0)
            model.load_state_dict(dict(zip(metadata["full_names"], tensors, strict=True)))
            return metadata["step"], *score(model)


def report(generations):
    for strategy in (averaging.SyncGradients(), averaging.DiLoCo(4, outer_lr=1, outer_momentum=0.3)):
        with tempfile.TemporaryDirectory() as folder, LocalSwarm(0) as swarm:
            revival = Revival(swarm, Path(folder), strategy)
            try:
                for number in range(generations):
                    step, loss, reached = revival.generation(number)
                    print(
                        f"{strategy.name}: began at step {step} with loss {loss:.4f}, all killed at {reached}",
                        flush=True,
                    )
            finally:
                revival.close()
