"""A small DDP job that knows nothing of systrace. From step 60, rank 1 has a fault."""

import os
from collections import deque

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS, BATCH, TOKENS, WIDTH = 180, 8, 32, 128
FAULT_FROM_STEP = 60
history: deque[list[object]] = deque(maxlen=8)


def remember(batch: torch.Tensor) -> None:
    """So many small objects keep Python's garbage collector busy."""
    history.append([[value] for value in batch.flatten().tolist()])


def main() -> None:
    dist.init_process_group("gloo")
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=512, batch_first=True)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 2), bucket_cap_mb=1)
    optimizer = torch.optim.AdamW(model.parameters())
    samples = TensorDataset(torch.randn(STEPS * BATCH, TOKENS, WIDTH))

    for step, (batch,) in enumerate(DataLoader(samples, batch_size=BATCH, num_workers=1)):
        with torch.profiler.record_function("augment"):
            batch = batch + 0.1 * torch.randn_like(batch)
            if dist.get_rank() == 1 and step >= FAULT_FROM_STEP:
                remember(batch)
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # gloo's threads abort the process if they ask for the GIL while Python shuts down.
    os._exit(0)
