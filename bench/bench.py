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
# Long enough to hold one flush of the recording.
BLOCK_S = 0.45
STEADY_STEPS = {"tiny": 500, "transformer": 400}
ATTACHES = 3


def row(measure: str, result: str, target: str = "") -> None:
    print(f"| {measure} | {result} | {target} |", flush=True)


def with_interval(differences: list[float]) -> str:
    """The mean and its 95% interval, in microseconds and as a share of the reference step."""
    mean = statistics.fmean(differences)
    margin = 1.96 * statistics.stdev(differences) / len(differences) ** 0.5
    share = f"{mean / REFERENCE_STEP_S:+.2%} ± {margin / REFERENCE_STEP_S:.2%}"
    return f"{mean * 1e6:+.0f} ± {margin * 1e6:.0f} µs, {share} of 50 ms"


def added_per_step(job: Job, label: str, rounds: int, folders: Iterator[Path]) -> None:
    """Each round has a traced block and two untraced ones, in random order, on one running job."""
    block = round(BLOCK_S / statistics.fmean(job.train(50)))
    order = random.Random(1)
    untraced, added, control = [], [], []
    for _ in range(rounds):
        means = {}
        for arm in order.sample(["traced", "first", "second"], 3):
            daemon = Daemon(job, next(folders)) if arm == "traced" else None
            job.train(block // 4 + 1)
            means[arm] = statistics.fmean(job.train(block))
            if daemon:
                daemon.stop()
        untraced.append((means["first"] + means["second"]) / 2)
        added.append(means["traced"] - untraced[-1])
        control.append(means["first"] - means["second"])

    label = f"{label}, {statistics.fmean(untraced) * 1e3:.1f} ms a step, {rounds} rounds"
    row(f"{label}: added", with_interval(added), "1%")
    row("The same, untraced against untraced", with_interval(control))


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
    parser.add_argument("--rounds", type=int, default=200, help="rounds of the main comparison")
    rounds = max(parser.parse_args().rounds, 20)

    print(f"Linux {platform.release()}, {platform.machine()}, {os.cpu_count()} CPUs\n")
    print("| Measure | Result | At most |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in itertools.count())
        with contextlib.closing(Job("tiny", ranks=1)) as job:
            added_per_step(job, "`tiny`, 1 rank", rounds // 4, folders)
        with contextlib.closing(Job("tiny")) as job:
            added_per_step(job, "`tiny`, 2 ranks", rounds, folders)
            steady_state(job, "tiny", next(folders))
        with contextlib.closing(Job("transformer")) as job:
            added_per_step(job, "`transformer`, 2 ranks", rounds // 10, folders)
            steady_state(job, "transformer", next(folders))
            start_and_stop(job, folders, "")
            start_and_stop(job, folders, ", `--classic-uprobes`", "--classic-uprobes")


if __name__ == "__main__":
    main()
