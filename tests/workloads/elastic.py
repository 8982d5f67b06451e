"""A DDP job that trains until the file that it is given exists. A restart does so anew."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

stop = Path(sys.argv[1] + os.environ["TORCHELASTIC_RESTART_COUNT"])
# The launcher's store would still hold the addresses from before a restart.
seat = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
dist.init_process_group("gloo", init_method=f"file://{stop}.store", **seat)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
is_over = torch.zeros(1)
while not is_over:
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    time.sleep(0.02)
    dist.all_reduce(is_over.fill_(stop.exists()))
dist.destroy_process_group()
# gloo's threads abort the process if they ask for the GIL while Python shuts down.
os._exit(0)
