"""Training with very many ranges, threads or workers. Each line of input is evaluated."""

import json
import sys
import threading
import time
import warnings

import torch
from torch.utils.data import DataLoader

warnings.filterwarnings("ignore", "This DataLoader will create")
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
is_stuck = threading.Event()


class Samples:
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        with torch.profiler.record_function("load"):
            time.sleep(self.seconds)  # The line that loads.
        return torch.ones(8)


def train(steps, ranges=0, load_s=0, workers=0):
    """Returns the times before and after each step's end."""
    edges = []
    for batch in DataLoader(Samples(steps, load_s), num_workers=workers):
        for _ in range(ranges):
            with torch.profiler.record_function("layer"):
                pass
        model(batch).sum().backward()
        before = time.time_ns()
        optimizer.step()
        edges.append((before, time.time_ns()))
        optimizer.zero_grad()
        time.sleep(0.02)
    return edges


def skip_the_wrapper():
    """As a compiled optimizer does."""
    optimizer.step = lambda: None


def doze(gets_stuck):
    while not (gets_stuck and is_stuck.is_set()):
        time.sleep(0.5)
    threading.Event().wait()  # The line where it is stuck.


def start_threads(count):
    """Returns the id of the first, which can get stuck."""
    threads = [threading.Thread(target=doze, args=[not n], daemon=True) for n in range(count)]
    for thread in threads:
        thread.start()
    return threads[0].native_id


print(flush=True)
for line in iter(sys.stdin.readline, ""):
    print(json.dumps(eval(line)), flush=True)
