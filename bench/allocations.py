"""What recording an allocation costs, and how many can be recorded and read."""

import json
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from probes import Bpftrace, EmptyProbes, trapping
from rig import BINARIES, Daemon, Tracer, interval, row, stream

ROUNDS = 8
PACE, BLOCK = 2000, 2000
FAST_PACE, FAST_SECONDS = 20_000, 10
EVENTS = 10_000_000


class Allocator:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        build = f"import stand_ins as s; s.build(s.Path('{folder}'), ['libascend_hal.so'])"
        subprocess.run([sys.executable, "-Bc", build], cwd="tests", check=True)
        self.library, pipe = folder / "libascend_hal.so", subprocess.PIPE
        command = [sys.executable, "bench/allocator.py", str(self.library)]
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self.pid = self.process.pid
        self.run(1, PACE)

    def run(self, count: int, per_second: int) -> tuple[float, float]:
        print(count, per_second, file=stream(self.process.stdin), flush=True)
        seconds, rate = stream(self.process.stdout).readline().split()
        return float(seconds), float(rate)


def whole_stacks(daemon: Daemon) -> tuple[int, int]:
    """How many allocations and frees are recorded, and how many of those have all their frames."""
    export = [f"{BINARIES}/systrace", "export", str(daemon.output), "-f", "jsonl", "-o", "-"]
    recorded = whole = 0
    with subprocess.Popen(export, stdout=subprocess.PIPE) as reader:
        for line in reader.stdout or []:
            if line.startswith((b'{"kind":"alloc"', b'{"kind":"free"')):
                recorded += 1
                whole += b'"stack_' not in line[-200:]
    return recorded, whole


def cost(job: Allocator, folders: Iterator[Path]) -> None:
    daemon = Daemon(job.pid, next(folders))
    probes = (job.pid, *trapping(job.pid, job.library.name))
    daemon.stop()
    tracers: dict[str, Callable[[], Tracer]] = {
        "empty": lambda: EmptyProbes(*probes),
        "bpftrace": lambda: Bpftrace(*probes, "@[ustack] = count();"),
        "systrace": lambda: Daemon(job.pid, next(folders)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in [*tracers, "untraced"]}
    order = random.Random(1)
    for _ in range(ROUNDS):
        for name in order.sample(list(seconds), len(seconds)):
            tracer = tracers[name]() if name in tracers else None
            job.run(BLOCK, PACE)
            seconds[name].append(job.run(BLOCK, PACE)[0])
            if tracer:
                tracer.stop()
            if isinstance(tracer, Daemon):
                daemon = tracer

    def over(name: str, base: str) -> str:
        added = [1e6 * (a - b) for a, b in zip(seconds[name], seconds[base], strict=True)]
        return "{:+.1f} ± {:.1f} µs".format(*interval(added))

    stack = next(event for event in daemon.events() if event["kind"] == "alloc")["stack"]
    python = sum(frame["lang"] == "python" for frame in stack)
    recorded, whole = whole_stacks(daemon)
    row("An allocation: empty probes, over none", over("empty", "untraced"))
    frames = f"{python} Python and {len(stack) - python} native frames"
    label = f"systrace with {frames} ({whole / recorded:.0%} whole), over empty probes"
    row(label, over("systrace", "empty"), "3 µs")
    row("bpftrace with `ustack`, over empty probes", over("bpftrace", "empty"))


def sustained(job: Allocator, folder: Path) -> None:
    daemon = Daemon(job.pid, folder)
    count = FAST_PACE * FAST_SECONDS
    _, rate = job.run(count, FAST_PACE)
    cpu_seconds, megabytes = daemon.cpu_seconds(), daemon.peak_megabytes()
    daemon.stop()
    recorded, whole = whole_stacks(daemon)
    result = f"{2 * count - recorded} events lost, {recorded - whole} without a whole stack"
    row(f"{rate:.0f} allocations and as many frees a second", result, "0 lost")
    row("The daemon meanwhile", f"{cpu_seconds * rate / count:.0%} of a core, {megabytes:.0f} MB")


def reading(folder: Path, live: int) -> None:
    writer = f"{BINARIES}/examples/churn"
    subprocess.run([writer, folder, str(EVENTS), str(live)], check=True)
    command = ["/usr/bin/time", "--format=%e %M", f"{BINARIES}/systrace", "memory", "--json"]
    result = subprocess.run([*command, folder], capture_output=True, text=True, check=True)
    (pool,) = json.loads(result.stdout)["processes"][0]["pools"]
    assert live - 1 <= pool["live_blocks"] <= live
    seconds, kilobytes = result.stderr.split()
    label = f"`systrace memory` on {EVENTS:,} events, {live:,} blocks live"
    row(label, f"{float(seconds):.1f} s, {int(kilobytes) * 1024 / 1e6:.0f} MB", "10 s")


def measure(folders: Iterator[Path]) -> None:
    job = Allocator(next(folders))
    with job.process:
        cost(job, folders)
        sustained(job, next(folders))
    for live in (1000, 1_000_000):
        reading(next(folders), live)
