"""Trains a tiny language model with Hugging Face's Trainer, which insists on Gloo. It never names dpucoll."""

import sys

import torch
import torch.distributed as dist
from gloo_exit import let_gloo_drop_its_tensors
from lines import say
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2))
rows = [{"input_ids": row, "labels": row} for row in (torch.arange(64)[:, None] + torch.arange(16)) % 64]
arguments = TrainingArguments(
    sys.argv[1], use_cpu=True, ddp_backend="gloo", max_steps=8, learning_rate=1e-2, report_to=[], disable_tqdm=True
)
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
backend = type(dist.group.WORLD._get_backend(torch.device("cpu"))).__name__
# The training loss is each rank's own.
say(f"rank {dist.get_rank()} on {backend}: losses {losses[0]:.5f} {losses[1]:.5f}")
let_gloo_drop_its_tensors()
dist.destroy_process_group()
