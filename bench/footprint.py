"""What the daemon itself takes of CPU time, memory and disk."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from rig import RANKS, Daemon, Job, row

# Names are looked up, and written, when they are first seen.
WARM_UP_STEPS, STEPS = 300, 600
CROWD, CROWD_STEPS = 8, 100


def measure(folders: Iterator[Path]) -> None:
    with contextlib.closing(Job("transformer")) as job:
        daemon = Daemon(job.pid, next(folders))
        job.train(WARM_UP_STEPS)
        began, cpu_s, size = time.monotonic(), daemon.cpu_seconds(), daemon.recorded_bytes()
        job.train(STEPS)
        seconds, cpu_s = time.monotonic() - began, daemon.cpu_seconds() - cpu_s
        size = daemon.recorded_bytes() - size
        daemon.stop()
    job_label = f"{RANKS} ranks at {1e3 * seconds / STEPS:.0f} ms a step"
    row(f"CPU, {job_label}", f"{cpu_s / seconds / RANKS:.2%} of a core per rank", "0.5%")
    row("Recording, per rank and step", f"{size / STEPS / RANKS:.0f} bytes", "1 KB")

    with contextlib.closing(Job("transformer", CROWD)) as job:
        daemon = Daemon(job.pid, next(folders))
        job.train(CROWD_STEPS)
        row(f"Peak memory, {CROWD} ranks", f"{daemon.peak_megabytes():.0f} MB", "150 MB")
        daemon.stop()
