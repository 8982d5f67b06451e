"""Trains the model named first, on demand: a line with a number is answered with that many steps.

The answer has the times before and after the end of each. Words after the first vary the loop.
"""

import json
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader


def build(name):
    if name == "nested":
        model = nn.Linear(128, 128)
        for _ in range(60):
            model = nn.Sequential(nn.Softsign(), model)
        return model, (64, 128)
    # Convolutions run in generated code, and matrix products in hand-written code.
    attention = nn.TransformerEncoderLayer(256, nhead=4, dim_feedforward=256, batch_first=True)
    return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Flatten(2), attention), (8, 16, 16)


model, shape = build(sys.argv[1])
parameters = list(model.parameters())
optimizers = [torch.optim.SGD(parameters[:1], lr=1e-3), torch.optim.AdamW(parameters[1:])]
batches = iter(DataLoader(torch.randn(1, *shape).expand(100_000, *shape), batch_size=4))
if "compiled" in sys.argv:
    model = torch.compile(model, backend="aot_eager")


def train_step():
    for _ in range(2):
        model(next(batches)).square().mean().backward()
    optimizers[0].step()
    before = time.time_ns()
    optimizers[1].step()
    return before


step = torch.compile(train_step, backend="eager") if "compiled-step" in sys.argv else train_step
for line in sys.stdin:
    edges = []
    for _ in range(int(line)):
        edges.append((step(), time.time_ns()))
        model.zero_grad()
    print(json.dumps(edges), flush=True)
