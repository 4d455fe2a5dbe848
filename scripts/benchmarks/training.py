"""Train a small transformer on Python's standard library with each strategy, and compare loss against bytes sent."""

import argparse
import sysconfig
from pathlib import Path

import torch
from torch import nn

import averaging
from averaging.testing import LocalSwarm, Peer

PEERS = 4
BATCH = 8
LENGTH = 32
WIDTH = 64
LAYERS = 2
SYMBOLS = 128
LEARNING_RATE = 5e-3
WARM_UP = 50
POINTS = 15
VALIDATION_WINDOWS = 2048

RUNS = {
    "SyncGradients": (averaging.SyncGradients(), None),
    "LocalSGD": (averaging.LocalSGD(every=30, statistics_every=90, max_delay=1), None),
    "DiLoCo, int4": (averaging.DiLoCo(every=30, outer_lr=0.9, outer_momentum=0.6), "int4"),
}
Curve = list[tuple[int, float]]  # bytes that one peer has sent, and the validation loss


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.places = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Return the loss of predicting each next character."""
        hidden = self.symbols(windows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())


def text_of(paths: list[Path]) -> torch.Tensor:
    joined = bytearray(b"".join(path.read_bytes() for path in paths))
    return torch.frombuffer(joined, dtype=torch.uint8).clamp(max=SYMBOLS - 1)


def windows(text: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    starts = torch.randint(len(text) - LENGTH, (count, 1), generator=generator)
    return text[starts + torch.arange(LENGTH + 1)].long()


def train(peer: Peer, name: str, steps: int, seed: int) -> Curve:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = text_of([path for index, path in enumerate(modules) if index % 10])
    held_out = windows(text_of(modules[::10]), VALIDATION_WINDOWS, torch.Generator().manual_seed(0))
    torch.manual_seed(seed)
    model = Transformer()
    batches = torch.Generator().manual_seed(PEERS * seed + peer.rank + 1)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / WARM_UP, 1 - step / steps))
    (strategy, compression) = RUNS[name]
    curve = []
    sent = {}
    options = {"strategy": strategy, "compression": compression, "min_peers": PEERS}
    with averaging.attach(optimizer, run=name, node=peer.node, **options) as averager:
        peer.barrier()
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            model(windows(text, BATCH, batches)).backward()
            optimizer.step()
            schedule.step()
            for is_last in range(1 + (step == steps)):
                if is_last:
                    averager.flush()
                if averager.last_round:
                    sent[averager.last_round.digest] = averager.last_round.bytes_sent
            if step % (steps // POINTS) == 0 or step == steps:
                with torch.no_grad():
                    curve.append((sum(sent.values()), model(held_out).item() if peer.rank == 0 else 0.0))
    return curve


def plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot([sent / 1e6 for sent, _ in curve], [loss for _, loss in curve], ".-", label=name)
    axes.set(xscale="log", xlabel="MB sent by each peer", ylabel="validation loss, nats a character")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark training", description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    options = parser.parse_args()
    curves: dict[str, Curve] = {}
    with LocalSwarm(PEERS, processes=True) as swarm:
        for name in RUNS:
            by_peer = swarm.run(train, name, options.steps, options.seed, timeout=None)
            curves[name] = [
                (sum(sent for sent, _ in points) // PEERS, points[0][1]) for points in zip(*by_peer, strict=True)
            ]
            (sent, loss) = curves[name][-1]
            (first_sent, first_loss) = next(iter(curves.values()))[-1]
            print(
                f"{name:14} loss {loss:.3f} ({loss / first_loss - 1:+.1%}), "
                f"{sent / 1e6:.1f} MB a peer ({first_sent / sent:.0f} times fewer)",
                flush=True,
            )
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
