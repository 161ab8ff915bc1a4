"""Hugging Face's Trainer on a small GPT-2, with logging, evaluation and checkpoints."""

import tempfile

import torch
from digest import print_digest
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=2000, n_positions=64, n_embd=128, n_layer=2, n_head=4))
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(2000, (320, 64)).tolist()]
with tempfile.TemporaryDirectory() as folder:
    every = {"logging_steps": 5, "eval_strategy": "steps", "eval_steps": 15, "save_steps": 15}
    arguments = TrainingArguments(folder, num_train_epochs=1, use_cpu=True, report_to="none", **every)
    Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:32]).train()
print_digest(*model.parameters())
