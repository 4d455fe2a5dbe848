"""Train LoRA adapters on a small frozen transformer, in an Accelerate loop. Needs peft and accelerate."""

import argparse
import inspect

import accelerate
import peft
import torch
import transformers

import averaging

STEPS = 40
LENGTH = 32

text = torch.tensor(list(inspect.getsource(argparse).encode()))
blocks = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH)
held_out = blocks[-16:]
training = blocks[:-16]

torch.manual_seed(0)  # in place of a pretrained model, which every peer would download
base = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(vocab_size=256, n_positions=LENGTH, n_embd=64, n_layer=1, n_head=2, initializer_range=0.1)
)
model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True))
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.02)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
averager = averaging.attach(
    optimizer, run="lora", strategy=averaging.SyncGradients(), model=model, scheduler=scheduler, min_peers=2
)


@torch.no_grad()
def held_out_loss() -> float:
    inputs = held_out.to(accelerator.device)
    return model.eval()(inputs, labels=inputs).loss.item()


loss_before = held_out_loss()
model.train()
for batch in torch.utils.data.DataLoader(training, batch_size=4, sampler=averager.sampler(len(training))):
    if averager.steps >= STEPS:
        break
    with accelerator.accumulate(model):
        inputs = batch.to(accelerator.device)
        loss = model(inputs, labels=inputs).loss
        accelerator.backward(loss)
        averager.record(samples=len(inputs), loss=loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

averager.flush()
checksum = sum(each.sum().item() for each in model.parameters())
print(f"loss {loss_before:.3f} -> {held_out_loss():.3f}, weights {checksum}")
