"""A DDP job that trains on demand: a number on its input is answered with that many step times.

`transformer` takes about 50 ms a step. `tiny` hits the same probes in a few milliseconds, so that
what they add stands out from the noise.
"""

import itertools
import json
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def build(size: str) -> tuple[nn.Module, torch.Tensor, float]:
    """The model, its samples, and a bucket size that gives three all-reduces."""
    if size == "tiny":
        return (
            nn.Sequential(*[nn.Linear(64, 64, bias=False) for _ in range(3)]),
            torch.randn(4096, 64),
            0.01,
        )
    layer = nn.TransformerEncoderLayer(128, nhead=4, dim_feedforward=512, batch_first=True)
    return nn.TransformerEncoder(layer, 3), torch.randn(4096, 32, 128), 0.8


def main(size: str) -> None:
    dist.init_process_group("gloo")
    module, samples, bucket_mb = build(size)
    model = nn.parallel.DistributedDataParallel(module, bucket_cap_mb=bucket_mb)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(TensorDataset(samples), 8)))
    leads = dist.get_rank() == 0

    while True:
        steps = torch.tensor(int(sys.stdin.readline() or 0) if leads else 0)
        dist.broadcast(steps, 0)
        if not steps:
            break
        ends = [time.perf_counter()]
        for (batch,) in itertools.islice(batches, int(steps)):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            ends.append(time.perf_counter())
        if leads:
            print(json.dumps([end - start for start, end in itertools.pairwise(ends)]), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
