"""Processes that only run a model. Each line of input is an expression, whose value is printed."""

import multiprocessing
import os
import queue
import sys
import threading
import time

import torch
from torch import nn

WIDTH = 256


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))

    def forward(self, batch, trouble=None):
        while trouble == "sticks":
            time.sleep(1)  # blame: sticks
        if trouble == "raises":
            raise ValueError("a bad request")  # blame: raises
        return self.layers(batch)


model = Policy()
requests, replies = queue.Queue(), queue.Queue()


def answer():
    while True:
        rows, trouble = requests.get()
        with torch.no_grad():
            replies.put(model(torch.ones(rows, WIDTH), trouble))


def serve(seconds, rows=1024, pause_s=0.0, trouble=None):
    """Another thread runs the model. Returns the number of requests."""
    until, count = time.monotonic() + seconds, 0
    while time.monotonic() < until:
        requests.put((rows, trouble))
        replies.get()
        time.sleep(pause_s)
        count += 1
    return count


@torch.no_grad()
def generate(seconds, trouble=None, rows=1024):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        model(torch.ones(rows, WIDTH), trouble)


def train(steps, before_each=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    for _ in range(steps):
        before_each()
        model(torch.ones(256, WIDTH)).mean().backward()
        optimizer.step()


def roll_out(pipe):
    while True:
        pipe.send(generate(*pipe.recv()))


def start_rollout_worker(method):
    global pipe
    context = multiprocessing.get_context(method)
    pipe, its_end = context.Pipe()
    worker = context.Process(target=roll_out, args=[its_end], daemon=True)
    worker.start()
    return worker.pid


def learn(steps, *rollout):
    train(steps, lambda: (pipe.send(rollout), pipe.recv()))


if __name__ == "__main__":
    threading.Thread(target=answer, daemon=True).start()
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        print(eval(line) or 0, flush=True)
