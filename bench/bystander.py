"""What the daemon's tracepoints cost a process that it does not trace."""

import random
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from rig import Daemon, interval, row

ROUNDS = 30


def measure(folders: Iterator[Path]) -> None:
    program = next(folders)
    subprocess.run(["cc", "-O2", "bench/bystander.c", "-o", program], check=True)
    arms = {"none": None, "defaults": [], "io-calls": ["--enable=io-calls"]}
    times: dict[str, list[list[float]]] = {arm: [] for arm in arms}
    order = random.Random(1)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as traced:
        for _ in range(ROUNDS):
            for arm in order.sample(list(arms), len(arms)):
                flags = arms[arm]
                daemon = None if flags is None else Daemon(traced.pid, next(folders), *flags)
                times[arm].append(list(map(float, subprocess.check_output(program).split())))
                if daemon:
                    daemon.stop()

    def added(arm: str, kind: int) -> str:
        base = statistics.fmean(each[kind] for each in times["none"])
        more = [a[kind] - b[kind] for a, b in zip(times[arm], times["none"], strict=True)]
        mean, margin = interval(more)
        return f"{mean:+.1f} ns on {base:.0f}, {mean / base:+.1%} ± {margin / base:.1%}"

    row("An untraced process: a system call", added("defaults", 0), "1%")
    row("The same, in an `io-calls` window", added("io-calls", 0))
    row("Two untraced processes: a wake-up and a switch through a pipe", added("defaults", 1))
