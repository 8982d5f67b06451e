"""Two like jobs that take turns on one core, so that both meet the machine's noise.

Tracers run on the other cores. Each traces one job and then the other, which cancels how the two
differ.
"""

import contextlib
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator

from rig import Job, Tracer, interval

# Each twin is measured for at least this long, which is the period in which a collector that is
# over the budget records once.
BLOCK_S = 16
# Neighbouring turns are alike, so the margin is from the means of this many stretches of a block.
STRETCHES = 8
# A job runs for half of the time, so it gets half of the default budget of 1%.
HALF_BUDGET = "--budget=0.5%"


@contextlib.contextmanager
def twins(job: str) -> Iterator[list[Job]]:
    cpus = sorted(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        pin = ("taskset", "-c", str(cpus[0]))
        jobs = [stack.enter_context(contextlib.closing(Job(job, 1, pin))) for _ in range(2)]
        os.sched_setaffinity(0, cpus[1:])
        stack.callback(os.sched_setaffinity, 0, cpus)
        yield jobs


def take_turns(traced: Job, other: Job, turn_steps: int) -> float:
    """How much slower `traced` is, as the logarithm of a ratio.

    Noise would bias a mean of plain ratios upwards.
    """
    return math.log(sum(traced.train(turn_steps)) / sum(other.train(turn_steps)))


def settle(traced: Job, other: Job, turn_steps: int, seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        take_turns(traced, other, turn_steps)


def slowdowns(traced: Job, other: Job, turn_steps: int) -> list[float]:
    """The mean of `take_turns` in each stretch of one block."""
    ratios: list[float] = []
    end = time.monotonic() + BLOCK_S
    while time.monotonic() < end or len(ratios) < STRETCHES:
        ratios.append(take_turns(traced, other, turn_steps))
    # Outliers are clamped: a turn in which the host took the core away says nothing of tracing.
    ordered, count = sorted(ratios), len(ratios) // 50
    clamped = [min(max(it, ordered[count]), ordered[-1 - count]) for it in ratios]
    size = len(clamped) // STRETCHES
    return [
        statistics.fmean(clamped[at : at + size]) for at in range(0, len(clamped) - size + 1, size)
    ]


def mean_slowdown(halves: list[list[float]]) -> tuple[float, float]:
    """From the `slowdowns` of each twin, the share that a step grows by and its 95% margin."""
    total, margin = interval(*halves)
    return math.expm1(total / 2), math.exp(total / 2) * margin / 2


def slowdown_by(
    trace: Callable[[Job], Tracer], jobs: list[Job], turn_steps: int = 1, settling_s: float = 1
) -> tuple[float, float]:
    """Traces each twin in turn, and returns the `mean_slowdown`."""
    halves = []
    for traced, other in (jobs, jobs[::-1]):
        tracer = trace(traced)
        settle(traced, other, turn_steps, settling_s)
        halves.append(slowdowns(traced, other, turn_steps))
        tracer.stop()
    return mean_slowdown(halves)


def step_seconds(job: Job) -> float:
    return statistics.fmean(job.train(64))
