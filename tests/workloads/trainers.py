"""Trains with evaluations and checkpoints, and prints how long those took by its own clock."""

import collections
import contextlib
import json
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

STEPS, EVERY = 200, 40
seconds = collections.Counter()
# It makes a checkpoint take a while.
BALLAST = {str(index): torch.ones(8) for index in range(5000)}


def timed(activity, function):
    def call(*arguments, **options):
        began = time.monotonic()
        result = function(*arguments, **options)
        seconds[activity] += time.monotonic() - began
        return result

    return call


def wait_for_the_daemon():
    print("ready", file=sys.__stdout__, flush=True)
    input()


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    size = {"n_embd": 96, "n_layer": 2, "n_head": 2, "vocab_size": 256, "n_positions": 64}
    return GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0))


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Gate(TrainerCallback):
        def on_train_begin(self, *_, **__):
            wait_for_the_daemon()

    tokens = torch.randint(256, (64,))
    data = [{"input_ids": tokens, "labels": tokens}] * 10_000
    every = {"eval_strategy": "steps", "eval_steps": EVERY, "save_steps": EVERY}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments("saved", max_steps=STEPS, **every, **quiet)
    datasets = {"train_dataset": data, "eval_dataset": data[:800]}
    job = Trainer(language_model(), arguments, **datasets, callbacks=[Gate()])
    job.optimizer = torch.optim.AdamW([{"params": job.model.parameters(), "ballast": BALLAST}])
    job.evaluate = timed("evaluation", job.evaluate)
    job._save_checkpoint = timed("checkpoint", job._save_checkpoint)
    job.train()


def lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(6)))

        def on_train_start(self):
            wait_for_the_daemon()

        def training_step(self, batch, _):
            return self.layers(batch).square().mean()

        validation_step = training_step

        def on_save_checkpoint(self, checkpoint):
            checkpoint["ballast"] = BALLAST

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def loader(count):
        return DataLoader([torch.randn(256, 512)] * count, batch_size=None)

    saving = ModelCheckpoint("saved", every_n_train_steps=EVERY)
    quiet = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    every = {"val_check_interval": EVERY, "callbacks": [saving]}
    job = lightning.Trainer(max_epochs=1, accelerator="cpu", **every, **quiet)
    validation = job.fit_loop.epoch_loop.val_loop
    validation.run = timed("evaluation", validation.run)
    job.save_checkpoint = timed("checkpoint", job.save_checkpoint)
    job.fit(Model(), loader(STEPS), loader(100))


def rollouts():
    """As in reinforcement learning, a model generates what it then trains on."""
    model = language_model()
    optimizer, generate = torch.optim.AdamW(model.parameters()), timed("generation", model.generate)
    wait_for_the_daemon()
    for _ in range(STEPS // 4):
        tokens = generate(torch.ones(8, 4).long(), min_new_tokens=60, max_new_tokens=60)
        for _ in range(2):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


with contextlib.redirect_stdout(sys.stderr):
    globals()[sys.argv[1]]()
print(json.dumps(seconds), flush=True)
input()
