"""What late work does to the loss. Four peers are played in one process, so that nothing but the lateness differs."""

import copy
import statistics

import torch
from torch import nn

from averaging.strategies import Outcome
from averaging.strategies.outer_rules import Fixed, Following

PEERS, PERIOD, STRIKE, SEEDS = 4, 20, 20, 3
OUTER = {"DiLoCo": Following(1), "LocalSGD": Fixed(1.0)}

flat = nn.utils.parameters_to_vector


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 8))


class Play:
    """Students learn a random teacher's outputs on fresh inputs."""

    def __init__(self, strategy: str, seed: int) -> None:
        torch.manual_seed(seed)
        self.teacher, first = network().requires_grad_(False), network()
        for each in self.teacher.parameters():
            each *= 3
        self.models = [copy.deepcopy(first) for _ in range(PEERS)]
        self.optimizers = [torch.optim.AdamW(each.parameters(), 3e-3) for each in self.models]
        self.rule = copy.deepcopy(OUTER[strategy])
        self.anchor = flat(first.parameters()).detach()
        self.velocity = torch.zeros_like(self.anchor)
        self.held_out = torch.randn(4096, 32)

    def change(self, peer: int, periods: int = 1) -> torch.Tensor:
        model, optimizer = self.models[peer], self.optimizers[peer]
        nn.utils.vector_to_parameters(self.anchor.clone(), model.parameters())
        for inputs in torch.randn(periods * PERIOD, 32, 32):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), self.teacher(inputs)).backward()
            optimizer.step()
        return self.anchor - flat(model.parameters()).detach()

    def round(self, changes: list[torch.Tensor], weights: list[float], outer_part: float = 1.0) -> None:
        mean = sum(each * weight for each, weight in zip(changes, weights, strict=True)) / sum(weights)
        peers = sum(weights) ** 2 / sum(each**2 for each in weights)
        step = self.rule.step(Outcome({}, sum(weights), False, peers=peers), 0)
        self.velocity = (step.momentum or 0.0) * self.velocity + outer_part * mean
        self.anchor = self.anchor - step.rate * (outer_part * mean + step.lead * self.velocity)
        self.anchor -= (1 - outer_part) * mean

    def rounds(self, count: int, peers: range = range(PEERS)) -> "Play":
        for _ in range(count):
            self.round([self.change(peer) for peer in peers], [1.0] * len(peers))
        return self

    @torch.no_grad()
    def loss(self) -> float:
        nn.utils.vector_to_parameters(self.anchor.clone(), self.models[0].parameters())
        return nn.functional.mse_loss(self.models[0](self.held_out), self.teacher(self.held_out)).item()


def late_peer(start: Play, missed: int, is_kept: bool) -> Play:
    """One peer trains on while the others hold `missed` rounds, and brings all that work to the next."""
    play = copy.deepcopy(start)
    stale = play.change(0, missed)
    play.rounds(missed, range(1, PEERS))
    changes = [play.change(peer) for peer in range(PEERS)]
    changes[0] += stale * is_kept
    play.round(changes, [1.0 + missed * is_kept] + [1.0] * (PEERS - 1))
    return play


def outage(start: Play, periods: int, is_split: bool) -> Play:
    """All train on for so many periods. If it `is_split`, only one period's part goes through the outer optimizer."""
    play = copy.deepcopy(start)
    play.round([play.change(peer, periods) for peer in range(PEERS)], [1.0] * PEERS, 1 / periods if is_split else 1)
    return play


def main() -> None:
    torch.set_num_threads(1)
    for strategy in OUTER:
        starts = [Play(strategy, seed).rounds(STRIKE) for seed in range(SEEDS)]
        scenes = [(late_peer, each, "kept / dropped") for each in (1, 2, 4, 8, 16)]
        scenes += [(outage, each, "split / whole") for each in (2, 4, 16, 64) if strategy == "DiLoCo"]
        for scene, length, label in scenes:
            pairs = [[scene(start, length, choice) for choice in (True, False)] for start in starts]
            ratios = [
                statistics.mean(one.rounds(more).loss() / other.rounds(more).loss() for one, other in pairs)
                for more in (0, 3, 7)
            ]
            listed = ", ".join(f"{each:.2f}" for each in ratios)
            print(f"{strategy} {scene.__name__} {length}: loss {label} after 0, 3 and 10 rounds: {listed}", flush=True)


if __name__ == "__main__":
    main()
