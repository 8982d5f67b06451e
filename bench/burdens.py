"""What the defaults cost an ordinary job and those that are hardest to trace, in the long run.

Two like jobs take turns on one core, so that both meet the machine's moods. The daemon has another
core, and traces each of them equally often. With no core to spare, a job would also lose the
daemon's time whenever it does not sleep.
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
    "transformer": ("A transformer", "0.4%", ""),
    "threads": ("500 threads that each wake once a second", "", "1%"),
    "ranges": ("1,000 ranges in each step", "1%", ""),
    "collectives": ("135 collectives in each step", "1%", ""),
    "workers": ("64 workers that start in each epoch", "1%", "3%"),
}
EPOCH_STEPS = 64
# One period of a collector that the guard has record only some steps.
BLOCK_S = 16


def leads(traced: Job, other: Job, turn: int, seconds: float) -> list[float]:
    """By what share each turn of `traced` is longer."""
    shares, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        shares.append(sum(traced.train(turn)) / sum(other.train(turn)) - 1)
    return shares


def without_outliers(shares: list[float]) -> list[float]:
    """A step in which the host took the core away says nothing of tracing."""
    ordered, count = sorted(shares), len(shares) // 50
    return [min(max(it, ordered[count]), ordered[-1 - count]) for it in shares]


def compare(burden: str, folders: Iterator[Path]) -> None:
    turn = EPOCH_STEPS if burden == "workers" else 1
    cpus = sorted(os.sched_getaffinity(0))
    halves, estimated = [], []
    with contextlib.ExitStack() as stack:
        pin = ("taskset", "-c", str(cpus[0]))
        jobs = [stack.enter_context(contextlib.closing(Job(burden, 1, pin))) for _ in range(2)]
        os.sched_setaffinity(0, cpus[1:])
        stack.callback(os.sched_setaffinity, 0, cpus)
        step_s = statistics.fmean(jobs[0].train(EPOCH_STEPS))
        for traced, other in (jobs, jobs[::-1]):
            # The job runs for half of the time, so this is the default share of its own time.
            daemon = GuardedDaemon(traced.pid, next(folders), "--budget=0.5%")
            leads(traced, other, turn, SETTLING_S)
            began, estimate_s = time.monotonic(), daemon.estimated_seconds()
            shares = leads(traced, other, turn, BLOCK_S)
            # The traced job has run for half of that time.
            estimated.append(
                2 * (daemon.estimated_seconds() - estimate_s) / (time.monotonic() - began)
            )
            halves.append([it / 2 for it in without_outliers(shares)])
            daemon.stop()
        daemon = GuardedDaemon(jobs[0].pid, next(folders))
        jobs[0].settle()
        began, cpu_s = time.monotonic(), daemon.cpu_seconds()
        jobs[0].settle()
        cpu = (daemon.cpu_seconds() - cpu_s) / (time.monotonic() - began)
        daemon.stop()
    label, step_target, cpu_target = JOBS[burden]
    mean, margin = interval(*halves)
    row(f"{label}: added to {1e3 * step_s:.0f} ms", f"{mean:.2%} ± {margin:.2%}", step_target)
    row("The report's estimate of that", f"{statistics.fmean(estimated):.2%}")
    row("The daemon, while the job runs alone", f"{cpu:.2%} of a core", cpu_target)


def measure(folders: Iterator[Path]) -> None:
    for burden in JOBS:
        compare(burden, folders)
