"""The job that is traced. Each line of its input names a method of `Job`, and gets an answer."""

import contextlib
import json
import os
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .calls import COPIED, PINNED, REDUCED, ROUNDS, TENSOR, TOO_MUCH

with contextlib.suppress(ImportError):
    __import__("torch_npu")

RANK = int(os.environ.get("RANK", 0))
WIDTH, LAYERS, TOKENS = 512, 8, 512
# A step of this length keeps the device busy for several times as long as the host.
STEP_S = 0.04


class Job:
    def __init__(self) -> None:
        self.kept: list[Tensor] = []

    def start(self) -> dict[str, Any]:
        """Takes a device. Until then the process has only imported PyTorch."""
        if not torch.accelerator.is_available():
            return {}
        count = torch.accelerator.device_count()
        self.device = torch.device(str(torch.accelerator.current_accelerator()), RANK % count)
        torch.accelerator.set_device_index(self.device)
        self.runtime: Any = torch.get_device_module(self.device)
        self.square = torch.ones(2048, 2048, device=self.device)
        facts = self.runtime.get_device_properties(self.device)
        return {"model": facts.name, "devices": count, "torch": torch.__version__}

    def connect(self, store: str, size: int) -> None:
        backend = "hccl" if self.device.type == "npu" else "nccl"
        dist.init_process_group(backend, f"file://{store}", rank=RANK, world_size=size)

    def make_calls(self, store: str) -> None:
        kept = [torch.empty(TENSOR, dtype=torch.uint8, device=self.device).fill_(1)]
        kept.append(torch.empty(PINNED, dtype=torch.uint8, pin_memory=True))
        torch.empty(COPIED, dtype=torch.uint8).to(self.device)
        with contextlib.suppress(RuntimeError):
            torch.empty(TOO_MUCH, dtype=torch.uint8, device=self.device)
        self.connect(store, 1)
        for _ in range(ROUNDS):
            dist.all_reduce(torch.ones(REDUCED // 4, device=self.device))
        torch.accelerator.synchronize()
        dist.destroy_process_group()
        del kept
        torch.accelerator.empty_cache()

    def reserve(self) -> int:
        """Returns by how much PyTorch's reserve has grown."""
        before = torch.accelerator.memory_reserved()
        self.kept += [torch.empty(TENSOR, dtype=torch.uint8, device=self.device) for _ in range(3)]
        return torch.accelerator.memory_reserved() - before

    def build(self, rows: int = 0, is_distributed: bool = False) -> int:
        """With no `rows`, it takes as many as make a step of `STEP_S`. Returns their number."""
        torch.manual_seed(0)
        layers = (nn.TransformerEncoderLayer(WIDTH, 8, batch_first=True) for _ in range(LAYERS))
        self.model: nn.Module = nn.Sequential(*layers).to(self.device, torch.bfloat16)
        if is_distributed:
            self.model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)
        self.batch = torch.randn(rows or 64, TOKENS, WIDTH, device=self.device).bfloat16()
        self.train(3)
        if rows:
            return rows
        return self.build(max(1, round(64e3 * STEP_S / self.train(5, ["sync"])["step_ms"])))

    def step(self) -> Tensor:
        loss: Tensor = self.model(self.batch).float().square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def train(self, steps: int, habits: list[str] | None = None, fault: str = "") -> dict[str, Any]:
        """`habits` follow each step. So does the `fault`, from halfway on. Times are means."""
        ends, waits = [time.perf_counter()], []
        for step in range(steps):
            loss = self.step()
            began = time.perf_counter()
            if "sync" in (habits or []):
                loss.item()
            waits.append(time.perf_counter() - began)
            for habit in habits or []:
                self.indulge(habit, step > steps // 2 and fault == "skip")
            if step > steps // 2:
                self.indulge(fault)
            ends.append(time.perf_counter())
        torch.accelerator.synchronize()
        return {
            "step_ms": 1e3 * (time.perf_counter() - ends[0]) / steps,
            "wait_ms": 1e3 * statistics.mean(waits),
            "reserved": torch.accelerator.memory_reserved(),
        }

    def indulge(self, what: str, is_skipped: bool = False) -> None:
        match what:
            case "host_work":
                self.prepare_on_the_host(STEP_S / 2)
            case "sleep":
                time.sleep(2 * STEP_S)
            case "stop":
                time.sleep(3600)
            case "kernels":
                for _ in range(40):
                    self.square @ self.square
            case "empty_cache":
                torch.accelerator.empty_cache()
            case "reduce" if not is_skipped:
                dist.all_reduce(self.square[0, :5].clone())
            case "bad_index":
                self.square[torch.tensor([1 << 20], device=self.device)].sum().item()
            case "too_much":
                torch.empty(TOO_MUCH, dtype=torch.uint8, device=self.device)

    def prepare_on_the_host(self, seconds: float) -> None:
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass

    def replay(self, steps: int) -> None:
        """Runs whole steps as a captured graph."""
        stream, graph = self.runtime.Stream(), self.runtime.CUDAGraph()
        with self.runtime.stream(stream):
            self.train(3)
        with self.runtime.graph(graph):
            self.step()
        for _ in range(steps):
            graph.replay()
        torch.accelerator.synchronize()

    def profile(self, steps: int, path: str) -> dict[str, float]:
        """The number and the milliseconds of the kernels in a step, by torch.profiler."""
        with torch.profiler.profile() as profiler:
            self.train(steps)
        profiler.export_chrome_trace(path)
        with open(path) as file:
            kernels = [it for it in json.load(file)["traceEvents"] if it.get("cat") == "kernel"]
        return {"count": len(kernels) / steps, "ms": sum(it["dur"] for it in kernels) / 1e3 / steps}


def requests() -> Iterator[tuple[str, list[Any]]]:
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        yield name, arguments


if __name__ == "__main__":
    job = Job()
    # Libraries print to standard output too.
    with open(int(sys.argv[1]), "w", buffering=1) as answers:
        for name, arguments in requests():
            print(json.dumps(getattr(job, name)(*arguments)), file=answers)
