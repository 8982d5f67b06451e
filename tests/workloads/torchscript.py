"""Scripted functions that compute, and that block in Python. Each line of input is evaluated."""

import json
import sys
import time

import torch
from torch._C._profiler import gather_traceback, symbolize_tracebacks

# The public name is gone from recent releases.
from torch.jit._script import script

seen = []


@torch.jit.ignore
def pause(x: torch.Tensor) -> torch.Tensor:
    (frames,) = symbolize_tracebacks([gather_traceback(python=False, script=True, cpp=False)])
    seen[:] = [[frame["filename"], frame["name"], frame["line"]] for frame in frames]
    print(json.dumps(seen), flush=True)
    sys.stdin.readline()
    return x


def multiply(x: torch.Tensor) -> torch.Tensor:
    return torch.cumprod(x, 0)  # The line that multiplies.


def order(x: torch.Tensor) -> torch.Tensor:
    y = x + 1
    return torch.sort(y[:40])[0]  # The line that sorts.


class Block(torch.nn.Module):
    def forward(self, x: torch.Tensor, waits: bool) -> torch.Tensor:
        x = multiply(x)  # The call that multiplies.
        if waits:
            x = pause(x)
        return order(x)  # The call that sorts.


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x: torch.Tensor, waits: bool) -> torch.Tensor:
        return self.block(x, waits)  # The call of the block.


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        model(data, False)  # The call of the model.


def block():
    model(data, True)


model, data = script(Model()), torch.rand(400, 400) + 0.55
print(flush=True)
for line in iter(sys.stdin.readline, ""):
    print(json.dumps(eval(line)), flush=True)
