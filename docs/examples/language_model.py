"""Fine-tune a small pretrained language model in a plain loop. Needs peermean[transformers].

peermean launch --peers 2 docs/examples/language_model.py
peermean launch --peers 2 docs/examples/language_model.py --sparse-every 120 --steps 1000   # for home links
"""

import argparse
import hashlib
from datetime import timedelta
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import averaging

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, help="a UTF-8 file. The default is Python's language reference.")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--length", type=int, default=64, help="tokens in an example")
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--sparse-every", type=float, metavar="SECONDS", help="use SparseLoCo, with this period")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.AutoModelForCausalLM.from_pretrained(options.model).to(device)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
text = options.text.read_text("utf-8-sig") if options.text else "\n".join(dict.fromkeys(topics.values()))
tokens = tokenizer(" ".join(text.split()), verbose=False)["input_ids"]
examples = torch.tensor(tokens[: len(tokens) // options.length * options.length], device=device)
held_out, training = examples.view(-1, options.length).tensor_split([16])
if not len(training):
    parser.error(f"the text has {len(tokens)} tokens, and needs at least {17 * options.length}")


@torch.no_grad()
def held_out_loss() -> float:
    return model.eval()(held_out, labels=held_out).loss.item()


optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
strategy = averaging.DiLoCo(every=10)
if options.sparse_every:
    strategy = averaging.SparseLoCo(every=timedelta(seconds=options.sparse_every))
batches = torch.Generator()
batches.seed()  # each peer draws its own
loss_before = held_out_loss()

with averaging.attach(
    optimizer,
    run="language-model",
    strategy=strategy,
    model=model,
    scheduler=scheduler,
    compression=None if options.sparse_every else "int8",
    min_peers=2,
    on_round=lambda result: print(f"{len(result)} peers, training loss {result.metrics.get('loss', 0):.3f}"),
) as averager:
    model.train()
    while averager.steps < options.steps:
        inputs = training[torch.randint(len(training), [options.batch_size], generator=batches)]
        loss = model(inputs, labels=inputs).loss
        optimizer.zero_grad()
        loss.backward()
        averager.record(samples=inputs.numel(), loss=loss)
        optimizer.step()
        scheduler.step()
    averager.flush()

digest = hashlib.sha256()
for weight in model.parameters():
    digest.update(weight.detach().cpu().numpy())
print(f"loss {loss_before:.3f} -> {held_out_loss():.3f}, weights {digest.hexdigest()[:16]}")
