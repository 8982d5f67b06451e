"""Reads the clock in a loop, below a stack as deep as a real model's, and adds up the gaps.

Each line of input is answered with the share of a second that interrupts took from the loop.
"""

import sys
import time

import torch
from torch import nn

# Shorter is the loop itself. Longer is another process, or the hypervisor.
INTERRUPT_NS = range(1_000, 500_000)


class Clock(nn.Module):
    def forward(self, _: torch.Tensor) -> float:
        taken, start = 0, time.perf_counter_ns()
        last = start
        while last < start + 1_000_000_000:
            now = time.perf_counter_ns()
            taken += now - last if now - last in INTERRUPT_NS else 0
            last = now
        return taken / (last - start)


model: nn.Module = Clock()
for _ in range(8):
    model = nn.Sequential(model)
while sys.stdin.readline():
    print(model(torch.empty(0)), flush=True)
