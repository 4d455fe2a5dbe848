"""A character-level GPT in the style of nanoGPT. Without the two marked lines, it is a script for one process."""

import math
from pydoc_data.topics import topics

import torch
from torch import nn

import averaging

STEPS, WARM_UP, RATE, LENGTH, WIDTH = 60, 10, 0.01, 32, 32

torch.manual_seed(1337)
data = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
training, held_out = data[:-4096], data[-4096:].view(-1, LENGTH)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(128, WIDTH)
        self.places = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        inputs, targets = text[:, :-1], text[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH - 1)
        logits = self.head(self.block(self.characters(inputs) + self.places[:-1], mask, is_causal=True))
        return nn.functional.cross_entropy(logits.transpose(1, 2), targets)


def rate_at(step: int) -> float:
    if step < WARM_UP:
        return RATE * (step + 1) / WARM_UP
    return RATE * (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP))) / 2


model = GPT()
loss_before = model(held_out).item()
optimizer = torch.optim.AdamW(model.parameters(), RATE)
averager = averaging.attach(optimizer, run="nano", strategy=averaging.SyncGradients(), min_peers=2)  # added

for step in averager.range(STEPS):  # in place of range(STEPS)
    for group in optimizer.param_groups:
        group["lr"] = rate_at(step)
    starts = torch.randint(len(training) - LENGTH, [16, 1])
    optimizer.zero_grad()
    model(training[starts + torch.arange(LENGTH)]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

print(f"loss {loss_before:.3f} -> {model.eval()(held_out):.3f}, weights {model.head.weight.sum().item()}")
