"""The demo's training: scikit-learn's digits, with the classes dealt out among the peers."""

import hashlib
import math
from dataclasses import dataclass

import torch
from torch import nn

from averaging.rounds.result import RoundResult
from averaging.strategies import LocalSGD
from averaging.testing import Peer
from averaging.training.attachment import Attachment, attach

STEPS_PER_ROUND = 2
BATCH_SIZE = 32
LEARNING_RATE = 0.02
PIXEL_NOISE = 0.3  # against overfitting so few images


@dataclass
class Digits:
    images: torch.Tensor
    labels: torch.Tensor
    test_images: torch.Tensor
    test_labels: torch.Tensor


@dataclass
class Progress:
    seat: int
    round: int
    loss: float
    accuracy: float


@dataclass
class Score:
    accuracy: float
    digest: str
    accuracy_alone: float
    classes: list[int]


def load() -> Digits:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = map(
        torch.tensor, train_test_split(images / 8 - 1, labels, test_size=0.25, stratify=labels, random_state=0)
    )
    return Digits(images.float(), labels, test_images.float(), test_labels)


class Trainer:
    def __init__(self, data: Digits, classes: list[int], rounds: int) -> None:
        torch.manual_seed(0)  # every peer starts from the same weights
        self.model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.optimizer = torch.optim.Adam(self.model.parameters(), LEARNING_RATE)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, rounds * STEPS_PER_ROUND)
        own = torch.isin(data.labels, torch.tensor(classes))
        self.images = data.images[own]
        self.labels = data.labels[own]
        self._data = data

    def step(self, averager: Attachment | None = None) -> None:
        batch = torch.randint(len(self.images), (BATCH_SIZE,))
        images = self.images[batch] + PIXEL_NOISE * torch.randn(BATCH_SIZE, 64)
        loss = nn.functional.cross_entropy(self.model(images), self.labels[batch])
        self.optimizer.zero_grad()
        loss.backward()
        if averager:
            averager.record(samples=len(self.images), loss=loss)  # so that each class counts alike
        self.optimizer.step()
        self.schedule.step()

    @torch.no_grad()
    def accuracy(self) -> float:
        right = self.model(self._data.test_images).argmax(1) == self._data.test_labels
        return int(right.sum()) / len(right)

    def digest(self) -> str:
        return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in self.model.parameters())).hexdigest()


def train(peer: Peer, data: Digits, rounds: int) -> Score:
    """A peer past the swarm's size is a spare, and waits to be told whose digits to take over."""
    is_spare = peer.rank >= peer.size
    seat = peer.receive() if is_spare else peer.rank
    classes = list(range(seat, 10, peer.size))
    trainer = Trainer(data, classes, rounds)
    steps = rounds * STEPS_PER_ROUND

    def report(result: RoundResult) -> None:
        number = min(rounds, averager.steps // STEPS_PER_ROUND)
        peer.report(Progress(seat, number, result.metrics.get("loss", math.nan), trainer.accuracy()))

    # Adam's exp_avg_sq is averaged too. A peer that ran far ahead would forget the digits that it never sees.
    strategy = LocalSGD(every=STEPS_PER_ROUND, max_delay=STEPS_PER_ROUND)
    with attach(
        trainer.optimizer,
        run="digits",
        strategy=strategy,
        node=peer.node,
        scheduler=trainer.schedule,
        min_peers=peer.size,
        on_round=report,
    ) as averager:
        peer.barrier()
        while averager.steps < steps:
            trainer.step(averager)
        averager.flush()
    alone = Trainer(data, classes, rounds)
    for _ in range(steps):
        alone.step()
    return Score(trainer.accuracy(), trainer.digest(), alone.accuracy(), classes)
