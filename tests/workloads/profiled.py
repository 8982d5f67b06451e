"""Trains some steps under torch.profiler once it is told to, and writes the trace to a file."""

import sys

import torch
from torch.profiler import profile, record_function

model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def step(number):
    with record_function(f"batch {number}"):
        model(torch.ones(64, 64)).sum().backward()
    optimizer.step()


print(flush=True)
input()
step(0)
with profile() as profiler:
    for number in range(1, 6):
        step(number)
step(6)
profiler.export_chrome_trace(sys.argv[1])
