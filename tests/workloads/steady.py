"""A seeded DDP job that logs each loss to the bit. It trains for so many steps, or until told."""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
layers = nn.Sequential(nn.Linear(32, 64), nn.Dropout(0.1), nn.ReLU(), nn.Linear(64, 1))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters())
# Each epoch forks a new worker.
loader = DataLoader(TensorDataset(torch.randn(1600, 32), torch.randn(1600, 1)), 16, num_workers=1)
with (folder / f"losses{dist.get_rank()}").open("w", buffering=1) as log:
    for step, (batch, wanted) in enumerate(itertools.chain.from_iterable(itertools.repeat(loader))):
        loss = (model(batch) - wanted).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item().hex(), file=log)
        is_over = torch.tensor(step + 1 == steps or (folder / "finish").exists())
        dist.broadcast(is_over, 0)
        if is_over:
            break
        time.sleep(0 if steps else 0.02)
dist.destroy_process_group()
# gloo's threads abort the process if they ask for the GIL while Python shuts down.
os._exit(0)
