"""Trains on two CPU ranks with the framework named first, in the folder named second.

After a few steps each rank waits for a file `go`. From step ONSET after that, rank 1 does extra
work, except in the pipeline, whose last stage is always heavy. Each writes when its steps ended.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NAME, FOLDER = sys.argv[1], Path(sys.argv[2])
WARM_UP, STEPS, ONSET = 4, 70, 35
ALL_STEPS = WARM_UP + STEPS
WIDTH, BATCH, ACCUMULATION = 384, 256, 2
ends_ns = []


def audit(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(20_000))  # blame: audit


def end_step():
    rank = dist.get_rank()
    ends_ns.append(time.time_ns())
    if len(ends_ns) == WARM_UP:
        (FOLDER / f"ready{rank}").touch()
        while not (FOLDER / "go").exists():
            time.sleep(0.01)
    if len(ends_ns) == ALL_STEPS:
        (FOLDER / f"ends{rank}").write_text(json.dumps(ends_ns[WARM_UP:]))
    elif rank == 1 and len(ends_ns) > WARM_UP + ONSET and NAME != "pipelining":
        audit(0.05)


def layers(count=4):
    return nn.Sequential(*(it for _ in range(count) for it in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))


def dataset(batches):
    return TensorDataset(torch.randn(1, WIDTH).expand(2 * BATCH * batches, WIDTH))


def train(model, update=None, scaler=None):
    """A plain loop, whose loader is no DataLoader."""
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(BATCH, WIDTH)
    step = update(optimizer.step) if update else optimizer.step
    for number in range(ALL_STEPS):
        loss = model(batch).square().mean()
        if scaler:
            overflow = float("inf") if number % 5 == 0 else 0
            scaler.scale(loss + overflow * next(model.parameters()).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        else:
            loss.backward()
            step()
            optimizer.zero_grad()
        end_step()


def trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback
    from transformers import TrainingArguments as Arguments

    class Steps(TrainerCallback):
        def on_step_end(self, *_, **__):
            end_step()

    size = {"n_embd": 96, "n_layer": 2, "n_head": 2, "vocab_size": 256, "n_positions": 32}
    model = GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0))
    tokens = torch.randint(256, (32,))
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": ACCUMULATION}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    place = {"use_cpu": True, "ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    arguments = Arguments(FOLDER, max_steps=ALL_STEPS, **batches, **quiet, **place)
    data = [{"input_ids": tokens, "labels": tokens}] * 10_000
    Trainer(model, arguments, train_dataset=data, callbacks=[Steps()]).train()


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers()

        def training_step(self, batch, _):
            return self.layers(batch[0]).square().mean()

        def on_train_batch_end(self, *_):
            end_step()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    place = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    loader = DataLoader(dataset(ALL_STEPS), BATCH)
    lightning.Trainer(max_steps=ALL_STEPS, **place, **quiet).fit(Model(), loader)


def deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # Otherwise it compiles an all-reduce of its own as it starts.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    model = layers()
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 1 << 20},
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for number, (batch,) in enumerate(DataLoader(dataset(ALL_STEPS), BATCH), start=1):
        engine.backward(engine(batch).square().mean())
        engine.step()
        if number % ACCUMULATION == 0:
            end_step()


def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo")
    return init_device_mesh("cpu", (2,))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model, ranks = layers(), mesh()
    for module in [*model[::2], model]:
        fully_shard(module, mesh=ranks)
    train(model)


def tensor_parallel():
    from torch.distributed.tensor import parallel

    styles = [parallel.ColwiseParallel, parallel.RowwiseParallel] * 2
    plan = {str(2 * index): style() for index, style in enumerate(styles)}
    train(parallel.parallelize_module(layers(), mesh(), plan))


def pipelining():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = mesh().get_rank()
    model, batch = layers(8 if rank else 1), torch.randn(2 * BATCH, WIDTH)
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(ALL_STEPS):
        schedule.step(target=batch) if rank else schedule.step(batch)
        optimizer.step()
        optimizer.zero_grad()
        end_step()


def compiled():
    mesh()
    train(torch.compile(nn.parallel.DistributedDataParallel(layers(2))), update=torch.compile)


def loss_scaler():
    """No variable names its ranks, and every fifth update is skipped."""
    place = {"rank": int(sys.argv[3]), "world_size": 2}
    dist.init_process_group("gloo", init_method=f"file://{FOLDER}/store", **place)
    train(nn.parallel.DistributedDataParallel(layers()), scaler=torch.amp.GradScaler("cpu"))


if __name__ == "__main__":
    globals()[NAME]()
    dist.barrier()
    dist.destroy_process_group()
    # gloo's threads abort the process if they ask for the GIL while Python shuts down.
    os._exit(0)
