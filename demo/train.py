"""A small DDP job that knows nothing of systrace. Its argument is one of `FAULTS`.

Rank 1 has that fault from step 60 on. All ranks have `waste`, from the start.
"""

import os
import queue
import sys
import time
from collections import deque

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FAULTS = ["slow", "hang", "crash", "leak", "waste", "none"]
FAULT, FAULT_FROM_STEP = (sys.argv[1:] or FAULTS)[0], 60
STEPS, BATCH, TOKENS, WIDTH = 500 if FAULT == "leak" else 180, 8, 32, 128
kept: list[torch.Tensor] = []
history: deque[list[object]] = deque(maxlen=8)


def remember(batch: torch.Tensor) -> None:
    """So many small objects keep Python's garbage collector busy."""
    history.append([[value] for value in batch.flatten().tolist()])


def misbehave(batch: torch.Tensor) -> None:
    if FAULT == "slow":
        remember(batch)
    elif FAULT == "hang":
        queue.Queue[object]().get()
    elif FAULT == "crash":
        batch.reshape(7, -1)
    elif FAULT == "leak":
        kept.append(batch.repeat(8, 1, 1))


def upload_metrics() -> None:
    time.sleep(0.02)


def main() -> None:
    if FAULT not in FAULTS:
        sys.exit(f"there is no fault {FAULT!r}. Give one of {', '.join(FAULTS)}")
    dist.init_process_group("gloo")
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=512, batch_first=True)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 2), bucket_cap_mb=1)
    optimizer = torch.optim.AdamW(model.parameters())
    samples = TensorDataset(torch.randn(STEPS * BATCH, TOKENS, WIDTH))

    for step, (batch,) in enumerate(DataLoader(samples, batch_size=BATCH, num_workers=1)):
        with torch.profiler.record_function("augment"):
            batch = batch + 0.1 * torch.randn_like(batch)
            if dist.get_rank() == 1 and step >= FAULT_FROM_STEP:
                misbehave(batch)
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if FAULT == "waste":
            upload_metrics()
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # gloo's threads abort the process if they ask for the GIL while Python shuts down.
    os._exit(0)
