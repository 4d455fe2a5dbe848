"""Small tasks for `scripts/benchmark training`. Only the first has a split to tune on."""

import sysconfig
from pathlib import Path

import torch
from torch import nn

LENGTH = 32
WIDTH = 64
LAYERS = 2
SYMBOLS = 128
PATCH = 8
NOISE = 0.5


class Code(nn.Module):
    """A transformer predicts the next character of Python's standard library. A split is every tenth module."""

    batch = 8

    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.places = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        training = [path for index, path in enumerate(modules) if index % 5]
        self._texts = {"training": _text(training), "tuning": _text(modules[5::10]), "report": _text(modules[::10])}

    def examples(self, split: str, count: int, generator: torch.Generator) -> torch.Tensor:
        text = self._texts[split]
        starts = torch.randint(len(text) - LENGTH, (count, 1), generator=generator)
        return text[starts + torch.arange(LENGTH + 1)].long()

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        hidden = self.symbols(windows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())


class Photos(nn.Module):
    """A perceptron takes the noise out of patches of scikit-learn's two photos. Every fourth stripe is held out."""

    batch = 16

    def __init__(self) -> None:
        from sklearn.datasets import load_sample_images

        super().__init__()
        values = 3 * PATCH * PATCH
        self.layers = nn.Sequential(
            nn.Linear(values, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, values)
        )
        photos = torch.cat([torch.tensor(each) for each in load_sample_images().images]) / 64 - 2
        stripes = torch.stack(photos.split(32, dim=1))
        is_held_out = torch.arange(len(stripes)) % 4 == 0
        self._stripes = {"training": stripes[~is_held_out], "report": stripes[is_held_out]}

    def examples(self, split: str, count: int, generator: torch.Generator) -> torch.Tensor:
        patches = self._stripes[split].unfold(1, PATCH, 1).unfold(2, PATCH, 1)
        clean = patches[tuple(torch.randint(size, [count], generator=generator) for size in patches.shape[:3])]
        clean = clean.flatten(1)
        return torch.stack([clean + NOISE * torch.randn(clean.shape, generator=generator), clean], dim=1)

    def forward(self, pairs: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(pairs[:, 0]), pairs[:, 1])


class Digits(nn.Module):
    """A convolutional network reads scikit-learn's digits, shifted and in noise. Every fourth image is held out."""

    batch = 16

    def __init__(self) -> None:
        from sklearn.datasets import load_digits

        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
        )
        digits = load_digits()
        images = nn.functional.pad(torch.tensor(digits.images).float() / 16, (1, 1, 1, 1))
        shifted = images.unfold(1, 8, 1).unfold(2, 8, 1).reshape(len(images), 9, 64)
        rows = torch.cat([shifted, torch.tensor(digits.target).view(-1, 1, 1).expand(-1, 9, 1)], dim=2)
        is_held_out = torch.arange(len(rows)) % 4 == 0
        self._rows = {"training": rows[~is_held_out].flatten(0, 1), "report": rows[is_held_out].flatten(0, 1)}

    def examples(self, split: str, count: int, generator: torch.Generator) -> torch.Tensor:
        rows = self._rows[split][torch.randint(len(self._rows[split]), [count], generator=generator)]
        rows[:, :-1] += NOISE * torch.randn(count, 64, generator=generator)
        return rows

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(rows[:, :-1].reshape(-1, 1, 8, 8)), rows[:, -1].long())


Task = Code | Photos | Digits


def _text(paths: list[Path]) -> torch.Tensor:
    joined = bytearray(b"".join(path.read_bytes() for path in paths))
    return torch.frombuffer(joined, dtype=torch.uint8).clamp(max=SYMBOLS - 1)
