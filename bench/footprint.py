"""What the daemon itself takes of CPU time, memory and disk."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from rig import RANKS, GuardedDaemon, Job, row

STEPS = 600
CROWD, CROWD_STEPS = 8, 100


def steady(ranks: int, folder: Path, *flags: str) -> None:
    with contextlib.closing(Job("transformer", ranks)) as job:
        daemon = GuardedDaemon(job.pid, folder, *flags)
        job.settle()
        began, cpu_s, size = time.monotonic(), daemon.cpu_seconds(), daemon.recorded_bytes()
        job.train(STEPS)
        seconds, cpu_s = time.monotonic() - began, daemon.cpu_seconds() - cpu_s
        size = daemon.recorded_bytes() - size
        daemon.stop()
    label = " ".join([f"{ranks} at {1e3 * seconds / STEPS:.0f} ms a step", *flags])
    row(f"CPU per rank, of {label}", f"{cpu_s / seconds / ranks:.2%} of a core", "0.3%")
    row("Recording, per rank and step", f"{size / STEPS / ranks:.0f} bytes", "300 bytes")


def measure(folders: Iterator[Path]) -> None:
    steady(1, next(folders))
    steady(RANKS, next(folders))
    steady(RANKS, next(folders), "--budget=off")
    with contextlib.closing(Job("transformer", CROWD)) as job:
        daemon = GuardedDaemon(job.pid, next(folders))
        sizes = []
        for _ in range(CROWD_STEPS // 5):
            job.train(5)
            sizes.append(daemon.megabytes())
        row(f"Peak memory, {CROWD} ranks", f"{max(sizes):.0f} MB", "80 MB")
        row("The same, with shared pages counted twice", f"{daemon.peak_megabytes():.0f} MB")
        daemon.stop()
