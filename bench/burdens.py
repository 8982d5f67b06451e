"""What the defaults cost an ordinary job and those that are hardest to trace, in the long run.

With no core to spare, a job would also lose the daemon's time whenever it does not sleep.
"""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from rig import SETTLING_S, GuardedDaemon, row
from twins import HALF_BUDGET, mean_slowdown, settle, slowdowns, step_seconds, twins

# Each job's label, and the targets for what is added to its step and for the daemon's CPU.
JOBS = {
    "transformer": ("A transformer", "0.2 ms", ""),
    "threads": ("500 threads that each wake once a second", "", "1%"),
    "ranges": ("1,000 ranges in each step", "1%", ""),
    "collectives": ("135 collectives in each step", "1%", ""),
    "workers": ("64 workers that start in each epoch", "1%", "3%"),
}
EPOCH_STEPS = 64


def compare(burden: str, folders: Iterator[Path]) -> None:
    turn_steps = EPOCH_STEPS if burden == "workers" else 1
    halves, estimated = [], []
    with twins(burden) as jobs:
        step_s = step_seconds(jobs[0])
        for traced, other in (jobs, jobs[::-1]):
            daemon = GuardedDaemon(traced.pid, next(folders), HALF_BUDGET)
            settle(traced, other, turn_steps, SETTLING_S)
            began, estimate_s = time.monotonic(), daemon.estimated_seconds()
            halves.append(slowdowns(traced, other, turn_steps))
            # The traced job has run for half of that time.
            estimated.append(
                2 * (daemon.estimated_seconds() - estimate_s) / (time.monotonic() - began)
            )
            daemon.stop()
        daemon = GuardedDaemon(jobs[0].pid, next(folders))
        jobs[0].settle()
        began, cpu_s = time.monotonic(), daemon.cpu_seconds()
        jobs[0].settle()
        cpu = (daemon.cpu_seconds() - cpu_s) / (time.monotonic() - began)
        daemon.stop()
    label, step_target, cpu_target = JOBS[burden]
    mean, margin = mean_slowdown(halves)
    row(f"{label}: added to {1e3 * step_s:.0f} ms", f"{mean:.2%} ± {margin:.2%}", step_target)
    row("The report's estimate of that", f"{statistics.fmean(estimated):.2%}")
    row("The daemon, while the job runs alone", f"{cpu:.2%} of a core", cpu_target)


def measure(folders: Iterator[Path]) -> None:
    for burden in JOBS:
        compare(burden, folders)
