"""Allocates from the stand-in for Ascend's driver, eight PyTorch modules deep.

Each line gives a number of allocations and a rate. The answer is the mean seconds that one took,
and the rate that was reached.
"""

import ctypes
import sys
import time

import torch

hal = ctypes.CDLL(sys.argv[1])
ON_DEVICE = 1 << 10


def allocate(count: int, per_second: float) -> tuple[float, float]:
    address, spent_ns, began = ctypes.c_void_p(), 0, time.perf_counter()
    place = ctypes.byref(address)
    for number in range(count):
        while time.perf_counter() < began + number / per_second:
            pass
        before_ns = time.perf_counter_ns()
        hal.halMemAlloc(place, 4096, ON_DEVICE)
        spent_ns += time.perf_counter_ns() - before_ns
        hal.halMemFree(address)
    return spent_ns / count / 1e9, count / (time.perf_counter() - began)


class Layer(torch.nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.inner = Layer(depth - 1) if depth > 1 else allocate

    def forward(self, count: int, per_second: float) -> object:
        return self.inner(count, per_second)


model = Layer(8)
for line in sys.stdin:
    count, per_second = line.split()
    print(*model(int(count), float(per_second)), flush=True)
