"""What tracing costs a 2-rank DDP job. docs/performance.md explains the method."""

import argparse
import collections
import contextlib
import itertools
import os
import platform
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rig import RANKS, Daemon, Job, evict_symbol_tables

REFERENCE_STEP_S = 0.050
BLOCK_STEPS = {"tiny": 150, "transformer": 12}
STEADY_STEPS = {"tiny": 500, "transformer": 400}
ATTACHES = 5


def row(measure: str, result: str, target: str = "") -> None:
    print(f"| {measure} | {result} | {target} |", flush=True)


def with_interval(differences: list[float], step_s: float) -> str:
    """The mean and its 95% interval, in microseconds and as a share of `step_s`."""
    mean = statistics.fmean(differences)
    margin = 1.96 * statistics.stdev(differences) / len(differences) ** 0.5
    return (
        f"{mean * 1e6:+.0f} ± {margin * 1e6:.0f} µs, {mean / step_s:+.2%} ± {margin / step_s:.2%}"
    )


def added_per_step(job: Job, size: str, rounds: int, folders: Iterator[Path]) -> None:
    """Each round has a traced block and two untraced ones, in random order, on one running job."""
    means: dict[str, list[float]] = collections.defaultdict(list)
    order = random.Random(1)
    for _ in range(rounds):
        for arm in order.sample(["traced", "untraced", "control"], 3):
            daemon = Daemon(job, next(folders)) if arm == "traced" else None
            job.train(BLOCK_STEPS[size] // 5)
            means[arm].append(statistics.fmean(job.train(BLOCK_STEPS[size])))
            if daemon:
                daemon.stop()

    step_s = statistics.fmean(means["untraced"])
    base_s, target = (REFERENCE_STEP_S, "1%") if size == "tiny" else (step_s, "")
    for arm, label in [("traced", "added by tracing"), ("control", "untraced against untraced")]:
        differences = [
            one - other for one, other in zip(means[arm], means["untraced"], strict=True)
        ]
        result = f"{with_interval(differences, base_s)} of {base_s * 1e3:.0f} ms"
        row(f"`{size}`, {step_s * 1e3:.1f} ms a step: {label}", result, target * (arm == "traced"))


def steady_state(job: Job, size: str, folder: Path) -> None:
    daemon = Daemon(job, folder)
    began, cpu_before = time.monotonic(), daemon.cpu_seconds()
    rank_steps = len(job.train(STEADY_STEPS[size])) * RANKS
    cpu_share = (daemon.cpu_seconds() - cpu_before) / (time.monotonic() - began)
    megabytes = daemon.peak_megabytes()
    daemon.stop()

    roles = collections.Counter(
        event["role"] for event in daemon.events() if event["rank"] is not None
    )
    switches = roles.pop("run_queue")
    calls = roles.total() - roles["off_cpu"] - roles["step"]
    row(
        f"`{size}`: per rank and step",
        f"{calls / rank_steps:.1f} calls and ranges, {switches / rank_steps:.0f} context switches",
    )
    if size == "transformer":
        row("Recording, per rank and step", f"{daemon.recorded_bytes() / rank_steps:.0f} bytes")
        row("Daemon", f"{cpu_share / RANKS:.2%} of a core per rank, {megabytes:.0f} MB at its peak")


def start_and_stop(job: Job, folders: Iterator[Path], label: str, *flags: str) -> None:
    first, complete, detached = [], [], []
    for _ in range(ATTACHES):
        evict_symbol_tables()
        job.begin(60)
        daemon = Daemon(job, next(folders), *flags)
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
                if event["rank"] == rank and event["role"] not in ("off_cpu", "run_queue")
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
    parser.add_argument("--rounds", type=int, default=60, help="rounds of each comparison")
    rounds = max(parser.parse_args().rounds, 2)

    host = f"Linux {platform.release()}, {platform.machine()}, {os.cpu_count()} CPUs"
    print(f"{host}, {rounds} rounds\n")
    print("| Measure | Result | At most |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in itertools.count())
        for size in ("tiny", "transformer"):
            with contextlib.closing(Job(size)) as job:
                added_per_step(job, size, rounds, folders)
                steady_state(job, size, next(folders))
                if size == "transformer":
                    start_and_stop(job, folders, "")
                    start_and_stop(job, folders, ", `--classic-uprobes`", "--classic-uprobes")


if __name__ == "__main__":
    main()
