"""Trains twice: with the mistake that the first argument names, and then as the advice says.

Each run begins after a line of input, and ends by printing its mean step in milliseconds.
"""

import contextlib
import ctypes
import gc
import itertools
import logging
import mmap
import os
import socket
import subprocess
import sys
import threading
import time
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

MISTAKE, STEPS = sys.argv[1], int(sys.argv[2])
RANK, HAS_PEERS = int(os.environ["RANK"]), "MASTER_ADDR" in os.environ
WIDTH, BATCH = 256, 256
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory():
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(2000))  # blame: host_work, costly_batches, regresses


class Samples:
    def __init__(self, mistake):
        self.mistake = mistake

    def __getitem__(self, _):
        if self.mistake in ("few_workers", "more_workers"):
            time.sleep(0.008)  # blame: few_workers
        if self.mistake == "costly_batches":
            spin(0.006)
        if self.mistake == "slow_storage":
            descriptor = os.open("shard", os.O_RDONLY | os.O_DIRECT)
            os.readv(descriptor, [mmap.mmap(-1, 1 << 16)])  # blame: slow_storage
            os.close(descriptor)
        return torch.ones(BATCH, WIDTH)


def start_background_work(_):
    """Each worker takes a third of a CPU, however few batches it makes."""

    def work():
        while True:
            spin(0.002)
            time.sleep(0.004)

    threading.Thread(target=work, daemon=True).start()


def epochs(loader):
    while True:
        yield from loader  # blame: worker_starts


def batches(has):
    if MISTAKE == "no_loader":
        return itertools.repeat(torch.ones(BATCH, WIDTH))
    name, options = MISTAKE if has(MISTAKE) else None, {"sampler": range(10**9)}
    if MISTAKE == "worker_starts":
        options = {"sampler": range(STEPS // 4), "num_workers": 1, "persistent_workers": not name}
        options["multiprocessing_context"] = "spawn"
    elif MISTAKE == "few_workers" and not name:
        name, options["num_workers"] = "more_workers", 4
    elif MISTAKE == "many_workers":
        options["num_workers"] = 4 * os.cpu_count() if name else 1
        options["worker_init_fn"] = start_background_work
    return epochs(DataLoader(Samples(name), batch_size=None, **options))


def connect():
    def answer(client):
        while client.recv(1):
            time.sleep(0.008)
            client.send(b".")

    server = socket.create_server(("127.0.0.1", 0))
    tracker = socket.create_connection(server.getsockname(), timeout=60)
    threading.Thread(target=answer, args=(server.accept()[0],), daemon=True).start()
    return tracker


def evaluate(model, loader):
    with torch.no_grad():
        for batch in loader:
            model(batch)  # blame: evaluates, no_loader


def after_step(has, step, model, helpers):
    if has("socket"):
        helpers["tracker"].send(b".")
        helpers["tracker"].recv(1)  # blame: socket
    if has("pipe"):
        os.write(helpers["child"].stdin.fileno(), b"\n")
        os.read(helpers["child"].stdout.fileno(), 1)  # blame: pipe
    if has("child"):
        subprocess.run(["sleep", "0.01"], check=True)  # blame: child
    if has("sleep"):
        time.sleep(0.008)  # blame: sleep
    if MISTAKE == "checks":
        for _ in range(4):
            dist.all_reduce(torch.ones(1))
    if has("regresses"):
        spin(helpers["step_s"] * 0.03)
    if has("logs"):
        helpers["log"].error("a step" * 1000)  # blame: logs
    if has("host_work"):
        spin(0.008)
    if has("saves") and step % 50 == 25:
        torch.save(helpers["state"], "checkpoint")  # blame: saves
    if has("evaluates") and step % 50 == 25:
        evaluate(model, DataLoader(Samples(None), batch_size=None, sampler=range(150)))
    if has("no_loader") and step % 50 == 25:
        evaluate(model, [torch.ones(BATCH, WIDTH)] * 150)
    if MISTAKE == "page_faults":
        torch.ones(10 << 20)
    if MISTAKE == "collects" and (step + 5 * RANK * has("collects")) % 10 == 0:
        gc.collect()


def train(model, is_fixed, helpers):
    def has(name):
        return name == MISTAKE and not is_fixed

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    torch.set_num_threads(4 * os.cpu_count() if has("threads") else 1)
    torch.autograd.set_detect_anomaly(has("anomalies"))
    is_confined = has("confined") or MISTAKE == "costly_batches"
    for tid in map(int, os.listdir("/proc/self/task")):
        # The threads of the last run's loader may be ending.
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(tid, helpers["cpus"][:1] if is_confined else helpers["cpus"])
    if not has("page_faults"):
        keep_freed_memory()
    scale = (
        torch.compile(lambda loss, name: loss * len(name), backend="aot_eager")
        if MISTAKE == "recompiles"
        else None
    )
    loader = batches(has)

    def step(number):
        batch = next(loader)
        for is_last in [False, False, True] if MISTAKE == "accumulates" else [True]:
            with contextlib.nullcontext() if is_last or not is_fixed else model.no_sync():
                loss = model(batch[:16] if MISTAKE == "accumulates" else batch).mean()
                if scale:
                    loss = scale(loss, str(number // 10 * has(MISTAKE)))  # blame: recompiles
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(has, number, model, helpers)

    for _ in range(5):
        began = time.monotonic()
        step(0)
        helpers["step_s"] = min(helpers["step_s"], time.monotonic() - began)
    meet("ready")
    began = time.monotonic()
    for number in range(STEPS):
        step(number)
    meet(1e3 * (time.monotonic() - began) / STEPS)


def meet(message):
    if RANK == 0:
        print(message, flush=True)
        input()
    if HAS_PEERS:
        dist.barrier()


def main():
    warnings.filterwarnings("ignore", "This DataLoader will create")
    model = nn.Sequential(*(it for _ in range(6) for it in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))
    if HAS_PEERS:
        dist.init_process_group("gloo")
    # With those checks, DDP on gloo crashes in PyTorch 2.16.
    if HAS_PEERS and MISTAKE != "checks":
        model = nn.parallel.DistributedDataParallel(model)
    helpers = {"cpus": sorted(os.sched_getaffinity(0)), "log": logging.getLogger("job")}
    helpers["step_s"] = 1
    if MISTAKE == "logs":
        slow_reader = "import os, time\nwhile os.read(0, 6001): time.sleep(0.015)"
        helpers["reader"] = subprocess.Popen(
            [sys.executable, "-c", slow_reader], stdin=subprocess.PIPE, text=True
        )
        helpers["log"].addHandler(logging.StreamHandler(helpers["reader"].stdin))
    if MISTAKE == "socket":
        helpers["tracker"] = connect()
    if MISTAKE == "pipe":
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        helpers["child"] = subprocess.Popen(
            ["sh", "-c", "while read _; do sleep 0.01; echo; done"], **pipes
        )
    if MISTAKE == "saves":
        helpers["state"] = [torch.ones(8) for _ in range(10_000)]
    if MISTAKE == "recompiles":
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = (
            1000
        )
    for is_fixed in (False, True):
        train(model, is_fixed, helpers)


if __name__ == "__main__":
    main()
    # gloo's threads abort the process if they ask for the GIL while Python shuts down.
    os._exit(0)
