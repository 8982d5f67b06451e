"""A DDP job that logs the time around each stage. It trains on until a file tells it to finish."""

import gc
import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import record_function
from torch.utils.data import DataLoader, IterableDataset

LAST_STEPS = 25
STRAGGLE_S = 0.06


class Samples(IterableDataset):
    def __iter__(self):
        while True:
            with record_function("decode"):
                sample = torch.randn(4, 256)
            yield sample


def main(folder):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    layers = nn.Sequential(*[nn.Linear(256, 256) for _ in range(8)])
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = iter(DataLoader(Samples(), batch_size=None, num_workers=1))
    log = (folder / f"rank{rank}.jsonl").open("w", buffering=1)

    # The step that finds the file has begun before it, and so before the attach.
    left = 1 + LAST_STEPS
    for iteration in itertools.count():
        times = [time.time_ns()]
        batch = next(batches)
        times.append(time.time_ns())
        with record_function("straggle"):
            time.sleep(STRAGGLE_S * rank)
        times.append(time.time_ns())
        loss = model(batch).square().mean()
        times.append(time.time_ns())
        loss.backward()
        times.append(time.time_ns())
        optimizer.step()
        times.append(time.time_ns())
        optimizer.zero_grad()
        entry = {"iteration": iteration, "pid": os.getpid(), "times": times}
        print(json.dumps(entry | {"cpu_ns": time.thread_time_ns()}), file=log)
        # Python would start one by itself only in some recordings.
        gc.collect(0)

        finishing = torch.tensor(int((folder / "finish").exists()))
        dist.broadcast(finishing, 0)
        left -= int(finishing)
        if not left:
            break
    del batches
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    # gloo's threads abort the process if they ask for the GIL while Python shuts down.
    os._exit(0)
