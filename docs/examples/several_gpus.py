"""A small transformer, with Muon for its matrices and AdamW for the rest, on one process, DDP or FSDP2.

Peers of all three kinds can share the run, and one may come late:

    peermean launch several_gpus.py
    peermean launch --join ADDRESS --ranks 2 several_gpus.py --layout ddp
    peermean launch --join ADDRESS --ranks 2 several_gpus.py --layout fsdp
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import averaging

parser = argparse.ArgumentParser()
parser.add_argument("--layout", choices=["plain", "ddp", "fsdp"], default="plain")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--min-peers", type=int, default=2)
options = parser.parse_args()

SYMBOLS = 13
LENGTH = 8
WIDTH = 32


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.places = nn.Embedding(LENGTH, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.block(self.symbols(tokens) + self.places.weight))


device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
if options.layout != "plain":
    dist.init_process_group()
torch.manual_seed(0)  # FSDP2 needs the same start on every rank
data = torch.randint(SYMBOLS, (4096, LENGTH))
model = Transformer().to(device)
if options.layout == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
if options.layout == "fsdp":
    fully_shard(model.block)
    fully_shard(model)

matrices = {name: each for name, each in model.named_parameters() if "block" in name and each.ndim == 2}
muon = torch.optim.Muon(matrices.values(), lr=0.02)
adamw = torch.optim.AdamW([each for name, each in model.named_parameters() if name not in matrices], lr=0.01)
schedulers = [torch.optim.lr_scheduler.LinearLR(each, 1.0, 0.1, options.steps) for each in (muon, adamw)]


def loss_on(tokens: torch.Tensor) -> torch.Tensor:
    """The task is to reverse the sequence."""
    tokens = tokens.to(device)
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flip(1).flatten())


with averaging.attach(
    [muon, adamw],
    run="several-gpus",
    strategy=averaging.DiLoCo(every=10),
    model=model,
    scheduler=schedulers,
    process_group=dist.group.WORLD,  # None in a plain process
    min_peers=options.min_peers,
) as averager:
    first_step = averager.steps
    batches = iter(torch.utils.data.DataLoader(data, batch_size=32, sampler=averager.sampler(len(data))))
    while averager.steps < options.steps:
        tokens = next(batches)
        loss = loss_on(tokens)
        model.zero_grad()
        loss.backward()
        averager.record(samples=len(tokens), loss=loss)
        for optimizer, scheduler in zip((muon, adamw), schedulers, strict=True):
            optimizer.step()
            scheduler.step()
    averager.flush()
    state = averager.state_dict()

final_loss = loss_on(data[:256]).item()
if "tensors" in state:  # rank 0 has them all
    total = sum(each.double().sum().item() for each in state["tensors"])
    print(f"from step {first_step} with {len(averager.last_round)} peers: loss {final_loss:.3f}, weights {total}")
if dist.is_initialized():
    dist.destroy_process_group()
