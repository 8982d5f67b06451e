"""One rank of a job that steps for ever. The file in its argument can hold `FAULT RANK`."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEP_S = 0.1


def augment():
    end = time.monotonic() + STEP_S
    while time.monotonic() < end:  # blame: slow
        pass


def wait_for_file(orders):
    while orders.read_text():
        time.sleep(1)  # blame: hang


def main():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer, orders = torch.optim.SGD(model.parameters(), lr=0.01), Path(sys.argv[1])
    print(flush=True)
    while True:
        order = orders.read_text()
        if order == f"slow {dist.get_rank()}":
            augment()
        if order == f"hang {dist.get_rank()}":
            wait_for_file(orders)
        time.sleep(STEP_S)
        optimizer.zero_grad()
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()


main()
