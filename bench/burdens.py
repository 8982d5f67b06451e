"""What the defaults cost the jobs that are hardest to trace, with the guard on."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from rig import GuardedDaemon, Job, interval, row

# Each job's label, and the targets for what is added to its step and for the daemon's CPU.
JOBS = {
    "threads": ("500 threads that each wake once a second", "", "1%"),
    "ranges": ("1,000 ranges in each step", "1%", ""),
    "collectives": ("135 collectives in each step", "1%", ""),
    "workers": ("64 workers that start in each epoch", "1%", "3%"),
}
# An epoch of the job with workers. The first with the daemon is left out, while its guard acts.
STEPS = 64


def compare(burden: str, rounds: int, folders: Iterator[Path]) -> None:
    added, cpu = [], []
    with contextlib.closing(Job(burden, ranks=1)) as job:
        for _ in range(rounds):
            untraced = statistics.fmean(job.train(STEPS))
            daemon = GuardedDaemon(job.pid, next(folders))
            job.train(STEPS)
            began, cpu_s = time.monotonic(), daemon.cpu_seconds()
            added.append(statistics.fmean(job.train(STEPS)) / untraced - 1)
            cpu.append((daemon.cpu_seconds() - cpu_s) / (time.monotonic() - began))
            daemon.stop()
    label, step_target, cpu_target = JOBS[burden]
    mean, margin = interval(added)
    row(f"{label}: added to {1e3 * untraced:.0f} ms", f"{mean:.1%} ± {margin:.1%}", step_target)
    row("The daemon meanwhile", f"{statistics.median(cpu):.1%} of a core", cpu_target)


def measure(rounds: int, folders: Iterator[Path]) -> None:
    for burden in JOBS:
        compare(burden, rounds, folders)
