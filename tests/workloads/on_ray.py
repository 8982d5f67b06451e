"""Two trainers and a rollout worker as Ray's actors, which run until the given file exists.

As under Ray Train, each trainer is told its rank well after it has imported PyTorch.
Once that file exists with the suffix `.away`, rank 0 waits for a task that shows no work here.
"""

import os
import sys
import time
from pathlib import Path

import ray

stop = Path(sys.argv[1])
away = stop.with_suffix(".away")


@ray.remote(num_cpus=0)
def roll_out_elsewhere():
    time.sleep(1000)


@ray.remote(num_cpus=0)
class Actor:
    def load(self):
        import torch

        self.model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))

    def train(self, rank):
        import torch

        os.environ.update(
            RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500"
        )
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(self.model)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
        while True:
            model(torch.ones(8, 256)).mean().backward()
            optimizer.step()
            time.sleep(0.05)
            if rank == 0 and away.exists():
                ray.get(roll_out_elsewhere.remote())

    def roll_out(self):
        import torch

        while True:
            with torch.no_grad():
                self.model(torch.ones(2048, 256))
            time.sleep(1000 if away.exists() else 0.02)


ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80 << 20, _temp_dir=sys.argv[2])
actors = [Actor.remote() for _ in range(3)]
ray.get([actor.load.remote() for actor in actors])
time.sleep(2)
running = [actors[0].train.remote(0), actors[1].train.remote(1), actors[2].roll_out.remote()]
while not stop.exists():
    ray.get(ray.wait(running, timeout=0.2)[0])
