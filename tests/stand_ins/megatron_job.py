"""A stand-in with Megatron's module and function names, and nothing else of it."""

import sys
import types

NAMES = ["megatron.training.training", "megatron.core.pipeline_parallel"]
training, pipeline = (sys.modules.setdefault(name, types.ModuleType(name)) for name in NAMES)
pipeline.schedules = types.ModuleType("schedules")


def forward_step():
    pass


def train_step():
    for _ in range(2):
        forward_step()


training.train_step, pipeline.schedules.forward_step = train_step, forward_step
print(flush=True)
input()
for _ in range(5):
    train_step()
print(flush=True)
input()
