"""A small DDP job that knows nothing of systrace. Rank 1 is slow to prepare its batches."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS, BATCH, TOKENS, WIDTH = 120, 8, 32, 128


def main() -> None:
    dist.init_process_group("gloo")
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=512, batch_first=True)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 2), bucket_cap_mb=1)
    optimizer = torch.optim.AdamW(model.parameters())
    samples = TensorDataset(torch.randn(STEPS * BATCH, TOKENS, WIDTH))

    for step, (batch,) in enumerate(DataLoader(samples, batch_size=BATCH, num_workers=1)):
        with torch.profiler.record_function("augment"):
            batch = batch + 0.1 * torch.randn_like(batch)
            time.sleep(0.015 * dist.get_rank())
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
