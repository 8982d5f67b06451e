"""What tracing costs a DDP job. docs/performance.md explains the method."""

import argparse
import collections
import contextlib
import itertools
import json
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import accuracy
import allocations
import bystander
import cluster
import device
import service
import sturdiness
from rig import RANKS, SAMPLE_RATE, Daemon, Job, PySpy, evict_symbol_tables, row, stream

REFERENCE_STEP_S = 0.050
# Long enough to hold one flush of the recording.
BLOCK_S = 0.45
STEADY_STEPS = 300
# Sampling this much faster makes its cost stand out from the noise.
MAGNIFICATION = 10
MAGNIFIED = f"--sample-rate={MAGNIFICATION * SAMPLE_RATE}"
ATTACHES = 3
INTERRUPT_ROUNDS = 20


def with_interval(*parts: list[float]) -> str:
    """The sum of the means and its 95% interval, in µs and as a share of the reference step."""
    mean = sum(map(statistics.fmean, parts))
    margin = 1.96 * sum(statistics.variance(part) / len(part) for part in parts) ** 0.5
    share = f"{mean / REFERENCE_STEP_S:+.2%} ± {margin / REFERENCE_STEP_S:.2%}"
    return f"{mean * 1e6:+.0f} ± {margin * 1e6:.0f} µs, {share} of 50 ms"


Tracer = Callable[[], Daemon | PySpy]


