"""Fine-tune distilgpt2 on the source of Python's argparse, with DiLoCo. Needs peermean[transformers]."""

import argparse
import inspect
import tempfile

import torch
import transformers

import averaging
from averaging.integrations.transformers import PeermeanCallback

MODEL = "distilbert/distilgpt2"
LENGTH = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tiny", action="store_true", help="train a tiny random model on bytes, with no download")
parser.add_argument("--steps", type=int, default=30)
options = parser.parse_args()

text = inspect.getsource(argparse)
if options.tiny:
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=256, n_positions=LENGTH, n_embd=32, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    tokens = list(text.encode())
    rate = 1e-2
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    rate = 1e-4
blocks = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
held_out = blocks[-16:]
training = blocks[:-16]


@torch.no_grad()
def held_out_loss() -> float:
    inputs = held_out.to(model.device)
    return model.eval()(inputs, labels=inputs).loss.item()


loss_before = held_out_loss()
with tempfile.TemporaryDirectory() as folder:
    transformers.Trainer(
        model,
        transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            learning_rate=rate,
            per_device_train_batch_size=4,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=[{"input_ids": block, "labels": block} for block in training],
        callbacks=[PeermeanCallback(run="gpt2", strategy=averaging.DiLoCo(every=10), min_peers=2)],
    ).train()

print(f"loss {loss_before:.3f} -> {held_out_loss():.3f}, weights {model.lm_head.weight.sum().item()}")
