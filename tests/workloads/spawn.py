"""Two trainers from mp.spawn, with no launcher's variables. Prints each one's index and pid."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.multiprocessing as mp


def train(index, finish):
    parameter = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([parameter], lr=0.001)
    os.write(1, f"{index} {os.getpid()}\n".encode())
    while not finish.exists():
        parameter.sum().backward()
        optimizer.step()
        time.sleep(0.01)


if __name__ == "__main__":
    # It starts first, and looks like a trainer from outside.
    manager = mp.get_context("spawn").Manager()
    mp.spawn(train, args=(Path(sys.argv[1]),), nprocs=2)
