"""One process with no DDP, two optimizers and gradient accumulation. Prints its step edges."""

import json
import sys
import time

import torch
from torch import nn
from torch.profiler import record_function
from torch.utils.data import DataLoader

first, second = nn.Linear(64, 64), nn.Linear(64, 64)
optimizers = [torch.optim.SGD(first.parameters(), lr=0.01), torch.optim.Adam(second.parameters())]
print(flush=True)
sys.stdin.readline()

edges = []
for index, batch in enumerate(DataLoader(torch.randn(24, 64), batch_size=1), start=1):
    second(first(batch)).sum().backward()
    if index % 2 == 0:
        optimizers[0].step()
        before = time.time_ns()
        optimizers[1].step()
        edges.append((before, time.time_ns()))

# These two cross instead of nesting.
early, late = record_function("early"), record_function("late")
times = [time.time_ns()]
for edge in (early.__enter__, late.__enter__):
    edge()
    times.append(time.time_ns())
for crossing in (early, late):
    crossing.__exit__(None, None, None)
    times.append(time.time_ns())
print(json.dumps({"edges": edges, "crossing": times}), flush=True)
