"""A DDP job that trains on demand: a number on its input is answered with that many step times.

`transformer` takes about 25 ms a step. `tiny` hits the same probes in a few milliseconds, so that
what they add stands out from the noise. `raising` is `tiny` with as many caught exceptions in a
step as 10,000 a second give in 50 ms. Each of `BURDENS` is `tiny` with what makes tracing costly,
and a sleep for the device's time. Other lines start and stop a profiler inside the job.
"""

import contextlib
import ctypes
import itertools
import json
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BURDENS = {"threads": 500, "ranges": 1000, "collectives": 135, "workers": 64}
DEVICE_S = 0.045


def carry(burden: str) -> None:
    for _ in range(BURDENS[burden] if burden == "ranges" else 0):
        with torch.profiler.record_function("layer"):
            pass
    for _ in range(BURDENS[burden] if burden == "collectives" else 0):
        dist.all_reduce(torch.zeros(1))
    time.sleep(DEVICE_S)


def doze() -> None:
    while True:
        time.sleep(1)


def build(size: str) -> tuple[nn.Module, torch.Tensor, float]:
    """The model, its samples, and a bucket size that gives three all-reduces."""
    if size != "transformer":
        return (
            nn.Sequential(*[nn.Linear(64, 64, bias=False) for _ in range(3)]),
            torch.randn(4096, 64),
            0.01,
        )
    layer = nn.TransformerEncoderLayer(128, nhead=4, dim_feedforward=512, batch_first=True)
    return nn.TransformerEncoder(layer, 3), torch.randn(4096, 32, 128), 0.8


def start_profiler(kind: str, setting: str = "") -> Callable[[], None]:
    """Returns what stops it."""
    if kind == "profiler":
        profiler = torch.profiler.profile(with_stack=setting == "with_stack")
        profiler.start()
        return profiler.stop
    hook = ctypes.PyDLL(setting)
    stages = [nn.parallel.DistributedDataParallel.forward, torch.autograd.backward]
    for index, function in enumerate(
        [*stages, torch.utils.data.dataloader._BaseDataLoaderIter.__next__]
    ):
        hook.watch(index, ctypes.py_object(function.__code__))
    hook.start()
    return hook.stop


def next_steps(stops: list[Callable[[], None]]) -> int:
    while (line := sys.stdin.readline())[:1].isalpha():
        stops.pop()() if stops else stops.append(start_profiler(*line.split()))
        print([], flush=True)
    return int(line or 0)


def main(size: str) -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    dist.init_process_group("gloo")
    module, samples, bucket_mb = build(size)
    model = nn.parallel.DistributedDataParallel(module, bucket_cap_mb=bucket_mb)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    loader = DataLoader(TensorDataset(samples), 8)
    if size == "workers":
        loader = DataLoader(TensorDataset(samples[:512]), 8, num_workers=BURDENS[size])
    for _ in range(BURDENS[size] if size == "threads" else 0):
        threading.Thread(target=doze, daemon=True).start()
        time.sleep(1 / BURDENS[size])
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    leads = dist.get_rank() == 0
    stops: list[Callable[[], None]] = []

    while True:
        steps = torch.tensor(next_steps(stops) if leads else 0)
        dist.broadcast(steps, 0)
        if not steps:
            break
        ends = [time.perf_counter()]
        for (batch,) in itertools.islice(batches, int(steps)):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            for _ in range(500 if size == "raising" else 0):
                with contextlib.suppress(KeyError):
                    raise KeyError
            if size in BURDENS:
                carry(size)
            ends.append(time.perf_counter())
        if leads:
            print(json.dumps([end - start for start, end in itertools.pairwise(ends)]), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
    # gloo's threads abort the process if they ask for the GIL while Python shuts down.
    os._exit(0)
