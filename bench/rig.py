"""The job and the daemon, as the benchmark drives them."""

import importlib.util
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any, Protocol

BINARIES = Path(os.environ["SYSTRACE_BIN"])
RANKS = 2
SAMPLE_RATE = 49
# After this long the guard has acted, and the recording of a steady job is brief.
SETTLING_S = 12
# torch.profiler would otherwise log each start and stop amid the table.
JOB_SETTINGS = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "KINETO_LOG_LEVEL": "6"}


def row(measure: str, result: str, target: str = "") -> None:
    print(f"| {measure} | {result} | {target} |", flush=True)


def interval(*parts: list[float]) -> tuple[float, float]:
    """The sum of the means, and how far its 95% interval reaches to either side."""
    variance = sum(statistics.variance(part) / len(part) for part in parts)
    # Student's t, to within 1% from five values on.
    freedom = min(map(len, parts)) - 1
    return sum(map(statistics.fmean, parts)), (
        1.96 + 2.4 / freedom + 3.2 / freedom**2
    ) * variance**0.5


def stream(pipe: IO[str] | None) -> IO[str]:
    assert pipe is not None
    return pipe


def children(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for threads in lists for child in threads.read_text().split()]


class Tracer(Protocol):
    def stop(self) -> object: ...


class Job:
    def __init__(self, size: str, ranks: int = RANKS, before: tuple[str, ...] = ()) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        self.process = subprocess.Popen(
            [*before, sys.executable, "-m", "torch.distributed.run", *launch, "bench/job.py", size],
            env=os.environ | JOB_SETTINGS,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self.process.pid
        self.train(20)

    def begin(self, steps: int) -> None:
        print(steps, file=stream(self.process.stdin), flush=True)

    def step_times(self) -> list[float]:
        return list(json.loads(stream(self.process.stdout).readline()))

    def train(self, steps: int) -> list[float]:
        self.begin(steps)
        return self.step_times()

    def settle(self) -> None:
        end = time.monotonic() + SETTLING_S
        while time.monotonic() < end:
            self.train(16)

    def obey(self, order: str) -> None:
        print(order, file=stream(self.process.stdin), flush=True)
        self.step_times()

    def close(self) -> None:
        self.process.communicate()


class Daemon:
    """Starts tracing `pid`, and returns once the probes are attached."""

    tolerated: tuple[str, ...] = ()
    # The guard would shed what a benchmark means to measure.
    budget: tuple[str, ...] = ("--budget=off",)

    def __init__(
        self, pid: int | None, output: Path, *flags: str, before: tuple[str, ...] = ()
    ) -> None:
        self.output, self.started_ns = output, time.time_ns()
        command = [*before, f"{BINARIES}/systrace-daemon", f"--output={output}"]
        command += [f"--pid={pid}"] if pid else []
        command += self.budget
        self.process = subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True)
        self.expect("tracing ")

    def expect(self, start: str) -> None:
        line = stream(self.process.stderr).readline()
        while line.startswith(("finding: ", "warning: ", *self.tolerated)):
            line = stream(self.process.stderr).readline()
        if not line.startswith(start):
            self.process.kill()
            raise SystemExit(f"the daemon said: {line}")

    def stop(self) -> tuple[float, float]:
        """Seconds until the recording is complete, and until the daemon has detached."""
        asked = time.monotonic()
        self.process.send_signal(signal.SIGINT)
        self.expect("recorded ")
        complete = time.monotonic()
        self.process.communicate()
        return complete - asked, time.monotonic() - asked

    def family(self) -> list[int]:
        """It and its symboliser."""
        return [self.process.pid, *children(self.process.pid)]

    def cpu_seconds(self) -> float:
        """From the processes' CPU clocks, which unlike /proc are not rounded to ticks."""
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.family())

    def peak_megabytes(self) -> float:
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in self.family()]
        return sum(int(text.partition("VmHWM:")[2].split()[0]) for text in statuses) * 1024 / 1e6

    def megabytes(self) -> float:
        """Resident now, with each page counted once however often they map it."""
        totals = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in self.family()]
        return sum(int(text.partition("\nPss:")[2].split()[0]) for text in totals) * 1024 / 1e6

    def estimated_seconds(self) -> float:
        """What the report says that tracing has taken from a rank so far."""
        command = [f"{BINARIES}/systrace", "report", str(self.output), "--json"]
        (job,) = json.loads(subprocess.check_output(command))["jobs"]
        return float(job["cost_percent"] / 100 * job["seconds"])

    def stacks(self) -> list[list[dict[str, Any]]]:
        """The last stack of each thread so far."""
        command = [f"{BINARIES}/systrace", "stacks", str(self.output), "--json"]
        text = subprocess.run(command, capture_output=True).stdout
        groups = json.loads(text)["groups"] if text else []
        return [thread["stack"] for group in groups for thread in group["threads"]]

    def events(self) -> list[dict[str, Any]]:
        export = [f"{BINARIES}/systrace", "export", str(self.output), "-f", "jsonl", "-o", "-"]
        return [json.loads(line) for line in subprocess.check_output(export).splitlines()]

    def recorded_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.output.rglob("*.seg"))


class GuardedDaemon(Daemon):
    budget = ()


class StandInDaemon(Daemon):
    # The stand-in libraries lack most of PyTorch's functions.
    tolerated = ("warning: cannot see ",)


def evict_symbol_tables() -> None:
    """Drops from the page cache what no process maps, as on a node that has never been traced."""
    torch = importlib.util.find_spec("torch")
    assert torch and torch.origin
    with (Path(torch.origin).parent / "lib/libtorch_cpu.so").open("rb") as library:
        os.posix_fadvise(library.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
