"""Does what breaks a job under return probes, and prints results that depend on every bit.

It pauses for a line of input before it starts, and again deep inside a backward pass.
"""

import os
import sys
import threading
import time

import torch
from torch.profiler import record_function


def pause():
    print("paused", flush=True)
    sys.stdin.readline()


class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, on_backward):
        context.on_backward = on_backward
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        context.on_backward()
        raise ValueError("bad gradient")


def misbehave(on_backward):
    for _ in range(5):
        with record_function("work"):
            loss = model(torch.randn(8, 32)).square().sum()
            loss.backward()
        optimizer.step()
        print(loss.item().hex())
    try:
        with record_function("too large"):
            torch.empty(1 << 50)
    except RuntimeError as error:
        print("caught", "allocate" in str(error))
    try:
        with record_function("doomed"):
            Faulty.apply(model(torch.randn(8, 32)), on_backward).sum().backward()
    except ValueError as error:
        print("caught", error, flush=True)
    with record_function("forking"):
        child = os.fork()
    if child == 0:
        with record_function("in the child"):
            print("child", model(torch.ones(32)).sum().item().hex(), flush=True)
        os._exit(3)
    print("child's status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def linger():
    with record_function("lingering"):
        lingering.set()
        time.sleep(3600)


torch.manual_seed(0)
model = torch.nn.Linear(32, 32)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
lingering = threading.Event()
pause()
threading.Thread(target=linger, daemon=True).start()
lingering.wait()
misbehave(on_backward=lambda: None)
misbehave(on_backward=pause)
misbehave(on_backward=lambda: None)
sys.exit(7)
