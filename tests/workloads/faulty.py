"""A DDP job that trains on demand, with the fault that it is told to have.

Each line of input is a plan in JSON. It is answered with each step's length, and with how long
each step was held up by the job's own clock. A comment marks the line to blame for each fault.
"""

import collections
import gc
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

BATCH = 8
decoding_s = multiprocessing.Value("d", 0, lock=False)
table_lock, other_lock = threading.Lock(), threading.Lock()


def build(name):
    if name == "transformer":
        layer = nn.TransformerEncoderLayer(128, nhead=4, dim_feedforward=512, batch_first=True)
        model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        return model, (32, 128), torch.optim.AdamW
    blocks = [[nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()] for _ in range(6)]
    return nn.Sequential(*itertools.chain(*blocks)), (16, 40, 40), torch.optim.SGD


class Batches(IterableDataset):
    def __init__(self, shape):
        self.batch = torch.randn(BATCH, *shape)

    def __iter__(self):
        while True:
            if decoding_s.value:
                time.sleep(decoding_s.value)  # blame: data, data-worker
            yield self.batch


class Fault:
    """Each method is called once a step, and takes about `self.s` seconds."""

    def __init__(self, plan):
        self.s, self.step_s, self.folder = plan["lost_s"], plan["step_s"], Path(plan["folder"])
        self.kept, self.is_over, self.helper = collections.deque(), False, None
        self.chance, self.calls = random.Random(plan["seed"]), 0
        self.asked, self.taken = threading.Semaphore(0), threading.Semaphore(0)

    def start(self, target):
        if not self.helper:
            self.helper = threading.Thread(target=target, daemon=True)
            self.helper.start()

    def end(self):
        self.is_over, decoding_s.value = True, 0
        self.asked.release()
        (self.folder / "crowded").unlink(missing_ok=True)
        self.kept.clear()
        gc.collect()

    def gc(self):
        count = int(self.s * 1.2e6)
        self.kept.append([[[]] for _ in range(count)])  # blame: gc
        if len(self.kept) > 8:
            self.kept.popleft()

    def gc_full(self):
        self.calls += 1
        if self.calls % max(2, round(0.12 / self.s)) == 0:
            gc.collect()  # blame: gc-full

    def gil(self):
        def summarise():
            while self.asked.acquire() and not self.is_over:
                sum(range(int(self.s * 6e7)))  # blame: gil

        self.start(summarise)
        self.asked.release()

    def lock(self):
        def refresh():
            while self.asked.acquire() and not self.is_over:
                with table_lock:
                    self.taken.release()
                    time.sleep(self.s)  # blame: lock

        self.start(refresh)
        self.asked.release()
        self.taken.acquire()
        with table_lock:
            pass

    def data(self):
        decoding_s.value = self.s

    def data_worker(self):
        decoding_s.value = self.step_s + self.s

    def fsync(self):
        until = time.perf_counter() + self.s
        with (self.folder / "metrics.log").open("ab", buffering=0) as log:
            while time.perf_counter() < until:
                log.write(bytes(1 << 16))
                os.fsync(log.fileno())  # blame: fsync

    def neighbour(self):
        (self.folder / "crowded").touch()

    def compute(self):
        matrix, until = torch.eye(192), time.thread_time() + self.s
        while time.thread_time() < until:
            matrix = matrix @ matrix  # blame: compute, moving, slight

    moving = slight = compute

    def batch(self):
        pass

    def leak(self):
        self.kept.append(torch.ones(1 << 18))  # blame: leak

    def checkpoint(self):
        self.calls += 1
        if self.calls % 50 == 1:
            with (self.folder / "checkpoint").open("wb") as file:
                torch.save(torch.zeros(1 << 24), file)
                os.fsync(file.fileno())

    def sleep(self):
        time.sleep(1000)  # blame: sleep

    def spin(self):
        for _ in iter(int, 1): pass  # blame: spin  # fmt: skip  # noqa: E701

    def deadlock(self):
        def take(first, second):
            with first:
                time.sleep(0.1)
                second.acquire()  # blame: deadlock

        self.start(lambda: take(other_lock, table_lock))
        take(table_lock, other_lock)

    def kill(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def crash(self):
        raise ValueError("the loss is not a number")


class Clocks:
    """What the job itself can tell of the time that a fault takes."""

    def __init__(self):
        self.gc_s = 0
        gc.callbacks.append(self.on_collection)

    def on_collection(self, phase, _):
        self.gc_s += time.perf_counter() * (1 if phase == "stop" else -1)


def train(plan, model, optimizer, loaders, clocks):
    rank, name, fault = dist.get_rank(), plan["fault"], Fault(plan)
    batches = loaders["worker" if plan["has_worker"] else "inline"]
    cpus = sorted(os.sched_getaffinity(0))
    if name == "neighbour":
        os.sched_setaffinity(0, [cpus[0] if rank == plan["rank"] else cpus[-1]])
    steps = []
    for step in range(plan["steps"]):
        culprit = fault.chance.randrange(2) if name == "moving" else plan["rank"]
        is_hit = name and step >= plan["onset"] and rank == culprit
        began, gc_s = time.perf_counter(), clocks.gc_s
        if is_hit:
            getattr(fault, name.replace("-", "_"))()
        batch = next(batches)
        fetched = time.perf_counter()
        if is_hit and name == "batch":
            batch = batch.repeat(4, *[1] * (batch.dim() - 1))[: round(BATCH * plan["slowdown"])]
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        held_s = clocks.gc_s - gc_s if name in ("gc", "gc-full") else fetched - began
        steps.append((time.perf_counter() - began, held_s))
        if step == plan["onset"] and rank == 0:
            (fault.folder / "begun").touch()
    os.sched_setaffinity(0, cpus)
    fault.end()
    return steps


def main(name):
    module, shape, optimizer_type = build(name)
    # The worker is forked before there are any other threads.
    loaders = {
        kind: iter(DataLoader(Batches(shape), batch_size=None, num_workers=workers))
        for kind, workers in [("inline", 0), ("worker", 1)]
    }
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(module, bucket_cap_mb=1)
    optimizer, clocks = optimizer_type(model.parameters(), lr=1e-4), Clocks()
    while True:
        lines = [sys.stdin.readline() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(lines)
        if not lines[0]:
            break
        steps = [None] * dist.get_world_size()
        dist.all_gather_object(
            steps, train(json.loads(lines[0]), model, optimizer, loaders, clocks)
        )
        if dist.get_rank() == 0:
            print(json.dumps(steps), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
    # gloo's threads abort the process if they ask for the GIL while Python shuts down.
    os._exit(0)
