"""A DDP job whose rank 1 meets the mishap that the argument names, soon after a line of input.

A second argument is the step at which it does.
"""

import os
import resource
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

MISHAP, RANK = sys.argv[1], int(os.environ["RANK"])
ONSET, LONG = int(sys.argv[2]) if sys.argv[2:] else 30, 100_000
kept = []


def strikes(name, step):
    return name == MISHAP and RANK == 1 and step >= ONSET


class Samples(Dataset):
    def __len__(self):
        return ONSET if strikes("out_of_data", ONSET) else LONG

    def __getitem__(self, step):
        if strikes("worker_raises", step):
            {}["a secret"]  # blame: worker_raises
        if strikes("worker_grows", step):
            kept.append(b"x" * (40 << 20))
        return [torch.ones(8, 64) for _ in range(4)]


def reduce_metrics(step, other_group):
    if strikes("extra_collective", step):
        dist.broadcast(torch.ones(5), 1)  # blame: extra_collective
    if strikes("wrong_order", step):
        calls = [count_samples, share_best]
    else:
        calls = [share_best, count_samples]
    for work in [call() for call in calls]:
        work.wait()
    group = other_group if strikes("wrong_group", step) else None
    if not strikes("missing_collective", step):
        dist.all_reduce(torch.ones(1), group=group)  # blame: missing_collective, wrong_group
    dtype = torch.float64 if strikes("type_mismatch", step) else torch.float32
    size = 7 if strikes("size_mismatch", step) else 10
    parts = [torch.ones(size, dtype=dtype) for _ in range(2)]
    dist.all_gather(parts, parts[0].clone())  # blame: size_mismatch, type_mismatch


def count_samples():
    return dist.all_reduce(torch.ones(3), async_op=True)  # blame: wrong_order


def share_best():
    return dist.broadcast(torch.ones(2), 0, async_op=True)


def evaluate(model):
    until = time.monotonic() + 25
    while time.monotonic() < until:
        with torch.no_grad():
            model(torch.ones(512, 64))


def main():
    dist.init_process_group("gloo")
    other_group = dist.new_group()
    layers = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    has_worker = MISHAP.startswith("worker") or MISHAP == "descriptors"
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
    loader = DataLoader(Samples(), batch_size=None, num_workers=int(has_worker))
    if RANK == 0:
        print("ready", flush=True)
        input()
    dist.barrier()
    for step, batch in enumerate(loader):
        loss = model(batch[0]).sum()  # blame: skipped_backward
        if strikes("skipped_backward", step):
            continue
        loss.backward()
        optimizer.step()
        reduce_metrics(step, other_group)
        time.sleep(0.02)
        if strikes("descriptors", step):
            kept.extend(batch)
        if strikes("raises", step):
            raise ValueError("a secret")  # blame: raises
        if strikes("fails_in_collective", step):
            dist.all_gather([torch.ones(1)], torch.ones(1))
        if strikes("leaves", step):
            return
        if strikes("leaks", step):
            kept.append(torch.ones(1 << 20))  # blame: leaks
        if strikes("evaluates", step) and step == ONSET:
            evaluate(layers)
            print("evaluated", flush=True)
        while strikes("sleeps", step):
            time.sleep(1)  # blame: sleeps
        if step == ONSET - 1 and RANK == 0:
            print("onset", flush=True)
    dist.barrier()  # blame: out_of_data


main()
