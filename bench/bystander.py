"""What the daemon's tracepoints cost a process that it does not trace."""

import contextlib
import random
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from probes import EmptyPrograms
from rig import Daemon, Tracer, interval, row

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import cgroups  # noqa: E402

ROUNDS = 12
JOBS = 8


class Service(Daemon):
    def stop(self) -> tuple[float, float]:
        self.process.terminate()
        self.process.communicate()
        return 0, 0


@contextlib.contextmanager
def idle_jobs() -> Iterator[tuple[int, Path]]:
    """The pid of one, and the cgroup of them all."""
    node, pipe = cgroups.Cgroup("pids"), subprocess.PIPE
    command = [sys.executable, "-c", "import torch; print(flush=True); input()"]
    jobs = [
        subprocess.Popen(command, stdin=pipe, stdout=pipe, preexec_fn=node.enter)
        for _ in range(JOBS)
    ]
    try:
        assert all(job.stdout and job.stdout.readline() for job in jobs)
        yield jobs[0].pid, node.folder
    finally:
        for job in jobs:
            job.communicate(b"\n")
        node.remove()


def measure(folders: Iterator[Path]) -> None:
    program = next(folders)
    subprocess.run(["cc", "-O2", "bench/bystander.c", "-o", program], check=True)
    with idle_jobs() as (pid, cgroup):
        arms: dict[str, Callable[[], Tracer | None]] = {
            "none": lambda: None,
            "empty": lambda: EmptyPrograms("sched_switch", "sched_wakeup"),
            "one": lambda: Daemon(pid, next(folders)),
            "io-calls": lambda: Daemon(pid, next(folders), "--enable=io-calls"),
            "service": lambda: Service(None, next(folders), "--discover", f"--cgroup={cgroup}"),
        }
        times: dict[str, list[list[float]]] = {arm: [] for arm in arms}
        order = random.Random(1)
        for _ in range(ROUNDS):
            for arm in order.sample(list(arms), len(arms)):
                tracer = arms[arm]()
                times[arm].append(list(map(float, subprocess.check_output(program).split())))
                if tracer:
                    tracer.stop()

    def added(arm: str, kind: int) -> str:
        base = statistics.fmean(each[kind] for each in times["none"])
        more = [a[kind] - b[kind] for a, b in zip(times[arm], times["none"], strict=True)]
        mean, margin = interval(more)
        return f"{mean:+.1f} ns on {base:.0f}, {mean / base:+.1%} ± {margin / base:.1%}"

    row("An untraced process: a system call", added("one", 0), "1%")
    row("The same, in an `io-calls` window", added("io-calls", 0))
    row("Two untraced processes: a wake-up and a switch through a pipe", added("one", 1))
    row(f"The same, while the service traces {JOBS} jobs", added("service", 1), "5%")
    row("The same, with empty programs on `sched_switch` and `sched_wakeup`", added("empty", 1))