def compare(job: Job, rounds: int, tracers: dict[str, Tracer]) -> dict[str, list[float]]:
    """The seconds that each tracer adds to a step in each round, `control`, and the `step` itself.

    A round has a block for each and two untraced ones, in random order, on one running job.
    """
    block = round(BLOCK_S / statistics.fmean(job.train(50)))
    order, arms = random.Random(1), [*tracers, "first", "second"]
    results = collections.defaultdict(list)
    for _ in range(rounds):
        means = {}
        for arm in order.sample(arms, len(arms)):
            tracer = tracers[arm]() if arm in tracers else None
            # Names are looked up when they are first seen.
            job.train(2 * block if tracer else block // 4 + 1)
            means[arm] = statistics.fmean(job.train(block))
            if tracer:
                tracer.stop()
        results["step"].append((means["first"] + means["second"]) / 2)
        results["control"].append(means["first"] - means["second"])
        for arm in tracers:
            results[arm].append(means[arm] - results["step"][-1])
    return results


def heading(size: str, ranks: int, results: dict[str, list[float]]) -> str:
    step_ms, rounds = statistics.fmean(results["step"]) * 1e3, len(results["step"])
    return f"`{size}`, {ranks} rank{'s' * (ranks > 1)}, {step_ms:.1f} ms a step, {rounds} rounds"


def interrupts(folders: Iterator[Path]) -> list[float]:
    """The seconds that sampling takes from a running thread in a reference step, in each round."""
    pipe, added = subprocess.PIPE, []
    command = [sys.executable, "bench/gaps.py"]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as job:

        def share() -> float:
            print(file=stream(job.stdin), flush=True)
            return float(stream(job.stdout).readline())

        share()
        for _ in range(INTERRUPT_ROUNDS):
            untraced = share()
            daemon = Daemon(job.pid, next(folders), MAGNIFIED)
            share()
            added.append((share() - untraced) * REFERENCE_STEP_S / MAGNIFICATION)
            daemon.stop()
    return added


def probes_and_sampling(ranks: int, rounds: int, folders: Iterator[Path]) -> None:
    """Probes cost by the step and sampling by the second, so each is magnified on its own."""
    with contextlib.closing(Job("tiny", ranks)) as job:
        flag = "--disable=stacks"
        tiny = compare(job, rounds, {"probes": lambda: Daemon(job.pid, next(folders), flag)})
    row(f"{heading('tiny', ranks, tiny)}: all but sampling", with_interval(tiny["probes"]))
    row("The same, untraced against untraced", with_interval(tiny["control"]))

    with contextlib.closing(Job("transformer", ranks)) as job:
        tracers: dict[str, Tracer] = {"defaults": lambda: Daemon(job.pid, next(folders))}
        if ranks == 1:
            tracers["py-spy"] = lambda: PySpy(job, next(folders))
        else:
            tracers["magnified"] = lambda: Daemon(job.pid, next(folders), MAGNIFIED)
        real = compare(job, max(rounds // 4, 5), tracers)
        label = heading("transformer", ranks, real)
        if ranks == 1:
            sampling = interrupts(folders)
            row("A loop that reads the clock: sampling", with_interval(sampling))
        else:
            scale = REFERENCE_STEP_S / statistics.fmean(real["step"]) / MAGNIFICATION
            sampling = [added * scale for added in real["magnified"]]
            row(
                "`transformer`: sampling",
                with_interval(sampling),
            )
        row("**The sum of the two**", with_interval(tiny["probes"], sampling), "1%")
        row(f"{label}: the defaults, by plain comparison", with_interval(real["defaults"]))
        if ranks == 1:
            row(f"`py-spy --native` at {SAMPLE_RATE} Hz, likewise", with_interval(real["py-spy"]))
        row("Untraced against untraced, likewise", with_interval(real["control"]))
        if ranks == RANKS:
            steady_state(job, next(folders))
            start_and_stop(job, folders, "")
            start_and_stop(job, folders, ", `--classic-uprobes`", "--classic-uprobes")
            first_stack(job, next(folders))


def steady_state(job: Job, folder: Path) -> None:
    daemon = Daemon(job.pid, folder)
    job.train(STEADY_STEPS // 4)
    began, cpu_before, bytes_before = (
        time.monotonic(),
        daemon.cpu_seconds(),
        daemon.recorded_bytes(),
    )
    rank_steps = len(job.train(STEADY_STEPS)) * RANKS
    cpu_share = (daemon.cpu_seconds() - cpu_before) / (time.monotonic() - began)
    recorded_bytes = daemon.recorded_bytes() - bytes_before
    reckoned = daemon.cost_percent()
    daemon.stop()
    row("Recording, per rank and step", f"{recorded_bytes / rank_steps:.0f} bytes", "2 KB")
    row("What the guard reckons the defaults cost a rank", f"{reckoned:.2f}% of a CPU")
    row("Daemon and symboliser", f"{cpu_share / RANKS:.2%} of a core per rank")


def first_stack(job: Job, folder: Path) -> None:
    evict_symbol_tables()
    job.begin(120)
    daemon = Daemon(job.pid, folder)
    while not any(
        frame["function"] and "libtorch_cpu" in frame.get("module", "")
        for stack in daemon.stacks()
        for frame in stack
    ):
        time.sleep(0.1)
    seconds = (time.time_ns() - daemon.started_ns) / 1e9
    job.step_times()
    daemon.stop()
    row("Start to a readable stack with names from `libtorch_cpu.so`", f"{seconds:.2f} s", "5 s")


def memory(folder: Path) -> None:
    with contextlib.closing(Job("transformer", 8)) as job:
        daemon = Daemon(job.pid, folder)
        job.train(100)
        row("Daemon and symboliser, 8 ranks: peak", f"{daemon.peak_megabytes():.0f} MB", "250 MB")
        daemon.stop()


def span_edges(folder: Path) -> None:
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "bench/calls.py"], stdin=pipe, stdout=pipe) as job:
        assert job.stdout
        job.stdout.readline()
        daemon = Daemon(job.pid, folder, "--py-func=__main__@work")
        calls = json.loads(job.communicate(b"\n")[0])
        daemon.stop()
    spans = [event for event in daemon.events() if event["role"] == "python"]
    spans.sort(key=lambda span: span["start_ns"])
    pairs = list(zip(spans, calls, strict=True))
    starts = statistics.median(abs(span["start_ns"] - first) for span, (first, _) in pairs)
    ends = statistics.median(abs(span["end_ns"] - last) for span, (_, last) in pairs)
    result = f"{starts / 1e3:.0f} µs at the start, {ends / 1e3:.0f} µs at the end"
    row("Median error of an exact Python span", result, "50 µs")


def start_and_stop(job: Job, folders: Iterator[Path], label: str, *flags: str) -> None:
    first, complete, detached = [], [], []
    for _ in range(ATTACHES):
        evict_symbol_tables()
        job.begin(60)
        daemon = Daemon(job.pid, next(folders), *flags)
        job.step_times()
        job.train(2)
        job.begin(40)
        complete_s, detached_s = daemon.stop()
        job.step_times()
        events = daemon.events()
        seen_ns = [
            min(
                event["start_ns"]
                for event in events
                if event["rank"] == rank
                and event["role"] in ("data", "forward", "backward", "optimizer")
            )
            for rank in range(RANKS)
        ]
        first.append((max(seen_ns) - daemon.started_ns) / 1e9)
        complete.append(complete_s)
        detached.append(detached_s)
    row(f"Start to a probed call on every rank{label}", f"{max(first):.2f} s", "2 s")
    row(f"Stop to a complete recording{label}", f"{max(complete):.2f} s", "2 s")
    row(f"Stop to the last probe detached{label}", f"{max(detached):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask bench --", description=__doc__)
    parser.add_argument("--rounds", type=int, default=80, help="rounds of the main comparison")
    parts = ["steps", "bystander", "allocations", "service", "device", "cluster", "accuracy"]
    parser.add_argument("--only", choices=[*parts, "soak", "harass"], help="run one part")
    parser.add_argument("--minutes", type=float, default=30, help="for `soak`")
    parser.add_argument("--daemons", type=int, default=1000, help="for `harass`")
    parser.add_argument("--seed", type=int, default=1, help="for `accuracy` and `harass`")
    parser.add_argument("--repeats", type=int, default=4, help="how often it has each fault")
    parser.add_argument("--keep", type=Path, help="where it keeps, or finds, its recordings")
    arguments = parser.parse_args()
    rounds = max(arguments.rounds, 20)

    print(f"Linux {platform.release()}, {platform.machine()}, {os.cpu_count()} CPUs\n")
    if arguments.only != "accuracy":
        print("| Measure | Result | At most |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in itertools.count())
        parts = [arguments.only] if arguments.only else parts
        if "steps" in parts:
            probes_and_sampling(1, rounds // 2, folders)
            probes_and_sampling(RANKS, rounds, folders)
            memory(next(folders))
            span_edges(next(folders))
        if "bystander" in parts:
            bystander.measure(folders)
        if "allocations" in parts:
            allocations.measure(folders)
        if "service" in parts:
            service.measure(folders)
        if "device" in parts:
            device.measure(folders)
        if "cluster" in parts:
            cluster.measure(folders)
        if "soak" in parts:
            sturdiness.soak(next(folders), arguments.minutes)
        if "harass" in parts:
            sturdiness.harass(next(folders), arguments.daemons, arguments.seed)
        if "accuracy" in parts:
            accuracy.measure(arguments.repeats, arguments.seed, arguments.keep or next(folders))


if __name__ == "__main__":
    main()
