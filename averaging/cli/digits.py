"""The demo's training: scikit-learn's digits, with the classes dealt out among the peers."""

import hashlib
from dataclasses import dataclass

import torch
from torch import nn

from averaging.testing import Peer
from averaging.training import TrainingAverager

STEPS_PER_ROUND = 2
BATCH_SIZE = 32
LEARNING_RATE = 0.02
PIXEL_NOISE = 0.3  # against overfitting so few images
STEP_TIMEOUT = 120.0


@dataclass
class Digits:
    images: torch.Tensor
    labels: torch.Tensor
    test_images: torch.Tensor
    test_labels: torch.Tensor


@dataclass
class Status:
    round: int
    loss: float
    accuracy: float


@dataclass
class Outcome:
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
        self._schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, rounds * STEPS_PER_ROUND)
        own = torch.isin(data.labels, torch.tensor(classes))
        self.images, self._labels, self._data = data.images[own], data.labels[own], data

    def take_steps(self) -> float:
        """Train for one round's worth of batches, and return their mean loss."""
        total = 0.0
        for batch in torch.randint(len(self.images), (STEPS_PER_ROUND, BATCH_SIZE)):
            self.optimizer.zero_grad()
            images = self.images[batch] + PIXEL_NOISE * torch.randn(BATCH_SIZE, 64)
            loss = nn.functional.cross_entropy(self.model(images), self._labels[batch])
            loss.backward()
            self.optimizer.step()
            self._schedule.step()
            total += loss.item()
        return total / STEPS_PER_ROUND

    @torch.no_grad()
    def accuracy(self) -> float:
        right = self.model(self._data.test_images).argmax(1) == self._data.test_labels
        return int(right.sum()) / len(right)

    def digest(self) -> str:
        return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in self.model.parameters())).hexdigest()


def train(peer: Peer, data: Digits, rounds: int) -> Outcome:
    classes = list(range(peer.rank, 10, peer.size))
    trainer = Trainer(data, classes, rounds)
    with TrainingAverager(
        trainer.optimizer,
        dht=peer.node,
        prefix="digits",
        min_group_size=peer.size,
        target_group_size=peer.size,
        average_parameters=True,
        average_gradients=False,
        average_opt_statistics=["exp_avg_sq"],
    ) as averager:
        peer.barrier()
        loss = trainer.take_steps()
        for number in range(1, rounds + 1):
            future = averager.step(wait=False, weight=len(trainer.images), metrics={"loss": loss}, timeout=STEP_TIMEOUT)
            if number < rounds:  # training goes on during every round but the last, which so ends on one model
                loss = trainer.take_steps()
            swarm_loss = future.result().metrics["loss"]
            peer.report(Status(number, swarm_loss, trainer.accuracy()))
    alone = Trainer(data, classes, rounds)
    for _ in range(rounds):
        alone.take_steps()
    return Outcome(trainer.accuracy(), trainer.digest(), alone.accuracy(), classes)
