"""What the collectors for hangs and deaths add to a healthy step."""

from collections.abc import Iterator
from pathlib import Path

from rig import Daemon, row
from twins import slowdown_by, step_seconds, twins

# These steps are so short that a turn needs several.
TURN_STEPS = 16


def measure(folders: Iterator[Path]) -> None:
    """Everything else is off, so that its cost and its noise are not there to subtract."""
    others = "sched,stacks,python,gc,gil,locks,io,paging,stages,collectives,sync,memory"
    for size, title in [("tiny", "A healthy step"), ("raising", "With caught exceptions")]:
        with twins(size) as jobs:
            step_us = 1e6 * step_seconds(jobs[0])
            mean, margin = slowdown_by(
                lambda job: Daemon(job.pid, next(folders), f"--disable={others}"), jobs, TURN_STEPS
            )
        result = f"{mean * step_us:+.1f} ± {margin * step_us:.1f} µs"
        row(f"{title}, of {step_us:.0f} µs", result, "10 µs")
