"""What the defaults cost an ordinary job and those that are hardest to trace, in the long run.

Two like jobs run side by side, each on a core of its own, so that both meet the machine's moods.
The daemon shares the core of the one that it traces, and each has that turn equally often.
"""

import contextlib
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from rig import SETTLING_S, GuardedDaemon, Job, interval, row

# Each job's label, and the targets for what is added to its step and for the daemon's CPU.
JOBS = {
    "transformer": ("A transformer", "1%", ""),
    "threads": ("500 threads that each wake once a second", "", "1%"),
    "ranges": ("1,000 ranges in each step", "1%", ""),
    "collectives": ("135 collectives in each step", "1%", ""),
    "workers": ("64 workers that start in each epoch", "1%", "3%"),
}
# An epoch of the job with workers.
STEPS = 64
BLOCK_S = 10


def side_by_side(jobs: list[Job], seconds: float) -> list[float]:
    """The seconds that each job has taken for the same steps."""
    totals, end = [0.0, 0.0], time.monotonic() + seconds
    while time.monotonic() < end:
        for job in jobs:
            job.begin(STEPS)
        totals = [total + sum(job.step_times()) for total, job in zip(totals, jobs, strict=True)]
    return totals


def compare(burden: str, rounds: int, folders: Iterator[Path]) -> None:
    pins = [("taskset", "-c", str(cpu)) for cpu in sorted(os.sched_getaffinity(0))[:2]]
    added, estimated, cpu = [], [], []
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(contextlib.closing(Job(burden, 1, pin))) for pin in pins]
        step_s = statistics.fmean(jobs[0].train(STEPS))
        for _ in range(rounds):
            ratios = []
            for traced, pin in enumerate(pins):
                daemon = GuardedDaemon(jobs[traced].pid, next(folders), before=pin)
                side_by_side(jobs, SETTLING_S)
                estimate_s = daemon.estimated_seconds()
                began, cpu_s = time.monotonic(), daemon.cpu_seconds()
                totals = side_by_side(jobs, BLOCK_S)
                seconds = time.monotonic() - began
                cpu.append((daemon.cpu_seconds() - cpu_s) / seconds)
                estimated.append((daemon.estimated_seconds() - estimate_s) / seconds)
                ratios.append(totals[traced] / totals[1 - traced])
                daemon.stop()
            added.append(statistics.geometric_mean(ratios) - 1)
    label, step_target, cpu_target = JOBS[burden]
    mean, margin = interval(added)
    row(f"{label}: added to {1e3 * step_s:.0f} ms", f"{mean:.1%} ± {margin:.1%}", step_target)
    row("The report's estimate of that", f"{statistics.fmean(estimated):.1%}")
    row("The daemon meanwhile", f"{statistics.fmean(cpu):.1%} of a core", cpu_target)


def measure(rounds: int, folders: Iterator[Path]) -> None:
    for burden in JOBS:
        compare(burden, rounds, folders)
