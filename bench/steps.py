"""What tracing adds to a training step, beside what other tools add."""

import collections
import contextlib
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import peers
from rig import ONLY_PROBES, SAMPLE_RATE, Daemon, Job, Tracer, interval, row

REFERENCE_STEP_S = 0.050
# Sampling this much faster makes its cost stand out from the noise.
MAGNIFICATION = 10
MAGNIFIED = f"--sample-rate={MAGNIFICATION * SAMPLE_RATE}"
# Twins take turns of this length, or of one step.
TURN_S = 0.02
# A block holds several flushes of the recording. Names are looked up in the time before it.
BLOCK_S, SETTLING_S = 2.0, 0.6

Arms = dict[str, Callable[[Job], Tracer]]
Added = dict[str, list[float]]


def in_words(*parts: list[float]) -> str:
    """Of seconds that are added to a reference step."""
    mean, margin = interval(*parts)
    share = f"{mean / REFERENCE_STEP_S:+.2%} ± {margin / REFERENCE_STEP_S:.2%}"
    return f"{mean * 1e6:+.0f} ± {margin * 1e6:.0f} µs, {share}"


def lead(traced: Job, other: Job, turn: int, seconds: float) -> float:
    """By how much a step of `traced` is longer, as the two take turns."""
    leads, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        for order in ([traced, other], [other, traced]):
            means = {job: statistics.fmean(job.train(turn)) for job in order}
            leads.append(means[traced] - means[other])
    return statistics.fmean(leads)


def between_twins(size: str, rounds: int, arms: Arms) -> tuple[float, Added]:
    """The length of a step, and the seconds that each arm adds to it in each round.

    An arm traces one of two like jobs and then the other, which cancels how they differ.
    """
    order, added = random.Random(1), collections.defaultdict(list)
    with contextlib.closing(Job(size, 1)) as one, contextlib.closing(Job(size, 1)) as other:
        step_s = statistics.fmean(one.train(40))
        turn = max(1, round(TURN_S / step_s))
        for _ in range(rounds):
            for name in order.sample(list(arms), len(arms)):
                leads = []
                for traced, untraced in [(one, other), (other, one)]:
                    tracer = arms[name](traced)
                    lead(traced, untraced, turn, SETTLING_S)
                    leads.append(lead(traced, untraced, turn, BLOCK_S))
                    tracer.stop()
                added[name].append(statistics.fmean(leads))
    return step_s, added


def reckoning(folder: Path) -> None:
    with contextlib.closing(Job("transformer", 1)) as job:
        daemon = Daemon(job.pid, folder)
        step_s = statistics.fmean(job.train(200))
        added_s = daemon.cost_percent() / 100 * step_s
        daemon.stop()
    result = f"{added_s * 1e6:+.0f} µs, {added_s / REFERENCE_STEP_S:+.2%}"
    row("systrace: hits times their cost, as the guard reckons", result)


def measure(rounds: int, folders: Iterator[Path]) -> None:
    """Probes cost by the step and sampling by the second, so each is magnified on its own."""
    same_probes = peers.SameProbes(next(folders))
    tiny_s, tiny = between_twins(
        "tiny",
        rounds,
        {
            "systrace": lambda job: Daemon(job.pid, next(folders), "--disable=stacks"),
            "probes": lambda job: Daemon(job.pid, next(folders), *ONLY_PROBES),
            "empty": same_probes.empty,
            "bpftrace": same_probes.bpftrace,
            "control": peers.Nothing,
        },
    )
    step_s, real = between_twins(
        "transformer",
        rounds,
        {
            "systrace": lambda job: Daemon(job.pid, next(folders)),
            "magnified": lambda job: Daemon(job.pid, next(folders), MAGNIFIED),
            "py-spy": lambda job: peers.PySpy(job, next(folders), MAGNIFICATION * SAMPLE_RATE),
            "native": lambda job: peers.PySpy(job, next(folders), SAMPLE_RATE, "--native"),
            "profiler": lambda job: peers.Inside(job, "profiler"),
            "stacks": lambda job: peers.Inside(job, "profiler with_stack"),
            "hook": peers.hook(next(folders)),
            "control": peers.Nothing,
        },
    )
    # The magnified run has the probes once, and the samples ten times.
    probes_s = statistics.fmean(tiny["systrace"])
    per_second = REFERENCE_STEP_S / step_s / MAGNIFICATION
    sampling = [(seconds - probes_s) * per_second for seconds in real["magnified"]]

    row(f"systrace: all but sampling, on {1e3 * tiny_s:.1f} ms steps", in_words(tiny["systrace"]))
    row(f"systrace: sampling at {SAMPLE_RATE} Hz", in_words(sampling))
    row("**systrace: the sum**", in_words(tiny["systrace"], sampling), "0.4%")
    reckoning(next(folders))
    row("systrace without sampling or the scheduler's events", in_words(tiny["probes"]))
    row("Empty probes at the same places", in_words(tiny["empty"]))
    row("bpftrace on the same probes, without sampling", in_words(tiny["bpftrace"]))
    row("Untraced against untraced, on those steps", in_words(tiny["control"]))
    row(f"py-spy at {SAMPLE_RATE} Hz", in_words([it * per_second for it in real["py-spy"]]))
    for arm, label in {
        "systrace": f"systrace by plain comparison, on {1e3 * step_s:.0f} ms steps",
        "native": "`py-spy --native`, likewise",
        "hook": "A `PyEval_SetProfile` hook in C, likewise",
        "profiler": "torch.profiler, likewise",
        "stacks": "torch.profiler with stacks, likewise",
        "control": "Untraced against untraced, likewise",
    }.items():
        row(label, in_words([it * REFERENCE_STEP_S / step_s for it in real[arm]]))
